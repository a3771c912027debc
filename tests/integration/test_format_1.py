"""The datasets, models and runs that release 0.1.0 stored still load, and give the same results."""

import gc
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers.goldens import FORMAT_1
from refseg_jax.data_prep.cli import main as run_data_prep

import refseg_jax
from refseg_jax import UserError
from refseg_jax.main import main
from refseg_jax.training.metric_log import read_metric_log

EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())
RESUME_ARGUMENTS = ["--config=config.py", "--workdir=run", "--config.train.steps=4"]


@pytest.fixture(autouse=True)
def use_fixture_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))


def test_dataset_loads():
    train, val = (refseg_jax.open_dataset("dataset", split) for split in ("train", "val"))
    assert len(train) == 6
    assert [(example.id, example.expression) for example in val] == [
        ("refcoco:600", "the left cup"),
        ("refcoco:610", "the right dog"),
    ]
    cup = val[0]
    assert (cup.image.shape, cup.box.tolist()) == ((32, 48, 3), [4, 4, 20, 20])
    assert cup.mask[4:20, 4:20].sum() == cup.mask.sum() == 256
    assert cup.polygons[0].tolist() == [[4, 4], [20, 4], [20, 20], [4, 20]]
    assert cup.prior_boxes.tolist() == [[26, 6, 44, 28], [0, 24, 8, 30]]


@pytest.mark.filterwarnings("ignore:words that are not in the model's vocabulary")
@pytest.mark.parametrize("directory", ["run", "model"])
def test_models_give_the_recorded_predictions(directory):
    image = refseg_jax.open_dataset("dataset", "val")[0].image
    prediction = refseg_jax.load(directory).predict(image, "the left")
    assert prediction.rle == EXPECTED[directory]["mask"]
    for field in EXPECTED[directory].keys() - {"mask"}:
        np.testing.assert_allclose(getattr(prediction, field), EXPECTED[directory][field], atol=1e-4)


def test_run_resumes_with_the_recorded_losses():
    main(RESUME_ARGUMENTS)
    losses = [entry["loss"] for entry in read_metric_log(Path("run")) if "loss" in entry]
    assert losses == pytest.approx(EXPECTED["losses"], rel=1e-5)


def resume_run():
    """Resume the run, and raise the command's error message as a `UserError`."""
    try:
        main(RESUME_ARGUMENTS)
    except SystemExit as error:
        raise UserError(error) from None


@pytest.mark.parametrize(
    ("manifest", "load"),
    [
        ("dataset/refseg.json", lambda: refseg_jax.open_dataset("dataset")),
        ("dataset/boxes/train/source.json", lambda: refseg_jax.open_dataset("dataset")),
        ("model/config.json", lambda: refseg_jax.load("model")),
        ("run/config.json", lambda: refseg_jax.load("run")),
        ("run/config.json", resume_run),
    ],
)
def test_newer_format_version_is_rejected(manifest, load):
    Path(manifest).write_text(json.dumps(json.loads(Path(manifest).read_text()) | {"version": 99}))
    with pytest.raises(UserError, match=f"{manifest} has format version 99.*newer"):
        load()


@pytest.mark.parametrize(
    "pattern",
    [
        *(f"dataset/{name}" for name in ("refseg.json", "dataset_info.json", "*-train.*", "tables/train.npy")),
        *(f"dataset/{name}" for name in ("tables/train.txt", "boxes/train/keys.npy", "boxes/train/source.json")),
        *(f"run/{name}" for name in ("config.json", "model/config.json", "model/tokenizer.json", "*/best.json")),
        *(f"run/checkpoints/2/state/{name}" for name in ("_METADATA", "manifest.ocdbt", "d/*", "ocdbt*/d/*")),
    ],
)
def test_truncated_file_is_reported_as_corrupt(pattern, caplog):
    [path] = Path().glob(pattern)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match="corrupt"):
        resume_run()
    gc.collect()
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize("name", ["tables/train.npy", "boxes/train/keys.npy", "boxes/train/values.npy"])
def test_missing_file_is_reported_as_corruption(name):
    Path("dataset", name).unlink()
    with pytest.raises(UserError, match=f"corrupt.*{name}"):
        refseg_jax.open_dataset("dataset")


def read_all_content(dataset):
    return list(dataset), dataset.get_corpus()


@pytest.mark.parametrize(
    ("field", "row", "value"),
    [("text_bytes", 0, 2**32 - 1), ("string_start", 2, 1), ("record", 1, 1), ("perimeter", 3, np.nan)],
)
def test_invalid_table_value_is_detected_without_checksums(field, row, value):
    np.load("dataset/tables/train.npy", mmap_mode="r+")[field][row] = value
    with pytest.raises(UserError, match="corrupt"):
        read_all_content(refseg_jax.open_dataset("dataset"))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("tables/train.npy", b"rings", b"wings"),
        ("tables/train.txt", b"cup", b"c\xffp"),
        ("boxes/train/values.npy", b"<f4", b"<i4"),
        ("dataset_info.json", b'"2"', b'"../x"'),
    ],
)
def test_modified_bytes_are_detected_without_checksums(name, old, new):
    path = Path("dataset", name)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(UserError, match="corrupt"):
        read_all_content(refseg_jax.open_dataset("dataset"))


@pytest.mark.parametrize(("directory", "key"), [("model", "fpn_width"), ("model", "mlp_width"), ("run/model", "bins")])
def test_oversized_dimension_is_rejected(directory, key):
    path = Path(directory, "config.json")
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"model": content["model"] | {key: 2**63}}))
    with pytest.raises(UserError, match=f"config.json: {key}: input should be less than"):
        refseg_jax.load(directory)


def test_tokenizer_of_another_model_is_rejected():
    shutil.copy("model/tokenizer.json", "run/model")
    with pytest.raises(UserError, match="tokenizer"):
        refseg_jax.load("run")


def test_custom_tokenizer_code_is_not_executed(monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    Path("model/tokenizer.json").rename("model/vocab.txt")
    Path("model/custom.py").write_text("open('executed', 'w')")
    Path("model/tokenizer_config.json").write_text(
        json.dumps({"auto_map": {"AutoTokenizer": ["custom.Tokenizer", None]}})
    )
    with pytest.raises(UserError, match=r"tokenizer.*cannot be read"):
        refseg_jax.load("model")
    assert not Path("executed").exists()


def test_split_name_with_path_traversal_is_rejected():
    manifest = Path("dataset/refseg.json")
    manifest.write_text(manifest.read_text().replace('"val"', '"../../val"'))
    with pytest.raises(SystemExit, match=r"split.*name"):
        run_data_prep(["boxes", "dataset", "--from-annotations", "--replace"])
