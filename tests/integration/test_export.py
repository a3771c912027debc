"""`refseg export`: each model in each format, compared with its source on inputs that the export never saw."""

import dataclasses
import functools
import importlib.util
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers.checkpoints import make_cascade_config
from helpers.goldens import FORMAT_1
from helpers.tiny_models import (
    PCAN,
    POLYFORMER,
    SIGLIP_PCAN,
    SIGLIP_POLYFORMER,
    TEXT,
    make_untrained_model,
    perturb_parameters,
)
from PIL import Image

import refseg_jax
from refseg_jax import UserError, cli, main
from refseg_jax.backbones.swin.config import SwinConfig
from refseg_jax.export import writer
from refseg_jax.models.bundle import read_model, save_model

pytestmark = pytest.mark.slow

NEEDS_ONNX = pytest.mark.skipif(not importlib.util.find_spec("jax2onnx"), reason="needs the `onnx` extra")
FORMATS = ["stablehlo", pytest.param("onnx", marks=NEEDS_ONNX)]
MODEL_NAMES = ["polyformer", "pcan", "cascade"]
IMAGE_SHAPES = [(37, 91, 3), (80, 30, 3), (50, 50, 3)]
IMAGES = [np.random.default_rng(0).integers(0, 256, shape, np.uint8) for shape in IMAGE_SHAPES]
EXPRESSIONS = ["the red shape", "the leftmost blue square"]
GRAPH_COUNTS = {"polyformer": 1 + 2 * 2, "pcan": 2 + 2}  # by text length and given box, or by canvas

PREDICTION_SCRIPT = """
import sys
from refseg_jax import cli
cli.main(["predict", *sys.argv[1:]])
assert "onnxruntime" in sys.modules and not {"jax", "jaxlib", "flax"} & sys.modules.keys()
"""


def make_config(model_name, directory):
    """Return a tiny model with the optional parts that have operations of their own."""
    if model_name.startswith("siglip_"):
        return {"siglip_polyformer": SIGLIP_POLYFORMER, "siglip_pcan": SIGLIP_PCAN}[model_name]
    if model_name == "cascade":
        return dataclasses.replace(make_cascade_config(directory), adapter_width=4)
    if model_name == "pcan":
        text = dataclasses.replace(TEXT, positions=8)  # one text length, so that the source compiles once per canvas
        return dataclasses.replace(PCAN, short_side=16, aspect_ratios=(2.0,), decoder_layers=1, text=text)
    return dataclasses.replace(
        POLYFORMER,
        vision=SwinConfig(width=8, depths=(2,), heads=(1,), window=3),
        text=dataclasses.replace(TEXT, positions=40),
    )


@pytest.fixture(scope="module")
def get_source(tmp_path_factory):
    @functools.cache
    def write_source(model_name):
        directory = tmp_path_factory.mktemp(model_name)
        model = make_untrained_model(make_config(model_name, directory))
        save_model(model._replace(params=perturb_parameters(model.params)), directory / "model")
        return directory / "model"

    return write_source


@pytest.fixture(scope="module")
def get_export(get_source, tmp_path_factory):
    @functools.cache
    def write_export(model_name, graph_format):
        directory = tmp_path_factory.mktemp(graph_format)
        cli.main(["export", str(get_source(model_name)), str(directory / "written"), f"--format={graph_format}"])
        return (directory / "written").rename(directory / "moved")

    return write_export


def assert_results_match(expected_results, actual_results):
    for expected, actual in zip(expected_results, actual_results, strict=True):
        assert (actual.found, len(actual.instances)) == (expected.found, len(expected.instances))
        assert (actual.score, actual.presence) == pytest.approx((expected.score, expected.presence), abs=1e-3)
        np.testing.assert_allclose(actual.box, expected.box, atol=0.01)
        assert (actual.mask ^ expected.mask).sum() <= 0.01 * (actual.mask | expected.mask).sum()
        for actual_ring, expected_ring in zip(actual.rings or [], expected.rings or [], strict=True):
            np.testing.assert_allclose(actual_ring, expected_ring, atol=0.01)


@pytest.mark.parametrize(
    ("model_name", "graph_format"),
    [
        *((name, "stablehlo") for name in MODEL_NAMES),
        *(pytest.param(name, "onnx", marks=NEEDS_ONNX) for name in [*MODEL_NAMES, "siglip_polyformer", "siglip_pcan"]),
    ],
)
def test_export_predicts_what_its_source_does(model_name, graph_format, get_source, get_export):
    directory = get_export(model_name, graph_format)
    source, export = refseg_jax.load(get_source(model_name)), refseg_jax.load(directory)
    pairs = [(image, expression) for image in IMAGES for expression in EXPRESSIONS]
    expected_results = [source.predict(*pair) for pair in pairs]
    assert len({tuple((result.best_guess or result).box) for result in expected_results}) > 2
    assert_results_match(expected_results, export.predict_batch(pairs))
    assert export.capabilities == source.capabilities
    if source.capabilities.accepts_boxes:
        assert_results_match(*([model.predict(IMAGES[0], "top", box=[5, 5, 60, 30])] for model in (source, export)))
    if model_name in GRAPH_COUNTS:
        assert len(list(directory.glob(f"model/*.{graph_format}"))) == GRAPH_COUNTS[model_name]


@pytest.mark.parametrize("graph_format", FORMATS)
def test_polyformer_export_reads_long_texts_and_gives_attention_maps(graph_format, get_source, get_export):
    models = [refseg_jax.load(get_source("polyformer")), refseg_jax.load(get_export("polyformer", graph_format))]
    expected, actual = (model.predict(IMAGES[0], "red " * 35, with_attention=True) for model in models)
    assert_results_match([expected], [actual])
    np.testing.assert_allclose(actual.attention, expected.attention, atol=1e-4)
    assert models[1].predict(IMAGES[0], "red", with_attention=False).attention is None
    with pytest.raises(UserError, match="max_tokens cannot be set for an export"):
        models[1].predict(IMAGES[0], "red", max_tokens=8)


@NEEDS_ONNX
@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_onnx_export_predicts_without_jax_or_its_source(model_name, get_source, get_export, tmp_path):
    directory, source_root = get_export(model_name, "onnx"), get_source(model_name).parent
    Image.fromarray(IMAGES[0]).save(tmp_path / "image.png")
    arguments = [directory, tmp_path / "image.png", EXPRESSIONS[0], "--out", tmp_path / "out"]
    hidden_root = source_root.rename(tmp_path / "hidden")
    try:
        subprocess.run([sys.executable, "-c", PREDICTION_SCRIPT, *arguments], check=True, timeout=300)
    finally:
        hidden_root.rename(source_root)
    assert any((tmp_path / "out").iterdir())
    assert str(source_root) not in (directory / "config.json").read_text()


@pytest.mark.parametrize(
    ("model_name", "graph_format"), [("polyformer", "stablehlo"), pytest.param("cascade", "onnx", marks=NEEDS_ONNX)]
)
def test_export_is_evaluated_like_its_source(model_name, graph_format, get_source, get_export, tmp_path):
    metrics = []
    for path in (get_source(model_name), get_export(model_name, graph_format)):
        options = [f"--model={path}", f"--workdir={tmp_path / path.name}", f"--config.data.eval={FORMAT_1}/dataset:val"]
        main.main(["--mode=eval", *options])
        [metrics_path] = (tmp_path / path.name).glob("eval/*/metrics.json")
        metrics.append(json.loads(metrics_path.read_text()))
    expected, actual = metrics
    assert (actual["count"], actual["trained_on_images"]) == (expected["count"], expected["trained_on_images"])
    assert actual["miou"] == pytest.approx(expected["miou"], abs=1e-3)
    assert actual["model_fingerprint"] != expected["model_fingerprint"]


def test_export_rejects_what_needs_the_source(get_export, tmp_path):
    directory = get_export("polyformer", "stablehlo")
    for command in (["export", "--format=stablehlo"], ["convert"]):
        with pytest.raises(SystemExit, match="is an export"):
            cli.main([*command, str(directory), str(tmp_path / "out")])
    options = [f"--config.train.init_from={directory}", "--config.data.train=scenes:train"]
    with pytest.raises(SystemExit, match="is an export"):
        main.main(["--config=finetune", f"--workdir={tmp_path / 'run'}", *options])
    with pytest.raises(UserError, match="dtype must be 'float32' for an export"):
        refseg_jax.load(directory, "bfloat16")
    assert not (tmp_path / "out").exists()


def test_incomplete_export_is_rejected(get_export, tmp_path):
    directory = shutil.copytree(get_export("cascade", "stablehlo"), tmp_path / "export")
    (directory / "detector" / "merges.txt").write_text("")
    with pytest.raises(UserError, match=r"merges\.txt is corrupt"):
        refseg_jax.load(directory)
    shutil.rmtree(directory / "mask_decoder")
    with pytest.raises(UserError, match="is incomplete"):
        refseg_jax.load(directory)


def test_export_that_differs_from_its_source_is_not_written(get_source, tmp_path, monkeypatch):
    write_safetensors = writer.write_safetensors

    def write_scaled_weights(tensors, path):
        write_safetensors({name: 1.5 * tensor for name, tensor in tensors.items()}, path)

    monkeypatch.setattr(writer, "write_safetensors", write_scaled_weights)
    with pytest.raises(UserError, match=r"nothing was written: output.* has a relative error"):
        writer.export_model(get_source("cascade"), tmp_path / "export", "stablehlo")
    assert list(tmp_path.iterdir()) == []


def test_existing_directory_is_not_replaced(get_source):
    source = get_source("polyformer")
    with pytest.raises(UserError, match="exists already"):
        writer.export_model(source, source, "stablehlo")
    assert read_model(source).config.name == "polyformer"
