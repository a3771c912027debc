"""A tiny PolyFormer that also answers "nothing matches" and plural expressions, trained on generated scenes."""

from ml_collections import ConfigDict

from . import quickstart


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    config = quickstart.get_config()
    config.model.update(presence_head=True, max_tokens=32)
    config.data.update(train="general_scenes:train", eval="general_scenes:val")
    config.train.steps = 7200
    return config
