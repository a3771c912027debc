"""The losses, models and backbones that `refseg_jax.register_model` has added. This module does not import JAX."""

import ast
import contextlib
import functools
import hashlib
import inspect
import json
import sys
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from ..config.custom_types import make_unregistered_error
from ..data.loader import Arrays, Batch
from ..errors import UserError
from .base import ModelConfig

# The config keys that select custom code.
LOSS_KEY, MODEL_KEY, BACKBONE_KEY = "train.loss", "model.name", "model.vision.name"
# Each loss function and Flax module class, by the config key and the value that select it.
CUSTOM_CODE: dict[tuple[str, str], Any] = {}


def get_loss_method(name: str) -> str | Callable[[Any, Batch], Arrays]:
    """Return the `method` of a Flax module's `apply` that computes the loss `name`. "" selects the model's own."""
    if not name:
        return "loss"
    if (LOSS_KEY, name) not in CUSTOM_CODE:
        known_names = [known_name for key, known_name in CUSTOM_CODE if key == LOSS_KEY]
        raise UserError(f"{LOSS_KEY}: {make_unregistered_error('loss', name, known_names)}")
    loss_function = CUSTOM_CODE[LOSS_KEY, name]

    def compute_losses(module: Any, batch: Batch) -> Arrays:
        output = loss_function(module, batch)
        losses = dict(output) if isinstance(output, Mapping) else {"loss": output}
        shapes = {key: getattr(value, "shape", type(value).__name__) for key, value in losses.items()}
        if "loss" not in losses or any(shape != () for shape in shapes.values()):
            raise UserError(
                f'the loss {name!r} must return a scalar array, or a dict of them with the key "loss", got {shapes}: '
                "average each term with compute_masked_mean(term, batch.valid)"
            )
        return losses

    return compute_losses


def has_custom_network(config: ModelConfig) -> bool:
    """Return whether the architecture or the vision backbone of `config` is defined outside this package."""
    return bool(_select_custom_code(config, loss_name=""))


def fingerprint_custom_code(config: ModelConfig, loss_name: str) -> dict[str, str]:
    """Return a hash of each custom function and class that a run uses, by the config key that selects it.

    It covers the JSON-serializable values and the code of the same module that the source refers to by name, but not
    comments or formatting. Code without a source file is omitted.
    """
    fingerprints = {}
    for key, name in _select_custom_code(config, loss_name):
        with contextlib.suppress(OSError, TypeError, SyntaxError, AttributeError):
            description = _describe_code(CUSTOM_CODE[key, name], visited_names=set())
            fingerprints[key] = hashlib.sha256(f"{name}\n{description}".encode()).hexdigest()[:16]
    return fingerprints


def _describe_code(code: Any, visited_names: set[str]) -> str:
    """Return the normalized source of the function or class `code`, followed by the values that it refers to."""
    if isinstance(code, functools.partial):
        arguments = json.dumps([code.args, code.keywords], default=lambda value: type(value).__name__)
        return f"{_describe_code(code.func, visited_names)}\n{arguments}"
    code = inspect.unwrap(code)
    visited_names.add(code.__qualname__)
    tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    name_nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    local_names = {node.id for node in name_nodes if isinstance(node.ctx, ast.Store)}
    local_names |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    if inspect.isfunction(code):
        namespace = {**code.__globals__, **inspect.getclosurevars(code).nonlocals}
    else:
        namespace = vars(sys.modules[code.__module__])
    lines = [ast.unparse(tree)]
    for name in sorted(({node.id for node in name_nodes} - local_names) & namespace.keys()):
        value = namespace[name]
        with contextlib.suppress(OSError, TypeError, ValueError, SyntaxError, AttributeError):
            if not callable(value):
                lines.append(f"{name} = {json.dumps(value)}")
            elif value.__module__ == code.__module__ and value.__qualname__ not in visited_names:
                lines.append(_describe_code(value, visited_names))
    return "\n".join(lines)


def _select_custom_code(config: ModelConfig, loss_name: str) -> list[tuple[str, str]]:
    backbone_name = config.vision.name if "vision" in config.backbones else ""
    selections = [(LOSS_KEY, loss_name), (MODEL_KEY, config.name), (BACKBONE_KEY, backbone_name)]
    return [selection for selection in selections if selection in CUSTOM_CODE]
