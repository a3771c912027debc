"""PolyFormer-B's pretraining stage, which learns only boxes, with the settings of the official scripts."""

from ml_collections import ConfigDict

from refseg_jax.models.polyformer.config import PolyFormerConfig

from .polyformer_b import make_fine_tuning_config


def make_pretraining_config(model: PolyFormerConfig, batch_size_per_gpu: int, vision_checkpoint: str) -> ConfigDict:
    """Return the box pretraining settings for `model`, whose Swin starts from the Hub model `vision_checkpoint`."""
    config = make_fine_tuning_config(model, batch_size_per_gpu)
    config.model.vision.pretrained = vision_checkpoint
    config.model.text.pretrained = "google-bert/bert-base-uncased"
    config.model.recipe.update(stage="boxes", box_weight=1.0, class_weight=0.0)
    config.data.train += ",data/vg:train,data/flickr30k:train"
    config.train.update(epochs=20.0, requires_init=False)
    config.eval.also = ()
    return config


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    return make_pretraining_config(
        PolyFormerConfig(), batch_size_per_gpu=20, vision_checkpoint="microsoft/swin-base-patch4-window12-384-in22k"
    )
