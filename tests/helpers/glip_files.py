"""Files in the format of GLIP's official checkpoint, holding the seeded weights of the goldens."""

import json

import numpy as np
from helpers.goldens import GOLDENS, SHARED, make_seeded_tensors, save_like_torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

INPUTS = json.loads((GOLDENS / "glip" / "inputs.json").read_text())
HEAD_COUNTS = {"mini": {"text_heads": 5, "fusion_heads": 4}, "t": {}}


def get_golden_directory(name):
    return GOLDENS / "glip" if name == "mini" else SHARED / "parity" / "glip"


def make_official_tensors(name):
    manifest = json.loads((get_golden_directory(name) / f"manifest_{name}.json").read_text())
    anchors = {entry["name"]: np.float32(entry["value"]) for entry in manifest["entries"] if "value" in entry}
    return make_seeded_tensors(manifest, INPUTS["seed"]) | anchors


def write_official_checkpoint(name, path):
    return save_like_torch(path, {"model": make_official_tensors(name), "model_ema": {}, "iteration": 1})


def make_caption_tokenizer():
    """Return BERT's tokenizer with only the golden caption's word pieces, which needs no download."""
    pieces = "[CLS] the man in a striped shirt holding a fr ##is ##bee , left of the dog [SEP]"
    vocabulary = dict(zip(pieces.split(), INPUTS["token_ids"], strict=True)) | {"[UNK]": 100}
    tokenizer = Tokenizer(models.WordPiece(vocabulary))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 102), ("[CLS]", 101))
    return tokenizer
