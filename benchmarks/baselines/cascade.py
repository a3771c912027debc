"""Cascade's baseline: OWL-ViT's best box is the prompt of SAM 2.1. Each network has its default input size."""

import numpy as np
import torch
import transformers
from PIL import Image
from suite.fixtures import make_tokenizer
from torch import nn
from transformers.image_transforms import center_to_corners_format

from .pixels import make_pixels

TINY_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def make_configs(is_tiny: bool) -> tuple[transformers.OwlViTConfig, transformers.Sam2Config]:
    """Return the configs of both networks. The defaults are those of owlvit-base-patch32 and sam2.1-hiera-tiny."""
    if not is_tiny:
        return transformers.OwlViTConfig(), transformers.Sam2Config()
    owlvit = transformers.OwlViTConfig(text_config=TINY_SIZES, vision_config=TINY_SIZES, projection_dim=16)
    hiera = {"model_type": "sam2_hiera_det_model", "blocks_per_stage": [1, 1, 1, 1], "global_attention_blocks": []}
    sam = transformers.Sam2Config(
        vision_config={"backbone_config": hiera, "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]},
        prompt_encoder_config={"image_size": 128},
    )
    return owlvit, sam


class Cascade(nn.Module):
    """The detector and the mask decoder, with random weights."""

    def __init__(self, is_tiny: bool) -> None:
        super().__init__()
        detector_config, sam_config = make_configs(is_tiny)
        self.detector = transformers.OwlViTForObjectDetection(detector_config)
        self.sam = transformers.Sam2Model(sam_config)
        self.tokenizer = make_tokenizer()
        self.tokenizer.enable_padding()

    @torch.inference_mode()
    def predict_masks(self, image: Image.Image, expressions: list[str]) -> np.ndarray:
        """Return the bool masks [expressions, height, width]. Each network encodes `image` once."""
        device, dtype = self.sam.device, self.sam.dtype
        detector_side = self.detector.config.vision_config.image_size
        sam_side = self.sam.config.prompt_encoder_config.image_size
        tokens = torch.tensor([encoding.ids for encoding in self.tokenizer.encode_batch(expressions)], device=device)
        pixels = make_pixels(image, (detector_side, detector_side), device).to(dtype)
        detections = self.detector(input_ids=tokens + 1, pixel_values=pixels)  # a first id of 0 would mask the query
        boxes = center_to_corners_format(detections.pred_boxes[0, detections.logits[0].argmax(0)])
        pixels = make_pixels(image, (sam_side, sam_side), device).to(dtype)
        logits = self.sam(pixel_values=pixels, input_boxes=sam_side * boxes[None], multimask_output=False).pred_masks
        return (nn.functional.interpolate(logits[0], image.size[::-1], mode="bilinear")[:, 0] > 0).cpu().numpy()
