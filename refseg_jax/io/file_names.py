"""File names that are built from user text and do not collide on any file system."""

import hashlib
import itertools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

MAX_PART_BYTES = 90  # two parts, a number and a suffix stay well under the 255 bytes that file systems allow

_MAX_SOURCE_BYTES = 50  # leaves room in a part for `_rf_` and Roboflow's 32 hexadecimal digits
# Each augmented copy of a.jpg is a_jpg.rf.<hash>.jpg. Tools that rename files may replace the dots, or add a suffix.
_ROBOFLOW_COPY_PATTERN = re.compile(
    r"(.+?_(?:jpe?g|jfif|mpo|png|webp|hei[cf]|avif|tiff?|bmp|gif|jp2|p[gp]m)(?=[._]rf[._])"
    r"|.+?(?=\.rf\.\w+\.\w+$|[._-]rf[._-][0-9a-f]{16}))",
    re.IGNORECASE,
)


def sanitize_name(text: str) -> str:
    """Return the letters and digits of `text`, in any script, with `_` between the words.

    The result is truncated to `MAX_PART_BYTES` bytes of UTF-8. It has the same `parse_roboflow_source` as `text`.
    """
    name = _join_words(text)
    if match := _ROBOFLOW_COPY_PATTERN.match(name):
        name = _shorten_source_name(match[0]) + name[match.end() :]
    return _truncate_name(name, MAX_PART_BYTES)


def parse_roboflow_source(file_name: str) -> str | None:
    """Return a key that is equal for Roboflow's augmented copies of one image, or None for any other `file_name`."""
    match = _ROBOFLOW_COPY_PATTERN.match(file_name)
    return _shorten_source_name(_join_words(match[0])) if match else None


def _join_words(text: str) -> str:
    characters = [
        character if unicodedata.category(character)[0] in "LMN" else " "  # letters, combining marks and numbers
        for character in unicodedata.normalize("NFC", text)
    ]
    return "_".join("".join(characters).split())


def _truncate_name(name: str, max_bytes: int) -> str:
    return name.encode()[:max_bytes].decode(errors="ignore").rstrip("_")


def _shorten_source_name(name: str) -> str:
    """Return `name` in at most `_MAX_SOURCE_BYTES` bytes. A hash distinguishes long names that share a prefix."""
    if len(name.encode()) <= _MAX_SOURCE_BYTES:
        return name
    suffix = f"_{hashlib.sha256(name.encode()).hexdigest()[:10]}_{_truncate_name(name.rpartition('_')[2], 4)}"
    return _truncate_name(name, _MAX_SOURCE_BYTES - len(suffix.encode())) + suffix


def normalize_name(stem: str) -> str:
    """Return a key for `stem` that is equal for all the names that macOS or Windows treats as the same file."""
    return unicodedata.normalize("NFD", stem).casefold()


def generate_numbered_names(base: str) -> Iterator[str]:
    """Yield `base`, `base_2`, `base_3` and so on, without end."""
    yield base
    for number in itertools.count(2):
        yield f"{base}_{number}"


class FileNameAllocator:
    """Allocates unused file names in `directory`, which is created if necessary.

    The unit of allocation is the stem, the part of a name before its first dot. So `a.json` also reserves `a.jpg`
    and `a.mask.png`.
    """

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self._used_stems = {normalize_name(path.name.partition(".")[0]) for path in directory.iterdir()}
        self._candidate_stems: dict[str, Iterator[str]] = {}  # by base name; numbering resumes where it stopped

    def create_file(self, suffix: str, *texts: str) -> Path:
        """Create an empty file with `suffix`, named after one or two `texts`, and return its path.

        The file is created exclusively, which reserves its stem against other processes.
        """
        parts = [sanitize_name(text) for text in texts]
        base = "_".join(part for part in parts if part) or "result"
        candidate_stems = self._candidate_stems.setdefault(base, generate_numbered_names(base))
        while True:
            stem = next(candidate_stems)
            if normalize_name(stem) in self._used_stems:
                continue
            self._used_stems.add(normalize_name(stem))
            path = self._directory / f"{stem}{suffix}"
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                continue
            return path
