"""Mutations of a file's bytes, of its words, or of the values in its structure."""

import io
import json
import math
import pickle
import pickletools
import re
import zipfile

import numpy as np
from helpers.goldens import save_like_torch

from refseg_jax.io.torch_file import read_torch_file

NUMBERS = [0, -1, 1, 2, 0.5, 255, -1e-9, 70_000, 2**31, 2**63, -(2**70), 1e30, 1e308, -1e308, math.inf, math.nan]
TEXTS = ["", " ", "0", "..", "../../escaped", "/", "/dev/zero", "a\0b", "\ud800", "²", "é" * 300, "x " * 6000, "<b>"]
WORDS = [*map(str, NUMBERS), *TEXTS, "9" * 5000, "[" * 3000, "&a [*a]", '"', "\n", "\r", ",", ";", "{}", "null", "<a>"]
OPCODES = [opcode.code.encode("latin-1") for opcode in pickletools.opcodes]
TEXT_SUFFIXES = (".txt", ".csv", ".jsonl", ".xml", ".yaml")


def flip_bit(path, marker):
    """Flip one bit of the first occurrence of the bytes `marker` in the file at `path`."""
    data = bytearray(path.read_bytes())
    data[data.index(marker)] ^= 1
    path.write_bytes(data)


def mutate_file(path, rng):
    """Return the content of `path` with a random mutation that suits its format. The file is not modified."""
    data, variant = path.read_bytes(), rng.random()
    if path.suffix == ".pt" and variant < 0.9:
        return _mutate_checkpoint(path, rng) if variant < 0.5 else _mutate_zipped_pickle(data, rng)
    if path.suffix == ".json" and variant < 0.8:
        return json.dumps(_mutate_structure(json.loads(data), rng)).encode()
    if path.suffix == ".p" and variant < 0.5:
        return pickle.dumps(_mutate_structure(pickle.loads(data), rng), rng.randrange(6))
    if path.suffix in TEXT_SUFFIXES and variant < 0.8:
        return _mutate_words(data, rng)
    return _mutate_bytes(data, rng)


def _mutate_words(data, rng):
    words = re.split(r"([\w.]+)", data.decode("latin-1"))
    for _ in range(rng.randint(1, 3)):
        words[rng.randrange(len(words))] = rng.choice(rng.choice([WORDS, words]))
    return "".join(words).encode(errors="surrogatepass")


def _mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        # Prefer the two ends of the file, where headers and indexes are.
        offset = rng.choice([rng.randint(0, len(data)), rng.randint(0, 200), len(data) - rng.randint(0, 200)])
        size, copy_offset = rng.choice([1, 1, 2, 4, 30]), rng.randint(0, len(data))
        chunks = [rng.randbytes(size), b"\0" * size, b"\xff" * size, data[copy_offset:][:size], rng.choice(OPCODES)]
        chunk = rng.choice(chunks) * rng.choice([1] * 20 + [50_000])
        replaced_size = rng.choice([len(chunk)] * 6 + [0, size, len(data)])
        data[offset : offset + replaced_size] = chunk
    return bytes(data)


def _mutate_structure(content, rng):
    root = [content]
    for _ in range(rng.choice([1, 1, 2, 4])):
        parent, key = _sample_entry(root, rng)
        variant = rng.random()
        if variant < 0.1 and parent is not root:
            del parent[key]
        elif variant < 0.2 and isinstance(parent, dict):
            new_key = rng.choice([*TEXTS, re.sub(r"\d+", "999999999", key)])
            parent[new_key] = parent.pop(key)
        else:
            parent[key] = _sample_replacement(parent[key], rng)
    return root[0]


def _sample_entry(root, rng):
    """Return a container inside the one-element list `root` and one of its keys, most often those of a leaf."""
    parent, key = root, 0
    while isinstance(parent[key], list | dict) and parent[key] and rng.random() < 0.93:
        parent = parent[key]
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
    return parent, key


def _sample_replacement(value, rng):
    if isinstance(value, np.ndarray) and rng.random() < 0.8:
        random_shape = [rng.randint(0, 9) for _ in value.shape]
        return np.zeros(rng.choice([(), (0,), value.shape[::-1], (10**9, 0), (*value.shape, 1), random_shape]))
    if isinstance(value, str | int | float) and rng.random() < 0.6:
        return rng.choice(TEXTS if isinstance(value, str) else NUMBERS)
    depth = rng.choice([3, 70, 300])
    containers = [[], {}, [value], [value] * 3, {"a": value}, json.loads("[" * depth + "]" * depth)]
    return rng.choice([None, True, *containers, rng.choice(NUMBERS), rng.choice(TEXTS)])


def _mutate_checkpoint(path, rng):
    content = read_torch_file(path)
    if "cfg" in content:
        content["cfg"] = {"model": dict(content["cfg"]["model"])}
    return save_like_torch(io.BytesIO(), _mutate_structure(content, rng)).getvalue()


def _mutate_zipped_pickle(data, rng):
    """Rewrite the archive with valid checksums, so that the mutation reaches the pickle reader."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(buffer, "w") as destination:
        for name in source.namelist():
            member = source.read(name)
            destination.writestr(name, _mutate_bytes(member, rng) if name.endswith(".pkl") else member)
    return buffer.getvalue()
