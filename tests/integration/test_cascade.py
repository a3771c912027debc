"""Cascade on tiny frozen networks with random weights: prediction, refinement, the feature cache and training."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from helpers.checkpoints import make_cascade_config
from helpers.refer_files import make_dataset
from helpers.tiny_models import POLYFORMER, make_run_config, make_untrained_model, perturb_parameters, replace_recipe
from helpers.videos import make_quadrant_image, write_clip
from PIL import Image
from refseg_jax.data_prep import cli as prep_cli

import refseg_jax
from refseg_jax import UserError, cli, main
from refseg_jax.data.feature_cache import FeatureCache
from refseg_jax.data.loader import stack_arrays
from refseg_jax.inference import loading
from refseg_jax.models import pretrained
from refseg_jax.models.bundle import read_model, save_model
from refseg_jax.models.cascade.caching import make_caching_segmenter
from refseg_jax.models.cascade.features import FeatureExtractor
from refseg_jax.models.cascade.processor import get_feature_shapes, pad_features
from refseg_jax.models.registry import build_module, build_training_processor
from refseg_jax.models.sam2.runner import Sam2Runner
from refseg_jax.structures.boxes import compute_iou, xyxy_to_xywh
from refseg_jax.structures.requests import Request, SegmentOptions
from refseg_jax.training import trainer
from refseg_jax.training.config import OptimizerConfig

IMAGE = np.random.default_rng(0).integers(0, 256, (37, 91, 3), np.uint8)
TEXTS = [
    "the red square",
    "Left-most dog!",
    "🐕",
    "all the cups",
    "one of the many small things on the big old table by the door",
]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return make_cascade_config(tmp_path_factory.mktemp("frozen"))


@pytest.fixture(scope="module")
def model_directory(config, tmp_path_factory):
    model, directory = make_untrained_model(config), tmp_path_factory.mktemp("cascade") / "model"
    save_model(model._replace(params=perturb_parameters(model.params)), directory)
    return directory


@pytest.fixture(scope="module")
def predictor(model_directory):
    return refseg_jax.load(model_directory)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "refseg-jax" / "features"


def extract_features(extractor, image, expression):
    return extractor.extract_features(extractor.encode_images([image]), [0], extractor.encode_texts([expression]))[0]


def test_result_does_not_depend_on_other_expressions(predictor):
    results = predictor.predict(IMAGE, TEXTS)
    assert len({result.score for result in results}) == len(TEXTS)
    assert [result.to_json() for result in results] == [predictor.predict(IMAGE, text).to_json() for text in TEXTS]


@pytest.mark.slow
def test_padded_accelerator_batches_give_the_results_of_single_rows(predictor, monkeypatch):
    rng = np.random.default_rng(1)
    images = [rng.integers(0, 256, (30 + index, 50, 3), np.uint8) for index in range(5)]
    expected = [result for results in predictor.predict_each(images, TEXTS) for result in results]
    monkeypatch.setattr("refseg_jax.models.networks.base.is_cpu_backend", lambda: False)
    monkeypatch.setattr(pretrained, "ACCELERATOR_IMAGE_BATCH_SIZES", (3,))
    monkeypatch.setattr(pretrained, "ACCELERATOR_ROW_BATCH_SIZES", (4,))
    actual = [result for results in predictor.predict_each(images, TEXTS) for result in results]
    for single, batched in zip(expected, actual, strict=True):
        assert (batched.presence, batched.score) == pytest.approx((single.presence, single.score), abs=1e-3)
        np.testing.assert_allclose(batched.box, single.box, atol=1e-2)
        assert (batched.mask != single.mask).mean() < 0.01


@pytest.mark.slow
def test_label_search_changes_only_labels_and_is_reproduced_by_the_cache(predictor, model_directory, tmp_path):
    model = read_model(model_directory)
    model = model._replace(config=dataclasses.replace(model.config, search_tiles=True, search_crops=True))
    save_model(model, tmp_path / "model")
    searching_predictor, texts = refseg_jax.load(tmp_path / "model"), ["cup", "dog", TEXTS[0]]
    results = [result.to_json() for result in searching_predictor.predict(IMAGE, texts)]
    is_unchanged = [
        result == predictor.predict(IMAGE, text).to_json() for result, text in zip(results, texts, strict=True)
    ]
    assert is_unchanged == [False, False, True]
    assert results[1] == searching_predictor.predict(IMAGE, "dog").to_json()

    def list_instances(segmenter):
        [response] = segmenter.segment([Request(Image.fromarray(IMAGE), texts, None)], SegmentOptions())
        return [(x.rle, x.score, x.box.tolist()) for prediction in response.predictions for x in prediction.instances]

    caching_segmenter = make_caching_segmenter(model.config, model.params)
    for _ in range(2):
        assert list_instances(caching_segmenter) == list_instances(searching_predictor.segmenter)


def test_masks_are_skipped_for_a_caller_that_replaces_them(predictor, monkeypatch):
    expected = predictor.predict(IMAGE, TEXTS[0])
    monkeypatch.delattr(Sam2Runner, "encode_images")
    requests = [Request(Image.fromarray(IMAGE), TEXTS[:1], None)]
    [response] = predictor.segmenter.segment(requests, SegmentOptions(needs_masks=False))
    [actual] = response.predictions
    assert (actual.found, actual.box.tolist(), actual.mask.any()) == (True, expected.box.tolist(), False)


@pytest.mark.slow
def test_model_without_verifiers_gives_one_object(model_directory, tmp_path):
    model = read_model(model_directory)
    params = {"rankers_0": model.params["rankers_0"]}
    save_model(model._replace(config=dataclasses.replace(model.config, verifiers=0), params=params), tmp_path / "model")
    result = refseg_jax.load(tmp_path / "model").predict(IMAGE, "all the cups")
    assert (result.presence, len(result.instances)) == (None, 1)


def test_verifiers_can_be_added_beside_frozen_rankers(config, model_directory):
    source, extended = dataclasses.replace(config, verifiers=0), replace_recipe(config, train_rankers=False)
    assert (extended.frozen_modules, extended.get_new_modules(source)) == (("rankers_0",), ("verifiers_0",))
    assert read_model(model_directory).params.keys() == {"rankers_0", "verifiers_0"}
    with pytest.raises(UserError, match="leaves nothing to train"):
        replace_recipe(source, train_rankers=False)


def test_bare_plural_gives_the_result_of_the_quantified_plural(predictor):
    bare, quantified = predictor.predict(IMAGE, ["cups", "all the cups"])
    assert (bare.presence, bare.score, bare.rle) == (quantified.presence, quantified.score, quantified.rle)


def test_candidate_and_none_scores_are_a_distribution(predictor, config):
    result = predictor.predict(IMAGE, TEXTS[0])
    boxes, scores, none_score = result.candidates
    assert (boxes.shape, scores.tolist()) == ((config.candidates, 4), sorted(scores, reverse=True))
    assert 0 < none_score == pytest.approx(1 - scores.sum(), abs=1e-5)
    assert result.score == pytest.approx(scores[compute_iou(boxes, result.box) >= 0.5].sum())
    assert ((boxes >= 0) & (boxes <= [91, 37, 91, 37])).all()


@pytest.mark.slow
def test_ranker_ignores_padding_and_candidate_order(config, model_directory):
    extractor, params = FeatureExtractor(config), read_model(model_directory).params
    features = extract_features(extractor, Image.fromarray(IMAGE), TEXTS[0])
    shapes = get_feature_shapes(config, word_count=3)
    assert {name: values.shape for name, values in features.items()} == shapes

    def score_candidates(features, word_count):
        apply = jax.jit(lambda batch: build_module(config).apply({"params": params}, batch, method="score_candidates"))
        return np.asarray(apply(stack_arrays([pad_features(features, word_count)]))["candidates"])[0]

    candidate_axes = {
        name: shape.index(config.candidates) for name, shape in shapes.items() if config.candidates in shape
    }
    reversed_features = features | {name: np.flip(features[name], axis) for name, axis in candidate_axes.items()}
    expected, actual = score_candidates(features, 3), score_candidates(reversed_features, 20)
    np.testing.assert_allclose([*actual[-2::-1], actual[-1]], expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (900, 2)])
def test_extreme_image_shapes(predictor, shape):
    result = predictor.predict(np.zeros((*shape, 3), np.uint8), TEXTS[0])
    assert (result.mask.shape, 0 <= result.score <= 1) == (shape, True)


def test_long_expression_is_rejected(predictor):
    with pytest.raises(UserError, match="exceeds the model's token limit"):
        predictor.predict(IMAGE, "x" * 64)


def test_given_box_is_segmented(predictor):
    predicted = predictor.predict(IMAGE, TEXTS[0])
    given = predictor.predict(IMAGE, TEXTS[1], box=predicted.box)
    assert (given.rle, given.box.tolist()) == (predicted.rle, predicted.box.tolist())


def test_wrong_frozen_network_is_named(config):
    with pytest.raises(UserError, match=r"expected model_type 'owlvit' in config\.json, got 'siglip'"):
        FeatureExtractor(dataclasses.replace(config, detector=config.region_encoder))
    with pytest.raises(UserError, match=r"model\.region_width is 5, but that network's width is 16"):
        FeatureExtractor(dataclasses.replace(config, region_width=5))


def test_commands_give_the_python_result(predictor, model_directory, tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    cli.main(["predict", str(model_directory), str(tmp_path / "a.png"), "cup", "--out", str(tmp_path / "out")])
    expected = {"image": str(tmp_path / "a.png")} | predictor.predict(IMAGE, "cup").to_json()
    assert json.loads((tmp_path / "out" / "a_cup.json").read_text()) == expected

    write_clip(tmp_path / "clip.mp4", [make_quadrant_image()] * 3)
    cli.main(["video", str(model_directory), str(tmp_path / "clip.mp4"), "cup", "--out", str(tmp_path / "out")])
    lines = list(map(json.loads, (tmp_path / "out" / "clip" / "predictions.jsonl").read_text().splitlines()))
    assert [line["expression"] for line in lines] == ["cup"] * 3


@pytest.mark.slow
def test_refinement_replaces_only_the_mask(config, tmp_path, monkeypatch):
    monkeypatch.setitem(loading.REFINERS, "sam2", config.mask_decoder)
    model = make_untrained_model(replace_recipe(POLYFORMER, stage="boxes"))
    save_model(model._replace(params=perturb_parameters(model.params, 0.3)), tmp_path / "model")
    plain, refined = (refseg_jax.load(tmp_path / "model", refine=name) for name in (None, "sam2"))
    assert (plain.capabilities.emits_masks, refined.capabilities.emits_masks) == (False, True)

    sam, image = Sam2Runner(config.mask_decoder), Image.fromarray(IMAGE)
    before, after = plain.predict(IMAGE, "red"), refined.predict(IMAGE, "red")
    expected_rle, _ = sam.segment_box(sam.encode_image(image), before.box, image.size)
    assert before.rle != after.rle == expected_rle
    assert (after.box.tolist(), after.score, after.rings) == (before.box.tolist(), before.score, None)

    image.save(tmp_path / "a.png")
    cli.main(["predict", str(tmp_path / "model"), str(tmp_path / "a.png"), "red", "--refine=sam2", f"--out={tmp_path}"])
    assert np.array_equal(Image.open(tmp_path / "a_red.mask.png"), after.mask * 255)
    with pytest.raises(UserError, match="refine must be 'sam2' or None, got 'sam'"):
        refseg_jax.load(tmp_path / "model", refine="sam")


def test_detector_reads_a_directory(config):
    detector, extractor = refseg_jax.load_detector(config.detector), FeatureExtractor(config)
    detections = detector.detect(IMAGE, "a cup", spans=[(0, 5)])
    features = extract_features(extractor, Image.fromarray(IMAGE), "a cup")
    np.testing.assert_allclose(detections.boxes[0], features["boxes"][0] * [91, 37, 91, 37], atol=1e-4)


@pytest.mark.slow
def test_feature_cache_resumes_and_is_keyed_by_content(config, cache_directory, tmp_path, monkeypatch):
    dataset = refseg_jax.open_dataset(make_dataset(tmp_path / "dataset"))
    images = [dataset.read_examples(index) for index in range(dataset.record_count)]
    write, calls = FeatureCache.write, []

    def count_calls(*arguments):
        if "word_logits" in arguments[2]:  # an expression's entry, not a text's
            calls.append(arguments[1])
            if len(calls) == 4:
                raise KeyboardInterrupt
        return write(*arguments)

    monkeypatch.setattr(FeatureCache, "write", count_calls)
    with pytest.raises(KeyboardInterrupt):
        build_training_processor(config, images, len(images))
    directory = build_training_processor(config, images, len(images)).cache.directory
    entry_count = len({(example.record.encoded_image, example.expression) for example in dataset})
    assert len(calls) - 1 == len(list(directory.glob("*/*"))) == entry_count
    assert directory.parent == cache_directory

    with pytest.raises(UserError, match=r"each expression of data\.train has one target"):
        build_training_processor(replace_recipe(config, train_rankers=False), images, len(images))

    copied_config = make_cascade_config(tmp_path / "copy")
    processor = build_training_processor(copied_config, images, len(images))
    assert len(calls) - 1 == entry_count
    build_training_processor(dataclasses.replace(config, candidates=5), images[:1], 1)
    assert len(calls) - 1 == entry_count + 2

    for path in processor.cache.directory.glob("*/*"):
        path.write_bytes(b"")
    with pytest.raises(UserError, match="are corrupt or missing"):
        processor.make_targets(dataset[0], 0, np.random.default_rng(0))


@pytest.mark.slow
def test_trainer_teaches_the_ranker_left_from_right(config, tmp_path):
    def label_with_candidates(instances, refs):
        """Move each target onto the leftmost or the rightmost box that the random detector proposes."""
        annotations = {annotation["id"]: annotation for annotation in instances["annotations"]}
        for ref, example in zip(refs, first_examples, strict=False):
            features = extract_features(extractor, example.record.open_image(), example.expression)
            boxes = features["boxes"] * ((example.record.width, example.record.height) * 2)
            boxes = sorted(boxes.tolist(), key=lambda box: box[0] + box[2])
            x0, y0, x1, y1 = boxes[0] if "left" in example.expression else boxes[-1]
            annotations[ref["ann_id"]].update(bbox=[x0, y0, x1 - x0, y1 - y0], segmentation=[])

    extractor, original = FeatureExtractor(config), refseg_jax.open_dataset(make_dataset(tmp_path / "original"))
    first_examples = list({(example.record.source_id, example.expression): example for example in original}.values())
    dataset = make_dataset(tmp_path / "dataset", edit=label_with_candidates)
    run = make_run_config(replace_recipe(config, flip_probability=0.0), dataset, steps=150, log_every=10)
    run = dataclasses.replace(run, optimizer=OptimizerConfig(learning_rate=0.02))
    assert trainer.train(run, tmp_path / "run")

    trained = refseg_jax.load(tmp_path / "run")
    for example in refseg_jax.open_dataset(dataset):
        assert compute_iou(trained.predict(example.image, example.expression).box, example.box) >= 0.5
    arguments = [f"--config.data.train={dataset}:train", f"--config.train.init_from={tmp_path / 'run'}"]
    main.main(["--config=finetune", *arguments, "--config.train.steps=2", f"--workdir={tmp_path / 'tuned'}"])
    assert read_model(tmp_path / "tuned").config == read_model(tmp_path / "run").config
    # Each expression of `dataset` has one target, so fine-tuning must not change the verifier.
    before, after = (read_model(tmp_path / name).params["verifiers_0"] for name in ("run", "tuned"))
    jax.tree.map(lambda expected, actual: np.testing.assert_allclose(actual, expected, rtol=1e-4), before, after)
    assert refseg_jax.load(tmp_path / "tuned").predict(IMAGE, "a unicorn").presence == pytest.approx(2 / 3)


@pytest.mark.slow
def test_verifier_learns_zero_one_and_several_targets(config, tmp_path):
    image, extractor = Image.fromarray(IMAGE), FeatureExtractor(config)
    boxes = extract_features(extractor, image, "cup")["instance_boxes"] * (image.size * 2)
    other_index = compute_iou(boxes, boxes[0]).argmin()
    targets = {
        "cup": boxes[[0, other_index]],
        "dog": extract_features(extractor, image, "dog")["instance_boxes"][:1] * (image.size * 2),
    }
    image.save(tmp_path / "a.png")
    Image.new("RGB", image.size).save(tmp_path / "b.png")
    annotations = [
        {"image_id": "a", "category_id": name, "bbox": xyxy_to_xywh(box).tolist()}
        for name, target_boxes in targets.items()
        for box in target_boxes
    ]
    content = {
        "images": [{"id": name, "file_name": f"{name}.png"} for name in "ab"],
        "categories": [{"id": name, "name": name} for name in ("cup", "dog", "zebra")],
        "annotations": [*annotations, {"image_id": "b", "category_id": "zebra", "bbox": [0, 0, 20, 20]}],
    }
    (tmp_path / "labels.json").write_text(json.dumps(content))
    prep_cli.main(["coco", str(tmp_path / "labels.json"), str(tmp_path / "dataset"), "--val-fraction=0"])

    config = dataclasses.replace(config, presence_threshold=0.5, verifier_width=16)
    config = replace_recipe(config, flip_probability=0.0, verifier_word_dropout=0.0, dropout=0.0)
    run = make_run_config(config, tmp_path / "dataset", steps=200, log_every=50)
    data = dataclasses.replace(run.data, eval="")
    run = dataclasses.replace(run, data=data, optimizer=OptimizerConfig(learning_rate=0.02))
    assert trainer.train(run, tmp_path / "run")

    cups, dog, zebra = refseg_jax.load(tmp_path / "run").predict(IMAGE, ["cup", "dog", "zebra"])
    assert [len(result.instances) for result in (cups, dog, zebra)] == [2, 1, 0]
    assert zebra.presence < 0.5 < min(cups.presence, dog.presence)
    cup_boxes = np.array([instance.box for instance in cups.instances])
    assert (compute_iou(cup_boxes[:, None], targets["cup"]).max(0) >= 0.5).all()
