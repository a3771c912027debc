"""The attention mask of the contrastive boxes in PolyFormer's decoder."""

import jax
import numpy as np
from helpers.tiny_models import (
    POLYFORMER,
    make_scene_batch,
    make_untrained_model,
    perturb_parameters,
)

from refseg_jax.models.polyformer.sequence import POINT, START
from refseg_jax.models.registry import build_module


def test_box_prefixes_are_decoded_independently():
    model = make_untrained_model(POLYFORMER)
    batch, points = make_scene_batch(model, 1), np.random.default_rng(0).random((1, 9, 2), np.float32)
    types = np.array([[START] + [POINT] * 8])

    def compute_states(module):
        features = module.encode_image({"pixels": batch.images["pixels"][0]})
        memory, decoder = (
            module.fuse_modalities(features, batch.tokens[0, :, 0], batch.token_mask[0, :, 0]),
            module.decoder,
        )

        def decode_separately(indices):
            return decoder.compute_states(
                types[:, indices], points[:, indices], decoder.make_context(memory, len(indices))
            )[0]

        separate_states = (
            decode_separately([0, 1, 2, 3, 4]),
            decode_separately([0, 5, 6])[:, 1:],
            decode_separately([0, 7, 8])[:, 1:],
        )
        return decoder.compute_states(types, points, decoder.make_context(memory, 5, prefix_count=2))[
            0
        ], separate_states

    apply = jax.jit(lambda params: build_module(model.config).apply({"params": params}, method=compute_states))
    joint_states, separate_states = apply(perturb_parameters(model.params))
    np.testing.assert_allclose(joint_states, np.concatenate(separate_states, 1), atol=1e-5)
