"""Zero-shot detectors from the Hugging Face Hub, against transformers."""

import numpy as np
import pytest
from helpers.goldens import SHARED
from PIL import Image

import refseg_jax
from refseg_jax.data.phrases import find_noun_phrases

pytestmark = [pytest.mark.slow, pytest.mark.torch, pytest.mark.downloads]


@pytest.mark.shared
def test_owl_vit_best_boxes_match_transformers():
    import transformers

    name, caption = "google/owlvit-base-patch32", "the man near a table"
    image = Image.open(min((SHARED / "data" / "refer").rglob("*.jpg"))).convert("RGB")
    detector = refseg_jax.load_detector(name)
    detections = detector.detect(image, caption)
    pipeline = transformers.pipeline("zero-shot-object-detection", name)
    for label, (start, end) in enumerate(find_noun_phrases(caption), 1):
        [expected] = pipeline(image, candidate_labels=[caption[start:end]], threshold=0.0, top_k=1)
        actual = detections.take(detections.labels == label)
        assert actual.scores[0] == pytest.approx(expected["score"], abs=1e-4)
        assert np.allclose(actual.boxes[0], np.clip(list(expected["box"].values()), 0, image.size * 2), atol=1)
    with pytest.warns(UserWarning, match="google/owlvit"):
        detector.detect(image, "man " * 15, [(0, 59)])  # 17 tokens, with the two special tokens


def test_grounding_dino_labels_each_phrase(tmp_path):
    import transformers

    swin = {"model_type": "swin", "embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4, "out_indices": [2, 3, 4]}
    bert = {"model_type": "bert", "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 7}
    config = transformers.GroundingDinoConfig(backbone_config=swin, text_config=bert, **sizes)
    transformers.GroundingDinoForObjectDetection(config).save_pretrained(tmp_path)
    image_processor = transformers.GroundingDinoImageProcessorPil(size={"shortest_edge": 128, "longest_edge": 256})
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    transformers.GroundingDinoProcessor(image_processor, tokenizer).save_pretrained(tmp_path)
    detections = refseg_jax.load_detector(tmp_path).detect(
        np.zeros((40, 60, 3), np.uint8), "a dog near St. Ives", [(0, 5), (11, 19)]
    )
    assert set(detections.labels) == {1, 2}
    assert (detections.boxes <= [60, 40, 60, 40]).all()
