"""Reading pickles without letting them run code, crash the interpreter or exhaust the memory."""

import io
import pickle
import pickletools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..errors import UserError
from .nesting import check_nesting

MAX_KEY_ITEMS = 100  # in a tuple that is used as a key: Python hashes tuples recursively, with no depth limit
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_HASHED_OPERANDS = {  # the operands that become dict keys or set members, by opcode name
    "SETITEM": slice(1, None, 2),
    "SETITEMS": slice(1, None, 2),
    "DICT": slice(0, None, 2),
    "ADDITEMS": slice(1, None),
    "FROZENSET": slice(None),
}


def load_pickle(
    data: bytes,
    name: object,
    allowed_globals: Mapping[str, Any] | None = None,
    persistent_load: Callable[[Any], Any] | None = None,
) -> Any:
    """Return the content of a pickle that holds only built-in containers, scalars and `allowed_globals`.

    Args:
        data: The pickle.
        name: Identifies the file in error messages.
        allowed_globals: The object to substitute for each permitted global, such as "argparse.Namespace".
        persistent_load: Resolves the pickle's persistent ids.
    """
    substitutes = allowed_globals or {}

    class RestrictedUnpickler(pickle.Unpickler):
        def find_class(self, module: str, attribute: str) -> Any:
            global_name = f"{module}.{attribute}"
            if global_name not in substitutes:
                raise UserError(f"{name} refers to {global_name}, which is not allowed: a file may hold data, not code")
            return substitutes[global_name]

        def persistent_load(self, persistent_id: Any) -> Any:
            return (persistent_load or super().persistent_load)(persistent_id)

    try:
        _check_instructions(data)
        content = RestrictedUnpickler(io.BytesIO(data), encoding="utf-8").load()  # Python 2 wrote text as UTF-8 bytes
    except UserError:
        raise
    except Exception as error:  # a corrupt pickle can raise almost any exception
        raise UserError(f"{name} is corrupt, or is not a pickle: {error!s:.200}") from None
    check_nesting(content, name, len(data))
    return content


def _check_instructions(data: bytes) -> None:
    """Simulate the unpickler without building objects, since it would allocate any size that the data declares.

    Each value on the stack and in the memo is replaced by the maximum number of items that hashing it may visit.
    """
    stack: list[int] = []
    memo: dict[Any, int] = {}
    marks = [0]
    for opcode, argument in _read_instructions(data):
        if opcode.name in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            if argument and argument > len(data):
                raise ValueError(f"the memo index {argument} exceeds the file size")
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif opcode.name in ("GET", "BINGET", "LONG_BINGET", "DUP"):
            stack.append(stack[-1] if argument is None else memo[argument])
        elif opcode.name == "MARK":
            marks.append(len(stack))
        elif not opcode.stack_before:
            stack += [1] * len(opcode.stack_after)
        else:
            _apply_opcode(opcode, stack, marks)


def _apply_opcode(opcode: pickletools.OpcodeInfo, stack: list[int], marks: list[int]) -> None:
    """Replace the operands of `opcode` on `stack` with its results."""
    if pickletools.markobject in opcode.stack_before:
        start = marks.pop() - opcode.stack_before.index(pickletools.markobject)
    else:
        start = len(stack) - len(opcode.stack_before)
    if start < marks[-1]:
        raise ValueError(f"{opcode.name} has too few operands")
    operands = stack[start:]
    if opcode.name in _HASHED_OPERANDS and max(operands[_HASHED_OPERANDS[opcode.name]], default=0) > MAX_KEY_ITEMS:
        raise ValueError(f"it has a key of over {MAX_KEY_ITEMS} items")
    is_tuple = opcode.name.startswith("TUPLE")
    item_count = min(1 + sum(operands), MAX_KEY_ITEMS + 1) if is_tuple else max(operands, default=1)
    stack[start:] = [item_count] * len(opcode.stack_after)


def _read_instructions(data: bytes) -> Iterator[tuple[pickletools.OpcodeInfo, Any]]:
    """Yield each opcode and its argument. Unlike `pickletools.genops`, this accepts non-ASCII Python 2 strings."""
    file = io.BytesIO(data)
    while (code := file.read(1)) != pickle.STOP:
        opcode = _OPCODES.get(code)
        if opcode is None:
            raise ValueError(f"{code!r} is not an opcode" if code else "it is truncated")
        if code == pickle.STRING:
            yield opcode, file.readline()
        else:
            yield opcode, opcode.arg.reader(file) if opcode.arg else None
