"""PolyFormer with holes, vertex refinement and PCAN's auxiliary losses. See docs/guides/polyformer-plus.md.

python -m refseg_jax.main --config=polyformer_plus --config.train.init_from=polyformer_b_refcoco.pt
"""

from ml_collections import ConfigDict

from refseg_jax.models.polyformer.config import PolyFormerConfig
from refseg_jax.models.registry import AnyModelConfig

from .polyformer_b import make_fine_tuning_config


def get_config(source: AnyModelConfig | None = None) -> ConfigDict:
    """Return the settings for extending the model of `train.init_from`, whose config is `source`.

    The sizes and `min_tokens` are those of `source`, so that training starts from the same predicted polygons.
    """
    config = make_fine_tuning_config(PolyFormerConfig(holes=True), batch_size_per_gpu=16)
    config.model.refinement.passes = 2
    if isinstance(source, PolyFormerConfig):  # the trainer rejects any other model
        config.model.min_tokens = source.min_tokens
        config.model.refinement.passes = source.refinement.passes or config.model.refinement.passes
        config.model.refinement.stages = min(config.model.refinement.stages, len(source.vision.strides))
    config.model.recipe.contrast.update(groups=1, priors="annotations")
    return config
