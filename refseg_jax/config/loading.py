"""Reads a config from a preset or from a Python file that defines `get_config`."""

import importlib
import inspect
import pkgutil
import sys
import types
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
from ml_collections import ConfigDict

from ..errors import UserError

PRESET_PACKAGE = "refseg_jax.configs"


def list_presets() -> list[str]:
    """Return the names of the presets in `configs/`."""
    return [module.name for module in pkgutil.iter_modules(importlib.import_module(PRESET_PACKAGE).__path__)]


def read_config(name: str, get_source: Callable[[bool], Any]) -> ConfigDict:
    """Return a config, without validating its values.

    Args:
        name: A preset's name or a file's path.
        get_source: Supplies the argument of a `get_config` that has the parameter `source`. Its own argument is
            whether `source` is required. It may return None if `source` is optional.
    """
    if name in list_presets():
        return _call_get_config(importlib.import_module(f"{PRESET_PACKAGE}.{name}").get_config, get_source)
    if not Path(name).is_file():
        raise UserError(f"--config: {name} is neither a file nor a preset ({', '.join(list_presets())})")
    try:
        namespace = vars(_run_config_file(name))
        if "get_config" not in namespace:
            raise UserError("it does not define get_config()")
        return _call_get_config(namespace["get_config"], get_source)
    except Exception as error:
        raise UserError(f"{name}: {type(error).__name__}: {error}") from None


def get_config_module_name(path: str) -> str:
    """Return the `__name__` of the config file at `path`. It is in the preset package, so relative imports work."""
    return f"{PRESET_PACKAGE}.file_{zlib.crc32(bytes(Path(path).resolve())):08x}"


def _run_config_file(path: str) -> types.ModuleType:
    module = types.ModuleType(get_config_module_name(path))
    module.__file__, module.__package__ = path, PRESET_PACKAGE
    sys.modules[module.__name__] = module  # pydantic resolves the annotations of the file's classes there
    cloudpickle.register_pickle_by_value(module)  # data workers cannot import the file
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _call_get_config(get_config: Callable[..., Any], get_source: Callable[[bool], Any]) -> ConfigDict:
    parameter = inspect.signature(get_config).parameters.get("source")
    source = get_source(parameter.default is parameter.empty) if parameter else None
    config = get_config() if source is None else get_config(source=source)
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() must return a ConfigDict, got {type(config).__name__}")
    return config
