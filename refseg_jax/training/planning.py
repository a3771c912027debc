"""`--mode=plan`: estimates a run's memory and FLOPs for a number of devices that need not be present."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..data.canvases import has_several_canvases
from ..data.dataset import Dataset
from ..data.loader import LONGEST_SUMMARY, Arrays, Batch
from ..data.synthetic.scenes import Scenes
from ..data.tokenization import ACCELERATOR_TEXT_TOKENS, tokenize_texts
from ..errors import UserError
from ..models.base import ModelConfig
from ..models.bundle import ModelBundle
from ..models.registry import build_module, build_processor
from ..ops.precision import choose_dtype
from ..runtime.compile_only import GPU_SPECIFICATIONS, GpuSpecification, make_compile_only_mesh
from ..runtime.hlo_summary import COLLECTIVE_OPCODES, Kernel
from ..runtime.sharding import (
    AnyMesh,
    count_bytes_per_device,
    get_batch_sharding,
    make_abstract_mesh,
    make_abstract_tree,
    make_mesh,
)
from .compiled_step import CompiledStep, compile_step
from .config import RunConfig, TrainConfig
from .initialization import resolve_model
from .optimizer import make_optimizer
from .train_state import TrainState, make_abstract_state
from .train_step import OUT_OF_MEMORY_REMEDY, TrainStep
from .training_data import TrainingData

DEFAULT_MEMORY_FRACTION = 0.75  # of a GPU's memory, which JAX reserves
MAX_MEMORY_FRACTION = 0.95  # the rest is for the CUDA context and the collectives' buffers
LENGTH_SAMPLE_SIZE = 2000  # examples per dataset from which the sequence lengths are estimated


class SequenceLengths(NamedTuple):
    """The padded lengths of a batch's sequences."""

    text: int
    target: int


def make_abstract_step(
    config: RunConfig,
    model_config: ModelConfig,
    mesh: AnyMesh,
    lengths: SequenceLengths | None = None,
    platform: str | None = None,
) -> tuple[TrainStep, TrainState, Batch]:
    """Return the training step, and its state and batch as `ShapeDtypeStruct`s.

    Args:
        config: The run's settings. A `train.dtype` of "auto" means bfloat16, as on accelerators.
        model_config: The resolved config of the model.
        mesh: The devices, which may be abstract.
        lengths: The batch's sequence lengths. The default is a typical text and the longest target.
        platform: "cpu", "gpu" or "tpu". The default is this process's backend.
    """
    module = build_module(model_config, remat=config.train.remat)
    optimizer = make_optimizer(config.optimizer, 1, model_config.backbones)
    state = make_abstract_state(config, model_config, module, optimizer, mesh)
    batch = _make_abstract_batch(config.train, model_config, mesh, lengths or _get_default_lengths(model_config))
    dtype = choose_dtype("bfloat16" if config.train.dtype == "auto" else config.train.dtype)
    train_step = TrainStep(module, optimizer, dtype, mesh, state, platform or jax.default_backend(), config.train.loss)
    return train_step, state, batch


def print_plan(config: RunConfig, device_count: int, device_kind: str | None = None) -> None:
    """Print the batch layout, the parameter count, the FLOPs and the memory of a run on `device_count` devices.

    With a `device_kind` of `GPU_SPECIFICATIONS`, the step is compiled for those GPUs, and its kernels are summarized.
    """
    fsdp = config.mesh.fsdp
    mesh = (
        make_compile_only_mesh(device_kind, device_count, fsdp)
        if device_kind
        else make_abstract_mesh(device_count, fsdp)
    )
    micro_batch_count = config.train.count_micro_batches(device_count)
    images_per_device = config.train.images_per_step // micro_batch_count // device_count
    datasets, epoch_description = _describe_epoch(config)
    print("Planning. Estimating the activations compiles a training step, which can take minutes", file=sys.stderr)
    model = resolve_model(config, datasets)
    lengths = _estimate_lengths(model, datasets) if datasets else _get_default_lengths(model.config)
    if device_kind and lengths.text:  # the longer of the two shapes that the loader gives an accelerator
        lengths = _get_default_lengths(model.config, max(lengths.text, 2 * ACCELERATOR_TEXT_TOKENS))
    train_step, state, batch = make_abstract_step(config, model.config, mesh, lengths, "gpu" if device_kind else None)
    trained_count = sum(array.size for array in state.trained.values())
    frozen_count = sum(array.size for array in state.frozen.values())
    flop_count = train_step.count_flops(state, batch, jax.random.key(0))

    _print_row("Devices", f"{device_count} ({_describe_parallelism(mesh)})")
    _print_row("Batch size", f"{config.train.batch_size} expressions")
    _print_row("Micro-batches", f"{micro_batch_count} per step (images per device in each: {images_per_device})")
    _print_row("Steps per epoch", epoch_description)
    _print_row("Parameters", f"{trained_count + frozen_count:,} ({trained_count:,} trainable)")
    _print_row(
        "FLOPs per step",
        f"{flop_count:.3g} ({flop_count / device_count:.3g} per device, with {batch.tokens.shape[-1]} text tokens)",
    )
    _print_row("State per device", f"{_format_gib(count_bytes_per_device(state))} (weights and optimizer state)")
    _print_row("Gradients per device", _format_gib(count_bytes_per_device(state.trained)))
    if device_kind:
        _print_compiled_step(compile_step(train_step, state, batch), GPU_SPECIFICATIONS[device_kind])
    else:
        activation_bytes = _measure_activation_bytes(config, model.config, images_per_device, lengths)
        _print_row("Activations per device", f"{_format_gib(activation_bytes)} (compiled for {jax.default_backend()})")


def _print_compiled_step(step: CompiledStep, gpu: GpuSpecification) -> None:
    _print_row("Activations per device", f"{_format_gib(step.scratch_bytes)} (compiled for {gpu.name})")
    available_bytes = round(DEFAULT_MEMORY_FRACTION * gpu.memory_bytes)
    if step.peak_bytes <= available_bytes:
        verdict = f"fits in the {_format_gib(available_bytes)} that JAX reserves"
    elif step.peak_bytes <= MAX_MEMORY_FRACTION * gpu.memory_bytes:
        verdict = f"fits only with XLA_PYTHON_CLIENT_MEM_FRACTION={MAX_MEMORY_FRACTION}"
    else:
        verdict = f"does not fit in {_format_gib(gpu.memory_bytes)}: {OUT_OF_MEMORY_REMEDY}"
    _print_row("Memory per device", f"{_format_gib(step.peak_bytes)} ({verdict})")

    descriptions = []
    for opcode in COLLECTIVE_OPCODES:
        if kernels := [kernel for kernel in step.kernels if kernel.opcode == opcode]:
            byte_count = sum(kernel.launch_count * kernel.operand_bytes for kernel in kernels)
            descriptions.append(f"{_count_launches(kernels):,} {opcode} ({_format_gib(byte_count)} per device)")
    _print_row("Collectives per step", ", ".join(descriptions) or "none")
    moved_bytes = sum(kernel.moved_bytes for kernel in step.kernels)
    _print_row(
        "Kernels per step",
        f"{_count_launches(step.kernels):,} per device, which read and write {moved_bytes / 1e9:.3g} GB "
        f"({1000 * moved_bytes / gpu.memory_bytes_per_second:.3g} ms at the peak memory bandwidth)",
    )


def _count_launches(kernels: Sequence[Kernel]) -> int:
    return sum(kernel.launch_count for kernel in kernels)


def _make_abstract_batch(
    config: TrainConfig, model_config: ModelConfig, mesh: AnyMesh, lengths: SequenceLengths
) -> Batch:
    processor = build_processor(model_config)
    example = Scenes("val")[0]
    micro_batch_count = config.count_micro_batches(mesh.size)
    image_axes = (micro_batch_count, config.images_per_step // micro_batch_count)
    expression_axes = (*image_axes, config.expressions_per_image)

    def prepend_axes(axes: tuple[int, ...], arrays: Arrays) -> dict:
        return {name: jax.ShapeDtypeStruct(axes + array.shape, array.dtype) for name, array in arrays.items()}

    options: dict[str, Any] = {"canvas_size": processor.canvas_sizes[-1]} if has_several_canvases(processor) else {}
    targets = processor.make_targets(example, lengths.target, np.random.default_rng(0), **options)
    batch = Batch(
        images=prepend_axes(image_axes, processor.preprocess_image(example.record.open_image(), **options)),
        tokens=jax.ShapeDtypeStruct((*expression_axes, lengths.text), jnp.int32),
        token_mask=jax.ShapeDtypeStruct((*expression_axes, lengths.text), bool),
        targets=prepend_axes(expression_axes, targets),
        valid=jax.ShapeDtypeStruct(expression_axes, bool),
    )
    return make_abstract_tree(batch, get_batch_sharding(mesh))


def _get_default_lengths(model_config: ModelConfig, token_count: int = ACCELERATOR_TEXT_TOKENS) -> SequenceLengths:
    processor = build_processor(model_config)
    text_length = min(token_count, processor.max_text_tokens) if "text" in model_config.backbones else 0
    return SequenceLengths(text_length, processor.get_target_length([LONGEST_SUMMARY]))


def _estimate_lengths(model: ModelBundle, datasets: Sequence[Dataset]) -> SequenceLengths:
    """Return the longest lengths in an evenly spaced sample of each dataset."""
    processor = build_processor(model.config)
    summaries = []
    for dataset in datasets:
        indices = np.linspace(0, len(dataset) - 1, min(len(dataset), LENGTH_SAMPLE_SIZE), dtype=int)
        summaries += [dataset.get_summary(int(index)) for index in indices]
    target_length = processor.get_target_length(summaries)
    if model.tokenizer is None:
        return SequenceLengths(0, target_length)
    prompts = [processor.format_prompt(summary.text) for summary in summaries]
    tokens, _ = tokenize_texts(model.tokenizer, prompts, processor.max_text_tokens)
    return SequenceLengths(tokens.shape[1], target_length)


def _measure_activation_bytes(
    config: RunConfig, model_config: ModelConfig, images_per_device: int, lengths: SequenceLengths
) -> int:
    """Return the temporary memory per device of one micro-batch, as compiled for this process's devices."""
    mesh = make_mesh()
    # With two micro-batches, the gradients are accumulated in place, so the scratch memory excludes them.
    batch_size = 2 * images_per_device * mesh.size * config.train.expressions_per_image
    train_config = dataclasses.replace(config.train, batch_size=batch_size, micro_batches=2)
    config = dataclasses.replace(config, train=train_config)
    train_step, state, batch = make_abstract_step(config, model_config, mesh, lengths)
    compiled_function = train_step.trace(state, batch, jax.random.key(0)).lower().compile()
    return compiled_function.memory_analysis().temp_size_in_bytes


def _describe_epoch(config: RunConfig) -> tuple[Sequence[Dataset], str]:
    """Return the training datasets, or none if they cannot be opened, and the text of the row "Steps per epoch"."""
    try:
        data = TrainingData(config)
    except UserError as error:
        return [], f"unknown ({error})"
    return data.train_datasets, (
        f"{data.steps_per_epoch:,.1f} ({data.sampler.expression_count:,} expressions); "
        f"{data.total_steps:,} steps in total"
    )


def _describe_parallelism(mesh: AnyMesh) -> str:
    replica_count, shard_count = mesh.shape["replica"], mesh.shape["fsdp"]
    if shard_count == 1:
        return "no parallelism" if replica_count == 1 else "data parallel: each device holds all the weights"
    if replica_count == 1:
        return "FSDP: the weights are sharded across all devices"
    return f"FSDP: {replica_count} data-parallel replicas, each with its weights sharded across {shard_count} devices"


def _print_row(label: str, value: str) -> None:
    print(f"{label:<24}{value}", flush=True)


def _format_gib(byte_count: int) -> str:
    return f"{byte_count / 2**30:.3g} GiB"
