"""The locations of the golden files, and the seeded weights that they were computed with."""

import collections
import io
import pickle
import sys
import types
import zipfile
import zlib
from pathlib import Path
from unittest import mock

import numpy as np

GOLDENS = Path(__file__).parents[1] / "goldens"
FORMAT_1 = Path(__file__).parents[1] / "format_1"  # files that release 0.1.0 wrote
SHARED = Path(__file__).parents[3] / "shared"


def make_seeded_tensors(manifest, seed=0):
    """Return the random weights of a golden. Each tensor's generator is seeded with its name and `seed`."""
    tensors = {}
    for entry in manifest["entries"]:
        if entry.get("kind") != "buffer":
            rng = np.random.RandomState((zlib.crc32(entry.get("alias_of", entry["name"]).encode()) + seed) % 2**32)
            values = entry["mean"] + entry["std"] * rng.standard_normal(entry["shape"])
            tensors[entry["name"]] = values.astype(np.float32)
    return tensors


def save_like_torch(path, content):
    """Write what `torch.save` would, without PyTorch. Float32 NumPy arrays become tensors."""
    torch, utils = types.ModuleType("torch"), types.ModuleType("torch._utils")
    torch.FloatStorage = type("FloatStorage", (), {"__module__": "torch"})
    utils._rebuild_tensor_v2 = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})
    Storage = collections.namedtuple("Storage", "key size")

    with zipfile.ZipFile(path, "w") as archive:

        class Pickler(pickle.Pickler):
            def persistent_id(self, x):
                return ("storage", torch.FloatStorage, x.key, "cpu", x.size) if isinstance(x, Storage) else None

            def reducer_override(self, x):
                if not isinstance(x, np.ndarray):
                    return NotImplemented
                x, key = np.asarray(x, np.float32, order="C"), str(len(archive.filelist))
                archive.writestr(f"archive/data/{key}", x.tobytes())
                strides = tuple(step // 4 for step in x.strides)
                return utils._rebuild_tensor_v2, (Storage(key, x.size), 0, x.shape, strides, False, {})

        pickled = io.BytesIO()
        with mock.patch.dict(sys.modules, {"torch": torch, "torch._utils": utils}):
            Pickler(pickled, protocol=2).dump(content)
        archive.writestr("archive/data.pkl", pickled.getvalue())
        archive.writestr("archive/version", "3\n")
    return path
