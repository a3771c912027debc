"""Referring image segmentation: an image and a phrase go in; a box, polygons and a mask come out."""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .data.dataset import Dataset
    from .data.loader import Batch
    from .data.records import Example
    from .data.sources import open_dataset
    from .errors import UserError
    from .export.writer import export_model
    from .inference.detectors import load_detector
    from .inference.detectors.base import Detector
    from .inference.loading import load
    from .inference.predictor import Predictor
    from .inference.result import Result
    from .models.flax_model import FlaxModel, load_flax_model
    from .models.glip.processor import Detections
    from .models.registration import register_model
    from .structures.prediction import Candidates, Instance
    from .training.api import evaluate, train
    from .training.config import RunConfig, base_config

__version__ = "0.2.0"
__all__ = [
    "Batch",
    "Candidates",
    "Dataset",
    "Detections",
    "Detector",
    "Example",
    "FlaxModel",
    "Instance",
    "Predictor",
    "Result",
    "RunConfig",
    "UserError",
    "base_config",
    "evaluate",
    "export_model",
    "load",
    "load_detector",
    "load_flax_model",
    "open_dataset",
    "register_model",
    "train",
]


class _SiblingPackageFinder:
    """Finds `configs/` and `data_prep/` in a clone, where they lie beside the package that setup.py puts them in."""

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        if fullname not in (f"{__name__}.configs", f"{__name__}.data_prep"):
            return None
        return PathFinder.find_spec(fullname, [str(Path(__file__).parents[1])])


if not Path(__file__).with_name("configs").is_dir():
    sys.meta_path.append(_SiblingPackageFinder())

# Loaded on first use, so that `--help` and data workers do not import JAX, which is slow.
_PUBLIC_NAME_MODULES = {
    "Batch": ".data.loader",
    "Candidates": ".structures.prediction",
    "Dataset": ".data.dataset",
    "Detections": ".models.glip.processor",
    "Detector": ".inference.detectors.base",
    "Example": ".data.records",
    "FlaxModel": ".models.flax_model",
    "Instance": ".structures.prediction",
    "Predictor": ".inference.predictor",
    "Result": ".inference.result",
    "RunConfig": ".training.config",
    "UserError": ".errors",
    "base_config": ".training.config",
    "evaluate": ".training.api",
    "export_model": ".export.writer",
    "load": ".inference.loading",
    "load_detector": ".inference.detectors",
    "load_flax_model": ".models.flax_model",
    "open_dataset": ".data.sources",
    "register_model": ".models.registration",
    "train": ".training.api",
}

if not TYPE_CHECKING:  # a type checker would accept every misspelled name of a module that has `__getattr__`

    def __getattr__(name: str) -> object:
        if name not in _PUBLIC_NAME_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_PUBLIC_NAME_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
