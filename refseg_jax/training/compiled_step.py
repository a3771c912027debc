"""The memory and the kernels of a training step, as XLA compiles it for GPUs that are not present."""

from typing import NamedTuple

import jax

from ..data.loader import Batch
from ..ops import gpu
from ..runtime.hlo_summary import Kernel, list_kernels
from ..runtime.sharding import count_bytes_per_device
from .train_state import TrainState
from .train_step import TrainStep


class CompiledStep(NamedTuple):
    """What one device executes in one step."""

    scratch_bytes: int  # the activations and other temporary arrays
    peak_bytes: int  # those, the state, the gradients and the batch
    kernels: list[Kernel]  # of all micro-batches and the optimizer's update


def compile_step(train_step: TrainStep, state: TrainState, batch: Batch) -> CompiledStep:
    """Compile `train_step` for the compile-only devices of the abstract `state` and `batch`."""
    inputs = state, batch, jax.random.key(0)
    traced_gradients, traced_update = train_step.trace(*inputs), train_step.trace_update(*inputs)
    scratch_bytes = 0
    kernels = []
    for traced_function, call_count in [(traced_gradients, batch.valid.shape[0]), (traced_update, 1)]:
        compiled_function = traced_function.lower().compile(gpu.COMPILE_ONLY_OPTIONS)
        scratch_bytes = max(scratch_bytes, compiled_function.memory_analysis().temp_size_in_bytes)
        for kernel in list_kernels(compiled_function.as_text()):
            kernels.append(kernel._replace(launch_count=call_count * kernel.launch_count))
    gradients, _ = traced_gradients.out_info
    peak_bytes = scratch_bytes + count_bytes_per_device((state, gradients, batch))
    return CompiledStep(scratch_bytes, peak_bytes, kernels)
