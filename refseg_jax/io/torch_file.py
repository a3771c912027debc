"""Reading `torch.save` archives without PyTorch. Only the weights are read, and not the optimizer state."""

import bisect
import functools
import itertools
import math
import operator
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..errors import UserError, wrap_corruption_errors
from .pickle_file import load_pickle
from .weight_file import WeightFile

MAX_ATTRIBUTES = 1_000_000  # over all objects of a file
MAX_EXPANDED_ELEMENTS = 2**16  # the size limit of a tensor that is larger than its storage, as `Tensor.expand` returns
_MAX_DIMENSIONS = 64  # NumPy's limit
_ZIP_HEADER_BYTES = 30  # a member's local header; it ends with the uint16 lengths of the name and the extra field
_STORAGE_DTYPES: dict[str, Any] = {
    "Double": np.float64,
    "Float": np.float32,
    "Half": np.float16,
    "BFloat16": jnp.bfloat16,
    "Long": np.int64,
    "Int": np.int32,
    "Short": np.int16,
    "Char": np.int8,
    "Byte": np.uint8,
    "Bool": np.bool_,
}


def read_torch_file(path: Path) -> Any:
    """Return the object saved at `path`, with read-only NumPy arrays for tensors and dicts for namespaces.

    The weights, which are the tensors under the key "model" or else at the top level, are verified and read into
    memory. Any other tensor is memory-mapped, so it costs nothing unless it is used, and must not be retained.
    """
    with wrap_corruption_errors(path):
        archive = _MappedArchive(path)
        content = load_pickle(
            archive.read_member("data.pkl").tobytes(), path, _make_allowed_globals(), archive.map_storage
        )
        weights = content.get("model", content) if isinstance(content, dict) else None
        if isinstance(weights, dict):
            tensors = {name: value for name, value in weights.items() if isinstance(value, np.ndarray)}
            dict.update(weights, archive.load_tensors(tensors))  # a pickle can shadow the instance's methods
        return content


class _MappedArchive:
    """A memory-mapped zip file whose members are not compressed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = WeightFile(path)
        self._members = _list_members(path)
        self._content = np.memmap(path, mode="r").view(np.ndarray)
        self._mapped_names: dict[tuple[int, int], str] = {}  # by the byte range of each mapped member

    def read_member(self, name: str) -> np.ndarray:
        """Return the content of the member `name` as uint8 [size] in memory, after verifying its CRC-32."""
        start, end = self._locate_member(name)
        content, checksum = self._file.read_range(start, end - start), self._members[name].CRC
        if checksum and zlib.crc32(content.data) != checksum:  # PyTorch may store 0
            raise UserError(f"{self._path} is corrupt: a checksum differs. Download it again")
        return content

    def _locate_member(self, name: str) -> tuple[int, int]:
        """Return the start and the end of the content of the member `name`, in bytes."""
        member = self._members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            raise UserError(f"{self._path} was compressed after it was saved: use the original file")
        header_end = member.header_offset + _ZIP_HEADER_BYTES
        start = header_end + int(self._file.read_range(header_end - 4, 4).view("<u2").sum())
        return start, start + member.file_size

    def map_storage(self, persistent_id: tuple[str, str, str, str, int]) -> np.ndarray:
        """Return the flat array for the storage that the pickle refers to as `persistent_id`."""
        _, storage_type, key, *_ = persistent_id
        if not (isinstance(storage_type, str) and isinstance(key, str)):
            raise ValueError("a storage's type and key must be strings")
        start, end = self._locate_member(f"data/{key}")
        self._mapped_names[start, end] = f"data/{key}"
        return self._content[start:end].view(_STORAGE_DTYPES[storage_type])

    def load_tensors(self, tensors: dict[Any, np.ndarray]) -> dict[Any, np.ndarray]:
        """Return the mapped `tensors` in memory. Those that share a storage continue to share it."""
        ranges = sorted(self._mapped_names)
        if any(end > next_start for (_, end), (next_start, _) in itertools.pairwise(ranges)):
            raise ValueError("its storages overlap")
        read_member = functools.cache(self.read_member)

        def load_tensor(tensor: np.ndarray) -> np.ndarray:
            if not tensor.size:
                return tensor.copy()
            offset = tensor.ctypes.data - self._content.ctypes.data
            start, end = ranges[bisect.bisect_right(ranges, offset, key=operator.itemgetter(0)) - 1]
            storage = read_member(self._mapped_names[start, end])
            return np.ndarray(tensor.shape, tensor.dtype, storage, offset - start, tensor.strides)

        return {name: load_tensor(tensor) for name, tensor in tensors.items()}


def _list_members(path: Path) -> dict[str, zipfile.ZipInfo]:
    """Return the members by name, without the archive's top-level directory."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    except zipfile.BadZipFile, NotImplementedError:
        raise UserError(
            f"{path} is not a complete PyTorch archive: it is corrupt or truncated, or older than PyTorch 1.6"
        ) from None
    if "data.pkl" not in members:
        raise UserError(f"{path} is a zip file, but not a PyTorch archive")
    return members


def _rebuild_tensor(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    offset = operator.index(offset)
    shape, strides = tuple(map(operator.index, shape)), tuple(map(operator.index, strides))
    max_elements = max(storage.size, MAX_EXPANDED_ELEMENTS)
    if min((offset, *strides)) < 0 or len(shape) > _MAX_DIMENSIONS or math.prod(shape) > max_elements:
        raise ValueError("a tensor does not fit its storage")
    byte_strides = [stride * storage.itemsize for stride in strides]
    # The constructor checks that the view stays inside the storage.
    return np.ndarray(shape, storage.dtype, storage.view(np.uint8), offset * storage.itemsize, byte_strides)


def _make_allowed_globals() -> dict[str, Any]:
    """Return new substitutes for each file, because a pickle can set attributes on the classes and functions."""
    attribute_count = 0

    class AttributeDict(dict):
        """Replaces an `OrderedDict` or an `argparse.Namespace`, and holds its items or its attributes."""

        def __init__(self) -> None:  # takes no argument, so that a pickle cannot copy a large dict repeatedly
            super().__init__()

        def __setstate__(self, attributes: dict[str, Any]) -> None:
            nonlocal attribute_count
            attribute_count += len(attributes)
            if attribute_count > MAX_ATTRIBUTES:
                raise ValueError(f"its objects have over {MAX_ATTRIBUTES:,} attributes")
            self.update({name: value for name, value in attributes.items() if name != "_metadata"})

    class IgnoredObject:
        def __setstate__(self, state: Any) -> None:
            pass

    return {
        "argparse.Namespace": AttributeDict,
        "collections.OrderedDict": AttributeDict,
        "torch._utils._rebuild_tensor_v2": lambda *arguments: _rebuild_tensor(*arguments[:4]),
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        **{f"torch.{name}Storage": name for name in _STORAGE_DTYPES},
        # Training statistics are often NumPy scalars, whose values are not needed.
        "numpy.core.multiarray.scalar": lambda *_: None,
        "numpy._core.multiarray.scalar": lambda *_: None,
        "numpy.dtype": lambda *_: IgnoredObject(),
        "_codecs.encode": lambda *_: None,
    }
