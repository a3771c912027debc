"""Config sections that record which file assigned each key, to tell a file's own settings from inherited ones."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ..errors import UserError

LENGTH_CONFLICT_MESSAGE = "train.steps and train.epochs both set the length of the run: set only one of them"


class TrackedSection(ConfigDict):
    """A section of a config that records the file that last assigned each key."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        object.__setattr__(self, "_origins", {})
        super().__init__(*args, **kwargs)

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:  # a copy starts without keys
            self._origins[key] = _get_calling_file()
        super().__setitem__(key, value)

    def update(self, *others: Any, **values: Any) -> None:
        """Assign several keys. Those of another `TrackedSection` keep the files that assigned them there."""
        for other in others:
            if isinstance(other, TrackedSection):
                for key, value in other.items():
                    if isinstance(value, ConfigDict) and key in self:
                        self[key].update(value)
                    else:
                        ConfigDict.__setitem__(self, key, value)
                self._origins.clear()
                self._origins.update(other._origins)
            else:
                super().update(other)
        super().update(**values)


class TrainSection(TrackedSection):
    """The `train` section, in which `epochs` replaces another file's `steps`, and its `min_steps` if it is lower."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in ("steps", "epochs") or key not in self:
            super().__setitem__(key, value)
            return
        previous_value = self[key]
        super().__setitem__(key, value)
        origins = self._origins
        if self["steps"] and origins.get("steps") == origins.get("epochs"):
            raise UserError(LENGTH_CONFLICT_MESSAGE)
        if key == "epochs":
            for replaced_key in ("steps", "min_steps") if value < previous_value else ("steps",):
                if origins.get(replaced_key) != origins[key]:
                    ConfigDict.__setitem__(self, replaced_key, 0)


def make_tracked_section(values: Mapping[str, Any]) -> TrackedSection:
    """Return nested `values` as nested instances of `TrackedSection`."""
    return TrackedSection(
        {key: make_tracked_section(value) if isinstance(value, Mapping) else value for key, value in values.items()}
    )


def list_assigned_keys(config: ConfigDict, path: Path, prefix: str = "") -> list[str]:
    """Return the dotted keys of `config` that the file at `path` assigned last, each with `prefix` prepended."""
    origins = config._origins if isinstance(config, TrackedSection) else {}
    keys = []
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            keys += list_assigned_keys(value, path, f"{prefix}{key}.")
        elif key in origins and Path(origins[key]).resolve() == path.resolve():
            keys.append(prefix + key)
    return keys


def _get_calling_file() -> str:
    """Return the file of the innermost frame outside this module and ml_collections."""
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__name__", "").startswith((__name__, "ml_collections.")):
        frame = frame.f_back
    return frame.f_code.co_filename
