"""The `quickstart` model with a one-block Swin as its vision backbone. Its accuracy varies more with the seed."""

from ml_collections import ConfigDict

from refseg_jax.backbones.configs import SwinConfig

from .quickstart import make_quickstart_config


def get_config() -> ConfigDict:
    """Return the config, whose schedule and loss weights are tuned for this backbone."""
    config = make_quickstart_config(
        SwinConfig(patch_size=8, width=64, depths=(1,), heads=(2,), window=6, mlp_ratio=2.0)
    )
    config.model.recipe.box_weight = 2.0
    config.train.update(steps=4200, eval_every=1400, checkpoint_every=1400)
    config.optimizer.update(learning_rate=2e-3, muon_factor=3.0)
    return config
