"""The training step: a pure function from a state and a batch to the next state and its metrics."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jax.sharding import PartitionSpec

from ..data.loader import Arrays, Batch
from ..models.backbone_module import accepts_backbone_outputs
from ..models.custom_code import get_loss_method
from ..models.modules import TrainableModule
from ..ops.compilation import jit_with_backend_options
from ..ops.data_parallel import average_over_devices
from ..ops.dropout_keys import make_dropout_key
from ..ops.flops import count_matmul_flops
from ..ops.precision import cast_kernels
from ..runtime.process import release_free_memory
from ..runtime.sharding import (
    MESH_AXIS_NAMES,
    AnyMesh,
    add_replica_axis,
    get_batch_sharding,
    get_replicated_sharding,
    get_state_shardings,
    make_abstract_tree,
    sum_over_shards,
)
from .optimizer import FlatParameters, list_frozen_backbones, merge_parameters
from .train_state import TrainState

OUT_OF_MEMORY_REMEDY = "raise train.micro_batches or mesh.fsdp, or set train.remat"


class TrainStep:
    """One optimizer update, with gradient accumulation over micro-batches.

    The gradients are compiled once per batch shape. The update is a separate function, so it is compiled only once.
    """

    def __init__(
        self,
        module: TrainableModule,
        optimizer: optax.GradientTransformation,
        dtype: jnp.dtype,
        mesh: AnyMesh,
        abstract_state: TrainState,
        platform: str,
        loss: str = "",
    ) -> None:
        """Define the step, without compiling it.

        Args:
            module: The Flax module, whose `loss` method returns means over the valid expressions.
            optimizer: Transforms the gradients of `TrainState.trained`.
            dtype: The type to which kernels are cast for the forward and backward pass.
            mesh: The devices.
            abstract_state: A state, or its shapes, from which the shardings are derived.
            platform: "cpu", "gpu" or "tpu", which selects the fast paths and the compiler options.
            loss: The name of a custom loss, or "" for the module's own.
        """
        self._module = module
        self._loss_method = get_loss_method(loss)
        # Frozen backbones run before the loss and without random keys, as they do for the feature cache.
        accepts_features = accepts_backbone_outputs(module, loss)
        self._frozen_backbones = (
            list_frozen_backbones(module.config, abstract_state.trained) if accepts_features else []
        )
        self._optimizer = optimizer
        self._dtype = dtype
        self._mesh = mesh
        self._compiled_by_shape: dict[tuple, tuple[Any, int]] = {}  # the compiled function and the step's FLOPs
        self.last_flop_count = 0  # the FLOPs of the most recent call

        state_shardings = get_state_shardings(abstract_state, mesh)
        # Each replica accumulates its own gradients, along a leading axis, so they are all-reduced only once a step.
        self._gradient_shardings = jax.tree.map(add_replica_axis, state_shardings.trained)

        def jit_function(function: Any, shardings: Any, donate_argnums: tuple[int, ...]) -> Any:
            """`function` returns a tree with `shardings`, and the metrics."""
            out_shardings = (shardings, get_replicated_sharding(mesh))
            return jit_with_backend_options(
                function, platform, out_shardings=out_shardings, donate_argnums=donate_argnums
            )

        # With one micro-batch, the all-reduce is in the function of the backward pass, so that the two overlap.
        self._jit_compute_and_reduce = jit_function(self._compute_and_reduce_gradients, state_shardings.trained, ())
        self._jit_apply = jit_function(self._apply_gradients, state_shardings, (0,))
        self._jit_accumulate = jit_function(self._accumulate_gradients, self._gradient_shardings, (0,))
        self._jit_reduce_and_apply = jit_function(self._reduce_and_apply_gradients, state_shardings, (0,))
        self._jit_make_zero_gradients = jax.jit(self._make_zero_gradients, out_shardings=self._gradient_shardings)

    def __call__(self, state: TrainState, batch: Batch, key: jax.Array, step: int) -> tuple[TrainState, Arrays]:
        """Return the next state and the step's scalar metrics.

        If the loss or the gradient is not finite, the state is unchanged and the metric "finite" is false.

        Args:
            state: The current state. Its buffers are donated, so it must not be used afterwards.
            batch: Arrays of shape [micro_batches, images, ...]. Tokens and targets have a third axis K, the expression
                slots of each image. `batch.valid`, bool [micro_batches, images, K], is False for a padding slot.
            key: The run's random key.
            step: The step number, which is folded into `key`.
        """
        compiled_function, self.last_flop_count = self._get_compiled_function(state, batch, key)
        micro_batch_count = batch.valid.shape[0]
        if micro_batch_count == 1:
            gradients, metrics = compiled_function(state, batch, key, step)
            return self._jit_apply(state, gradients, metrics)
        # Not a `scan`: inside a loop, XLA's CPU compiler runs a convolution's gradient a hundred times slower.
        gradients = self._jit_make_zero_gradients(state.trained)
        micro_batch_metrics = []
        for index in range(micro_batch_count):
            gradients, metrics = compiled_function(gradients, state, batch, key, step, index)
            micro_batch_metrics.append(metrics)
        return self._jit_reduce_and_apply(state, gradients, micro_batch_metrics)

    def trace(self, state: TrainState, batch: Batch, key: jax.Array) -> jax.stages.Traced:
        """Trace the function that runs for each micro-batch. `state` and `batch` may hold `ShapeDtypeStruct`s."""
        if batch.valid.shape[0] == 1:
            return self._jit_compute_and_reduce.trace(state, batch, key, 0)
        zero_gradients = jax.eval_shape(self._make_zero_gradients, state.trained)
        gradient_sum = make_abstract_tree(zero_gradients, self._gradient_shardings)
        return self._jit_accumulate.trace(gradient_sum, state, batch, key, 0, 0)

    def trace_update(self, state: TrainState, batch: Batch, key: jax.Array) -> jax.stages.Traced:
        """Trace the function that runs once a step, after those of `trace`, which has the same arguments."""
        gradients, metrics = self.trace(state, batch, key).out_info
        if batch.valid.shape[0] == 1:
            return self._jit_apply.trace(state, gradients, metrics)
        return self._jit_reduce_and_apply.trace(state, gradients, [metrics] * batch.valid.shape[0])

    def count_flops(self, state: TrainState, batch: Batch, key: jax.Array) -> int:
        """Return the FLOPs of one step's matrix products and convolutions, over all micro-batches and devices."""
        return batch.valid.shape[0] * count_matmul_flops(self.trace(state, batch, key).jaxpr)

    def _get_compiled_function(self, state: TrainState, batch: Batch, key: jax.Array) -> tuple[Any, int]:
        shapes = tuple(array.shape for array in jax.tree.leaves(batch))
        if shapes not in self._compiled_by_shape:
            release_free_memory()
            compiled_function = self.trace(state, batch, key).lower().compile()
            self._compiled_by_shape[shapes] = compiled_function, self.count_flops(state, batch, key)
            release_free_memory()
        return self._compiled_by_shape[shapes]

    def _make_zero_gradients(self, trained: FlatParameters) -> FlatParameters:
        return jax.tree.map(lambda array: jnp.zeros((self._mesh.shape["replica"], *array.shape)), trained)

    def _compute_and_reduce_gradients(
        self, state: TrainState, batch: Batch, key: jax.Array, step: int
    ) -> tuple[FlatParameters, Arrays]:
        gradients, metrics = self._compute_gradients(state, batch, key, step, 0)
        return _sum_over_replicas(gradients), metrics

    def _accumulate_gradients(
        self, gradient_sum: FlatParameters, state: TrainState, batch: Batch, key: jax.Array, step: int, index: int
    ) -> tuple[FlatParameters, Arrays]:
        gradients, metrics = self._compute_gradients(state, batch, key, step, index)
        return optax.tree.add(gradient_sum, gradients), metrics

    def _compute_gradients(
        self, state: TrainState, batch: Batch, key: jax.Array, step: int, index: int
    ) -> tuple[FlatParameters, Arrays]:
        """Return micro-batch `index`'s gradients [replicas, ...] and metrics, weighted by its number of expressions.

        Each device runs the model on its own images, so the compiler never moves an activation between devices.
        """
        batch = jax.lax.with_sharding_constraint(batch, get_batch_sharding(self._mesh))
        micro_batch = jax.tree.map(lambda array: array[index], batch)
        expression_count = micro_batch.valid.sum()
        weight = expression_count / batch.valid.sum()
        key = jax.random.fold_in(jax.random.fold_in(key, step), index)
        # The kernels are cast first, so that FSDP all-gathers them in the smaller type.
        params = cast_kernels(merge_parameters(state.trained, state.frozen), self._dtype, self._module.float32_modules)

        replicated, gradient_specs = PartitionSpec(), jax.tree.map(lambda x: x.spec, self._gradient_shardings)
        compute_on_each_device = jax.shard_map(
            self._compute_device_gradients,
            mesh=self._mesh,
            in_specs=(replicated, PartitionSpec(MESH_AXIS_NAMES), replicated, replicated),
            out_specs=(gradient_specs, replicated),
            check_vma=False,  # with the check, differentiation would all-reduce each gradient
        )
        gradients, metrics = compute_on_each_device(params, micro_batch, key, weight)
        return gradients, metrics | {"expressions": expression_count}

    def _compute_device_gradients(
        self, params: Any, micro_batch: Batch, key: jax.Array, weight: jax.Array
    ) -> tuple[FlatParameters, Arrays]:
        """Return this device's shards [1, ...] of its replica's gradients, and the metrics of all devices' images."""
        flat_params = traverse_util.flatten_dict(params, sep=".")
        dropout_key, sampling_key = jax.random.split(key)
        if names := self._frozen_backbones:
            micro_batch = self._module.bind({"params": params}).apply_backbones(micro_batch, names)

        def compute_loss(trained: FlatParameters) -> tuple[jax.Array, Arrays]:
            variables = {"params": traverse_util.unflatten_dict(flat_params | trained, sep=".")}
            rngs = {"dropout": make_dropout_key(dropout_key), "sampling": sampling_key}
            means = self._module.apply(variables, micro_batch, rngs=rngs, method=self._loss_method)
            metrics = jax.tree.map(lambda mean: weight * mean, means)
            return metrics["loss"] / self._mesh.size, metrics

        shardings = self._gradient_shardings
        gradients, metrics = jax.grad(compute_loss, has_aux=True)({name: flat_params[name] for name in shardings})
        gradients = jax.tree.map(lambda gradient: gradient[None], gradients)
        if self._mesh.size > 1:  # the devices' gradients are summed in float32
            gradients = optax.tree.cast(gradients, jnp.float32)
        return jax.tree.map(sum_over_shards, gradients, shardings), jax.tree.map(average_over_devices, metrics)

    def _reduce_and_apply_gradients(
        self, state: TrainState, gradients: FlatParameters, micro_batch_metrics: list[Arrays]
    ) -> tuple[TrainState, Arrays]:
        metrics = jax.tree.map(lambda *values: sum(values), *micro_batch_metrics)
        return self._apply_gradients(state, _sum_over_replicas(gradients), metrics)

    def _apply_gradients(
        self, state: TrainState, gradients: FlatParameters, metrics: Arrays
    ) -> tuple[TrainState, Arrays]:
        gradients = optax.tree.cast(gradients, jnp.float32)
        metrics["gradient_norm"] = optax.tree.norm(gradients)
        is_finite = jnp.isfinite(metrics["loss"]) & jnp.isfinite(metrics["gradient_norm"])
        updates, optimizer_state = self._optimizer.update(gradients, state.optimizer, state.trained)
        trained = optax.apply_updates(state.trained, updates)
        trained, optimizer_state = optax.tree.where(
            is_finite, (trained, optimizer_state), (state.trained, state.optimizer)
        )
        return TrainState(trained, state.frozen, optimizer_state), metrics | {"finite": is_finite}


def _sum_over_replicas(gradients: FlatParameters) -> FlatParameters:
    """Sum each array [replicas, ...] over its first axis, which is an all-reduce."""
    return jax.tree.map(lambda by_replica: by_replica.sum(0), gradients)
