"""A run's datasets, with the held-out images excluded from training."""

import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from ..data import leakage
from ..data.augmentation import AugmentationConfig
from ..data.canvases import compute_canvas_indices, has_several_canvases
from ..data.dataset import Dataset
from ..data.loader import BatchLoader
from ..data.records import Example
from ..data.sampler import Sampler
from ..data.sources import open_datasets
from ..data.storage.stored_dataset import StoredDataset
from ..errors import UserError
from ..models.base import ModelConfig, fits_token_limit
from ..models.bundle import ModelBundle, read_model
from ..models.exported_model import ExportedModel
from ..models.registry import build_processor, build_training_processor, can_inherit_weights, load_external_tokenizer
from ..ops.backend import is_cpu_backend
from ..runtime.counts import format_count
from ..runtime.multihost import log_on_primary
from .backbone_caching import add_backbone_cache
from .config import RunConfig
from .run_directory import RunDirectory

# An expression of at most this many bytes is within every model's word limit.
SAFE_EXPRESSION_BYTES = 128


def warn_truncated_expressions(model: ModelBundle | ExportedModel, datasets: Sequence[Dataset]) -> None:
    """Print how many expressions of each of `datasets` are too long for `model`.

    A prediction rejects such an expression, but a single one should not stop a run.
    """
    processor = build_processor(model.config)
    tokenizer = model.tokenizer or load_external_tokenizer(model.config)
    available_tokens = processor.max_text_tokens - len(tokenizer.encode(processor.format_prompt("")))
    # No token is shorter than a byte, so only longer expressions need to be tokenized.
    max_safe_bytes = min(available_tokens, SAFE_EXPRESSION_BYTES)
    for dataset in datasets:
        truncated_ids = [
            example_id
            for example_id, expression in dataset.find_long_expressions(max_safe_bytes)
            if not fits_token_limit(processor, tokenizer, expression)
        ]
        if truncated_ids:
            log_on_primary(
                f"{dataset.name}: expressions that are too long for the model are truncated: "
                f"{len(truncated_ids):,}, such as {truncated_ids[0]}"
            )


class TrainingData:
    """The datasets of `data.train` and `data.eval`, and a sampler of the training images that are not held out."""

    def __init__(self, config: RunConfig, workdir: Path | None = None) -> None:
        """Open and check the datasets that `config` names. `workdir` is the directory of a run that may resume."""
        self._config, self._train_config, self._workdir = config, config.train, workdir
        self.train_datasets = open_datasets(config.data.train, "data.train")
        self.eval_datasets = open_datasets(config.data.eval, "data.eval")
        _check_train_datasets(self.train_datasets)
        if not config.model.backbones and config.data.augmentation != AugmentationConfig():
            raise UserError(
                f"data.augmentation does not apply to {config.model.name}, which trains on cached features of the "
                "original images: remove it"
            )

        trainable_masks = leakage.find_trainable_records(self.train_datasets, self.eval_datasets, log_on_primary)
        for dataset, is_trainable in zip(self.train_datasets, trainable_masks, strict=True):
            excluded_count = (~is_trainable).sum()
            if excluded_count:
                log_on_primary(
                    f"{dataset.name}: excluding {format_count(excluded_count, 'image')} "
                    "of a validation, test or evaluated split"
                )
        if not any(is_trainable.any() for is_trainable in trainable_masks):
            raise UserError("data.train: every image is in a validation, test or evaluated split too")
        self.sampler = _make_sampler(config, workdir, self.train_datasets, trainable_masks)
        self.image_hashes = leakage.collect_image_hashes(self.train_datasets, trainable_masks)
        epoch_steps = math.ceil(config.train.epochs * self.steps_per_epoch)
        if not config.train.steps and epoch_steps < config.train.min_steps:
            log_on_primary(
                f"train.min_steps={config.train.min_steps} sets the length of the run, "
                f"because train.epochs={config.train.epochs:g} gives only {epoch_steps:,} steps"
            )

    @property
    def steps_per_epoch(self) -> float:
        """The number of steps in which each training expression is sampled once."""
        return self.sampler.groups_per_epoch / self._train_config.images_per_step

    @property
    def total_steps(self) -> int:
        """The run's last step: `train.steps`, or else the number that `train.epochs` and `train.min_steps` require."""
        config = self._train_config
        return config.steps or max(config.min_steps, math.ceil(config.epochs * self.steps_per_epoch))

    def compute_index_hashes(self) -> dict[str, str]:
        """Return hashes of which examples are trained on, and of the index tables that describe their content."""
        content_hash = hashlib.sha256()
        for dataset in self.train_datasets:
            content_hash.update(dataset.table.data if isinstance(dataset, StoredDataset) else dataset.name.encode())
        return {"training_set": self.sampler.fingerprint, "training_content": content_hash.hexdigest()[:16]}

    def make_loader(
        self, model: ModelBundle, micro_batch_count: int, local_image_indices: list[int], resume_step: int = 0
    ) -> BatchLoader:
        """Return the loader of `model`'s batches. It reads the `local_image_indices` of each micro-batch.

        The frozen backbones' outputs are cached only if there are steps after `resume_step`.
        """
        image_count = sum(len(self.sampler.get_record_indices(index)) for index in range(len(self.train_datasets)))
        get_params = functools.cache(lambda: model.params or read_model(str(self._workdir)).params)  # when resuming
        processor = build_training_processor(model.config, self._read_examples(), image_count, get_params)
        sampler = self.sampler
        if has_several_canvases(processor):
            canvas_indices = compute_canvas_indices(processor, self.train_datasets)
            sampler = sampler.split_into_buckets(canvas_indices, self._train_config.images_per_step)
        loader = BatchLoader(
            self.train_datasets,
            sampler,
            processor,
            model.tokenizer,
            self._train_config.images_per_step,
            micro_batch_count,
            local_image_indices,
            accelerator_count=0 if is_cpu_backend() else jax.local_device_count(),
            augmentation=self._config.data.augmentation,
        )
        if resume_step >= self.total_steps:
            return loader
        return add_backbone_cache(loader, model.config, get_params, self._config, self.total_steps)

    def _read_examples(self) -> Iterator[list[Example]]:
        """Yield each training image's examples. Hosts start at different images, so they fill a cache in parallel."""
        for dataset_index, dataset in enumerate(self.train_datasets):
            record_indices = self.sampler.get_record_indices(dataset_index)
            offset = len(record_indices) * jax.process_index() // jax.process_count()
            for record_index in np.roll(record_indices, -offset).tolist():
                expression_indices = self.sampler.get_expression_indices(dataset_index, record_index)
                yield dataset.read_examples(record_index, expression_indices.tolist())


def _make_sampler(
    config: RunConfig, workdir: Path | None, datasets: Sequence[Dataset], record_masks: Sequence[np.ndarray]
) -> Sampler:
    """Return the run's sampler. It omits the expressions without a target, unless the model can learn from them."""
    absent_count = sum(
        np.count_nonzero(mask.repeat(np.diff(dataset.record_offsets)) & (dataset.target_counts == 0))
        for dataset, mask in zip(datasets, record_masks, strict=True)
    )
    requires_target = bool(absent_count) and not _read_model_config(config, workdir).learns_absence
    group_size = config.train.expressions_per_image
    sampler = Sampler(datasets, record_masks, group_size, config.seed, requires_target=requires_target)
    if not sampler.expression_count:
        raise UserError("data.train has no expression with a target outside the validation, test and evaluated splits")
    if requires_target:
        log_on_primary(
            f"data.train: excluding {format_count(int(absent_count), 'expression')} without a target, "
            "because the model has no presence output"
        )
    return sampler


def _read_model_config(config: RunConfig, workdir: Path | None) -> ModelConfig:
    """Return the run's model config with the settings that it inherits from `train.init_from`."""
    if workdir is not None and RunDirectory.has_exported_model(workdir):
        return read_model(workdir, weights=False).config
    if not config.train.init_from:
        return config.model
    source_config = read_model(config.train.init_from, weights=False).config
    if not can_inherit_weights(config.model, source_config):  # `initialize_model` reports the mismatch
        return config.model
    return config.model.inherit_from(source_config, config.train.keep)  # type: ignore[arg-type]


def _check_train_datasets(datasets: Sequence[Dataset]) -> None:
    if not datasets:
        raise UserError("data.train is empty: set --config.data.train=DIRECTORY:SPLIT")
    for dataset in datasets:
        if dataset.is_video:
            raise UserError(f"data.train: {dataset.name} has frames without their object, and is for evaluation only")
