"""The official checkpoints that are registered by name. Each is downloaded and converted once."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import UserError
from ..io import files

TIMEOUT_SECONDS = 120


def get_converted_directory(name: str) -> Path:
    """Return the model directory that caches the registered model `name`. It need not exist yet."""
    return files.get_cache_directory() / "models" / name


@contextmanager
def download_checkpoint(name: str, drive_file_id: str) -> Iterator[Path]:
    """Download a file from Google Drive, with a progress bar on a terminal, and yield its temporary path."""
    import gdown  # slow to import

    print(f"Downloading {name} from its authors' Google Drive", file=sys.stderr)
    with files.reserve_scratch_directory(get_converted_directory(f"{name}.pt")) as directory:
        path = directory / f"{name}.pt"
        try:
            gdown.download(
                id=drive_file_id,
                output=str(path),
                use_cookies=False,
                timeout=TIMEOUT_SECONDS,
                retries=3,
                quiet=not sys.stderr.isatty(),
            )
        except (gdown.exceptions.DownloadError, OSError) as error:
            raise UserError(
                f"cannot download {name}: {' '.join(str(error).split())[:200]}\n"
                f"Save https://drive.google.com/file/d/{drive_file_id}/view with a browser, and give that file's path"
            ) from None
        yield path
