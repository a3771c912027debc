"""OWL-ViT against transformers' `OwlViTForObjectDetection`, from an image and texts to boxes and logits."""

import pytest
import skimage.data
from helpers.assertions import assert_close
from PIL import Image

from refseg_jax.io.downloads import OWLVIT_BASE
from refseg_jax.models.owlvit.proposals import score_proposals
from refseg_jax.models.owlvit.runner import ROW_LENGTH, OwlVitRunner

TEXTS = ["a face", "The man's  CAFÉ-au-lait, no. 42", "spoon", "a red cup " * 8, "猫", "a saucer under a cup of coffee"]


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.downloads
def test_official_checkpoint_matches_transformers():
    import torch
    import transformers

    image, runner = Image.fromarray(skimage.data.coffee()), OwlVitRunner(OWLVIT_BASE, "float32")
    oracle = transformers.OwlViTForObjectDetection.from_pretrained(OWLVIT_BASE).eval()
    processor = transformers.AutoProcessor.from_pretrained(OWLVIT_BASE)
    inputs = processor(images=image, text=[TEXTS], truncation=True, return_tensors="pt")
    with torch.inference_mode():
        expected = oracle(**inputs)

    expected_ids = [ids[mask > 0].tolist() for ids, mask in zip(inputs.input_ids, inputs.attention_mask, strict=True)]
    assert [runner.tokenizer.encode(text).ids for text in TEXTS] == expected_ids
    assert sum(map(len, expected_ids)) > ROW_LENGTH  # so the queries take several rows
    proposals, queries = runner.compute_proposals(image), runner.embed_queries(TEXTS)
    expected_boxes = transformers.image_transforms.center_to_corners_format(expected.pred_boxes[0])
    assert_close(queries, expected.text_embeds[0].numpy(), "queries")
    assert_close(proposals.features, expected.image_embeds[0].flatten(0, 1).numpy(), "features")
    assert_close(proposals.boxes, expected_boxes.numpy(), "boxes")
    assert_close(score_proposals(proposals, queries), expected.logits[0].numpy(), "logits")
