"""Frozen, validated settings, which are parsed from a `ConfigDict` or a stored `config.json`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import pydantic

from ..errors import UserError

PositiveInt = Annotated[int, pydantic.Field(ge=1)]
LayerCount = Annotated[int, pydantic.Field(ge=1, le=256)]
Dimension = Annotated[int, pydantic.Field(ge=1, le=2**16)]  # the size of one axis of a parameter
ImageSize = Annotated[int, pydantic.Field(ge=1, le=4096)]  # a side of a network's input, in pixels
NonNegativeInt = Annotated[int, pydantic.Field(ge=0)]
NonNegativeFloat = Annotated[float, pydantic.Field(ge=0)]
PositiveFloat = Annotated[float, pydantic.Field(gt=0)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
ProperFraction = Annotated[float, pydantic.Field(ge=0, lt=1)]


@dataclasses.dataclass(frozen=True)
class Settings:
    """The base class of all configs. Checks between fields go in `__post_init__`, and raise `UserError`."""

    __pydantic_config__: ClassVar = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)


def parse_settings(settings_type: Any, values: Any, origin: str) -> Any:
    """Return an instance of `settings_type` built from the plain `values`.

    Raises:
        UserError: A value is invalid. The message names `origin` and the dotted key.
    """
    try:
        return pydantic.TypeAdapter(settings_type).validate_python(values)
    except pydantic.ValidationError as error:
        details = error.errors()[0]
        key = ".".join(_get_key_path(values, details["loc"]))
        message_parts = [origin, key, _format_validation_error(details)]
        raise UserError(": ".join(part for part in message_parts if part)) from None


def _format_validation_error(details: Mapping[str, Any]) -> str:
    if details["type"] == "value_error":
        return str(details["ctx"]["error"])
    if details["type"] == "unexpected_keyword_argument":
        return "there is no such setting"
    if details["type"] == "missing":
        return f"{details['loc'][-1]!r} is missing"
    message = details["msg"]
    return f"{message[0].lower()}{message[1:]}, got {details['input']!r:.80}"


def _get_key_path(values: Any, location: tuple[int | str, ...]) -> list[str]:
    """Return the parts of pydantic's `location` that index `values`. Pydantic also lists the members of a union."""
    path = []
    for part in location:
        is_key = isinstance(values, dict) and part in values
        is_index = isinstance(values, list | tuple) and isinstance(part, int) and part < len(values)
        if is_key or is_index:
            path.append(str(part))
            values = values[part]
    return path


def inherit_settings[S: Settings](settings: S, source: S, overridden_keys: Sequence[str] = ()) -> S:
    """Return `settings` with the value from `source` for each field that is at its default.

    The fields that the dotted `overridden_keys` name keep their value even if it is the default. So do `name`, which
    identifies the type, and the fields that `source` lacks because `settings` is an instance of a subclass.
    """
    changes = {}
    for field in dataclasses.fields(settings):
        if field.name in (*overridden_keys, "name") or not hasattr(source, field.name):
            continue
        value, source_value = getattr(settings, field.name), getattr(source, field.name)
        prefix = f"{field.name}."
        nested_keys = [key.removeprefix(prefix) for key in overridden_keys if key.startswith(prefix)]
        if isinstance(value, Settings) and type(value) is type(source_value):
            changes[field.name] = inherit_settings(value, source_value, nested_keys)
        elif value == field.default and not nested_keys:
            changes[field.name] = source_value
    return dataclasses.replace(settings, **changes)


def check_head_count(width: int, heads: int) -> None:
    """Raise `UserError` unless `width` can be split evenly among `heads` attention heads."""
    if width % heads:
        raise UserError(f"width must be divisible by heads, got a width of {width} and {heads} heads")
