"""Reads the kernels of a compiled function from the text of its optimized HLO."""

import collections
import math
import re
from typing import NamedTuple

COLLECTIVE_OPCODES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
# These rename a buffer or transfer control, and launch no kernel.
FREE_OPCODES = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier"}

COMPUTATION_PATTERN = re.compile(r"(?P<entry>ENTRY )?%(?P<name>[\w.\-]+) \(.*\{")
INSTRUCTION_PATTERN = re.compile(
    r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<shape>.*?) (?P<opcode>[a-z][\w-]*)\((?P<operands>.*?)\)(?P<attributes>,.*)?"
)
WORKSPACE_PATTERN = re.compile(r", s8\[\d+\]\{0\}\)$")  # cuBLAS's scratch buffer is the last of its results
ARRAY_PATTERN = re.compile(r"(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Kernel(NamedTuple):
    """One instruction that the device executes."""

    opcode: str
    source: str  # the path of the modules and the JAX operation that it was compiled from
    result_bytes: int  # without cuBLAS's workspace
    operand_bytes: int  # an operand counts in full, even if the kernel reads only a slice of it
    loop: str | None  # the name of the body of the innermost enclosing loop
    launch_count: int  # per call of the function; a loop whose trip count is not constant counts once

    @property
    def moved_bytes(self) -> int:
        """The bytes that all launches read and write."""
        return self.launch_count * (self.result_bytes + self.operand_bytes)


def list_kernels(hlo_text: str) -> list[Kernel]:
    """Return the kernels of the entry computation of `hlo_text`, and of the loops and the calls inside it."""
    computations, entry_name = _parse_computations(hlo_text)

    def visit_computation(computation: str, loop: str | None, launch_count: int) -> list[Kernel]:
        instructions = computations[computation]
        sizes = {
            instruction["name"]: _count_bytes(WORKSPACE_PATTERN.sub("", instruction["shape"]))
            for instruction in instructions
        }
        kernels = []
        for instruction in instructions:
            opcode, attributes = instruction["opcode"], instruction["attributes"] or ""
            if opcode == "while":
                body = _find_first_group(r"body=%([\w.\-]+)", attributes)
                trip_count = _find_first_group(r'"known_trip_count":\{"n":"(\d+)"', attributes) or 1
                kernels += visit_computation(body, body, launch_count * int(trip_count))
            elif opcode in ("call", "async-start"):
                kernels += visit_computation(
                    _find_first_group(r"(?:to_apply|calls)=%([\w.\-]+)", attributes), loop, launch_count
                )
            elif opcode not in FREE_OPCODES and not opcode.endswith("-done"):
                operand_bytes = sum(sizes[name] for name in re.findall(r"%([\w.\-]+)", instruction["operands"]))
                source, result_bytes = _find_first_group(r'op_name="([^"]*)"', attributes), sizes[instruction["name"]]
                opcode = opcode.removesuffix("-start")
                kernels.append(Kernel(opcode, source, result_bytes, operand_bytes, loop, launch_count))
        return kernels

    return visit_computation(entry_name, None, 1)


def _parse_computations(hlo_text: str) -> tuple[dict[str, list[re.Match[str]]], str]:
    """Return the instructions of each computation by its name, and the name of the entry computation."""
    computations = collections.defaultdict(list)
    name = entry_name = ""
    for line in hlo_text.splitlines():
        if header := COMPUTATION_PATTERN.fullmatch(line):
            name = header["name"]
            entry_name = name if header["entry"] else entry_name
        elif instruction := INSTRUCTION_PATTERN.fullmatch(line):
            computations[name].append(instruction)
    return computations, entry_name


def _count_bytes(shape: str) -> int:
    """Return the size of an array or a tuple whose HLO type is `shape`, such as "(f32[8,2]{1,0}, pred[])"."""
    bit_count = 0
    for _, item_bits, dimensions in ARRAY_PATTERN.findall(shape):
        bit_count += int(item_bits or 8) * math.prod(int(size) for size in dimensions.split(",") if size)
    return bit_count // 8


def _find_first_group(pattern: str, text: str) -> str:
    """Return the first group of the first match of `pattern` in `text`, or "" if there is no match."""
    match = re.search(pattern, text)
    return match[1] if match else ""
