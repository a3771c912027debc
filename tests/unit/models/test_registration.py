"""`register_model`: its checks, and how configs select what it registers."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.numpy
from helpers.custom_code import restore_registries
from helpers.label_files import write_file
from helpers.tiny_models import PCAN

from refseg_jax import UserError, base_config, load, register_model
from refseg_jax.backbones import registry
from refseg_jax.backbones.resnet.config import ResNetConfig
from refseg_jax.backbones.resnet.model import ResNet
from refseg_jax.models.custom_code import fingerprint_custom_code, get_loss_method
from refseg_jax.models.modules import GroundingModule
from refseg_jax.models.pcan.config import PcanConfig
from refseg_jax.models.pcan.model import Pcan
from refseg_jax.models.registry import build_module, can_inherit_weights
from refseg_jax.training.config import load_config, parse_run_config

LOSS_CONFIG = """
import refseg_jax
from refseg_jax.configs import quickstart

def compute_loss(module, batch):
    return {body}

def get_config():
    config = quickstart.get_config()
    {target} = refseg_jax.register_model("mine", loss=compute_loss)
    return config
"""


class CustomPcan(Pcan):
    pass


@dataclasses.dataclass(frozen=True)
class CustomPcanConfig(PcanConfig):
    name: str = "mine"
    scale: float = 1.0


class UndecoratedConfig(PcanConfig):
    name: str = "mine"


@dataclasses.dataclass(frozen=True)
class CustomResNetConfig(ResNetConfig):
    name: str = "mine"


@pytest.fixture(autouse=True)
def isolate_registries():
    with restore_registries():
        yield


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("a b", {"loss": print}, "name must consist"),
        ("mine", {}, "takes a function as loss"),
        ("mine", {"loss": print, "module": CustomPcan}, "takes a function as loss"),
        ("mine", {"module": dict}, "subclass of GroundingModule"),
        ("pcan", {"module": CustomPcan}, "built in"),
        ("swin", {"module": ResNet, "config": CustomResNetConfig}, "built in"),
        ("mine", {"module": ResNet}, "subclass of VisionBackboneConfig"),
        ("mine", {"module": CustomPcan, "config": UndecoratedConfig}, "dataclasses.dataclass"),
        ("other", {"module": CustomPcan, "config": CustomPcanConfig}, 'name: str = "other"'),
        ("mine", {"module": GroundingModule, "config": CustomPcanConfig}, "processor is required"),
    ],
)
def test_invalid_registration_is_rejected(name, arguments, message):
    with pytest.raises(UserError, match=message):
        register_model(name, **arguments)


def test_override_selects_a_subclass_that_inherits_settings_and_weights():
    register_model("mine", module=CustomPcan)
    config = load_config("quickstart_pcan", {"model.name": "mine"}).model
    assert (type(build_module(config)), config.width) == (CustomPcan, 48)

    register_model("mine", module=CustomPcan, config=CustomPcanConfig)
    config = parse_run_config(base_config(CustomPcanConfig()).to_dict(), {"model.scale": "2"}).model
    assert (can_inherit_weights(config, PCAN), can_inherit_weights(PCAN, config)) == (True, False)
    inherited = config.inherit_from(PCAN)
    assert (inherited.name, inherited.scale, inherited.width) == ("mine", 2, PCAN.width)
    with pytest.raises(UserError, match=r"model\.scale: input should be a valid number"):
        parse_run_config(base_config(config).to_dict(), {"model.scale": "large"})


def test_custom_backbone_loads_pretrained_weights_through_its_converter(tmp_path):
    write_file(tmp_path / "config.json", {"model_type": "custom_type", "size": 5})
    safetensors.numpy.save_file({"first.bias": np.arange(5, dtype=np.float32)}, tmp_path / "model.safetensors")
    config = CustomResNetConfig(pretrained=str(tmp_path))
    register_model("mine", module=ResNet, config=CustomResNetConfig)
    with pytest.raises(UserError, match="without converters"):
        registry.load_pretrained_config(config)

    converter = registry.Converter(lambda values: CustomResNetConfig(stem_width=values["size"]), [("stem", "first")])
    register_model("mine", module=ResNet, config=CustomResNetConfig, converters={"custom_type": converter})
    assert registry.load_pretrained_config(config).stem_width == 5
    params = registry.load_pretrained_parameters(config, {"stem": {"bias": np.empty(5, np.float32)}})
    assert params["stem"]["bias"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "model", [{"name": "untrusted_module"}, {"name": "pcan", "vision": {"name": "untrusted_module"}}]
)
def test_loading_never_imports_the_name_in_a_model_directory(tmp_path, monkeypatch, model):
    write_file(tmp_path / "config.json", json.dumps({"format": "refseg-model", "version": 1, "model": model}))
    write_file(tmp_path / "untrusted_module.py", "raise SystemError")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r"named 'untrusted_module'.*register_model\(\) first"):
        load(tmp_path)


def test_loss_that_a_config_file_registers_must_be_selected(tmp_path):
    path = str(write_file(tmp_path / "mine.py", LOSS_CONFIG.format(body="0", target="unused")))
    with pytest.raises(UserError, match=r"has no effect until train\.loss selects it"):
        load_config(path)
    assert [load_config(path, {"train.loss": name}).train.loss for name in ("mine", "")] == ["mine", ""]


def test_fingerprint_of_a_loss_changes_with_its_code_but_not_its_comments(tmp_path):
    fingerprints = []
    for body in ("1", "1  # a comment", "20"):
        path = write_file(tmp_path / "mine.py", LOSS_CONFIG.format(body=body, target="config.train.loss"))
        config = load_config(str(path))
        fingerprints.append(fingerprint_custom_code(config.model, config.train.loss)["train.loss"])
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_fingerprint_of_a_loss_changes_with_a_constant_that_it_names(tmp_path):
    fingerprints = set()
    for weight in ("1", "0.25"):
        source = f"WEIGHT = {weight}" + LOSS_CONFIG.format(body="WEIGHT", target="config.train.loss")
        config = load_config(str(write_file(tmp_path / "mine.py", source)))
        fingerprints.add(fingerprint_custom_code(config.model, config.train.loss)["train.loss"])
    assert len(fingerprints) == 2


def test_loss_must_be_registered_and_return_scalars():
    with pytest.raises(UserError, match=r"train\.loss: there is no loss named 'mine'"):
        get_loss_method("mine")
    compute_losses = get_loss_method(register_model("mine", loss=lambda module, batch: batch))
    assert compute_losses(None, np.float32(2)) == {"loss": 2}
    for output in (np.ones(3), {"total": np.float32(2)}, None):
        with pytest.raises(UserError, match="must return a scalar array"):
            compute_losses(None, output)
