"""The run settings, by dotted key, that the fine-tuning of all end-to-end models shares."""

from typing import Any

type RunSettings = dict[str, Any]

END_TO_END_SCHEDULE: RunSettings = {
    "train.epochs": 20.0,
    "train.min_steps": 300,
    "train.batch_size": 16,
    "train.expressions_per_image": 2,
    "train.eval_every": 100,
    "train.checkpoint_every": 100,
}


def get_transformer_settings(config: Any) -> RunSettings:
    """Return the settings for a model whose `config` has a `width`, both backbones and a `recipe.contrast`."""
    # Narrower layers need a higher learning rate. This is near each paper's: 4e-5 for PolyFormer-B, 1e-4 for PCAN.
    settings = END_TO_END_SCHEDULE | {"optimizer.learning_rate": 0.03 / config.width}
    if config.recipe.contrast.priors == "stored":
        settings["model.recipe.contrast.priors"] = "annotations"  # so that no detector is needed
    if config.vision.needs_pyramid:  # the ViT presets freeze both backbones, whose features are then cached
        frozen_backbones = ("vision", "text") if config.text.pretrained else ("vision",)
        return settings | {"train.frozen": frozen_backbones, "train.expressions_per_image": 4}
    settings["optimizer.backbone_factor"] = 0.3
    if config.width >= 256:  # at the papers' sizes, each device processes one image at a time
        settings |= {"train.micro_batches": 0, "train.remat": True, "eval.batch_size": 16}
    if config.text.layers >= 12:  # BERT is a third of the weights, and gains little from a few hundred expressions
        settings["train.frozen"] = ("text",)
    return settings
