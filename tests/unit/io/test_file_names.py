"""File names built from user text."""

import itertools
import unicodedata

import hypothesis
from hypothesis import strategies as st

from refseg_jax.io.file_names import FileNameAllocator, generate_numbered_names

TEXTS = st.text(max_size=300) | st.sampled_from(["é", "E\u0301", "犬" * 200])


def test_numbered_names_start_with_the_base():
    assert list(itertools.islice(generate_numbered_names("coco"), 3)) == ["coco", "coco_2", "coco_3"]


@hypothesis.given(st.lists(st.tuples(TEXTS, TEXTS)))
def test_allocated_names_are_short_and_unique_on_any_file_system(tmp_path_factory, text_pairs):
    directory = tmp_path_factory.mktemp("names")
    paths = [FileNameAllocator(directory).create_file(".attention.jpg", *texts) for texts in text_pairs * 2]
    assert len({unicodedata.normalize("NFD", path.name).lower() for path in paths}) == len(paths)
    assert all(path.parent == directory and len(path.name.encode()) <= 255 for path in paths)


def test_concurrent_allocators_do_not_reuse_a_name(tmp_path):
    first, second = FileNameAllocator(tmp_path), FileNameAllocator(tmp_path)
    names = [allocator.create_file(".json", "a dog").name for allocator in (first, second, first)]
    assert names == ["a_dog.json", "a_dog_2.json", "a_dog_3.json"]
