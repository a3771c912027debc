"""A run's settings: presets, config files and command-line overrides, validated before the run starts."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from ml_collections import ConfigDict

from ..backbones.configs import TEXT_CONFIG_TYPES, VISION_CONFIG_TYPES
from ..config.overrides import apply_overrides
from ..config.sections import TrainSection, list_assigned_keys, make_tracked_section
from ..config.settings import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ProperFraction,
    Settings,
    parse_settings,
)
from ..data.augmentation import AugmentationConfig
from ..errors import UserError
from ..models.base import ModelConfig
from ..models.polyformer.config import PolyFormerConfig
from ..models.registry import AnyModelConfig
from .config_checks import (
    check_model_config_types,
    check_settings_are_active,
    read_checked_config,
    resolve_length_overrides,
    select_checked_file_keys,
)

MISSING_INIT_FROM_MESSAGE = "train.init_from is empty, but this config fine-tunes: set --config.train.init_from=MODEL"
Dtype = Literal["auto", "float32", "bfloat16"]
ProtocolName = Literal["native", "polyformer"]


@dataclasses.dataclass(frozen=True)
class DataConfig(Settings):
    """The datasets of a run."""

    train: str = ""  # the training datasets, as DIRECTORY:SPLIT; separate several with commas
    eval: str = ""  # the evaluation datasets, in the same form; the first one selects the best model
    # The processes that prepare batches; 0 uses a thread, and -1 selects the number by the cores, devices and memory.
    workers: Annotated[int, pydantic.Field(ge=-1)] = -1
    augmentation: AugmentationConfig = AugmentationConfig()  # the random changes to training images; none by default
    # Whether the outputs of frozen backbones are stored on disk. "auto" stores them if that saves time and they fit.
    feature_cache: Literal["auto", "always", "never"] = "auto"


@dataclasses.dataclass(frozen=True)
class TrainConfig(Settings):
    """The length of a run, its batches, its initial weights, and the intervals of its periodic actions."""

    steps: NonNegativeInt = 0  # the number of updates; 0 derives it from `epochs`
    epochs: PositiveFloat = 1.0  # passes over the training expressions; an override replaces a preset's `steps`
    min_steps: NonNegativeInt = 0  # the lower bound on the number of steps that is derived from `epochs`
    batch_size: PositiveInt = 16  # expressions per update, over all devices and micro-batches
    expressions_per_image: PositiveInt = 1  # expressions that share one pass of the vision backbone
    micro_batches: NonNegativeInt = 1  # gradient accumulation steps; 0 gives each device one image per micro-batch
    remat: bool = False  # whether to recompute activations in the backward pass, which saves memory
    dtype: Dtype = "auto"  # the compute type; "auto" selects it for the device
    frozen: tuple[str, ...] = ()  # the dotted names of the modules that are not trained, such as "text.layer0"
    loss: str = ""  # the name of a loss from `refseg_jax.register_model`; "" is the model's own
    init_from: str = ""  # the model whose weights the run starts from
    keep: tuple[str, ...] = ()  # keys under `model` that `init_from` must not replace; overridden keys are added
    requires_init: bool = False  # whether an empty `init_from` is an error, as in a fine-tuning stage
    log_every: PositiveInt = 50  # steps between log entries
    eval_every: NonNegativeInt = 1000  # steps between validations; 0 validates only at the end
    eval_at_start: bool = False  # whether to validate before the first step
    early_stopping: NonNegativeInt = 0  # validations in a row without a better model that end the run; 0 disables it
    checkpoint_every: NonNegativeInt = 1000  # steps between checkpoints; 0 saves only at validations and at the end
    checkpoints_kept: PositiveInt = 2  # the number of latest checkpoints to keep, in addition to the best one
    profile: tuple[PositiveInt, ...] = ()  # the first and the last step to trace, for TensorBoard

    def __post_init__(self) -> None:
        if self.batch_size % (self.expressions_per_image * max(self.micro_batches, 1)):
            raise UserError(
                f"batch_size ({self.batch_size}) must be a multiple of expressions_per_image "
                f"({self.expressions_per_image}) times micro_batches ({self.micro_batches})"
            )
        if self.profile and (len(self.profile) != 2 or self.profile[0] > self.profile[1]):
            raise UserError(f"profile must be a first and a last step, such as 20,25, got {self.profile}")

    @property
    def images_per_step(self) -> int:
        """The number of images in one update, over all devices and micro-batches."""
        return self.batch_size // self.expressions_per_image

    def check_batch_size(self, device_count: int) -> None:
        """Raise `UserError` unless each micro-batch's images divide evenly among `device_count` devices."""
        divisor = self.expressions_per_image * max(self.micro_batches, 1) * device_count
        if self.batch_size % divisor:
            valid_size = max(self.batch_size // divisor, 1) * divisor
            raise UserError(
                f"train.batch_size: {self.batch_size} expressions cannot be divided among {device_count} devices; "
                f"use a multiple of {divisor}, such as {valid_size} or {valid_size + divisor}"
            )

    def count_micro_batches(self, device_count: int) -> int:
        """Return the number of micro-batches per step on `device_count` devices, after checking the batch size."""
        self.check_batch_size(device_count)
        return self.micro_batches or self.images_per_step // device_count


@dataclasses.dataclass(frozen=True)
class MeshConfig(Settings):
    """How the training state is distributed over the devices."""

    # The number of devices across which the weights and the optimizer state are sharded. 1 is data-parallel; 0 is all.
    fsdp: NonNegativeInt = 1


@dataclasses.dataclass(frozen=True)
class OptimizerConfig(Settings):
    """The optimizer and its learning rate schedule."""

    name: Literal["adamw", "muon"] = "adamw"  # "muon" uses Muon for the weight matrices and AdamW for the rest
    learning_rate: PositiveFloat = 1e-4  # the peak of the schedule
    backbone_factor: NonNegativeFloat = 1.0  # multiplies the learning rate of the vision and text backbones
    muon_factor: PositiveFloat = 3.0  # multiplies the learning rate of the parameters that Muon updates
    warmup: ProperFraction = 0.06  # the fraction of the steps in which the learning rate rises linearly
    hold: Fraction = 0.0  # the fraction of the steps after which a linear decay to zero begins; 1 disables the decay
    drops: tuple[Fraction, ...] = ()  # the fractions of the steps at which the learning rate is divided by 10
    betas: tuple[ProperFraction, ProperFraction] = (0.9, 0.999)  # the decay rates of Adam's two moments
    epsilon: PositiveFloat = 1e-8  # added to Adam's denominator
    weight_decay: NonNegativeFloat = 0.01  # decoupled weight decay, as in AdamW
    clip_norm: PositiveFloat = 1.0  # the maximum global norm of the gradient


@dataclasses.dataclass(frozen=True)
class EvalConfig(Settings):
    """How `data.eval` is evaluated."""

    protocol: ProtocolName = "native"  # the protocol of every evaluation
    also: tuple[ProtocolName, ...] = ()  # additional protocols for the final evaluation
    dtype: Dtype = "auto"  # the compute type; "auto" selects it for the device
    batch_size: NonNegativeInt = 0  # expressions per batch; 0 selects it for the device
    cache_features: bool = False  # whether cascade stores its frozen networks' float32 outputs for later evaluations


@dataclasses.dataclass(frozen=True)
class RunConfig(Settings):
    """All settings of a run."""

    model: AnyModelConfig  # the architecture and its training recipe
    # The random seed for initialization, sampling, augmentation and dropout.
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**63)] = 0
    data: DataConfig = DataConfig()  # the datasets
    train: TrainConfig = TrainConfig()  # the training loop
    mesh: MeshConfig = MeshConfig()  # the sharding over devices
    optimizer: OptimizerConfig = OptimizerConfig()  # the optimizer and its schedule
    eval: EvalConfig = EvalConfig()  # validation and evaluation

    def __post_init__(self) -> None:
        check_model_config_types(self.model)

    @property
    def frozen_modules(self) -> tuple[str, ...]:
        """The dotted names of the modules that `train.frozen` or the model's recipe excludes from training."""
        return self.train.frozen + self.model.frozen_modules


def base_config(model: ModelConfig) -> ConfigDict:
    """Return the default settings for training `model`, for a config file to modify. Unknown keys are rejected."""
    values = dataclasses.asdict(RunConfig(model))  # type: ignore[arg-type]
    config = make_tracked_section(values)
    config.train = TrainSection(values["train"])
    return config.lock()


def load_config(name: str | None, overrides: Mapping[str, str] | None = None) -> RunConfig:
    """Load and validate a run's config. A setting of the user's that has no effect is rejected.

    Args:
        name: A preset's name, or the path of a Python file that defines `get_config`. None gives the defaults.
        overrides: Values as command-line text by dotted key, such as {"train.steps": "500"}.
    """
    overrides = overrides or {}
    config, file_keys = read_run_config(name, overrides, source=overrides.get("train.init_from", ""))
    check_settings_are_active(config, [*overrides, *select_checked_file_keys(file_keys, overrides)])
    return config


def read_run_config(name: str | None, overrides: Mapping[str, str], *, source: str) -> tuple[RunConfig, list[str]]:
    """Return the validated config, and the dotted keys that the config file itself assigns.

    `name` and `overrides` are as in `load_config`. `source` is the model whose config a `get_config(source)` receives.
    """
    get_source = functools.partial(_read_source_config, source)
    sections = read_checked_config(name, get_source, overrides) if name else base_config(PolyFormerConfig())
    file_keys = list_assigned_keys(sections, Path(name)) if name else []
    return parse_run_config(sections.to_dict(), overrides), file_keys


def parse_run_config(values: dict[str, Any], overrides: Mapping[str, str]) -> RunConfig:
    """Return the validated config of the nested `values`, after writing `overrides` into them."""
    overrides = resolve_length_overrides(overrides, values.get("train", {}))
    _switch_backbone(values, "vision", overrides.get("model.vision.name"), VISION_CONFIG_TYPES)
    _switch_backbone(values, "text", overrides.get("model.text.name"), TEXT_CONFIG_TYPES)
    apply_overrides(values, overrides)
    if values.get("train", {}).get("init_from"):
        model_keys = [key.removeprefix("model.") for key in overrides if key.startswith("model.")]
        values["train"]["keep"] = sorted({*values["train"].get("keep", ()), *model_keys})
    return parse_settings(RunConfig, values, "config")


def _read_source_config(init_from: str, is_required: bool) -> ModelConfig | None:
    """Return the config of the model that training starts from, or None if there is none."""
    if init_from:
        from ..models.bundle import read_model  # imports JAX

        return read_model(init_from, weights=False).config
    if is_required:
        raise UserError(MISSING_INIT_FROM_MESSAGE)
    return None


def _switch_backbone(values: dict[str, Any], key: str, name: str | None, config_types: Mapping[str, type]) -> None:
    """Replace the backbone `key` in `values` with the defaults of the backbone `name`, if that is another one."""
    backbone = values.get("model", {}).get(key)
    if name is None or backbone is None or name == backbone.get("name"):
        return
    if name not in config_types:
        raise UserError(f"--config.model.{key}.name must be one of {', '.join(config_types)}, got {name!r}")
    values["model"][key] = dataclasses.asdict(config_types[name]())
