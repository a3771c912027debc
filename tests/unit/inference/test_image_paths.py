"""Resolving a command line's sources to image paths."""

from pathlib import Path

import pytest

from refseg_jax import UserError
from refseg_jax.inference.image_paths import find_image_paths, split_sources_and_expressions


@pytest.fixture(autouse=True)
def image_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images/more").mkdir(parents=True)
    for name in ["a.jpg", "a.PNG", "b [1].png", "more/a.jpg", "notes.txt", "._a.jpg"]:
        Path("images", name).touch()


def test_paths_that_the_shell_expanded_are_separated_from_expressions():
    expanded = sorted(map(str, Path("images").glob("[!.]*")))
    expressions = ["images", ".", "left/right", "x" * 5000]
    assert split_sources_and_expressions(expanded[0], [*expanded[1:], *expressions]) == (expanded, expressions)


@pytest.mark.parametrize("source", ["mistyped.JPG", "images/more", "trips/*.png"])
def test_a_second_source_is_not_an_expression(source):
    assert split_sources_and_expressions("a.jpg", [source, "red"]) == (["a.jpg", source], ["red"])


def test_sources_resolve_in_order_without_duplicates():
    actual = find_image_paths(["images/b [1].png", "images/**/a.jpg", "images/a.jpg"], Path("out"))
    assert actual == [Path("images", name) for name in ("b [1].png", "a.jpg", "more/a.jpg")]


def test_a_pattern_without_matches_is_rejected():
    with pytest.raises(UserError, match="found no images in nowhere"):
        find_image_paths(["nowhere/*"], Path("out"))


@pytest.mark.parametrize("source", ["images/coco", "images/*/a.jpg"])
def test_a_directory_named_coco_without_the_marker_file_is_input(source):
    Path("images/more").rename("images/coco")
    assert find_image_paths([source], Path("images")) == [Path("images/coco/a.jpg")]
