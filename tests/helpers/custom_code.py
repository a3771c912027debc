"""Keeps the code that a test registers out of the other tests."""

import contextlib
from unittest import mock

from refseg_jax.backbones.configs import VISION_CONFIG_TYPES
from refseg_jax.backbones.registry import BACKBONES
from refseg_jax.models.custom_code import CUSTOM_CODE
from refseg_jax.models.registry import ARCHITECTURES


@contextlib.contextmanager
def restore_registries():
    """Undo the calls of `register_model` in the block."""
    with contextlib.ExitStack() as stack:
        for registry in (CUSTOM_CODE, ARCHITECTURES, VISION_CONFIG_TYPES, BACKBONES):
            stack.enter_context(mock.patch.dict(registry))
        yield
