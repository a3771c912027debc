"""The optimizer, its learning rate schedule, and the split into trained and frozen parameters."""

import fnmatch
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util

from ..errors import UserError
from ..models.base import ModelConfig
from .config import OptimizerConfig

FlatParameters = dict[str, Any]  # parameters by dotted name

MAX_HEAD_WIDTH = 4  # a kernel with an axis this short is a head for coordinates or logits, which Muon skips


def is_in_modules(parameter_name: str, module_names: Sequence[str]) -> bool:
    """Return whether the dotted `parameter_name` is one of the dotted `module_names`, or lies below one."""
    return any(f"{parameter_name}.".startswith(f"{module_name}.") for module_name in module_names)


def split_frozen(
    params: Any, modules: Sequence[str], patterns: Sequence[str] = ()
) -> tuple[FlatParameters, FlatParameters]:
    """Split a parameter tree into its trained and its frozen parameters.

    Args:
        params: A nested tree of arrays or shapes.
        modules: The dotted names of the submodules to freeze, each of which must exist.
        patterns: Glob patterns of the dotted names of further parameters to freeze.
    """
    flat_params = traverse_util.flatten_dict(params, sep=".")
    for module in modules:
        if not any(is_in_modules(name, [module]) for name in flat_params):
            raise UserError(
                f"train.frozen: the model has no module {module!r}; its top-level modules are {', '.join(params)}"
            )
    trained, frozen = {}, {}
    for name, value in flat_params.items():
        if is_in_modules(name, modules) or any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            frozen[name] = value
        else:
            trained[name] = value
    if not trained:
        raise UserError("train.frozen leaves nothing to train")
    return trained, frozen


def list_frozen_backbones(config: ModelConfig, trained: FlatParameters) -> list[str]:
    """Return the names of the backbones of `config` that have none of the `trained` parameters."""
    return [backbone for backbone in config.backbones if not any(is_in_modules(name, [backbone]) for name in trained)]


def merge_parameters(trained: FlatParameters, frozen: FlatParameters) -> Any:
    """Return the nested parameter tree that `split_frozen` split into `trained` and `frozen`."""
    return traverse_util.unflatten_dict(trained | frozen, sep=".")


def make_schedule(config: OptimizerConfig, total_steps: int) -> optax.Schedule:
    """Return the learning rate as a function of the update's index, from 0 to `total_steps` - 1."""
    warmup_steps = config.warmup * total_steps
    decay_steps = total_steps - max(config.hold * total_steps, warmup_steps)

    def get_learning_rate(index: Any) -> jax.Array:
        warmup_factor = (index + 1) / max(warmup_steps, 1)
        decay_factor = (total_steps - index) / max(decay_steps, 1)
        drop_count = sum(index >= round(fraction * total_steps) for fraction in config.drops)
        return config.learning_rate * jnp.minimum(warmup_factor, decay_factor).clip(0, 1) * 0.1**drop_count

    return get_learning_rate


def make_optimizer(config: OptimizerConfig, total_steps: int, backbones: Sequence[str]) -> optax.GradientTransformation:
    """Return AdamW or Muon for `FlatParameters`, with gradient clipping and the learning rate schedule.

    Args:
        config: The optimizer's settings.
        total_steps: The length of the schedule.
        backbones: The names of the modules whose learning rate is multiplied by `config.backbone_factor`.
    """

    def make_backbone_mask(params: FlatParameters) -> dict[str, bool]:
        return {name: is_in_modules(name, backbones) for name in params}

    preconditioner = optax.scale_by_adam(*config.betas, config.epsilon)
    if config.name == "muon":
        preconditioner = optax.partition({True: _make_muon(config), False: preconditioner}, _make_muon_mask)
    return optax.chain(
        optax.stateless(lambda gradients, _: _clip_by_global_norm(gradients, config.clip_norm)),
        preconditioner,
        optax.add_decayed_weights(config.weight_decay),
        optax.scale_by_learning_rate(make_schedule(config, total_steps)),
        optax.masked(optax.scale(config.backbone_factor), make_backbone_mask),
    )


def _make_muon(config: OptimizerConfig) -> optax.GradientTransformation:
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=0)
    muon = optax.contrib.scale_by_muon(weight_dimension_numbers=lambda params: jax.tree.map(lambda _: axes, params))
    return optax.chain(muon, optax.scale(config.muon_factor))


def _make_muon_mask(params: FlatParameters) -> dict[str, bool]:
    """Select the kernels of linear layers, except for those that output a few coordinates or logits."""
    return {
        name: name.endswith("kernel") and array.ndim == 2 and min(array.shape) > MAX_HEAD_WIDTH
        for name, array in params.items()
    }


def _clip_by_global_norm(gradients: Any, max_norm: float) -> Any:
    """Multiply by one factor. Optax's version divides each element, which makes the compiler copy all gradients."""
    return optax.tree.scale(max_norm / jnp.maximum(optax.tree.norm(gradients), max_norm), gradients)
