"""The package's exception types, and context managers that turn failures into one-line messages."""

import contextlib
import sys
from collections.abc import Iterator

RETRYABLE_EXIT_CODE = 70  # after a failure that the input did not cause; a launcher then restarts the run
INTERRUPT_EXIT_CODE = 130  # the shell's convention for SIGINT

# What parsing code raises when its input does not have the expected structure.
_PARSE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError, EOFError)


class UserError(ValueError):
    """The input is invalid. The message names the file or key, and the cause."""


class StorageUnavailableError(Exception):
    """Remote storage did not respond. The failure is transient, so the same command may succeed later."""


@contextlib.contextmanager
def add_error_context(location: object) -> Iterator[None]:
    """Convert a parse error or a `UserError` to a `UserError` whose message starts with `location`."""
    try:
        yield
    except _PARSE_ERRORS as error:
        raise UserError(f"{location}: {_format_cause(error)}") from None


@contextlib.contextmanager
def wrap_corruption_errors(name: object) -> Iterator[None]:
    """Convert a parse error to a `UserError` that reports `name` as corrupt.

    Use this for files that a program wrote, which are malformed only if they have changed since.
    """
    try:
        yield
    except UserError:
        raise
    except _PARSE_ERRORS as error:
        raise UserError(f"{name} is corrupt: {_format_cause(error)}") from None


def _format_cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "the content is nested too deeply"
    if isinstance(error, KeyError):
        return f"the field {error} is missing"
    return str(error)


@contextlib.contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit with a message and no traceback if the input, the machine or the storage causes a failure."""
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: this machine ran out of memory")
    except StorageUnavailableError as error:
        print(f"interrupted: {error}", file=sys.stderr)
        sys.exit(RETRYABLE_EXIT_CODE)
    except KeyboardInterrupt:
        sys.exit(INTERRUPT_EXIT_CODE)
