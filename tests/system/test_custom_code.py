"""A config file with its own model, processor, backbone and loss, which real data workers cannot import."""

import concurrent.futures
import json

import pytest
from helpers.custom_code import restore_registries
from helpers.goldens import FORMAT_1
from helpers.label_files import write_file

import refseg_jax
from refseg_jax import main

CONFIG_FILE = """
from __future__ import annotations

import dataclasses

import flax.linen as nn
import numpy as np

import refseg_jax
from refseg_jax.backbones.base import VisionBackboneConfig
from refseg_jax.backbones.configs import BertConfig
from refseg_jax.backbones.vision import VisionBackbone
from refseg_jax.config.settings import PositiveFloat, PositiveInt
from refseg_jax.models.modules import compute_masked_mean
from refseg_jax.models.polyformer.config import PolyFormerConfig
from refseg_jax.models.polyformer.model import PolyFormer
from refseg_jax.models.polyformer.processor import PolyFormerProcessor


@dataclasses.dataclass(frozen=True)
class PatchConfig(VisionBackboneConfig):
    name: str = "patches"
    width: PositiveInt = 4
    needs_output_norm = True
    strides = (4,)
    channels = property(lambda self: [self.width])


class Patches(VisionBackbone):
    @nn.compact
    def __call__(self, pixels):
        return [nn.Conv(self.config.width, (4, 4), 4, name="embedding")(pixels)]


@dataclasses.dataclass(frozen=True)
class MarkedConfig(PolyFormerConfig):
    name: str = "marked"
    marker: PositiveFloat = 1.0


class MarkedProcessor(PolyFormerProcessor):
    def make_targets(self, example, length, rng):
        return super().make_targets(example, length, rng) | {"marker": np.float32(self.config.marker)}


class Marked(PolyFormer):
    def loss(self, batch):
        return super().loss(batch) | {"marker": compute_masked_mean(batch.targets["marker"], batch.valid)}


def compute_loss(module, batch):
    losses = module.loss(batch)
    return losses | {"loss": 2 * losses["loss_box"]}


def get_config():
    refseg_jax.register_model("patches", module=Patches, config=PatchConfig)
    refseg_jax.register_model("marked", module=Marked, config=MarkedConfig, processor=MarkedProcessor)
    sizes = dict(image_size=16, width=8, heads=1, mlp_width=8, encoder_layers=1, decoder_layers=1, max_tokens=8)
    text = BertConfig(width=8, layers=1, heads=1, mlp_width=8, positions=32)
    config = refseg_jax.base_config(MarkedConfig(vision=PatchConfig(), text=text, bins=4, token_buckets=4, **sizes))
    config.model.recipe.update(dropout=0.0, drop_path=0.0)
    config.train.update(steps=1, batch_size=2, log_every=1, loss=refseg_jax.register_model("box", loss=compute_loss))
    config.data.update(train="DATASET:train", eval="DATASET:val", workers=1)
    return config
""".replace("DATASET", str(FORMAT_1 / "dataset"))


@pytest.mark.slow
def test_custom_code_trains_resumes_and_is_evaluated(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    path, workdir = write_file(tmp_path / "mine.py", CONFIG_FILE), tmp_path / "runs/mine"
    overrides = {"model.marker": 7, "model.vision.width": 6}
    arguments = ["--config=mine.py", *(f"--config.{key}={value}" for key, value in overrides.items())]
    with restore_registries():
        main.main(arguments)
    with restore_registries(), concurrent.futures.ThreadPoolExecutor() as executor:
        resume_overrides = overrides | {"train.steps": 2, "data.workers": 0}
        model = executor.submit(refseg_jax.train, path, overrides=resume_overrides).result()
        assert "from step 1" in capsys.readouterr().out
        assert refseg_jax.load_flax_model(workdir).params["vision"]["embedding"]["kernel"].shape == (4, 4, 3, 6)
        metrics = refseg_jax.evaluate(model, FORMAT_1 / "dataset")
        assert metrics["miou"] == json.loads((workdir / "model_best/best.json").read_text())["miou"]

    entries = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    steps = [entry for entry in entries if "loss" in entry]
    assert [(entry["step"], entry["marker"]) for entry in steps] == [(1, 7), (2, 7)]
    assert [entry["loss"] for entry in steps] == pytest.approx([2 * entry["loss_box"] for entry in steps])
    assert "It needs custom code" in (workdir / "model/README.md").read_text()

    with pytest.raises(refseg_jax.UserError, match="no model named 'marked'"):
        refseg_jax.load(workdir)
    with restore_registries():
        main.main([*arguments, "--mode=eval"])
    assert "mIoU" in capsys.readouterr().out
    write_file(path, CONFIG_FILE.replace("2 * losses", "30 * losses"))
    with restore_registries(), pytest.raises(SystemExit, match=r"other code than that of train\.loss"):
        main.main([*arguments, "--config.train.steps=3"])
