"""Reading sections and options of a Hugging Face `config.json`."""

from collections.abc import Mapping
from typing import Any

from ..errors import UserError


def get_config_section(config_json: Mapping[str, Any], key: str, origin: object) -> dict[str, Any]:
    """Return the nested config `key`, without the null values by which transformers selects a default."""
    section = config_json.get(key) or {}
    if not isinstance(section, Mapping):
        raise UserError(f"{origin}: {key} must be a JSON object, got {section!r:.80}")
    return {name: value for name, value in section.items() if value is not None}


def rename_options(section: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the options that `section` sets. `keys` maps each field name to its key in `section`."""
    return {field: section[key] for field, key in keys.items() if key in section}


def check_fixed_options(section: Mapping[str, Any], expected: Mapping[str, Any], origin: object) -> None:
    """Raise `UserError` if `section` changes an option for which only the `expected` value is implemented."""
    for key, value in expected.items():
        if section.get(key, value) != value:
            raise UserError(f"{origin}: {key} must be {value!r}, got {section[key]!r:.80}")
