"""Files in the format of PolyFormer's official checkpoints, holding the seeded weights of the goldens."""

import argparse
import json

from helpers.goldens import GOLDENS, SHARED, make_seeded_tensors, save_like_torch

PARITY = SHARED / "parity" / "polyformer"


def get_golden_directory(name):
    return GOLDENS / "polyformer" if name == "mini" else PARITY


def read_golden_manifest(name):
    return json.loads((get_golden_directory(name) / f"manifest_{name}.json").read_text())


def make_official_content(name):
    manifest = read_golden_manifest(name)
    sizes = manifest["hyperparameters"]
    flags = argparse.Namespace(patch_image_size=sizes["image_size"], encoder_embed_dim=sizes["embed_dim"])
    return {"args": None, "cfg": {"model": flags}, "model": make_seeded_tensors(manifest)}


def write_official_checkpoint(name, path):
    return save_like_torch(path, make_official_content(name))
