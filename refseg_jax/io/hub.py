"""Finding a model's files in a local directory, a `gs://` directory or a repository on the Hugging Face Hub."""

from pathlib import Path
from typing import Any

import huggingface_hub  # imports its submodules lazily
from tokenizers import Tokenizer

from ..errors import UserError, add_error_context
from . import files

OFFICIAL_TOKENIZER = "google-bert/bert-base-uncased"
HUB_SCHEME = "hf://"  # as in hf://[spaces/ or datasets/]owner/name[@revision]/path
CHECKPOINT_SUFFIXES = (".pt", ".pth")


def find_file(model: str, filename: str) -> Path | None:
    """Return the local path of `filename` in `model`, downloading it if necessary, or None if there is no such file."""
    if model.startswith(HUB_SCHEME):
        return _download_file(f"{model.rstrip('/')}/{filename}", f"the Hugging Face Hub did not supply {model}")
    directory = files.parse_path(model)
    if directory.is_dir():
        path = directory / filename
        return files.get_local_copy(path) if path.is_file() else None
    if _looks_like_path(model, directory):  # a mistyped path must not be sent to the Hub
        raise UserError(f"{model}: no such file or directory")
    error_prefix = f"{model} is not a file or directory, and the Hugging Face Hub did not supply it"
    return _download_file(filename, error_prefix, repository=model)


def _looks_like_path(model: str, path: Path) -> bool:
    """Return whether `model`, which parses as `path`, is unlikely to be a repository name."""
    return (
        files.is_remote(model)
        or model.startswith(".")
        or model.endswith("/")
        or path.suffix in CHECKPOINT_SUFFIXES
        or len(path.parts) > 2
        or (len(path.parts) == 2 and path.parent.is_dir())
    )


def find_checkpoint(source: str) -> Path | None:
    """Return the local path of the file `source`, downloading it if necessary, or None if it is not a single file."""
    if not source.startswith(HUB_SCHEME):
        path = files.parse_path(source)
        return files.get_local_copy(path) if path.is_file() else None
    if not source.endswith(CHECKPOINT_SUFFIXES):
        return None
    local_path = _download_file(source, f"the Hugging Face Hub did not supply {source}")
    if local_path is None:
        raise UserError(f"{source}: that repository has no such file")
    return local_path


def _download_file(name: str, error_prefix: str, repository: str | None = None) -> Path | None:
    """Download the file `name` of `repository`, or else the `hf://` URI `name`. Return None if it does not exist."""
    location: dict[str, Any] = {"repo_id": repository, "filename": name}
    try:
        if not repository:
            uri = huggingface_hub.parse_hf_uri(name)
            location = {
                "repo_id": uri.id,
                "filename": uri.path_in_repo,
                "repo_type": uri.type,
                "revision": uri.revision,
            }
        return Path(huggingface_hub.hf_hub_download(**location))
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError, huggingface_hub.errors.HfHubHTTPError) as error:
        is_offline = isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError)
        if is_offline and huggingface_hub.try_to_load_from_cache(**location) is huggingface_hub._CACHED_NO_EXIST:
            return None
        raise UserError(f"{error_prefix}: {str(error).strip().splitlines()[0]}") from None


def fetch_file(model: str, filename: str) -> Path:
    """Return the local path of `filename` in `model` as `find_file` does, but raise `UserError` if it is missing."""
    path = find_file(model, filename)
    if path is None:
        raise UserError(f"{model} has no {filename}")
    return path


def load_tokenizer(model: str) -> Tokenizer:
    """Return the tokenizer of `model`, with padding and truncation disabled."""
    if path := find_file(model, "tokenizer.json"):
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises no narrower type
            raise UserError(f"{path} is corrupt, or is not a tokenizer: {error}") from None
    elif find_file(model, "vocab.txt") or find_file(model, "vocab.json"):
        import transformers  # slow to import, and needed only to convert older vocabulary files

        with add_error_context(f"{model} has a tokenizer that cannot be read"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False).backend_tokenizer
    else:
        raise UserError(f"{model} has no tokenizer.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def load_official_tokenizer(checkpoint: Path) -> Tokenizer:
    """Return BERT's tokenizer, which the official PolyFormer and GLIP checkpoints require.

    It is downloaded unless a directory `bert-base-uncased` is next to `checkpoint`.
    """
    directory = checkpoint.with_name(OFFICIAL_TOKENIZER.rpartition("/")[2])
    try:
        return load_tokenizer(str(directory) if directory.is_dir() else OFFICIAL_TOKENIZER)
    except UserError as error:
        raise UserError(
            f"{checkpoint} needs BERT's tokenizer.json, which can be put in {directory}/. {error}"
        ) from None
