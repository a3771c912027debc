"""Training on several datasets: held-out images, the record of trained images, and mixed annotation types."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from helpers.goldens import SHARED
from helpers.processes import read_log, read_losses, read_weights
from helpers.refer_files import make_dataset, prepare_refer
from helpers.run_configs import make_short_run_config
from helpers.tiny_models import PCAN, POLYFORMER, make_run_config, make_untrained_model

import refseg_jax
from refseg_jax import UserError, main
from refseg_jax.data import leakage
from refseg_jax.data.sources import open_datasets
from refseg_jax.data.storage import schema
from refseg_jax.models.bundle import read_model, save_model
from refseg_jax.training.config import DataConfig, load_config
from refseg_jax.training.trainer import train
from refseg_jax.training.training_data import TrainingData


def get_trainable_masks(train_spec, eval_spec=""):
    masks = leakage.find_trainable_records(open_datasets(train_spec, ""), open_datasets(eval_spec, ""))
    return [mask.tolist() for mask in masks]


def run_evaluation(model_path, dataset_directory, workdir):
    options = [f"--model={model_path}", f"--workdir={workdir}", f"--config.data.eval={dataset_directory}:val"]
    main.main(["--config=quickstart", "--mode=eval", *options])
    return json.loads(next(workdir.glob("eval/*/metrics.json")).read_text())


def test_pooled_datasets_exclude_each_others_held_out_images(tmp_path):
    first = make_dataset(tmp_path / "first", splits={"train": [1, 2, 3], "val": [4]})
    second = make_dataset(tmp_path / "second", splits={"train": [4, 5, 1], "testA": [2]})
    assert get_trainable_masks(f"{first}:train, {second}:train") == [[True, False, True], [False, True, True]]
    assert get_trainable_masks(f"{first}:train", f"{second}:testA") == [[True, False, True]]
    assert get_trainable_masks(f"{first}:train", f"{second}:train") == [[False, False, True]]
    assert get_trainable_masks(f"{first}:train", f"{first}:train,{first}:val") == [[True, True, True]]
    assert get_trainable_masks(f"{first}:train,{first}:val") == [[True, True, True], [True]]
    assert get_trainable_masks(f"{first}:train,{first}:val", f"{first}:val") == [[True, True, True], [False]]

    aliases = np.array([(2, schema.compute_short_hash(b"coco:2"))], schema.ALIAS_DTYPE)
    np.save(first / "tables" / "train.aliases.npy", aliases)
    assert get_trainable_masks(f"{first}:train", f"{second}:testA") == [[True, False, False]]


@pytest.fixture
def overlapping_partitions(tmp_path):
    """RefCOCO's UNC partition and RefCOCOg's Google partition, each with image 1 in both train and val."""

    def move_first_ref_to_val(_, refs):
        refs[0]["split"] = "val"

    unc = make_dataset(tmp_path / "unc", splits={"train": [1, 2]}, name="refcoco", edit=move_first_ref_to_val)
    source = tmp_path / "unc_source"
    shutil.copytree(source / "refcoco", source / "refcocog")
    (source / "refcocog" / "refs(unc).p").rename(source / "refcocog" / "refs(google).p")
    return unc, prepare_refer(source, tmp_path / "google", "--name", "refcocog", "--split-by", "google")


def test_only_the_google_partition_trains_on_its_validation_images(overlapping_partitions):
    unc, google = overlapping_partitions
    assert get_trainable_masks(f"{unc}:train") == [[False, True]]
    assert get_trainable_masks(f"{google}:train", f"{google}:val") == [[True, True]]
    assert get_trainable_masks(f"{google}:train", f"{unc}:val") == [[False, True]]

    manifest = json.loads((google / "refseg.json").read_text())
    del manifest["splits_share_images"]  # version 0.1 did not write this key
    (google / "refseg.json").write_text(json.dumps(manifest))
    assert get_trainable_masks(f"{google}:train") == [[True, True]]


@pytest.mark.slow
def test_evaluation_of_the_google_partition_notes_the_overlap(overlapping_partitions, tmp_path):
    _, google = overlapping_partitions
    save_model(make_untrained_model(POLYFORMER), tmp_path / "model")
    assert "Google" in run_evaluation(tmp_path / "model", google, tmp_path / "out")["note"]


@pytest.mark.slow
@pytest.mark.shared
def test_overlap_in_the_sample_data_is_excluded_and_counted(tmp_path, capsys):
    unc, umd = (
        prepare_refer(SHARED / "data" / "refer", tmp_path / name, "--name", name) for name in ("refcoco", "refcocog")
    )
    train_ids, val_ids, test_ids = (
        {example.record.source_id for example in dataset}
        for dataset in open_datasets(f"{unc}:train,{umd}:val,{umd}:test", "")
    )
    overlap_count = len(train_ids & (val_ids | test_ids))
    assert overlap_count
    data = TrainingData(dataclasses.replace(make_run_config(POLYFORMER), data=DataConfig(f"{unc}:train", f"{umd}:val")))
    assert f"excluding {overlap_count} image" in capsys.readouterr().out
    sampled_ids = set()
    for position in range(data.sampler.groups_per_epoch):
        _, record_index, _, _ = data.sampler.get_group(position)
        sampled_ids.add(data.train_datasets[0].read_record(record_index).source_id)
    assert sampled_ids == train_ids - val_ids - test_ids


def remove_cup_polygons(instances, _):
    for annotation in instances["annotations"][::3]:
        annotation["segmentation"] = []


@pytest.mark.slow
@pytest.mark.parametrize("model_config", [POLYFORMER, PCAN], ids=lambda model_config: model_config.name)
def test_fine_tuning_on_a_mixture_of_boxes_and_polygons(model_config, tmp_path, capsys):
    save_model(make_untrained_model(model_config), tmp_path / "source")
    directory = make_dataset(tmp_path / "shapes", edit=remove_cup_polygons)
    assert {example.mask is None for example in refseg_jax.open_dataset(directory)} == {True, False}
    overrides = {
        "train.init_from": str(tmp_path / "source"),
        "train.min_steps": "0",
        "train.epochs": "30",
        "data.train": f"{directory}:train",
        "data.eval": f"{directory}:val",
        "data.workers": "0",
    }
    config = load_config("finetune", overrides)
    assert (config.model.name, config.model.width) == (model_config.name, model_config.width)

    train(config, tmp_path / "run")
    validations = [entry for entry in read_log(tmp_path / "run") if "shapes_val/miou" in entry]
    assert [entry["step"] for entry in validations] == [0, 45]  # 30 epochs of 12 expression pairs, 8 pairs per step
    before, after = (entry["shapes_val/miou"] for entry in validations)
    assert f"mIoU before training {before:.3f}, after {after:.3f}" in capsys.readouterr().out
    assert (validations[0]["shapes_val/count"], validations[0]["shapes_val/mask_count"]) == (10, 5)
    losses = read_losses(tmp_path / "run")
    assert losses[-1] < losses[0]


def test_finetune_preset_requires_init_from():
    with pytest.raises(UserError, match=r"set --config\.train\.init_from"):
        load_config("finetune")


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """The config and the directory of a run that trained on images 1 to 3."""
    root = tmp_path_factory.mktemp("first")
    config = make_short_run_config(make_dataset(root / "a", splits={"train": [1, 2, 3], "val": [4]}))
    train(config, root / "run")
    return config, root / "run"


@pytest.mark.slow
def test_model_records_its_training_images_and_those_of_its_source(first_run, tmp_path, capsys):
    source = shutil.copytree(first_run[1], tmp_path / "first")
    assert read_log(source)[-1]["a_val/trained_on_images"] == 0
    second_dataset = make_dataset(tmp_path / "b", splits={"train": [5, 6], "val": [1, 2, 4, 7]})
    third_dataset = make_dataset(tmp_path / "c", splits={"val": [3, 4, 6]})
    config = make_short_run_config(second_dataset, init_from=str(source))
    train(config, tmp_path / "second")
    assert read_log(tmp_path / "second")[-1]["b_val/trained_on_images"] == 2
    assert "trained on 2 of these 4 images" in capsys.readouterr().out
    assert run_evaluation(tmp_path / "second", third_dataset, tmp_path / "out")["trained_on_images"] == 2

    (source / "model" / "trained_on.safetensors").unlink()  # an official checkpoint has no such record
    train(config, tmp_path / "third")
    assert read_log(tmp_path / "third")[-1]["b_val/trained_on_images"] == "unknown"
    trained_on = read_model(tmp_path / "third").trained_on
    assert leakage.count_trained_images(refseg_jax.open_dataset(third_dataset, "val"), trained_on) == 1


@pytest.mark.slow
def test_resuming_rejects_other_images_at_the_same_path(first_run, tmp_path):
    config, workdir = first_run
    expected_weights = read_weights(workdir)
    shutil.rmtree(workdir.with_name("a"))
    # These images have the same numbers of expressions as the original ones.
    make_dataset(tmp_path / "b", splits={"train": [7, 8, 9], "val": [4]}).rename(workdir.with_name("a"))
    with pytest.raises(UserError, match="trained on other examples"):
        train(config, workdir)
    assert all(np.array_equal(array, expected_weights[name]) for name, array in read_weights(workdir).items())
