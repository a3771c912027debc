"""The backbones against their implementations in transformers."""

import functools

import jax
import numpy as np
import pytest

from refseg_jax.backbones import registry
from refseg_jax.backbones.bert.config import BertConfig
from refseg_jax.backbones.bert.model import Bert
from refseg_jax.backbones.resnet.config import ResNetConfig
from refseg_jax.backbones.resnet.model import ResNet
from refseg_jax.backbones.swin.config import SwinConfig
from refseg_jax.backbones.swin.model import Swin
from refseg_jax.backbones.vit.backbones import SiglipTextBackbone, VitBackbone, get_text_embeddings
from refseg_jax.backbones.vit.config import SiglipTextConfig, VitBackboneConfig
from refseg_jax.data.tokenization import tokenize_texts
from refseg_jax.io import hub

pytestmark = [pytest.mark.torch, pytest.mark.slow]
TEXTS = ["the zebra grazing closest to the wooden fence, partly hidden", "Left CUP"]


@pytest.fixture
def transformers():
    import torch
    import transformers

    with torch.no_grad():
        yield transformers


def to_torch(array):
    import torch

    return torch.tensor(array)


def run_pretrained(module_type, config, *inputs, method=None):
    module = module_type(registry.load_pretrained_config(config))
    shapes = jax.eval_shape(functools.partial(module.init, method=method), jax.random.key(0), *inputs)["params"]
    params = registry.load_pretrained_parameters(module.config, shapes)
    return jax.jit(functools.partial(module.apply, method=method))({"params": params}, *inputs)


def make_pixels(height, width):
    return np.random.default_rng(0).normal(size=(2, height, width, 3)).astype(np.float32)


def assert_swin_matches(name, pixels, transformers):
    actual = run_pretrained(Swin, SwinConfig(pretrained=name), pixels)[-1]
    oracle = transformers.SwinModel.from_pretrained(name).eval()
    embedded, grid = oracle.embeddings(to_torch(pixels).permute(0, 3, 1, 2))
    expected = oracle.encoder(embedded, grid, always_partition=True).last_hidden_state
    actual = oracle.layernorm(to_torch(np.array(actual)).flatten(1, 2))
    np.testing.assert_allclose(actual, oracle.layernorm(expected), atol=1e-4, rtol=0)


@pytest.mark.downloads
@pytest.mark.parametrize("shape", [(224, 224), (150, 201)])
def test_pretrained_swin_matches(shape, transformers):
    assert_swin_matches("microsoft/swin-tiny-patch4-window7-224", make_pixels(*shape), transformers)


@pytest.mark.parametrize(("width", "heads"), [(128, [4, 8, 16, 32]), (192, [6, 12, 24, 48])], ids=["b", "l"])
def test_swin_matches_from_a_local_directory(width, heads, transformers, tmp_path):
    hub_config = transformers.SwinConfig(embed_dim=width, num_heads=heads, depths=[2, 1, 1, 1], window_size=12)
    transformers.SwinModel(hub_config).save_pretrained(tmp_path)
    assert_swin_matches(str(tmp_path), make_pixels(64, 100), transformers)


@pytest.mark.downloads
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_pretrained_text_encoders_match(name, transformers):
    tokens, mask = tokenize_texts(hub.load_tokenizer(name), TEXTS, 64)
    actual = np.array(run_pretrained(Bert, BertConfig(pretrained=name), tokens, mask))
    inputs = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name).eval()(**inputs).last_hidden_state
    expected_mask = inputs["attention_mask"].bool()
    np.testing.assert_array_equal(tokens[mask], inputs["input_ids"][expected_mask])
    np.testing.assert_allclose(actual[mask], expected[expected_mask], atol=1e-4, rtol=0)


@pytest.mark.downloads
def test_pretrained_resnet_matches(transformers):
    pixels, name = make_pixels(150, 201), "microsoft/resnet-50"
    actual = run_pretrained(ResNet, ResNetConfig(pretrained=name), pixels)
    oracle = transformers.ResNetModel.from_pretrained(name).eval()
    expected = oracle(to_torch(pixels).permute(0, 3, 1, 2), output_hidden_states=True).hidden_states[1:]
    for actual_map, expected_map in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_map, expected_map.permute(0, 2, 3, 1), atol=1e-4, rtol=0)


@pytest.fixture
def siglip(transformers, tmp_path):
    """Return a small random SigLIP, which is saved in `tmp_path`."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    text_sizes = sizes | {"vocab_size": 50, "max_position_embeddings": 12}
    hub_config = transformers.SiglipConfig(text_config=text_sizes, vision_config=sizes | {"image_size": 64})
    oracle = transformers.SiglipModel(hub_config).eval()
    for parameter in oracle.parameters():
        parameter.normal_(0, 0.3)
    oracle.save_pretrained(tmp_path)
    return oracle


@pytest.mark.parametrize("shape", [(64, 64), (48, 112)])
def test_siglip_patches_and_their_embeddings_match(shape, siglip, tmp_path):
    def encode_and_embed(module, pixels):
        (patches,) = module(pixels)
        return patches, module.embed_patches(patches)

    pixels, config = make_pixels(*shape), VitBackboneConfig(pretrained=str(tmp_path))
    patches, embeddings = run_pretrained(VitBackbone, config, pixels, method=encode_and_embed)
    expected = siglip.vision_model(
        to_torch(pixels).permute(0, 3, 1, 2), interpolate_pos_encoding=True
    ).last_hidden_state
    np.testing.assert_allclose(patches.reshape(expected.shape), expected, atol=1e-4, rtol=0)
    expected_embeddings = siglip.vision_model.head(expected.reshape(-1, 1, 16))  # one patch in each sequence
    np.testing.assert_allclose(embeddings.reshape(-1, 16), expected_embeddings, atol=1e-4, rtol=0)


def test_siglip_text_states_and_embeddings_match(siglip, tmp_path):
    mask = np.arange(8) < np.array([[3], [8]])
    tokens = np.random.default_rng(0).integers(1, 50, mask.shape) * mask
    states = run_pretrained(SiglipTextBackbone, SiglipTextConfig(pretrained=str(tmp_path)), tokens, mask)
    expected = siglip.text_model(to_torch(np.pad(tokens, [(0, 0), (0, 4)])))
    np.testing.assert_allclose(get_text_embeddings(states, mask), expected.pooler_output, atol=1e-4, rtol=0)
    np.testing.assert_allclose(states[:, :2], expected.last_hidden_state[:, :2], atol=1e-4, rtol=0)


@pytest.mark.downloads
def test_pretrained_dinov2_matches_on_its_resized_input(transformers):
    pixels, name = make_pixels(96, 160), "facebook/dinov2-small"
    (actual,) = run_pretrained(VitBackbone, VitBackboneConfig(pretrained=name), pixels)
    resized = np.array(jax.image.resize(pixels, (2, 84, 140, 3), "cubic"))
    expected = transformers.Dinov2Model.from_pretrained(name).eval()(to_torch(resized).permute(0, 3, 1, 2))
    np.testing.assert_allclose(actual, expected.last_hidden_state[:, 1:].reshape(2, 6, 10, -1), atol=1e-3, rtol=0)
