"""Pretrained networks on the Hugging Face Hub, pinned to a revision and checked against recorded checksums."""

import contextlib
import hashlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import huggingface_hub  # imports its submodules lazily

from ..errors import UserError
from . import files


class PinnedRepository(NamedTuple):
    """The commit of a Hub repository, and the files that are downloaded from it."""

    revision: str
    size: int  # the total of the files, in bytes
    checksums: Mapping[str, str]  # SHA-256 by file name


OWLVIT_BASE = "google/owlvit-base-patch32"
SIGLIP2_BASE = "google/siglip2-base-patch16-224"
SAM2_TINY = "facebook/sam2.1-hiera-tiny"
PINNED_REPOSITORIES = {
    OWLVIT_BASE: PinnedRepository(
        "cbc355fb364588351c5d51c7f74465e8e7ec6f72",
        614_572_939,
        {
            "config.json": "b5934e0d2933194b8a85f93674e577feaa1a1ba2dc1d143b2d5e5305ff7a9d7c",
            "vocab.json": "e089ad92ba36837a0d31433e555c8f45fe601ab5c221d4f607ded32d9f7a4349",
            "merges.txt": "9fd691f7c8039210e0fced15865466c65820d09b63988b0174bfe25de299051a",
            "model.safetensors": "4dbe0399f0b7d7c8dddf1535a98769cc30743bebc877aea681998c8d984ce52b",
        },
    ),
    SIGLIP2_BASE: PinnedRepository(
        "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
        1_505_042_160,
        {
            "config.json": "fe8b5fe6d5734360678fd71c11c21e1ea3364bd8598d34295d9206335973ffd7",
            "tokenizer.model": "61a7b147390c64585d6c3543dd6fc636906c9af3865a5548f27f31aee1d4c8e2",
            "model.safetensors": "612923381c76ec5a9bed335d1c48827e3f2e506ac31b044b63b2031fadee6a0b",
        },
    ),
    SAM2_TINY: PinnedRepository(
        "de431c4043854a71d8101e17995dfe596bf101a5",
        155_913_759,
        {
            "config.json": "860aff9751b139d83a4ad7df1e5535416fded533e0ead02625edbefcb9953cce",
            "model.safetensors": "48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
        },
    ),
}


def fetch_pinned_repositories(names: Sequence[str]) -> dict[str, Path]:
    """Return the verified local directory of each of `names` that is pinned and is not itself a local directory.

    Cached files cost no request. All downloads run back to back, on one connection, before any file is hashed.
    """
    pinned_names = [name for name in names if name in PINNED_REPOSITORIES and not Path(name).is_dir()]
    directories = {name: _download_missing_files(name) for name in pinned_names}
    for name, directory in directories.items():
        for filename, expected in PINNED_REPOSITORIES[name].checksums.items():
            if (actual := compute_sha256(directory / filename)) != expected:
                raise UserError(
                    f"{filename} of {name} is corrupt: expected SHA-256 {expected}, got {actual}. "
                    f"Delete {(directory / filename).resolve()} to download it again"
                )
    return directories


def _download_missing_files(name: str) -> Path:
    revision, size, checksums = PINNED_REPOSITORIES[name]
    paths = {file: huggingface_hub.try_to_load_from_cache(name, file, revision=revision) for file in checksums}
    missing = [filename for filename, path in paths.items() if not isinstance(path, str)]
    if missing:
        print(f"Downloading {name} ({format_size(size)}) from the Hugging Face Hub", file=sys.stderr)
    for filename in missing:
        try:
            paths[filename] = huggingface_hub.hf_hub_download(name, filename, revision=revision)
        except (OSError, huggingface_hub.utils.httpx.HTTPError) as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise UserError(f"cannot download {filename} of {name}: {cause}\nRun the command again to retry") from None
    return Path(str(paths["config.json"])).parent


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 of `path`. It is cached until the file changes, since hashing gigabytes takes seconds."""
    status = path.stat()
    version = path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    cache_key = hashlib.sha256(repr(version).encode()).hexdigest()
    cache_path = files.get_cache_directory() / "checksums" / f"{cache_key}.json"
    if cache_path.exists():
        return files.read_json(cache_path)
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    with contextlib.suppress(OSError):  # a read-only cache costs only time
        files.write_json(cache_path, checksum)
    return checksum


def format_size(byte_count: int) -> str:
    """Return `byte_count` as text, such as "156 MB" or "1.5 GB"."""
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.0f} MB"
