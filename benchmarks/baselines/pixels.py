"""The image preprocessing of the baselines."""

import numpy as np
import torch
from PIL import Image


def make_pixels(image: Image.Image, size: tuple[int, int], device: torch.device) -> torch.Tensor:
    """Resize `image` to `size` (width, height), and return its normalized pixels [1, 3, h, w], channels last."""
    pixels = torch.from_numpy(np.array(image.resize(size, Image.Resampling.BILINEAR))).to(device)
    return (pixels[None] / 127.5 - 1).permute(0, 3, 1, 2)
