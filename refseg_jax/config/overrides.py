"""Command-line overrides of nested settings, by dotted key."""

import ast
import difflib
from collections.abc import Mapping
from typing import Any

from ..errors import UserError


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of nested `values` by dotted key, each with `prefix` prepended."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten_settings(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def apply_overrides(values: dict[str, Any], overrides: Mapping[str, str]) -> None:
    """Write `overrides` into nested `values`. Tuples are parsed here, and `parse_settings` converts other text."""
    current_values = flatten_settings(values)
    for key, text in overrides.items():
        if key not in current_values:
            close_keys = difflib.get_close_matches(key, current_values, n=1)
            suggestion = f"; did you mean {close_keys[0]}?" if close_keys else ""
            raise UserError(f"--config.{key}: there is no such setting{suggestion}")
        *section_names, field_name = key.split(".")
        section = values
        for section_name in section_names:
            section = section[section_name]
        section[field_name] = _parse_tuple(text) if isinstance(current_values[key], tuple | list) else text


def _parse_tuple(text: str) -> tuple[Any, ...]:
    """Parse a tuple that is written as "(2, 6)", "2,6" or "vision,text"."""
    try:
        value = ast.literal_eval(text)
    except ValueError, SyntaxError:
        return tuple(filter(None, map(str.strip, text.strip("()[]").split(","))))
    return tuple(value) if isinstance(value, tuple | list) else (value,)
