"""Open-vocabulary detectors, which locate the phrases of a caption. PCAN trains against their boxes as priors."""

import os
from pathlib import Path

from ...io import files, hub
from ...models.glip import convert as glip_convert
from ...models.pretrained import resolve_source
from .base import Detector


def load_detector(source: str | os.PathLike, dtype: str = "float32", **head_counts: int) -> Detector:
    """Load an open-vocabulary detector, and download it first if it is not cached.

    GLIP-T and OWL-ViT run in JAX. Other detectors need PyTorch.

    Args:
        source: "GLIPModel/GLIP" or the path of a GLIP `.pth` checkpoint; or the Hub id or the directory of a Hugging
            Face zero-shot detector, such as "google/owlvit-base-patch32".
        dtype: "float32", or "bfloat16" for a detector that runs in JAX.
        **head_counts: `text_heads` and `fusion_heads`, which are needed only for a GLIP checkpoint whose sizes differ
            from the official one's.

    Raises:
        UserError: If `source` is not a supported detector.
    """
    path, name = Path(source).expanduser(), os.fspath(source)
    repository, file_name = glip_convert.REPOSITORY, glip_convert.FILE
    if not path.exists() and name in (repository, file_name, f"{repository}/{file_name}"):
        path = hub.fetch_file(repository, file_name)
    if path.is_file():
        from .glip import GlipDetector

        config, params = glip_convert.read_official_checkpoint(path, **head_counts)
        return GlipDetector(path.name, config, params, hub.load_official_tokenizer(path), dtype)
    if path.is_dir():
        name = str(path)
    if _is_owlvit(name):
        from .owlvit import OwlVitDetector

        return OwlVitDetector(name, dtype)

    from .hugging_face import HuggingFaceDetector

    return HuggingFaceDetector(name, dtype)


def _is_owlvit(name: str) -> bool:
    """Return whether `name` is an OWL-ViT with the files that the JAX port reads. An unknown name is a `UserError`."""
    source = resolve_source(name)
    config = files.read_json(hub.fetch_file(source, "config.json"))
    is_owlvit = isinstance(config, dict) and config.get("model_type") == "owlvit"
    return is_owlvit and all(hub.find_file(source, file_name) for file_name in ("model.safetensors", "vocab.json"))
