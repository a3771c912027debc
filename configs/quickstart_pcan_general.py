"""A tiny PCAN that also answers "nothing matches" and separates instances, trained from scratch on generated scenes."""

from ml_collections import ConfigDict

from . import quickstart_pcan


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    config = quickstart_pcan.get_config()
    config.model.update(presence_head=True, max_instances=3)
    config.data.update(train="general_scenes:train", eval="general_scenes:val")
    return config
