"""Tiny checkpoints of cascade's frozen networks, with random weights, in the layout that transformers writes."""

import json
import string
from unittest import mock

import numpy as np
import safetensors.numpy
import sentencepiece
from flax import traverse_util
from tokenizers import pre_tokenizers

from refseg_jax.io.tensors import TensorReader, get_source_name
from refseg_jax.models.cascade.config import CascadeConfig
from refseg_jax.models.owlvit import convert as owlvit
from refseg_jax.models.owlvit.processor import END_TOKEN, START_TOKEN
from refseg_jax.models.sam2.convert import convert_sam2
from refseg_jax.models.siglip import convert as siglip

WIDTH = 16
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
OWLVIT_CONFIG = {
    "model_type": "owlvit",
    "vision_config": SIZES | {"image_size": 48, "patch_size": 8},
    "text_config": SIZES | {"vocab_size": 2 * len(ALPHABET) + 2},
}
SIGLIP_CONFIG = {
    "model_type": "siglip",
    "vision_config": SIZES | {"image_size": 32, "patch_size": 8},
    "text_config": SIZES | {"vocab_size": len(ALPHABET) + 2},
}
# At this image size, the windows of the last two stages need padding.
SAM2_CONFIG = {
    "model_type": "sam2",
    "vision_config": {
        "backbone_config": {
            "model_type": "sam2_hiera_det_model",
            "hidden_size": 8,
            "embed_dim_per_stage": [8, 16, 24, 32],
            "blocks_per_stage": [1, 1, 3, 2],
            "num_attention_heads_per_stage": [1, 2, 2, 4],
            "window_size_per_stage": [8, 4, 4, 2],
            "global_attention_blocks": [4],
            "window_positional_embedding_background_size": [5, 7],
        },
        "backbone_channel_list": [32, 24, 16, 8],
        "fpn_hidden_size": 32,
    },
    "prompt_encoder_config": {"hidden_size": 32, "image_size": 96},
    "mask_decoder_config": {"hidden_size": 32, "mlp_dim": 48, "num_attention_heads": 2, "iou_head_hidden_dim": 24},
}


def write_checkpoint(directory, config_json, shapes):
    rng = np.random.default_rng(0)
    tensors = {
        name: rng.normal("norm" in name and name.endswith("weight"), 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config_json))
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    return str(directory)


def list_source_shapes(module, converter, config_json):
    """Return the shape of each tensor that a converter of `module` reads, by its name in the checkpoint."""
    with (
        mock.patch.object(module, "fill_parameters", lambda shapes, *_: shapes),
        mock.patch.object(siglip, "require_tensor", return_value=np.zeros(3)),
    ):
        _, shapes = converter(config_json, {}, "tiny")
    named_shapes = traverse_util.flatten_dict(shapes, sep=".")
    table_shape = config_json["text_config"]["vocab_size"], WIDTH
    source_shapes = {get_source_name(name, module.RENAMES): leaf.shape for name, leaf in named_shapes.items()}
    return source_shapes | {module.TOKEN_TABLE: table_shape}


def write_owlvit(directory):
    write_checkpoint(directory, OWLVIT_CONFIG, list_source_shapes(owlvit, owlvit.convert_owlvit, OWLVIT_CONFIG))
    tokens = [*ALPHABET, *(f"{character}</w>" for character in ALPHABET), START_TOKEN, END_TOKEN]
    (directory / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (directory / "merges.txt").write_text("#version: 0.2\n")
    return str(directory)


def write_siglip(directory):
    shapes = list_source_shapes(siglip, siglip.convert_siglip, SIGLIP_CONFIG)
    shapes[f"{siglip.POOLING_ATTENTION}.in_proj_weight"] = 3 * WIDTH, WIDTH
    shapes[f"{siglip.POOLING_ATTENTION}.in_proj_bias"] = (3 * WIDTH,)
    write_checkpoint(directory, SIGLIP_CONFIG, shapes)
    with (directory / "tokenizer.model").open("wb") as file:
        special_ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([string.ascii_lowercase]),
            model_writer=file,
            model_type="char",
            minloglevel=2,
            **special_ids,
        )
    return str(directory)


def write_sam2(directory):
    shapes = {}

    def record_shape(reader, name, *shape):
        shapes[reader.prefix + name] = shape
        return np.zeros(shape, np.float32)

    with mock.patch.object(TensorReader, "read_tensor", record_shape):
        convert_sam2(SAM2_CONFIG, {}, "tiny")
    return write_checkpoint(directory, SAM2_CONFIG, shapes)


def make_cascade_config(directory):
    """Write the three frozen networks into `directory`, and return a tiny cascade that uses them."""
    return CascadeConfig(
        detector=write_owlvit(directory / "owlvit"),
        region_encoder=write_siglip(directory / "siglip"),
        mask_decoder=write_sam2(directory / "sam2"),
        detector_width=WIDTH,
        region_width=WIDTH,
        mask_image_size=96,
        candidates=8,
        members=1,
        width=8,
        heads=2,
        layers=1,
        verifiers=1,
        verifier_width=8,
        instance_candidates=12,
        presence_threshold=0.0,
    )
