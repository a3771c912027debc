"""Presets, config files and command-line overrides."""

import dataclasses
import shutil
from pathlib import Path

import jax
import pytest
from helpers.goldens import FORMAT_1

from refseg_jax import UserError, main
from refseg_jax.backbones.configs import ResNetConfig, SwinConfig
from refseg_jax.config.loading import list_presets
from refseg_jax.models.modules import trace_parameter_shapes
from refseg_jax.models.registry import build_module
from refseg_jax.training.config import load_config


@pytest.fixture(scope="module")
def init_from_override():
    return {"train.init_from": str(FORMAT_1 / "run")}


@pytest.mark.parametrize("name", list_presets())
def test_copy_of_a_preset_file_loads_like_the_preset(name, tmp_path, init_from_override):
    copy = shutil.copy(Path(__file__).parents[3] / "configs" / f"{name}.py", tmp_path / "custom.py")
    assert load_config(str(copy), init_from_override) == load_config(name, init_from_override)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "official_count", "unused_count"),
    [("polyformer_b", 309_734_786, 2_445_408), ("polyformer_l", 557_386_742, 3_272_448)],
)
def test_paper_presets_have_the_official_parameter_count(name, official_count, unused_count):
    shapes = trace_parameter_shapes(build_module(load_config(name).model))
    assert sum(shape.size for shape in jax.tree.leaves(shapes)) == official_count - unused_count


@pytest.mark.parametrize(
    ("preset", "backbone_name", "expected"),
    [
        ("polyformer_b", "resnet", ResNetConfig()),
        ("pcan_swin_b", "resnet", ResNetConfig()),
        ("pcan_r50", "swin", SwinConfig()),
    ],
)
def test_vision_name_switches_the_backbone(preset, backbone_name, expected):
    original = load_config(preset).model
    switched = load_config(preset, {"model.vision.name": backbone_name}).model
    assert type(original.vision) is not type(expected)
    assert switched == dataclasses.replace(original, vision=expected)


@pytest.mark.parametrize("preset", ["quickstart_swin", "quickstart_pcan"])
def test_switched_backbone_accepts_its_own_overrides_and_builds(preset):
    overrides = {"model.vision.widths": "8,16", "model.vision.depths": "1,1", "model.vision.name": "resnet"}
    config = load_config(preset, overrides).model
    assert config.vision == ResNetConfig(widths=(8, 16), depths=(1, 1))
    backbone_shapes = trace_parameter_shapes(build_module(config))["vision"]
    assert any(name.startswith("stem") for name in backbone_shapes)


@pytest.mark.parametrize("preset", ["polyformer_small", "pcan_swin_b"])
def test_vision_name_of_the_current_backbone_keeps_its_settings(preset):
    assert load_config(preset, {"model.vision.name": "swin"}) == load_config(preset)


@pytest.mark.parametrize("preset", ["polyformer_b", "pcan_r50"])
def test_unknown_vision_name_lists_the_choices(preset):
    with pytest.raises(UserError, match=r"model\.vision\.name must be one of swin, resnet, vit, got 'vgg'"):
        load_config(preset, {"model.vision.name": "vgg"})


def test_overrides_are_converted_to_the_field_types():
    overrides = {"train.steps": "5", "train.remat": "True", "train.frozen": "vision,text", "optimizer.drops": "0.5"}
    config = load_config("pcan_r50", overrides | {"model.recipe.contrast.score_threshold": "1e-1", "data.eval": "1:2"})
    assert (config.train.steps, config.train.remat, config.train.frozen) == (5, True, ("vision", "text"))
    assert config.optimizer.drops == (0.5,)
    assert config.model.recipe.contrast.score_threshold == 0.1
    assert config.data.eval == "1:2"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config=nothing", "neither a file nor a preset"),
        ("--config=quickstart --config.train.step=5", r"did you mean train\.steps"),
        ("--config=quickstart --config.train.steps=many", r"train\.steps: .*integer.*'many'"),
        ("--config=quickstart --config.train.batch_size=7", "batch_size .7. must be a multiple"),
        ("--config=quickstart_swin --config.model.vision.heads=5", r"config: model\.vision: .*5"),
        ("--config=quickstart --config.eval.protocol=custom", r"eval\.protocol: .*'native' or 'polyformer'"),
        ("--config=quickstart --config.data.train=somewhere", r"data\.train: .*'somewhere'"),
        ("--config=quickstart --config.data.eval=somewhere:val", "somewhere: no such dataset"),
        pytest.param(
            "--config=quickstart --config.train.frozen=eyes",
            r"train\.frozen: the model has no module 'eyes'",
            marks=pytest.mark.slow,  # the model is initialized first
        ),
        ("--config=quickstart --mode=eval --model=missing.pt", r"missing\.pt: no such file"),
        ("--mode=eval --model=./missing --config.data.eval=scenes:val", "missing: no such file or directory"),
        ("--mode=eval --model=nowhere/missing/ --config.data.eval=scenes:val", "missing/: no such file or directory"),
        (f"--config=quickstart --config.seed={2**63}", "seed: input should be less than"),
        ("--config=quickstart --config.model.vision.mlp_ratio=0.001", "mlp_ratio"),
        ("--config=quickstart --mode=eval", "no such file or directory"),
        ("--config=polyformer_b", r"train\.init_from"),
        ("--config=polyformer_l", r"train\.init_from"),
    ],
)
def test_invalid_arguments_exit_with_a_message_and_write_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main.main(arguments.split())
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} <= {".lock"}


def test_misspelled_key_in_a_config_file_is_reported(tmp_path):
    (tmp_path / "custom.py").write_text(
        "from refseg_jax.configs import quickstart\n"
        "def get_config():\n"
        "    config = quickstart.get_config()\n"
        "    config.train.stesp = 1\n"
        "    return config\n"
    )
    with pytest.raises(SystemExit, match=r"custom\.py.*stesp"):
        main.main([f"--config={tmp_path / 'custom.py'}"])


def test_override_takes_precedence_over_init_from_even_at_its_default():
    config = load_config(
        "polyformer_b", {"train.init_from": "x", "model.max_tokens": "210", "model.vision.window": "12"}
    )
    source = load_config("quickstart").model
    model = config.model.inherit_from(source, config.train.keep)
    assert (model.max_tokens, model.vision.window, model.width) == (210, 12, source.width)
