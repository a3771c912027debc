"""Settings and subclasses that would have no effect."""

import dataclasses
import textwrap

import pytest
from helpers.goldens import FORMAT_1

from refseg_jax import UserError, main
from refseg_jax.backbones.swin.config import SwinConfig
from refseg_jax.models.polyformer.config import PolyFormerConfig
from refseg_jax.training.config import RunConfig, load_config
from refseg_jax.training.evaluation_config import load_evaluation_config
from refseg_jax.training.training_data import TrainingData


def load_modified_preset(directory, preset, statements, overrides=None):
    """Load a config file that executes `statements` on the `config` of `preset`."""
    body = textwrap.indent(f"config = {preset}.get_config()\n{statements}\nreturn config", "    ")
    path = directory / "custom.py"
    path.write_text(f"import copy\nfrom refseg_jax.configs import {preset}\ndef get_config():\n{body}\n")
    return load_config(str(path), overrides)


def test_epochs_override_replaces_the_length_of_the_preset():
    train = load_config("quickstart", {"train.epochs": "2"}).train
    assert (train.steps, train.epochs, train.min_steps) == (0, 2, 0)


@pytest.mark.parametrize(
    ("preset", "statements", "expected_steps"),
    [
        ("quickstart_pcan", "config.train.epochs = 1", 0),
        ("quickstart_pcan", "config.train.update(steps=0, epochs=3.0)", 0),
        ("quickstart_pcan", "config = copy.deepcopy(config)", 2500),
        ("quickstart_pcan", "config = copy.deepcopy(config)\nconfig.train.epochs = 3", 0),
        ("quickstart_pcan", "config.update(quickstart_pcan.get_config())", 2500),
        ("pcan_r50", "config.train.steps = 7", 7),
    ],
)
def test_config_file_replaces_the_length_of_the_preset(tmp_path, preset, statements, expected_steps):
    assert load_modified_preset(tmp_path, preset, statements).train.steps == expected_steps


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("config.train.update(steps=5, epochs=3.0)", "set only one"),
        ("config.train.epochs = 3\nconfig.train.steps = 5", "set only one"),
        ("config.train.update(steps=5, min_steps=9)", "min_steps=9 has no effect"),
        ("config.train.frozen = ('vision', 'text')\nconfig.optimizer.backbone_factor = 0.5", "no backbone is trained"),
        ("config.optimizer.muon_factor = 2.0", "muon_factor=2.0 has no effect"),
        ("from refseg_jax.models.pcan.config import PcanConfig\nclass Mine(PcanConfig): pass", "Mine is a subclass"),
        ("from refseg_jax.models.pcan.model import Pcan\nclass Mine(Pcan): pass", "Mine is a subclass of Pcan"),
    ],
)
def test_ineffective_statement_in_a_config_file_is_rejected(tmp_path, statements, message):
    with pytest.raises(UserError, match=message):
        load_modified_preset(tmp_path, "pcan_r50", statements)


def test_instance_of_a_config_subclass_is_rejected():
    @dataclasses.dataclass(frozen=True)
    class CustomSwin(SwinConfig):
        pass

    with pytest.raises(UserError, match="CustomSwin is a subclass of SwinConfig"):
        RunConfig(PolyFormerConfig(vision=CustomSwin()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config=quickstart --config.train.steps=5 --config.train.epochs=2", "set only one"),
        ("--config=quickstart --config.train.min_steps=5", "because train.steps is"),
        ("--config=pcan_r50 --config.optimizer.muon_factor=2", "because optimizer.name is adamw"),
        ("--config=pcan_small --config.optimizer.backbone_factor=2", "because no backbone is trained"),
        ("--config=quickstart --config.model.recipe.contrast.weight=1", "contrast.groups is 0"),
        ("--config=quickstart --config.model.refinement.width=8", "refinement.passes is 0"),
        ("--config=quickstart --config.data.eval= --config.train.eval_every=5", "because data.eval is empty"),
        ("--config=quickstart --config.train.steps=5 --config.train.profile=6,7", "after the last step 5"),
        ("--mode=eval --model=a --config.model.max_tokens=8", "model.max_tokens has no effect with --mode=eval"),
        ("--mode=eval --model=a --config.train.batch_size=8", "train.batch_size has no effect with --mode=eval"),
    ],
)
def test_ineffective_override_is_rejected(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main.main(arguments.split())


@pytest.mark.parametrize(
    ("preset", "statements", "overrides"),
    [
        ("quickstart", "config.optimizer.name = 'adamw'", {}),
        ("pcan_r50", "config.update(pcan_r50.get_config())\nconfig.train.frozen = ('vision', 'text')", {}),
        ("pcan_r50", "config.train.min_steps = 9", {"train.steps": "3"}),
    ],
)
def test_inherited_or_overridden_setting_is_accepted(tmp_path, preset, statements, overrides):
    load_modified_preset(tmp_path, preset, statements, overrides)


@pytest.mark.parametrize(("epochs", "expected_min_steps"), [(19, 0), (20, 300), (30, 300)])
def test_only_fewer_epochs_replace_min_steps(tmp_path, epochs, expected_min_steps):
    overrides = {"train.init_from": str(FORMAT_1 / "run")}
    assert load_config("finetune", overrides | {"train.epochs": str(epochs)}).train.min_steps == expected_min_steps
    path = tmp_path / "custom.py"
    path.write_text(
        "from refseg_jax.configs import finetune\ndef get_config(source):\n"
        f"    config = finetune.get_config(source)\n    config.train.epochs = {epochs}\n    return config\n"
    )
    assert load_config(str(path), overrides).train.min_steps == expected_min_steps


def test_min_steps_is_reported_if_it_sets_the_length(capsys):
    overrides = {"train.init_from": str(FORMAT_1 / "run"), "data.train": f"{FORMAT_1}/dataset:train"}
    assert TrainingData(load_config("finetune", overrides)).total_steps == 300
    assert "train.min_steps=300 sets the length" in capsys.readouterr().out


def test_evaluation_accepts_the_overrides_of_the_training_command():
    name, workdir = str(FORMAT_1 / "config.py"), FORMAT_1 / "run"
    overrides = {"data.workers": "3", "train.steps": "3", "data.train": "dataset:train", "model.vision.depths": "1"}
    load_evaluation_config(name, overrides, str(workdir), workdir)
    for key in ("model.max_tokens", "train.batch_size", "data.train"):
        with pytest.raises(UserError, match=f"{key} has no effect with --mode=eval, because the run has"):
            load_evaluation_config(name, {key: "6"}, str(workdir), workdir)


def test_evaluation_compares_decoding_options_of_a_config_file_with_the_model(tmp_path, capsys):
    path, workdir = tmp_path / "custom.py", FORMAT_1 / "run"
    source = (FORMAT_1 / "config.py").read_text()
    path.write_text(source.replace("return config", "config.model.max_tokens = 8\n    return config"))
    load_evaluation_config(str(path), {}, str(workdir), workdir)
    path.write_text(source.replace("return config", "config.model.max_tokens = 6\n    return config"))
    with pytest.raises(UserError, match="max_tokens=6 has no effect with --mode=eval"):
        load_evaluation_config(str(path), {}, str(workdir), workdir)
    load_evaluation_config(str(path), {}, str(workdir / "model"), tmp_path)
    assert "max_tokens=6 has no effect" in capsys.readouterr().out
