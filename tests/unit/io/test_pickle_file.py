"""The limits of the restricted pickle reader."""

import json
import pickle
import struct
import zipfile

import pytest

from refseg_jax import UserError
from refseg_jax.io.pickle_file import load_pickle
from refseg_jax.io.torch_file import read_torch_file


def make_exponential_list():
    value = []
    for _ in range(60):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(b"Nr" + struct.pack("<I", 2**31) + b".", "memo index", id="binary_memo_of_32_gb"),
        pytest.param(b"Np2147483648\n.", "memo index", id="text_memo_of_32_gb"),
        pytest.param(b"\x96" + struct.pack("<Q", 2**36) + b".", "corrupt", id="bytearray_of_64_gb"),
        pytest.param(b"})" + b"\x85" * 10**6 + b"Ns.", "a key of over 100 items", id="hash_overflows_stack"),
        pytest.param(b"})" + b"2\x86" * 60 + b"Ns.", "a key of over 100 items", id="hash_takes_exponential_time"),
        pytest.param(b"]" * 101 + b"a" * 100 + b".", "the limit is 100 levels", id="deep_list"),
        pytest.param(b"]2a.", "nested too deeply", id="cyclic_list"),
        pytest.param(pickle.dumps(make_exponential_list()), "repeats its own content", id="exponential_list"),
    ],
)
def test_pickle_over_a_limit_is_rejected(data, message):
    with pytest.raises(UserError, match=message):
        load_pickle(data, "a.p")


@pytest.mark.parametrize("protocol", range(6))
def test_pickle_within_the_limits_is_read(protocol):
    shared = ["é", 2**70, 0.5, None, (1, (2, ()), 3, 4)]
    deep = json.loads("[" * 99 + "]" * 99)
    content = {"shared": [shared, shared], "long": tuple(range(12_000)), (1, "a"): 2, "deep": deep}
    assert load_pickle(pickle.dumps(content, protocol), "a.p") == content


def test_python_2_strings_are_decoded_as_utf8():
    assert load_pickle(b"(lp0\nS'caf\\xc3\\xa9'\np1\naU\x02\xc3\xa9a.", "a.p") == ["café", "é"]


@pytest.mark.parametrize(
    ("copy_instructions", "message"),
    [(b"h\0h\1\x85R", "argument"), (b"h\0)Rh\1b", "1,000,000 attributes")],
    ids=["constructor", "setstate"],
)
def test_checkpoint_that_copies_a_dict_repeatedly_is_rejected(tmp_path, copy_instructions, message):
    items = b"".join(b"M" + struct.pack("<H", key) + b"N" for key in range(20_000))
    data = b"ccollections\nOrderedDict\nq\0}q\1(" + items + b"u" + copy_instructions * 9000 + b"."
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", data)
    with pytest.raises(UserError, match=message):
        read_torch_file(tmp_path / "a.pt")
