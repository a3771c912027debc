"""PolyFormer against the outputs of the official PyTorch code on seeded weights."""

import dataclasses
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util
from helpers.polyformer_files import PARITY, get_golden_directory, read_golden_manifest, write_official_checkpoint
from PIL import Image

import refseg_jax
from refseg_jax.backbones.base import SYMMETRIC_NORMALIZATION
from refseg_jax.data.loader import Batch
from refseg_jax.data.records import AnnotatedObject
from refseg_jax.data.tokenization import tokenize_texts
from refseg_jax.evaluation import protocols
from refseg_jax.io import hub
from refseg_jax.io.tensors import get_source_name
from refseg_jax.models.polyformer import sequence
from refseg_jax.models.polyformer.blocks import make_offset_buckets
from refseg_jax.models.polyformer.config import PolyFormerConfig
from refseg_jax.models.polyformer.convert import RENAMES, read_official_checkpoint
from refseg_jax.models.polyformer.decoder import compute_codebook_rows
from refseg_jax.models.polyformer.processor import clean_expression
from refseg_jax.models.registry import build_module, build_processor
from refseg_jax.ops.platform import use_target_platform
from refseg_jax.structures import boxes, masks
from refseg_jax.structures.prediction import Prediction

ACTIVATION_TOLERANCE, COORDINATE_TOLERANCE = 1e-4, 1e-5
CASE_NAMES = [
    "mini",
    pytest.param("container_mini", marks=[pytest.mark.shared, pytest.mark.slow]),  # a file that `torch.save` wrote
    pytest.param("b", marks=[pytest.mark.shared, pytest.mark.slow]),
    pytest.param("l", marks=[pytest.mark.shared, pytest.mark.slow, pytest.mark.large]),
]
# In float32, every platform's paths are plain JAX, so they run on any backend.
with_each_platform = pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])


@dataclasses.dataclass
class Case:
    name: str
    path: object
    config: PolyFormerConfig
    params: dict
    golden: dict
    batch: Batch

    def read_end_to_end_golden(self):
        """Return the path of the input image, and the official code's outputs for it."""
        if self.name not in ("mini", "b"):
            pytest.skip(f"the end-to-end output was not recorded for {self.name}")
        stem = get_golden_directory(self.name) / f"e2e_{self.name}_seed0"
        return stem.with_suffix(".png"), dict(np.load(stem.with_suffix(".npz")))


def make_test_image(size, variant):
    y, x, channel = np.ogrid[:size, :size, :3]
    stripes = (3 + 2 * channel + variant) * x + (5 + channel + 2 * variant) * y + x * y // (7 + variant)
    return ((stripes + 61 * ((x // 23 + y // 17 + channel + variant) % 4)) % 256).astype(np.uint8)


@pytest.fixture(scope="module", params=CASE_NAMES)
def case(request, tmp_path_factory):
    name = request.param
    is_stored_file = name == "container_mini"
    if is_stored_file:
        path, golden_filename = PARITY / "container_mini.pt", f"golden_{name}.npz"
    else:
        path = write_official_checkpoint(name, tmp_path_factory.mktemp(name) / "model.pt")
        golden_filename = f"golden_{name}_seed0.npz"
    config, params = read_official_checkpoint(path)
    golden = dict(np.load(get_golden_directory(name) / golden_filename))
    pixels = np.stack([make_test_image(config.image_size, variant) for variant in golden["image_variants"]])
    assert zlib.crc32(pixels.tobytes()) == golden["image_crc32"]
    batch = Batch(
        images={"pixels": pixels},
        tokens=golden["token_ids"][:, None],
        token_mask=golden["attention_mask"][:, None].astype(bool),
        targets={"types": golden["target_types"][:, None], "points": golden["target_coords"][:, None]},
        valid=np.ones((2, 1), bool),
    )
    yield Case(name, path, config, jax.device_put(params), golden, batch)
    jax.clear_caches()
    if not is_stored_file:
        path.unlink()


def apply_golden_strides(golden, key, actual):
    """Return `actual` at the strides that the golden array `key` was stored with."""
    if f"{key}_stride" not in golden:
        return np.asarray(actual)
    assert actual.shape == tuple(golden[f"{key}_shape"]), key
    return np.asarray(actual)[tuple(slice(None, None, step) for step in golden[f"{key}_stride"])]


def skip_redundant_case(case, platform):
    if platform == "gpu" and case.name != "mini" and jax.default_backend() == "cpu":
        pytest.skip("on a CPU, the GPU's paths are checked with the smallest model")


def assert_close(actual, expected, tolerance, name):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0, err_msg=name)


def test_config_is_inferred_from_the_checkpoint(case):
    manifest = read_golden_manifest(case.name)
    sizes, config = manifest["hyperparameters"], case.config
    assert (config.width, config.heads, config.mlp_width) == (sizes["embed_dim"], sizes["num_heads"], sizes["ffn_dim"])
    assert config.vision.heads == tuple(sizes["swin"]["num_heads"])
    assert config.text.heads == sizes["bert"]["num_attention_heads"]
    assert (config.min_tokens, config.max_tokens) == (sizes["min_len"], sizes["max_len"])
    used_count = manifest["num_parameters"] - manifest["num_unused_parameters"]
    assert sum(x.size for x in jax.tree.leaves(case.params)) == used_count


@with_each_platform
def test_activations_loss_and_gradients_match(case, platform):
    skip_redundant_case(case, platform)
    golden, module = case.golden, build_module(case.config)

    def compute_loss(params):
        capture_options = {"capture_intermediates": lambda _, method: method in ("__call__", "apply_heads")}
        terms, state = module.apply({"params": params}, case.batch, method="loss", **capture_options)
        captured_calls = traverse_util.flatten_dict(state["intermediates"], sep=".")
        activations = {
            "swin_patch_embed": captured_calls["vision.patch_norm.__call__"][0],
            **{f"swin_stage{stage}": x for stage, x in enumerate(captured_calls["vision.__call__"][0])},
            "swin_out": captured_calls["vision_norm.__call__"][0],
            "bert_out": captured_calls["text.__call__"][0],
            "encoder_in": captured_calls["encoder.inputs"][0],
            "encoder_layer0": captured_calls["encoder.layer0.__call__"][0],
            "encoder_out": captured_calls["encoder.norm.__call__"][0],
            "decoder_embed": captured_calls["decoder.inputs"][0],
            "decoder_layer0": captured_calls["decoder.layers_0.__call__"][0][0],
            "decoder_out": captured_calls["decoder.norm.__call__"][0],
            "class_logits": captured_calls["decoder.apply_heads"][0][0],
            "coords": captured_calls["decoder.apply_heads"][0][1],
        }
        return terms["loss"], (terms, activations)

    with use_target_platform(platform):
        grads, (terms, activations) = jax.jit(jax.grad(compute_loss, has_aux=True))(case.params)

    text = golden["attention_mask"].astype(bool)
    memory_mask = np.pad(text, [(0, 0), (activations["encoder_in"].shape[1] - text.shape[1], 0)], constant_values=True)
    valid_masks = {
        "bert": text,
        "encoder": memory_mask,
        **dict.fromkeys(["decoder", "class", "coords"], golden["target_types"] >= 0),
    }
    for key, actual in activations.items():
        mask = valid_masks.get(key.split("_")[0])
        is_valid = apply_golden_strides(
            golden, key, np.broadcast_to(True if mask is None else mask[..., None], actual.shape)
        )
        tolerance = COORDINATE_TOLERANCE if key == "coords" else ACTIVATION_TOLERANCE
        assert_close(apply_golden_strides(golden, key, actual)[is_valid], golden[key][is_valid], tolerance, key)

    for key, value in terms.items():
        assert value == pytest.approx(golden[key], rel=1e-5), key

    named_grads = traverse_util.flatten_dict(grads, sep=".")
    norms = {
        get_source_name(name, RENAMES): np.linalg.norm(np.asarray(x, np.float64)) for name, x in named_grads.items()
    }
    expected = dict(zip(golden["grad_names"].tolist(), golden["grad_norms"], strict=True))
    norms["encoder.embed_tokens.weight"] = norms["decoder.embed_tokens.weight"]  # one tensor with two names
    for name, norm in expected.items():
        assert norms.get(name, 0) == pytest.approx(norm, rel=1e-3, abs=1e-7), name
    del norms["encoder.embed_tokens.weight"]
    assert np.linalg.norm(list(norms.values())) == pytest.approx(golden["grad_global_norm"], rel=1e-4)


def assert_decodes(case, pixels, tokens, token_mask, golden):
    def predict(module):
        return module.ground_expressions(module.encode_image({"pixels": pixels}), tokens, token_mask, None)

    apply = jax.jit(lambda params: build_module(case.config).apply({"params": params}, method=predict))
    actual = jax.device_get(apply(case.params))
    step_count, is_emitted = golden["decode_types"].shape[1], golden["decode_types"] >= 0
    np.testing.assert_array_equal(actual["types"][:, :step_count], golden["decode_types"])
    assert (actual["types"][:, step_count:] == sequence.PADDING).all()
    assert not actual["logits"][:, step_count:].any(), "the loop continued after every row had finished"
    assert_close(actual["points"][:, :step_count], golden["decode_coords"], COORDINATE_TOLERANCE, "points")
    assert_close(
        actual["logits"][:, :step_count][is_emitted],
        golden["decode_logits"][is_emitted],
        ACTIVATION_TOLERANCE,
        "logits",
    )
    return actual


@with_each_platform
def test_greedy_decoding_matches(case, platform):
    skip_redundant_case(case, platform)
    batch = case.batch
    with use_target_platform(platform):
        assert_decodes(case, batch.images["pixels"], batch.tokens[:, 0], batch.token_mask[:, 0], case.golden)


def test_codebook_rows_and_offset_buckets_match(case):
    golden = case.golden
    types, points = golden["target_types"][:, :-1], golden["target_coords"][:, :-1]
    rows, _ = compute_codebook_rows(jnp.asarray(types), jnp.asarray(points), case.config.bins)
    is_input = golden["target_types"][:, 1:] >= 0
    np.testing.assert_array_equal(rows[is_input], golden["input_codes"][:, 1:][is_input])
    buckets = make_offset_buckets(1024, case.config.token_buckets)
    np.testing.assert_array_equal(buckets, golden["token_bucket_by_offset"])


def read_rings(golden, prefix, key):
    return np.split(golden[f"{prefix}polygon_points_{key}"], golden[f"{prefix}polygon_sizes"].cumsum()[:-1])


def assert_predicts(prediction, golden):
    size = max(golden["gt_mask"].shape)
    assert_close(prediction.box, np.sort(golden["box_px"].reshape(2, 2), 0).ravel(), COORDINATE_TOLERANCE * size, "box")
    assert [len(ring) for ring in prediction.rings] == golden["polygon_sizes"].tolist()
    assert_close(np.concatenate(prediction.rings), golden["polygon_points_px"], COORDINATE_TOLERANCE * size, "polygons")
    assert [len(ring) for ring in prediction.polygons] == [size for size in golden["polygon_sizes"] if size >= 3]
    np.testing.assert_array_equal(
        protocols.make_square_predicted_mask(prediction, len(golden["mask_square"])), golden["mask_square"]
    )
    assert not prediction.truncated


def test_prediction_matches_from_image_file_to_mask(case):
    path, golden = case.read_end_to_end_golden()
    processor, image = build_processor(case.config), Image.open(path).convert("RGB")
    assert clean_expression(str(golden["expression"])) == golden["cleaned_expression"]
    pixels = processor.preprocess_image(image)["pixels"][None]
    assert_close(
        apply_golden_strides(golden, "pixels", SYMMETRIC_NORMALIZATION.apply(pixels)), golden["pixels"], 1e-6, "pixels"
    )
    outputs = assert_decodes(case, pixels, golden["token_ids"], golden["token_ids"] > 0, golden)
    assert_predicts(
        processor.make_prediction({name: x[0] for name, x in outputs.items()}, image.height, image.width), golden
    )


def test_official_evaluation_protocol_matches(case):
    _, golden = case.read_end_to_end_golden()
    (height, width), size = golden["gt_mask"].shape, len(golden["mask_square"])
    parts = read_rings(golden, "gt_", "px")
    target = AnnotatedObject(golden["gt_box_px"], masks.rasterize_polygons(parts, height, width), tuple(parts))
    box = np.sort(golden["box_px"].reshape(2, 2), 0).ravel()
    prediction = Prediction(box, masks.rasterize_polygons([], height, width), 1.0, rings=read_rings(golden, "", "px"))
    np.testing.assert_array_equal(protocols.make_square_target_mask(target, size), golden["gt_mask_square"])
    assert protocols.compute_square_overlap(prediction, target, size) == (golden["intersection"], golden["union"])
    assert (boxes.compute_iou(box, target.box) >= 0.5) == golden["box_hit"]


@pytest.mark.slow
@pytest.mark.downloads
def test_prompt_tokens_match(case):
    prompts = [build_processor(case.config).format_prompt(text) for text in case.golden["expressions"].tolist()]
    tokens, mask = tokenize_texts(hub.load_official_tokenizer(case.path), prompts, 512)
    length = case.golden["token_ids"].shape[1]
    np.testing.assert_array_equal(tokens[:, :length], case.golden["token_ids"])
    np.testing.assert_array_equal(mask.sum(1), case.golden["attention_mask"].sum(1))


@pytest.mark.slow
@pytest.mark.downloads
def test_public_api_prediction_matches(case):
    path, golden = case.read_end_to_end_golden()
    model = refseg_jax.load(case.path)
    assert_predicts(model.predict(path, str(golden["expression"])), golden)


def test_resize_matches_the_official_axis_order():
    image = Image.fromarray(np.random.RandomState(0).randint(0, 256, (640, 480, 3), np.uint8))
    assert zlib.crc32(build_processor(PolyFormerConfig()).preprocess_image(image)["pixels"].tobytes()) == 3620721875
