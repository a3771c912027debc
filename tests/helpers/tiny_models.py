"""Models small enough to compile and train in seconds."""

import dataclasses

import jax
import jax.flatten_util
import optax

from refseg_jax.backbones.bert.config import BertConfig
from refseg_jax.backbones.resnet.config import ResNetConfig
from refseg_jax.backbones.swin.config import SwinConfig
from refseg_jax.backbones.vit.config import SiglipTextConfig, VitBackboneConfig
from refseg_jax.data.leakage import find_trainable_records
from refseg_jax.data.loader import BatchLoader
from refseg_jax.data.sampler import Sampler
from refseg_jax.data.sources import open_dataset
from refseg_jax.inference.loading import make_segmenter
from refseg_jax.inference.predictor import Predictor
from refseg_jax.models.pcan.config import PcanConfig, PcanRecipe
from refseg_jax.models.polyformer.config import PolyFormerConfig, PolyFormerRecipe, RefinementConfig
from refseg_jax.models.proposals.config import ProposalConfig
from refseg_jax.models.registry import build_module, build_processor
from refseg_jax.runtime.sharding import make_mesh
from refseg_jax.training.config import DataConfig, RunConfig, TrainConfig
from refseg_jax.training.initialization import initialize_model
from refseg_jax.training.optimizer import split_frozen
from refseg_jax.training.train_state import TrainState
from refseg_jax.training.train_step import TrainStep

TEXT = BertConfig(width=8, layers=1, heads=1, mlp_width=8, positions=16)
SHARED_SIZES = {"text": TEXT, "width": 16, "heads": 2, "mlp_width": 16, "encoder_layers": 1}
POLYFORMER = PolyFormerConfig(
    image_size=16,
    vision=SwinConfig(width=8, depths=(1,), heads=(1,), window=4),
    prompt="{}",
    decoder_layers=1,
    bins=4,
    token_buckets=4,
    image_buckets=4,
    max_tokens=12,
    **SHARED_SIZES,
)
PCAN = PcanConfig(
    short_side=24,
    long_side=32,
    vision=ResNetConfig(stem_width=4, widths=(8, 8), depths=(1, 1)),
    points=1,
    decoder_layers=2,
    queries=3,
    fpn_width=8,
    mask_width=2,
    recipe=PcanRecipe(dropout=0.0),
    **SHARED_SIZES,
)
VIT = VitBackboneConfig(width=8, layers=1, heads=1, mlp_width=8, image_size=16, patch_size=8)
SIGLIP_SIZES = {
    "vision": VIT,
    "text": SiglipTextConfig(width=8, layers=1, heads=1, mlp_width=8, vocab_size=8, max_tokens=16),
    "proposals": ProposalConfig(layers=1, width=8),
}
SIGLIP_POLYFORMER = dataclasses.replace(
    POLYFORMER,
    image_size=32,
    crop_size=3,
    refinement=RefinementConfig(passes=1, channels=4, width=8, layers=1),
    recipe=PolyFormerRecipe(max_vertices=6, even_spacing=True, point_noise=0.1),
    **SIGLIP_SIZES,
)
SIGLIP_PCAN = dataclasses.replace(
    PCAN, keep_aspect_ratio=False, pyramid_strides=(4, 8), decoder_layers=1, **SIGLIP_SIZES
)


def replace_recipe(config, **changes):
    """Return the model config `config` with `changes` applied to its recipe."""
    return dataclasses.replace(config, recipe=dataclasses.replace(config.recipe, **changes))


def make_run_config(model_config, data="scenes", **train_options):
    """Return a run of four steps on the "train" split of `data`. `train_options` are `TrainConfig` fields."""
    train_options = {"steps": 4, "batch_size": 8, "expressions_per_image": 2, "log_every": 1} | train_options
    data_config = DataConfig(f"{data}:train", f"{data}:val", workers=0)
    return RunConfig(model_config, data=data_config, train=TrainConfig(**train_options))


def make_untrained_model(model_config):
    """Return a newly initialized `ModelBundle`, with the vocabulary of the synthetic scenes."""
    return initialize_model(make_run_config(model_config), [open_dataset("scenes")], make_mesh())


def make_predictor(model, dtype=None, batch_size=0):
    return Predictor(make_segmenter(model, dtype, batch_size))


def make_scene_batch(model, images=4, micro_batches=1):
    """Return a batch with a leading micro-batch axis.

    An image has three expressions and a group has two slots, so some slots are invalid.
    """
    datasets = [open_dataset("scenes", "val")]
    sampler = Sampler(datasets, find_trainable_records(datasets, []), 2, seed=0)
    return BatchLoader(datasets, sampler, build_processor(model.config), model.tokenizer, images, micro_batches)(0)


def fit_one_batch(model, steps=30):
    """Run `steps` steps of Adam on one batch with one random key, and yield the metrics of each."""
    config, optimizer = model.config, optax.adam(0.01)
    trained, frozen = jax.device_get(split_frozen(model.params, config.frozen_modules, config.constant_parameters))
    state = TrainState(trained, frozen, optimizer.init(trained))
    batch = make_scene_batch(model)
    dtype = jax.numpy.dtype("float32")
    train_step = TrainStep(build_module(config), optimizer, dtype, make_mesh(), state, jax.default_backend())
    for _ in range(steps):
        state, metrics = train_step(state, batch, jax.random.key(0), 1)
        yield metrics


def perturb_parameters(params, scale=0.1):
    """Add Gaussian noise to `params`, because zero-initialized parameters could hide a bug."""
    flat_params, unravel = jax.flatten_util.ravel_pytree(params)
    return unravel(flat_params + scale * jax.random.normal(jax.random.key(0), flat_params.shape))
