"""The trained models that can be loaded by name. This module does not import JAX."""

from pathlib import Path
from typing import NamedTuple

from ..io.downloads import PINNED_REPOSITORIES
from .cascade.config import CascadeConfig
from .model_card import ModelCard


class RegisteredModel(NamedTuple):
    """A model directory inside the package, or an official checkpoint on Google Drive."""

    accuracy: str
    accuracy_source: str
    directory: Path | None = None
    drive_file_id: str | None = None
    download_size: int | None = None  # in bytes; None if it has not been measured
    license: str = "Apache-2.0"

    def make_card(self, name: str) -> ModelCard:
        """Return the card of this model, which is registered as `name`."""
        return ModelCard(name, self.license, origin_accuracy=f"{self.accuracy} (source: {self.accuracy_source})")


def _describe_official_checkpoint(drive_file_id: str, accuracy: str) -> RegisteredModel:
    return RegisteredModel(accuracy, "its authors; download untested", drive_file_id=drive_file_id)


DEFAULT_MODEL = "cascade-base"
# The file ids and the accuracies on each dataset's val split are from the README of amazon-science/polygon-transformer.
_OFFICIAL_CHECKPOINTS = {
    "polyformer-b-refcoco": ("1K0y-WBO6cL7gBzNnJaHAeNu3pgq4DbJ9", "RefCOCO: mIoU 0.76, box P@0.5 0.90"),
    "polyformer-b-refcoco+": ("12_ylFhsbqGySxDqgeEByn8nKoJtT2n2w", "RefCOCO+: mIoU 0.71, box P@0.5 0.84"),
    "polyformer-b-refcocog": ("1am7SKADCJgdOoXcd6z5JNEB3dHlabraA", "RefCOCOg: mIoU 0.69, box P@0.5 0.84"),
    "polyformer-b-pretrain": ("1sAzfChYDdHdaeatB2K14lrJjG4uiXAol", "none published; predicts boxes only"),
    "polyformer-l-refcoco": ("15P6m5RI6HAQE2QXQXMAjw_oBsaPii7b3", "RefCOCO: mIoU 0.77, box P@0.5 0.90"),
    "polyformer-l-refcoco+": ("1lUCv7dUPctEz4vEpPr7aI8A8ZmfYCB8y", "RefCOCO+: mIoU 0.72, box P@0.5 0.85"),
    "polyformer-l-refcocog": ("1upjK4YmtQT9b6qcA3yj3DXKnOuI52Pxv", "RefCOCOg: mIoU 0.71, box P@0.5 0.86"),
    "polyformer-l-pretrain": ("1knRxgM1lmEkuZZ-cOm_fmwKP1H0bJGU9", "none published; predicts boxes only"),
}
REGISTERED_MODELS = {
    DEFAULT_MODEL: RegisteredModel(
        "RefCOCO: mIoU 0.68, box P@0.5 0.87",
        "measured on subsets; docs/benchmarks.md",
        directory=Path(__file__).parent / "cascade" / "cascade_base",
        download_size=sum(PINNED_REPOSITORIES[name].size for name in CascadeConfig().frozen_networks),
    ),
    **{name: _describe_official_checkpoint(*entry) for name, entry in _OFFICIAL_CHECKPOINTS.items()},
}
