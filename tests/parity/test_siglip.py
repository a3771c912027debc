"""SigLIP 2 against transformers' `SiglipModel`, from an image and texts to their embeddings."""

import numpy as np
import pytest
import skimage.data
from helpers.assertions import assert_close
from PIL import Image

from refseg_jax.io.downloads import SIGLIP2_BASE
from refseg_jax.models.siglip.runner import SiglipRunner

TEXTS = ["a cup of coffee", "The SPOON", "die Tasse links, 猫", "long " * 70]


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.downloads
def test_official_checkpoint_matches_transformers():
    import torch
    import transformers

    image, runner = Image.fromarray(skimage.data.coffee()), SiglipRunner(SIGLIP2_BASE, "float32")
    oracle = transformers.AutoModel.from_pretrained(SIGLIP2_BASE).eval()
    processor = transformers.AutoProcessor.from_pretrained(SIGLIP2_BASE)
    texts = [text.lower() for text in TEXTS]
    inputs = processor(
        images=image, text=texts, padding="max_length", max_length=64, truncation=True, return_tensors="pt"
    )
    is_in_region = np.random.default_rng(0).random(14 * 14) < 0.3
    with torch.inference_mode():
        expected = oracle(input_ids=inputs.input_ids, pixel_values=inputs.pixel_values)
        tokens = expected.vision_model_output.last_hidden_state
        expected_region = oracle.vision_model.head(tokens[:, is_in_region])

    weights = np.stack([np.ones(14 * 14), is_in_region])
    [[image_embedding, region_embedding]] = runner.embed_regions(runner.encode_images([image]), [0], weights[None])
    text_embeddings = runner.embed_texts(TEXTS)
    assert_close(image_embedding, expected.vision_model_output.pooler_output[0].numpy(), "image")
    assert_close(region_embedding, expected_region[0].numpy(), "region")
    assert_close(text_embeddings, expected.text_model_output.pooler_output.numpy(), "texts")
    assert [runner.fits_token_limit(text) for text in TEXTS] == [True, True, True, False]
