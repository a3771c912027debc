"""Decides which frozen backbones are worth caching, and computes their outputs before the first step."""

import dataclasses
import hashlib
import itertools
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util
from tqdm import tqdm

from ..data.backbone_cache import BackboneCache
from ..data.feature_cache import FeatureCache
from ..data.loader import Arrays, BatchLoader, stack_arrays
from ..data.prefetch import prefetch_map
from ..errors import UserError
from ..io.downloads import format_size
from ..models.backbone_module import BackboneModule, accepts_backbone_outputs
from ..models.base import ModelConfig
from ..models.networks.base import pad_rows
from ..models.registry import build_module
from ..models.shapes import get_parameter_shapes
from ..ops.compilation import jit_with_backend_options
from ..ops.flops import count_matmul_flops
from ..ops.precision import cast_kernels, choose_dtype
from ..runtime.counts import format_count
from ..runtime.multihost import all_gather_object, log_on_primary
from ..runtime.sharding import gather_to_host
from .backbone_inputs import BackboneInputs, Entry, ImageInputs, TextInputs
from .config import RunConfig
from .optimizer import list_frozen_backbones, split_frozen

FEATURE_VERSION = 1  # increase it with any change to what a backbone computes from the same weights and inputs
MIN_USES_PER_ENTRY = 1.5  # on average over the run; with fewer, writing and reading cost as much as they save
MIN_SAVED_FLOPS = 1e12  # a smaller saving is less than the cost of compiling the backbone
# The FLOPs that a CPU, or one accelerator, computes in the time that it takes to read one byte from a disk.
CPU_FLOPS_PER_BYTE, ACCELERATOR_FLOPS_PER_BYTE = 100, 50_000
MAX_DISK_FRACTION = 0.5  # of the free space; the rest is for checkpoints and other programs
READ_THREAD_COUNT = 8


def add_backbone_cache(
    loader: BatchLoader, model_config: ModelConfig, get_params: Callable[[], Any], config: RunConfig, total_steps: int
) -> BatchLoader:
    """Return `loader` with a filled cache for each frozen backbone that `data.feature_cache` selects.

    All processes must call this. Each caches what its own part of the batches needs. `model_config` is the
    resolved config, and `get_params` returns the model's weights.
    """
    module, mode = build_module(model_config), config.data.feature_cache
    if mode == "never" or not config.frozen_modules or not accepts_backbone_outputs(module, config.train.loss):
        return loader
    trained, _ = split_frozen(get_parameter_shapes(module), config.frozen_modules, model_config.constant_parameters)
    frozen_names = list_frozen_backbones(model_config, trained)
    candidates: list[BackboneInputs] = []
    if "vision" in frozen_names and config.data.augmentation.has_finite_views:
        candidates.append(ImageInputs(loader))
    if "text" in frozen_names and module.loss_uses_text:
        candidates.append(TextInputs(loader))

    caches, bytes_per_group = {}, 0
    for inputs in candidates:
        cost = _measure_entry(module, inputs)
        if mode == "auto" and not _is_faster_to_read(cost, loader.accelerator_count):
            continue
        entries, use_count = inputs.list_entries(total_steps)
        saves_time = use_count >= MIN_USES_PER_ENTRY * len(entries) and cost.flops * use_count >= MIN_SAVED_FLOPS
        if mode == "auto" and not all(all_gather_object(saves_time)):
            continue
        writer = CacheWriter(module, get_params()[inputs.backbone], inputs, config.train.dtype)
        if writer.fill_cache(entries, cost.byte_count, is_required=mode == "always"):
            caches[inputs.backbone] = writer.cache
            bytes_per_group += cost.byte_count * inputs.max_entries_per_group
    return dataclasses.replace(loader, cache=BackboneCache(caches.get("vision"), caches.get("text"), bytes_per_group))


class EntryCost(NamedTuple):
    """What one typical entry takes to compute and to store."""

    flops: int
    byte_count: int


def _measure_entry(module: BackboneModule, inputs: BackboneInputs) -> EntryCost:
    def apply_backbone(params: Any, arrays: Arrays) -> Any:
        return module.apply({"params": params}, arrays, method=inputs.apply_backbone)

    traced = jax.jit(apply_backbone).trace(get_parameter_shapes(module), stack_arrays([inputs.make_typical_input()]))
    value_count = sum(output.size for output in jax.tree.leaves(traced.out_info))
    return EntryCost(count_matmul_flops(traced.jaxpr), value_count * np.float32().itemsize)


def _is_faster_to_read(cost: EntryCost, accelerator_count: int) -> bool:
    return cost.flops > cost.byte_count * (accelerator_count * ACCELERATOR_FLOPS_PER_BYTE or CPU_FLOPS_PER_BYTE)


class CacheWriter:
    """Runs one backbone on this process's first device, and writes its outputs to the cache of its weights."""

    def __init__(self, module: BackboneModule, params: Any, inputs: BackboneInputs, dtype_name: str) -> None:
        """`params` are the backbone's parameters, and `dtype_name` is the training step's compute type."""
        self._module, self._inputs, self._dtype = module, inputs, choose_dtype(dtype_name)
        self._params = {inputs.backbone: jax.tree.map(_copy_to_host, params)}
        self.cache = FeatureCache.open(self._compute_fingerprint())

    def fill_cache(self, entries: Sequence[Entry], bytes_per_entry: int, *, is_required: bool) -> bool:
        """Compute the `entries` that the cache lacks. If they do not fit the disk, return False instead."""
        keys = prefetch_map(self._inputs.get_key, entries, READ_THREAD_COUNT)
        missing = {key: entry for key, entry in zip(keys, entries, strict=True) if not self.cache.has_entry(key)}
        self.cache.directory.mkdir(parents=True, exist_ok=True)
        required_bytes, name = len(missing) * bytes_per_entry, self._inputs.backbone
        available_bytes = int(MAX_DISK_FRACTION * shutil.disk_usage(self.cache.directory).free)
        if not all(all_gather_object(required_bytes <= available_bytes)):
            message = (
                f"the {name} backbone's features need {format_size(required_bytes)} in {self.cache.directory}, and "
                f"may use {format_size(available_bytes)}. Set XDG_CACHE_HOME to a directory on a larger disk"
            )
            if is_required:
                raise UserError(f"data.feature_cache=always: {message}")
            log_on_primary(f"Training without a cache, which is slower: {message}")
            return False
        if missing:
            log_on_primary(
                f"Caching the frozen {name} backbone's features of {format_count(len(missing), 'input')}, about "
                f"{format_size(required_bytes)}, in {self.cache.directory}. A stopped run resumes"
            )
            outputs = self._compute_outputs(list(missing.values()))
            progress = tqdm(outputs, "Caching features", len(missing), leave=False, disable=None)
            for key, arrays in zip(missing, progress, strict=True):
                self.cache.write(key, arrays)
        return True

    def _compute_outputs(self, entries: Sequence[Entry]) -> Iterator[Arrays]:
        """Yield the arrays to store for each of `entries`, in which inputs of the same shape are adjacent."""
        inputs, module = self._inputs, self._module
        params = jax.device_put(cast_kernels(self._params, self._dtype, module.float32_modules), jax.local_devices()[0])
        apply_backbone: Callable[..., Arrays] = jit_with_backend_options(
            lambda params, arrays: module.apply({"params": params}, arrays, method=inputs.apply_backbone),
            jax.default_backend(),
        )
        rows = prefetch_map(inputs.read_input, entries, READ_THREAD_COUNT)
        for _, similar_rows in itertools.groupby(rows, lambda arrays: [x.shape for x in arrays.values()]):
            for batch in itertools.batched(similar_rows, inputs.batch_size, strict=False):
                padded_batch = stack_arrays(pad_rows(batch, [inputs.batch_size]))
                outputs = jax.tree.map(_widen_floats, jax.device_get(apply_backbone(params, padded_batch)))
                for index, arrays in enumerate(batch):
                    yield inputs.remove_padding(arrays, {name: x[index] for name, x in outputs.items()})

    def _compute_fingerprint(self) -> str:
        """Hash all that determines an entry besides its key. Models with identical inputs share a cache."""
        config = dataclasses.replace(getattr(self._module.config, self._inputs.backbone), pretrained="")
        digest = hashlib.sha256(repr((FEATURE_VERSION, config, self._dtype.name)).encode())
        tensors = traverse_util.flatten_dict(self._params, sep=".") | self._inputs.probe_preprocessing(self._module)
        for name, tensor in sorted(tensors.items()):
            digest.update(name.encode())
            digest.update(np.ascontiguousarray(tensor).data)
        return digest.hexdigest()[:16]


def _copy_to_host(array: Any) -> np.ndarray:
    return gather_to_host(array) if isinstance(array, jax.Array) else array


def _widen_floats(array: np.ndarray) -> np.ndarray:
    """Return `array` with bfloat16 converted to float32, which loses nothing and which safetensors can store."""
    return array.astype(np.float32) if array.dtype == jax.numpy.bfloat16 else array
