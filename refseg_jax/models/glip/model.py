"""GLIP's network, as a sequence of separately compiled stages.

Padding is not masked, so each padded image shape needs its own compilation. With stages, the six head blocks share
one compilation, the text encoder is not recompiled for a new image shape, nor the convolutions for a new text length.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ...backbones.bert.model import Bert, BertLayer
from ...layers.deformable import join_levels, split_levels
from ...layers.linear import Conv, Linear
from ...layers.transforms import apply_module
from ...ops.platform import use_target_platform
from ...ops.precision import einsum_float32
from .backbone import Backbone
from .config import GlipConfig
from .dynamic_conv import DynamicConv
from .fusion import Fusion

StageRunner = Callable[..., Any]  # (the stage's name, its module, *inputs) -> its outputs

# Not `jit_with_backend_options`, whose result cannot be called while the complete network is being traced.
_apply_stage = jax.jit(apply_module, static_argnums=(0, 1))


class Outputs(NamedTuple):
    """One row for each anchor: the levels from the highest resolution to the lowest, each in row-major order."""

    regression: jax.Array  # [anchors, 4]
    centerness: jax.Array  # the logits [anchors]
    token_logits: jax.Array  # [anchors, tokens]


class LevelFusion(nn.Module):
    """Applies `Fusion` to all pyramid levels together."""

    config: GlipConfig

    @nn.compact
    def __call__(
        self, levels: list[jax.Array], text: jax.Array, text_mask: jax.Array
    ) -> tuple[list[jax.Array], jax.Array]:
        """Return the updated `levels`, each [1, h, w, width], and `text` [1, t, text width], masked by bool [1, t]."""
        level_shapes = tuple((level.shape[1], level.shape[2]) for level in levels)
        features, text = Fusion(self.config, name="attention")(join_levels(levels)[0], text[0], text_mask[0])
        return split_levels(features[None], level_shapes), text[None]


class Heads(nn.Module):
    """Predicts each anchor's box, its centerness and its alignment with each token."""

    @nn.compact
    def __call__(self, levels: list[jax.Array], text: jax.Array) -> Outputs:
        """Compute the outputs from `levels`, each [1, h, w, width], and `text` [1, t, text width]."""

        def get_scalar(name: str) -> jax.Array:
            return self.param(name, nn.initializers.zeros, (1,))

        features = join_levels(levels)
        box_head = Conv(4, 1, name="box_head")
        regression = join_levels([get_scalar(f"scale{index}") * box_head(level) for index, level in enumerate(levels)])
        centerness = Conv(1, 1, name="centerness_head")(features[None])

        # Each token supplies the kernel and the bias of a linear classifier.
        tokens = text[0] / jnp.linalg.norm(text[0], axis=-1, keepdims=True).clip(1e-12)
        kernels = Linear(features.shape[-1], name="token_head")(tokens / 2) / jnp.exp(get_scalar("log_scale"))
        bias_projection = self.param("word_bias", nn.initializers.zeros, tokens.shape[-1:])
        biases = (tokens * bias_projection).sum(-1) + get_scalar("prior")
        token_logits = einsum_float32("sc,tc->st", features[0], kernels) + biases
        return Outputs(regression[0], centerness.ravel(), token_logits)


def make_stage_runner(params: Any) -> StageRunner:
    """Return a `StageRunner` that compiles each stage, and applies it with its subtree of `params`."""

    def run_stage(name: str, module: nn.Module, *inputs: Any) -> Any:
        with use_target_platform(jax.default_backend()):
            return _apply_stage(module, "__call__", params[name], *inputs)

    return run_stage


@dataclasses.dataclass(frozen=True)
class Glip:
    """Defines the order of the stages. A `StageRunner` decides how each is applied."""

    float32_modules: ClassVar = ("conv*.offset_head", "heads.box_head", "heads.token_head", "heads.centerness_head")

    config: GlipConfig

    def encode_image(self, run_stage: StageRunner, pixels: ArrayLike, size: ArrayLike) -> list[jax.Array]:
        """Return the pyramid levels of RGB uint8 `pixels` [1, h, w, 3], padded from `size` [2] to multiples of 32."""
        return run_stage("backbone", Backbone(self.config), pixels, size)

    def ground_expressions(
        self, run_stage: StageRunner, levels: list[jax.Array], tokens: ArrayLike, token_mask: ArrayLike
    ) -> Outputs:
        """Return the outputs for the pyramid `levels` and one caption, whose `tokens` and `token_mask` are [1, t]."""
        config = self.config
        text = run_stage("text", Bert(config.text), tokens, token_mask)
        for index in range(config.blocks):
            levels, text = run_stage(f"fusion{index}", LevelFusion(config), levels, text, token_mask)
            text = run_stage(f"text{index}", BertLayer(config.text), text, token_mask)
            levels = run_stage(f"conv{index}", DynamicConv(), levels)
        return run_stage("heads", Heads(), levels, text)

    def trace_parameter_shapes(self) -> Any:
        """Return the parameter tree as `ShapeDtypeStruct`s. Stages with equal modules are traced once."""
        shapes: dict[str, Any] = {}
        traces: dict[nn.Module, Any] = {}

        def trace_stage(name: str, module: nn.Module, *inputs: Any) -> Any:
            if module not in traces:
                traces[module] = jax.eval_shape(module.init_with_output, jax.random.key(0), *inputs)
            outputs, variables = traces[module]
            shapes[name] = variables["params"]
            return outputs

        levels = self.encode_image(trace_stage, jnp.zeros((1, 32, 32, 3), jnp.uint8), jnp.array([32, 32]))
        self.ground_expressions(trace_stage, levels, jnp.zeros((1, 2), int), jnp.ones((1, 2), bool))
        return shapes
