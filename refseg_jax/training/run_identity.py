"""Decides whether two runs are the same. A setting that names data or weights is compared by their content."""

import contextlib
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..config.overrides import flatten_settings
from ..data.dataset import Dataset
from ..data.sources import open_datasets
from ..data.storage.stored_dataset import StoredDataset
from ..errors import UserError
from ..models.bundle import read_model
from ..models.custom_code import BACKBONE_KEY, LOSS_KEY, MODEL_KEY, fingerprint_custom_code
from .config import RunConfig
from .config_checks import find_inactive_settings

# Prefixes of the settings that may change when a run resumes, because the completed steps do not depend on them.
MUTABLE_SETTING_PREFIXES = (
    *("data.workers", "data.feature_cache", "data.eval", "eval.", "mesh."),
    *("train.steps", "train.epochs", "train.min_steps", "train.remat", "train.micro_batches"),
    *("train.log_every", "train.eval_", "train.early_stopping", "train.checkpoint", "train.profile"),
)
# The values that a run has for these settings if its manifest lacks them.
IMPLIED_SETTINGS = {
    "data.augmentation.flip_probability": 0.0,
    "data.augmentation.min_scale": 1.0,
    "data.augmentation.max_scale": 1.0,
    "data.augmentation.color_jitter": 0.0,
    "model.adapter_width": 0,
    "model.keep_aspect_ratio": True,
    "model.max_instances": 1,
    "model.presence_head": False,
    "model.proposals.layers": 0,
    "model.recipe.even_spacing": False,
    "model.recipe.point_noise": 0.0,
    "train.loss": "",
}
PRIORS_KEY = "priors"  # the fingerprint of the prior boxes of `data.train`
NETWORK_KEYS = ("vision.pretrained", "text.pretrained", "detector", "region_encoder")  # under `model`
NETWORK_FILENAMES = ("config.json", "model.safetensors", "pytorch_model.bin", "tokenizer.json", "vocab.txt")


def fingerprint_datasets(datasets: Sequence[Dataset]) -> str:
    """Return a hash of the images and labels of `datasets`, in order."""
    return _combine_fingerprints(dataset.compute_fingerprint() for dataset in datasets)


def fingerprint_inputs(config: RunConfig, train_datasets: Sequence[Dataset], *, is_resumed: bool) -> dict[str, str]:
    """Return the hash of each input of a run, by the dotted key of the setting that names it.

    Args:
        config: The run's settings.
        train_datasets: The datasets of `data.train`.
        is_resumed: Whether the run has a model of its own, so that `train.init_from` may have been deleted.
    """
    fingerprints = {"data.train": fingerprint_datasets(train_datasets)}
    contrast = getattr(config.model.recipe, "contrast", None)
    if contrast and contrast.groups and contrast.priors == "stored":
        prior_fingerprints = (str(dataset.compute_prior_fingerprint()) for dataset in train_datasets)
        fingerprints[PRIORS_KEY] = _combine_fingerprints(prior_fingerprints)
    if config.train.init_from:
        with contextlib.suppress(UserError) if is_resumed else contextlib.nullcontext():
            fingerprints["train.init_from"] = read_model(config.train.init_from).compute_fingerprint()
    for key, directory in _find_local_networks(config).items():
        paths = filter(Path.is_file, (directory / name for name in NETWORK_FILENAMES))
        fingerprints[key] = _combine_fingerprints(map(_hash_file, paths))
    return fingerprints | fingerprint_custom_code(config.model, config.train.loss)


def list_differences(stored_manifest: dict[str, Any], manifest: dict[str, Any], config: RunConfig) -> list[str]:
    """Describe each difference that prevents the run of `stored_manifest` from resuming with `config`.

    `manifest` is that of `config`. A setting or a fingerprint that only one of the manifests has is not compared,
    except for `IMPLIED_SETTINGS`.
    """
    stored, current = IMPLIED_SETTINGS | flatten_settings(stored_manifest), flatten_settings(manifest)
    stored_fingerprints = stored_manifest.get("fingerprints") or _recover_fingerprints(stored, manifest)
    fingerprints = manifest.get("fingerprints", {})
    content_keys = stored_fingerprints.keys() & fingerprints.keys()
    changed_inputs = {key for key in content_keys if stored_fingerprints[key] != fingerprints[key]}
    # The tables are a weaker description of the examples than the fingerprint of `data.train`.
    example_keys = ["training_set"] if "fingerprints" in stored_manifest else ["training_set", "training_content"]
    ignored_prefixes = (*MUTABLE_SETTING_PREFIXES, *find_inactive_settings(config), "fingerprints.", "training_")

    changed_keys = [key for key, value in current.items() if stored.get(key, value) != value]
    differences = [
        f"with {key}={stored[key]!r}, not {current[key]!r}"
        for key in changed_keys
        if key not in content_keys and not key.startswith(ignored_prefixes)
    ]
    if "data.train" in changed_inputs or any(key in changed_keys for key in example_keys):
        differences.append(
            "that trained on other examples (the images or labels of data.train changed, or data.eval holds out others)"
        )
    elif "fingerprints" not in stored_manifest and _is_prepared_after_run(stored, config):
        differences.append(
            "that began before data.train was prepared again, and has no fingerprint to compare its labels with "
            "(to continue from its weights, set train.init_from to this run and use a new --workdir)"
        )
    if PRIORS_KEY in changed_inputs:
        differences.append("that trained with other prior boxes than those of data.train")
    for key in sorted(changed_inputs - {"data.train", PRIORS_KEY}):
        if key in (LOSS_KEY, MODEL_KEY, BACKBONE_KEY):
            differences.append(f"that trained with other code than that of {key}={current[key]!r}")
        else:
            differences.append(f"that started from other weights than those of {key}={current[key]!r}")
    return differences


def _is_prepared_after_run(stored: dict[str, Any], config: RunConfig) -> bool:
    """Return whether a training dataset is newer than the run whose `stored` settings have no fingerprints.

    Only a release that records a run's fingerprints writes them to a dataset's manifest.
    """
    try:
        datasets = open_datasets(stored.get("data.train", config.data.train), "data.train")
    except UserError:  # the datasets were moved
        datasets = open_datasets(config.data.train, "data.train")
    return any(isinstance(dataset, StoredDataset) and "fingerprints" in dataset.manifest for dataset in datasets)


def _recover_fingerprints(stored: dict[str, Any], manifest: dict[str, Any]) -> dict[str, str]:
    """For `stored` settings without fingerprints, hash the inputs that they name differently than `manifest`."""
    fingerprints = {}
    train_names, init_from = stored.get("data.train"), stored.get("train.init_from")
    if train_names and train_names != manifest["data"]["train"]:
        try:
            fingerprints["data.train"] = fingerprint_datasets(open_datasets(train_names, "data.train"))
        except UserError:
            if "training_content" in stored:  # the datasets were moved, so only their tables can be compared
                fingerprints["data.train"] = manifest["fingerprints"]["data.train"]
    if init_from and init_from != manifest["train"]["init_from"]:
        with contextlib.suppress(UserError):
            fingerprints["train.init_from"] = read_model(init_from).compute_fingerprint()
    return fingerprints


def _find_local_networks(config: RunConfig) -> dict[str, Path]:
    """Return the directories of the pretrained networks that the run reads, by dotted key."""
    directories = {}
    for key in NETWORK_KEYS:
        source: Any = config.model
        for name in key.split("."):
            source = getattr(source, name, "")
        is_replaced = config.train.init_from and key.endswith(".pretrained")
        if source and not is_replaced and Path(source).expanduser().is_dir():
            directories[f"model.{key}"] = Path(source).expanduser()
    return directories


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _combine_fingerprints(fingerprints: Iterable[str]) -> str:
    return hashlib.sha256(",".join(fingerprints).encode()).hexdigest()[:16]
