"""Safetensors files, whose tensors are read into aligned memory on which a CPU computes directly.

The `safetensors` library aligns no tensor as it reads, so JAX would copy each one again.
"""

import json
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import ArrayLike

from ..errors import UserError, wrap_corruption_errors
from .weight_file import WeightFile

CHECKSUM_KEY = "refseg_crc32"  # the metadata entry in which `write_safetensors` stores the CRC-32 of the tensor data
ALIGNMENT = 64  # bytes; XLA copies an array whose address is not a multiple of this
_HEADER_SIZE_BYTES = 8  # a file starts with the size of its JSON header, as a little-endian uint64
_FLOAT32_BYTES = 4
_DTYPES: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "FIU" for bits in (16, 32, 64)},
}


class SafetensorsFile:
    """An open safetensors file. The arrays that it returns are read-only, and do not depend on the file.

    Attributes:
        shapes: The shape of each tensor by name. Dtypes of under 16 bits are omitted.
    """

    def __init__(self, path: Path) -> None:
        self._file = WeightFile(path)
        try:
            safetensors.safe_open(path, "numpy")  # validates the header against the file
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is corrupt: {error}") from None
        header_size = int.from_bytes(self._file.read_range(0, _HEADER_SIZE_BYTES).tobytes(), "little")
        self._data_start = _HEADER_SIZE_BYTES + header_size
        with wrap_corruption_errors(path):
            self._entries = json.loads(self._file.read_range(_HEADER_SIZE_BYTES, header_size).tobytes())
            self._checksum = (self._entries.pop("__metadata__", None) or {}).get(CHECKSUM_KEY)
            self.shapes = {name: entry["shape"] for name, entry in self._entries.items() if entry["dtype"] in _DTYPES}

    def read_tensors(self, skipped_names: Collection[str] = ()) -> dict[str, np.ndarray]:
        """Return all the tensors except `skipped_names`, and verify the file's checksum if it has one."""
        tensors, checksum = {}, 0
        for name in sorted(self._entries, key=lambda name: self._entries[name]["data_offsets"]):
            is_returned = name in self.shapes and name not in skipped_names
            if not (is_returned or self._checksum):
                continue
            content = self._read_content(name)
            if self._checksum:
                checksum = zlib.crc32(content.data, checksum)
            if is_returned:
                tensors[name] = np.ndarray(self.shapes[name], self._get_dtype(name), content)
        if self._checksum and self._checksum != f"{checksum:08x}":
            raise UserError(f"{self._file.path} is corrupt: its checksum differs from the header's")
        return tensors

    def get_byte_range(self, name: str) -> tuple[int, int]:
        """Return the offset in the file and the size of the tensor `name`, in bytes."""
        start, end = self._entries[name]["data_offsets"]
        return self._data_start + start, end - start

    def read_tensor(self, name: str) -> np.ndarray:
        """Return the tensor `name`."""
        return np.ndarray(self.shapes[name], self._get_dtype(name), self._read_content(name))

    def read_rows(self, name: str, indices: ArrayLike) -> np.ndarray:
        """Return the rows `indices` [...] of the tensor `name` [rows, width] as [..., width], and read no others."""
        (row_count, width), dtype = self.shapes[name], self._get_dtype(name)
        start, row_size = self.get_byte_range(name)[0], width * dtype.itemsize
        unique_indices, inverse = np.unique(indices, return_inverse=True)
        rows = np.empty((len(unique_indices), width), dtype)
        for row, index in zip(rows, unique_indices.tolist(), strict=True):
            if not 0 <= index < row_count:
                raise UserError(f"{self._file.path}: {name} has {row_count} rows, got the index {index}")
            row[:] = self._file.read_range(start + index * row_size, row_size).view(dtype)
        return rows[inverse]

    def _get_dtype(self, name: str) -> np.dtype:
        return np.dtype(_DTYPES[self._entries[name]["dtype"]])

    def _read_content(self, name: str) -> np.ndarray:
        return self._file.read_range(*self.get_byte_range(name))


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """Return the tensors in `path` as read-only arrays in memory. Dtypes of under 16 bits are skipped."""
    return SafetensorsFile(path).read_tensors()


def write_safetensors(tensors: Mapping[str, np.ndarray], path: Path) -> None:
    """Write `tensors` to `path` as float32, with a checksum."""
    # The format allows no padding, so the tensors whose size would misalign the next tensor come last.
    names = sorted(tensors, key=lambda name: (_FLOAT32_BYTES * tensors[name].size % ALIGNMENT > 0, name))
    arrays = {name: np.ascontiguousarray(tensors[name], "<f4") for name in names}
    header: dict[str, Any] = {}
    offset = checksum = 0
    for name, array in arrays.items():
        header[name] = {"dtype": "F32", "shape": tensors[name].shape, "data_offsets": (offset, offset + array.nbytes)}
        offset += array.nbytes
        checksum = zlib.crc32(array.data, checksum)
    header["__metadata__"] = {CHECKSUM_KEY: f"{checksum:08x}"}
    encoded_header = json.dumps(header).encode()
    encoded_header += b" " * (-(_HEADER_SIZE_BYTES + len(encoded_header)) % ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(encoded_header).to_bytes(_HEADER_SIZE_BYTES, "little") + encoded_header)
        file.writelines(array.data for array in arrays.values())
