"""Pinned downloads, against a fake Hub that fills the real client's cache."""

import hashlib

import huggingface_hub.constants
import pytest

from refseg_jax import UserError
from refseg_jax.io import downloads

NAME, REVISION = "owner/network", "a" * 40
CONTENTS = {"config.json": b"{}", "model.safetensors": b"weights"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve `hub.contents`, and record the requested files in `hub.requests`."""

    def download_file(name, filename, *, revision):
        download_file.requests.append(filename)
        if filename not in download_file.contents:
            raise huggingface_hub.utils.httpx.ReadError("no route to the Hub")
        path = tmp_path / "hub" / f"models--{name.replace('/', '--')}" / "snapshots" / revision / filename
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(download_file.contents[filename])
        return str(path)

    download_file.contents, download_file.requests = dict(CONTENTS), []
    checksums = {filename: hashlib.sha256(content).hexdigest() for filename, content in CONTENTS.items()}
    monkeypatch.setitem(downloads.PINNED_REPOSITORIES, NAME, downloads.PinnedRepository(REVISION, 2 * 10**6, checksums))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return download_file


def test_cached_repository_needs_no_request_and_no_hashing(hub, capsys, monkeypatch):
    directory = downloads.fetch_pinned_repositories([NAME, "not/pinned"])[NAME]
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == CONTENTS
    assert f"Downloading {NAME} (2 MB)" in capsys.readouterr().err
    monkeypatch.delattr(hashlib, "file_digest")
    assert downloads.fetch_pinned_repositories([NAME]) == {NAME: directory}
    assert (hub.requests, capsys.readouterr().err) == (list(CONTENTS), "")


def test_corrupt_download_is_rejected_on_every_load(hub):
    hub.contents["model.safetensors"] = b"weighs"
    for _ in range(2):
        with pytest.raises(UserError, match=r"model\.safetensors of owner/network is corrupt.* Delete"):
            downloads.fetch_pinned_repositories([NAME])


def test_file_that_changes_after_verification_is_rejected(hub):
    directory = downloads.fetch_pinned_repositories([NAME])[NAME]
    (directory / "model.safetensors").write_bytes(b"other weights")
    with pytest.raises(UserError, match="is corrupt"):
        downloads.fetch_pinned_repositories([NAME])


def test_interrupted_download_fetches_only_the_missing_files(hub):
    del hub.contents["model.safetensors"]
    with pytest.raises(UserError, match=r"cannot download model\.safetensors of owner/network: no route"):
        downloads.fetch_pinned_repositories([NAME])
    hub.contents = CONTENTS
    downloads.fetch_pinned_repositories([NAME])
    assert hub.requests == ["config.json", "model.safetensors", "model.safetensors"]


def test_local_directory_wins_over_pinned_name(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / NAME).mkdir(parents=True)
    assert (downloads.fetch_pinned_repositories([NAME]), hub.requests) == ({}, [])


@pytest.mark.slow
@pytest.mark.downloads
def test_recorded_sizes_equal_the_files():
    for name, directory in downloads.fetch_pinned_repositories(list(downloads.PINNED_REPOSITORIES)).items():
        repository = downloads.PINNED_REPOSITORIES[name]
        assert sum((directory / filename).stat().st_size for filename in repository.checksums) == repository.size
