import pytest
from helpers.label_files import prepare_examples


@pytest.fixture
def prepare_source(tmp_path):
    """Return a function that prepares a source without an automatic val split, and returns the examples by split."""

    def prepare_without_val(format_name, source, *options):
        return prepare_examples(format_name, source, tmp_path / "out", "--val-fraction", 0, *options)

    return prepare_without_val
