"""The README.md of a model directory."""

import dataclasses

import numpy as np
import pytest
import yaml
from helpers.goldens import FORMAT_1
from helpers.tiny_models import POLYFORMER, make_run_config

from refseg_jax import open_dataset
from refseg_jax.models.bundle import ModelBundle, read_model, save_model, update_model_card
from refseg_jax.models.model_card import ModelCard, format_public_name, parse_card, render_card
from refseg_jax.training.run_card import make_run_card, summarize_evaluation

MODEL = ModelBundle(POLYFORMER, {"weight": np.zeros(1, np.float32)}, None)


def test_card_has_data_metrics_and_licence_but_no_directory():
    dataset = open_dataset(FORMAT_1 / "dataset", "val")
    dataset.model_labels = "masks by <sam>"
    config = make_run_config(POLYFORMER, init_from="cascade-base")
    card = make_run_card(config, read_model("cascade-base", weights=False).card, [dataset], is_resumed=False)
    evaluation = summarize_evaluation(dataset, {"protocol": "native", "miou": 0.25, "trained_on_images": 1})
    vision = dataclasses.replace(POLYFORMER.vision, pretrained=str(FORMAT_1 / "swin"))
    card = dataclasses.replace(card, step=7, evaluations=(evaluation,))
    text = render_card(dataclasses.replace(POLYFORMER, vision=vision), card).decode()

    assert yaml.safe_load(text.split("---\n")[1])["pipeline_tag"] == "image-segmentation"
    assert f"| `dataset:val` | last | {dataset.record_count} | 2 |" in text
    assert "| mIoU |\n|---|\n| 0.250 |\n" in text
    expected_phrases = ["fine-tuned from `cascade-base`", "`cascade-base` are under Apache-2.0", "builds on `swin`"]
    expected_phrases += [r"model-labelled (masks by \<sam\>)", "trained on 1 of these images", "at step 7"]
    assert [phrase for phrase in expected_phrases if phrase not in text] == []
    assert FORMAT_1.name not in text
    assert "RefCOCO" not in text  # the starting model's accuracy is not this model's


def test_resuming_keeps_the_history_and_fine_tuning_extends_it():
    first, second = open_dataset("scenes"), open_dataset("hard_scenes")
    config = make_run_config(POLYFORMER, init_from="/home/user/runs/a/model_best")
    card = make_run_card(config, ModelCard(), [first], is_resumed=False)
    assert card.origin == "a/model_best"
    assert make_run_card(config, dataclasses.replace(card, step=3), [first], is_resumed=True) == card
    later_card = make_run_card(config, card, [second], is_resumed=False)
    assert [dataset.name for dataset in later_card.earlier_datasets + later_card.datasets] == [first.name, second.name]
    assert parse_card(dataclasses.asdict(later_card)) == later_card
    assert parse_card({"datasets": 3}) == parse_card(None) == ModelCard()


@pytest.mark.parametrize(
    ("source", "expected"),
    [("google/bert", "google/bert"), ("~/x", "x"), ("../user/x:val", "x:val"), ("gs://bucket/x/", "x")],
)
def test_public_name_has_no_directory(source, expected):
    assert format_public_name(source) == expected


@pytest.mark.parametrize(
    "edit",
    [lambda text: "", lambda text: "Mine", lambda text: text + "More", lambda text: text.replace("tags:", "tags: ")],
)
def test_card_is_regenerated_until_the_user_edits_it(tmp_path, edit):
    directory, path = tmp_path / "model", tmp_path / "model" / "README.md"
    save_model(MODEL, directory)
    save_model(MODEL._replace(card=ModelCard("second")), directory)
    assert "`second`" in path.read_text()
    update_model_card(directory, loss="third")
    assert all(name in path.read_text() for name in ("`second`", "`third`"))

    edited_text = edit(path.read_text())
    path.write_text(edited_text)
    save_model(MODEL._replace(card=ModelCard("fourth")), directory)
    update_model_card(directory, loss="fifth")
    assert path.read_text() == edited_text
