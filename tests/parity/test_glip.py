"""GLIP against the outputs of Microsoft's PyTorch code on seeded weights."""

import types
import warnings
import zlib

import jax
import numpy as np
import pytest
from flax import traverse_util
from helpers.glip_files import (
    HEAD_COUNTS,
    INPUTS,
    get_golden_directory,
    make_caption_tokenizer,
    write_official_checkpoint,
)
from PIL import Image

import refseg_jax
from refseg_jax import UserError
from refseg_jax.data.phrases import find_noun_phrases
from refseg_jax.inference.detectors.glip import GlipDetector
from refseg_jax.models.glip import processor
from refseg_jax.models.glip.backbone import normalize_pixels
from refseg_jax.models.glip.convert import read_official_checkpoint
from refseg_jax.models.glip.model import Glip

ACTIVATION_TOLERANCE, SCORE_TOLERANCE, BOX_TOLERANCE = 3e-4, 2e-5, 0.01
HEIGHT, WIDTH, CAPTION = INPUTS["height"], INPUTS["width"], INPUTS["caption"]
SPANS = [tuple(phrase["char_span"]) for phrase in INPUTS["phrases"]]


def make_test_image():
    y, x, channel = np.ogrid[:HEIGHT, :WIDTH, :3]
    waves = x * (3 + channel) + y * (5 - 2 * channel) + x * y // 29 + (x * x + 3 * y * y) // (101 + 40 * channel)
    image = ((waves + 67 * ((x // 23 + y // 17 + channel) % 3)) % 256).astype(np.uint8)
    assert zlib.crc32(image.tobytes()) == INPUTS["image_crc32"]
    return image


@pytest.fixture(scope="module", params=["mini", pytest.param("t", marks=[pytest.mark.shared, pytest.mark.slow])])
def case(request, tmp_path_factory):
    name = request.param
    path = write_official_checkpoint(name, tmp_path_factory.mktemp(name) / "glip.pth")
    config, params = read_official_checkpoint(path, **HEAD_COUNTS[name])
    activations = dict(np.load(get_golden_directory(name) / f"seams_{name}.npz"))
    outputs = dict(np.load(get_golden_directory(name) / f"outputs_{name}.npz"))
    detector = GlipDetector(name, config, params, make_caption_tokenizer(), "float32")
    yield types.SimpleNamespace(**locals())
    path.unlink()


def assert_same_detections(actual, boxes, scores, labels):
    """Compare the detections as sets, because some scores differ from each other by less than the tolerance."""
    is_match = (np.abs(actual.boxes[:, None] - boxes).max(-1) <= BOX_TOLERANCE) & (actual.labels[:, None] == labels)
    is_match &= np.abs(actual.scores[:, None] - scores) <= SCORE_TOLERANCE
    assert len(actual.scores) == len(scores)
    assert is_match.any(0).all()
    assert is_match.any(1).all()


def test_activations_and_candidates_match(case):
    captured = {}

    @jax.jit(static_argnums=0)
    def apply(module, params, *inputs):
        captured_names = {"patch_norm", "vision", "norm1", "norm2", "norm3", "embedding_norm"}
        captured_names |= {"offset_head", "same", "finer", "coarser"}
        return module.apply(
            {"params": params}, *inputs, capture_intermediates=lambda submodule, _: submodule.name in captured_names
        )

    def run_stage(name, module, *inputs):
        captured[name], state = apply(module, case.params[name], *inputs)
        intermediates = traverse_util.flatten_dict(state.get("intermediates", {}), sep=".")
        captured.update({f"{name}.{key.removesuffix('.__call__')}": calls for key, calls in intermediates.items()})
        return captured[name]

    pixels, size = np.pad(make_test_image(), [(0, 6), (0, 10), (0, 0)])[None], np.array([HEIGHT, WIDTH])
    glip, token_count = Glip(case.config), len(INPUTS["token_ids"])
    tokens, mask = case.outputs["input_ids"][None, :32], case.outputs["attention_mask"][None, :32].astype(bool)
    outputs = jax.device_get(
        glip.ground_expressions(run_stage, glip.encode_image(run_stage, pixels, size), tokens, mask)
    )

    def name_levels(prefix, levels):
        return {f"{prefix}_p{number}": x for number, x in enumerate(levels, 3)}

    actual = {
        "pixels": normalize_pixels(pixels, size),
        "swin_embed": captured["backbone.vision.patch_norm"][0],
        "swin_c2": captured["backbone.vision"][0][0],
        **{f"swin_c{stage + 2}": captured[f"backbone.norm{stage}"][0] for stage in (1, 2, 3)},
        **name_levels("fpn", captured["backbone"]),
        "bert_embed": captured["text.embedding_norm"][0][:, :token_count],
        "bert": captured["text"][:, :token_count],
        "block0_p4_offset": captured["conv0.offset_head"][1],
        "block0_p4_same": captured["conv0.same"][1],
        "block0_p4_finer": captured["conv0.finer"][0],
        "block0_p4_coarser": captured["conv0.coarser"][1],
    }
    for index in range(case.config.blocks):
        actual |= name_levels(f"block{index}_fuse", captured[f"fusion{index}"][0]) | name_levels(
            f"block{index}_dyconv", captured[f"conv{index}"]
        )
        actual |= {
            f"block{index}_fuse_text": captured[f"fusion{index}"][1][:, :token_count],
            f"block{index}_text": captured[f"text{index}"][:, :token_count],
        }
    assert actual.keys() == {key for key in case.activations if "." not in key}
    for key, x in actual.items():
        assert x.shape[1:] == tuple(case.activations[f"{key}.shape"]), key
        sampled = np.ravel(x)[:: case.activations[f"{key}.stride"]]
        np.testing.assert_allclose(sampled, case.activations[key], atol=ACTIVATION_TOLERANCE, rtol=0, err_msg=key)

    golden = case.outputs
    np.testing.assert_allclose(outputs.regression, golden["box_regression"], atol=ACTIVATION_TOLERANCE, rtol=0)
    np.testing.assert_allclose(outputs.centerness, golden["centerness"], atol=ACTIVATION_TOLERANCE, rtol=0)
    np.testing.assert_allclose(
        outputs.token_logits[:, :token_count], golden["token_logits"], atol=ACTIVATION_TOLERANCE, rtol=0
    )
    detections = processor.decode_candidates(
        outputs, golden["phrase_mask"][:, :token_count] > 0, INPUTS["level_hw"], HEIGHT, WIDTH
    )
    assert_same_detections(detections, *(golden[f"candidate_{key}"] for key in detections._fields))


def test_non_maximum_suppression_matches(case):
    detections = processor.Detections(*(case.outputs[f"candidate_{key}"] for key in processor.Detections._fields))
    np.testing.assert_array_equal(
        np.sort(processor.select_detections(detections, limit=len(detections.scores))), case.outputs["nms_keep"]
    )


def test_final_detections_match(case):
    detections = case.detector.detect(make_test_image(), CAPTION, SPANS, resize=False)
    assert_same_detections(detections, *(case.outputs[key] for key in detections._fields))
    assert (np.diff(detections.scores) <= 0).all()
    threshold = float(detections.scores[10])
    np.testing.assert_array_equal(
        case.detector.detect(make_test_image(), CAPTION, None, False, threshold).boxes, detections.boxes[:10]
    )


@pytest.mark.slow
@pytest.mark.downloads
def test_loaded_detector_matches(case):
    detections = refseg_jax.load_detector(case.path, **HEAD_COUNTS[case.name]).detect(
        make_test_image(), CAPTION, resize=False
    )
    assert_same_detections(detections, *(case.outputs[key] for key in detections._fields))


def test_boxes_are_scaled_back_from_the_resized_image(case, monkeypatch):
    monkeypatch.setattr(processor, "SHORT_SIDE", HEIGHT)
    large = Image.fromarray(make_test_image()).resize((2 * WIDTH, 2 * HEIGHT))
    small = case.detector.detect(large.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR), CAPTION, resize=False)
    np.testing.assert_allclose(case.detector.detect(large, CAPTION).boxes, 2 * small.boxes)


@pytest.mark.parametrize(("shape", "resized"), INPUTS["resize_examples_hw"])
def test_resized_shape_matches(shape, resized):
    assert processor.compute_resized_shape(*shape) == tuple(resized)


def test_phrase_tokens_match():
    assert find_noun_phrases(CAPTION) == SPANS
    mask = processor.make_phrase_token_mask(make_caption_tokenizer().encode(CAPTION).offsets, SPANS)
    assert [np.flatnonzero(row).tolist() for row in mask] == [phrase["tokens"] for phrase in INPUTS["phrases"]]


@pytest.mark.parametrize("case", ["mini"], indirect=True)
@pytest.mark.slow
def test_long_caption_is_truncated_with_a_warning(case):
    longest_caption, spans = "dog " * 254, [(0, 3), (4 * 299, 4 * 299 + 3)]  # 256 tokens with [CLS] and [SEP]
    with warnings.catch_warnings(action="error"):
        expected = case.detector.detect(make_test_image(), longest_caption, spans[:1], resize=False)
    with pytest.warns(UserWarning, match="too long for mini, and is truncated"):
        detections = case.detector.detect(make_test_image(), "dog " * 300, spans, resize=False)
    assert_same_detections(detections, *expected)


@pytest.mark.parametrize("spans", [[], [(3, 3)], [(0, 99)], [(-1, 2)], (0, 3)])
def test_invalid_spans_are_rejected(case, spans):
    with pytest.raises(UserError, match="span"):
        case.detector.detect(make_test_image(), "the dog", spans)
