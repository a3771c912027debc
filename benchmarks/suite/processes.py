"""Calls a function in a new process, so that the caller neither claims the accelerator nor keeps the memory."""

import concurrent.futures
import multiprocessing
import os
import pkgutil
from typing import Any

CPU_ONLY = {"JAX_PLATFORMS": "cpu"}


def _call_entry_point(entry_point: str, arguments: tuple, environment: dict[str, str]) -> Any:
    os.environ.update(environment)  # before the entry point's module imports JAX
    return pkgutil.resolve_name(entry_point)(*arguments)


def call_in_subprocess(entry_point: str, *arguments: Any, environment: dict[str, str]) -> Any:
    """Return the result of the function "module:name" in a process that has the further variables `environment`."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_call_entry_point, entry_point, arguments, environment).result()
