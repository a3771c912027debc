"""The arrays that change during training, and their shardings."""

from typing import Any, NamedTuple

import jax
import optax

from ..models.base import ModelConfig
from ..models.modules import TrainableModule, trace_parameter_shapes
from ..runtime.sharding import (
    AnyMesh,
    get_state_shardings,
    make_abstract_tree,
)
from .config import RunConfig
from .optimizer import FlatParameters, split_frozen


class TrainState(NamedTuple):
    """The arrays that a checkpoint stores, under these field names."""

    trained: FlatParameters  # the parameters that the optimizer updates
    # Excluded from the gradient and the optimizer, so they stay bit-identical and need no backward pass.
    frozen: FlatParameters
    optimizer: Any  # the Optax state


def make_abstract_state(
    config: RunConfig,
    model_config: ModelConfig,
    module: TrainableModule,
    optimizer: optax.GradientTransformation,
    mesh: AnyMesh,
) -> TrainState:
    """Return the state for training `module` on `mesh`, as `ShapeDtypeStruct`s with shardings. Nothing is allocated.

    `model_config` is the resolved config of `module`, which may differ from `config.model`.
    """
    parameter_shapes = trace_parameter_shapes(module)
    trained, frozen = split_frozen(parameter_shapes, config.frozen_modules, model_config.constant_parameters)
    state = TrainState(trained, frozen, jax.eval_shape(optimizer.init, trained))
    return make_abstract_tree(state, get_state_shardings(state, mesh))
