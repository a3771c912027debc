"""The PolyFormer config of the ablation study on the hard scenes."""

from ml_collections import ConfigDict
from refseg_jax.configs import quickstart_swin


def get_config() -> ConfigDict:
    """Return the config of `quickstart_swin`, with three stages in the vision backbone."""
    config = quickstart_swin.get_config()
    config.model.update(image_size=96, encoder_layers=2, bins=16, token_buckets=32, max_tokens=24)
    config.model.vision.update(patch_size=4, width=16, depths=(1, 1, 1), heads=(1, 1, 2))
    config.model.refinement.update(channels=16, width=48, layers=2)
    config.model.recipe.contrast.priors = "annotations"
    config.data.update(train="hard_scenes:train", eval="hard_scenes:val", workers=0)
    config.train.update(eval_every=0, checkpoint_every=1000)
    return config
