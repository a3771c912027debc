"""The training step on several CPU devices of one process.

JAX's device count is fixed at start-up, so each test executes this file as a script, which prints a JSON result.
"""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers.tiny_models import (
    PCAN,
    POLYFORMER,
    SIGLIP_PCAN,
    SIGLIP_POLYFORMER,
    make_run_config,
    make_scene_batch,
    replace_recipe,
)
from jax.sharding import Mesh

from refseg_jax.backbones.swin.config import SwinConfig
from refseg_jax.data.sources import open_dataset
from refseg_jax.models.modules import trace_parameter_shapes
from refseg_jax.models.polyformer.config import RefinementConfig
from refseg_jax.models.registry import build_module
from refseg_jax.runtime.hlo_summary import COLLECTIVE_OPCODES
from refseg_jax.runtime.sharding import gather_to_host, get_batch_sharding, make_mesh, shard_tree
from refseg_jax.training.config import load_config
from refseg_jax.training.initialization import resolve_model
from refseg_jax.training.optimizer import split_frozen
from refseg_jax.training.planning import make_abstract_step
from refseg_jax.training.train_state import TrainState
from refseg_jax.training.train_step import TrainStep

pytestmark = pytest.mark.slow

DEVICE_COUNT = 4
REFINEMENT = RefinementConfig(passes=1, stages=1, channels=4, width=8, layers=1)
MODEL_CONFIGS = {
    "polyformer": dataclasses.replace(POLYFORMER, refinement=REFINEMENT),  # with dropout and random perturbations
    "pcan": replace_recipe(PCAN, contrast=dataclasses.replace(PCAN.recipe.contrast, priors="annotations")),
}
TINY_BACKBONES = {"resnet": PCAN.vision, "swin": SwinConfig(width=8, depths=(1, 1), heads=(1, 1), window=4)}
# `finetune` takes its model from another preset's run.
PRESETS = [path.stem for path in Path(__file__).parents[2].glob("configs/[a-z]*.py") if path.stem != "finetune"]


def run_sgd_step(model, frozen_modules, mesh, micro_batch_count):
    """Return the state and the loss after one step. The momentum gives the optimizer a state to shard."""
    optimizer = optax.sgd(0.1, momentum=0.9)
    trained, frozen = split_frozen(model.params, frozen_modules, model.config.constant_parameters)
    state = shard_tree(TrainState(trained, frozen, jax.device_get(jax.jit(optimizer.init)(trained))), mesh)
    batch = jax.device_put(
        make_scene_batch(model, micro_batch_count * DEVICE_COUNT, micro_batch_count), get_batch_sharding(mesh)
    )
    train_step = TrainStep(build_module(model.config), optimizer, jnp.dtype("float32"), mesh, state, "cpu")
    state, metrics = train_step(state, batch, jax.random.key(0), 1)
    return state, float(metrics["loss"])


def compare_with_single_device(model_name, fsdp, frozen_modules, micro_batch_count):
    model = resolve_model(make_run_config(MODEL_CONFIGS[model_name]), [open_dataset("scenes", "val")])
    rng = np.random.default_rng(0)

    def sample_parameter(path, shape):
        mean = 1.0 if any(word in path[-1].key for word in ("scale", "var")) else 0.0
        return rng.normal(mean, 0.1, shape.shape).astype(np.float32)

    shapes = trace_parameter_shapes(build_module(model.config))
    model = model._replace(params=jax.tree.map_with_path(sample_parameter, shapes))
    mesh = make_mesh(fsdp)
    single_device_mesh = Mesh(mesh.devices[:1, :1], mesh.axis_names, axis_types=mesh.axis_types)
    actual_state, actual_loss = run_sgd_step(model, frozen_modules, mesh, micro_batch_count)
    expected_state, expected_loss = run_sgd_step(model, frozen_modules, single_device_mesh, micro_batch_count)
    actual, expected = gather_to_host(actual_state.trained), gather_to_host(expected_state.trained)
    initial, _ = split_frozen(model.params, frozen_modules, model.config.constant_parameters)
    matrices = [array for array in jax.tree.leaves(actual_state) if array.ndim > 1 and max(array.shape) % 2 == 0]
    return {
        "actual_loss": actual_loss,
        "expected_loss": expected_loss,
        "max_weight_error": max(float(np.abs(actual[name] - expected[name]).max()) for name in expected),
        "max_weight_update": max(float(np.abs(initial[name] - expected[name]).max()) for name in expected),
        "shard_counts": sorted({array.size // array.addressable_shards[0].data.size for array in matrices}),
        "device_counts": sorted({len(array.devices()) for array in matrices}),
    }


def shrink_model(model_config):
    """Return `model_config` with the sizes of a tiny model, and all of its own options."""
    tiny_config = {"polyformer": POLYFORMER, "pcan": PCAN}.get(model_config.name)
    if tiny_config is None:  # cascade trains only small networks
        return model_config
    default_config = type(tiny_config)()
    sizes = {
        field.name: getattr(tiny_config, field.name)
        for field in dataclasses.fields(tiny_config)
        if field.name != "recipe" and getattr(tiny_config, field.name) != getattr(default_config, field.name)
    }
    if model_config.vision.name == "vit":
        return (
            SIGLIP_POLYFORMER
            if model_config.name == "polyformer"
            else replace_recipe(SIGLIP_PCAN, contrast=model_config.recipe.contrast)
        )
    return dataclasses.replace(model_config, **sizes | {"vision": TINY_BACKBONES[model_config.vision.name]})


def list_collectives():
    """Return the kinds of collective in each preset's data-parallel step, traced for TPUs and compiled for CPUs."""
    collectives, collectives_by_structure = {}, {}
    for preset in PRESETS:
        config = make_run_config(shrink_model(load_config(preset).model))
        train_step, state, batch = make_abstract_step(config, config.model, make_mesh(), platform="tpu")
        structure = jax.tree.structure((state, batch)), config.model.emits_masks  # presets that differ only in numbers
        if structure not in collectives_by_structure:
            hlo_text = train_step.trace(state, batch, jax.random.key(0)).lower().compile().as_text()
            collectives_by_structure[structure] = [name for name in COLLECTIVE_OPCODES if f" {name}(" in hlo_text]
        collectives[preset] = collectives_by_structure[structure]
    return collectives


def call_in_subprocess(function, *arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(DEVICE_COUNT)}
    environment["PYTHONPATH"] = str(Path(__file__).parents[1])  # for `helpers`
    command = [sys.executable, __file__, function.__name__, json.dumps(arguments)]
    return json.loads(subprocess.check_output(command, env=environment, text=True).splitlines()[-1])


@pytest.mark.parametrize(
    ("model_name", "fsdp", "frozen_modules", "micro_batch_count"),
    [
        pytest.param("polyformer", 2, ["vision", "text"], 2, id="polyformer-fsdp"),
        pytest.param("pcan", 1, [], 1, id="pcan-data_parallel"),
    ],
)
def test_sharded_step_equals_a_single_device_step(model_name, fsdp, frozen_modules, micro_batch_count):
    result = call_in_subprocess(compare_with_single_device, model_name, fsdp, frozen_modules, micro_batch_count)
    assert result["shard_counts"] == [fsdp]
    assert result["device_counts"] == [DEVICE_COUNT]
    assert result["actual_loss"] == pytest.approx(result["expected_loss"], rel=1e-5)
    assert result["max_weight_update"] > 1e-3
    assert result["max_weight_error"] < 1e-4 * result["max_weight_update"]


def test_no_presets_data_parallel_step_has_an_all_gather():
    assert len(PRESETS) >= 17
    assert call_in_subprocess(list_collectives) == {preset: ["all-reduce"] for preset in PRESETS}


if __name__ == "__main__":
    from refseg_jax.runtime.process import set_up_process

    set_up_process()
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
