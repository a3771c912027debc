"""The base class of the layers that hold most of the parameters."""

from typing import Any

import flax.linen as nn


class Layer(nn.Module):
    """A module that does not check the shapes of existing parameters, which is done when a model is loaded.

    Flax traces a parameter's initializer on every use to check its shape, which is half of a network's tracing time.
    """

    @nn.nowrap
    def param(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Return the parameter `name`. An existing one is returned without tracing its initializer."""
        if self.has_variable("params", name):
            return self.get_variable("params", name)
        return super().param(name, *args, **kwargs)
