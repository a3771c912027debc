"""Train the quickstart's PolyFormer with an additional generalized IoU loss on its boxes.

python examples/custom_loss.py [KEY=VALUE ...]    # such as train.steps=500
"""

import sys

from refseg_jax.configs import quickstart

import refseg_jax
from refseg_jax.models.modules import compute_masked_mean, flatten_expressions
from refseg_jax.models.polyformer.loss import compute_sequence_loss
from refseg_jax.models.polyformer.model import PolyFormer
from refseg_jax.structures.boxes import compute_giou

GIOU_WEIGHT = 0.1


def compute_loss(module: PolyFormer, batch: refseg_jax.Batch) -> dict:
    """Return PolyFormer's loss terms and a GIoU term. Training logs each of them, and minimizes "loss"."""
    features, batch = flatten_expressions(module.encode_image(batch.images), batch)  # one row for each expression
    memory = module.fuse_modalities(features, batch.tokens, batch.token_mask, batch.text_states)
    logits, points = module.teacher_force(memory, batch.targets["types"], batch.targets["points"])
    losses = compute_sequence_loss(logits, points, batch.targets, batch.valid, module.config)

    corners, target_corners = points[:, :2].sort(axis=1), batch.targets["points"][:, :2]  # the first two points
    giou = compute_giou(corners.reshape(-1, 4), target_corners.reshape(-1, 4))
    losses["loss_giou"] = compute_masked_mean(1 - giou, batch.valid)
    losses["loss"] += GIOU_WEIGHT * losses["loss_giou"]
    return losses


config = quickstart.get_config()
config.train.loss = refseg_jax.register_model("giou", loss=compute_loss)
overrides = dict(argument.split("=", 1) for argument in sys.argv[1:])
model = refseg_jax.train(config, workdir="runs/custom_loss", overrides=overrides)

example = refseg_jax.open_dataset("scenes:val")[0]
print("Wrote", model.predict(example.image, example.expression).save("runs/custom_loss/example.jpg"))
