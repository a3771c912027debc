"""Lets a union of built-in config types also accept the types that `refseg_jax.register_model` adds at run time."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, get_args

import pydantic

from ..errors import UserError


def make_unregistered_error(kind: str, name: str, known_names: list[str]) -> UserError:
    """Return the error for the `name` of a model, backbone or loss that is neither built in nor registered."""
    alternatives = f" (the known names are {', '.join(known_names)})" if known_names else ""
    return UserError(
        f"there is no {kind} named {name!r:.80}{alternatives}. If it is custom code, run the code that calls "
        "refseg_jax.register_model() first: import it in Python, or give its file as --config to "
        "`python -m refseg_jax.main`. Code is never imported from a model directory"
    )


def make_custom_validator(
    builtin_union: Any, get_types: Callable[[], Mapping[str, type]], kind: str
) -> pydantic.WrapValidator:
    """Return the validator with which `builtin_union` parses the values of custom types too.

    Args:
        builtin_union: The union of the built-in config types, which their field `name` discriminates.
        get_types: Returns the built-in and the custom config types by name. It is called for each value.
        kind: What the types describe, for an error message.
    """
    builtin_types = get_args(builtin_union)

    def validate_config(values: Any, validate_builtin: Callable[[Any], Any]) -> Any:
        name, config_types = values.get("name") if isinstance(values, dict) else None, get_types()
        if isinstance(name, str) and name not in config_types:
            raise make_unregistered_error(kind, name, list(config_types))
        if isinstance(name, str) and config_types[name] not in builtin_types:
            return pydantic.TypeAdapter(config_types[name]).validate_python(values)
        return validate_builtin(values)

    return pydantic.WrapValidator(validate_config)


def make_custom_serializer(builtin_union: Any) -> pydantic.WrapSerializer:
    """Return the serializer with which a field of the type `builtin_union` accepts a custom config too."""

    def serialize_config(config: Any, serialize_builtin: Callable[[Any], Any]) -> Any:
        return serialize_builtin(config) if type(config) in get_args(builtin_union) else dataclasses.asdict(config)

    return pydantic.WrapSerializer(serialize_config)
