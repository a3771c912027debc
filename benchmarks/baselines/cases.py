"""The cases that time the baselines. They use the allocator settings of the `refseg` commands, which help them too."""

import io

import numpy as np
import torch
from PIL import Image
from suite.fixtures import make_jpeg, make_tokenizer
from suite.model_configs import make_model_config
from suite.timing import Row, get_peak_host_bytes, time_expressions, time_function
from suite.workload import EXPRESSION, Workload
from torch.nn import functional

from refseg_jax.models.registry import build_processor
from refseg_jax.runtime.process import set_up_process

from .cascade import Cascade
from .pcan import Pcan
from .pcan_loss import compute_loss
from .pixels import make_pixels


def set_up_torch(workload: Workload) -> tuple[torch.device, torch.dtype]:
    """Configure the process, and return the device and the compute dtype of `workload`."""
    set_up_process()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    return torch.device("cpu" if workload.is_cpu else "cuda"), getattr(torch, workload.dtype)


def add_peak_memory(row: Row, workload: Workload) -> Row:
    """Return `row` with the peak memory of the device, which for a CPU is that of the process."""
    return row._replace(peak_bytes=get_peak_host_bytes() if workload.is_cpu else torch.cuda.max_memory_allocated())


def time_pcan_prediction(workload: Workload, preset: str) -> list[Row]:
    """Time PCAN on one expression, from the bytes of a JPEG to the mask."""
    device, dtype = set_up_torch(workload)
    config, tokenizer, jpeg = make_model_config(preset, workload.is_tiny), make_tokenizer(), make_jpeg()
    model = Pcan(config).eval().to(device, memory_format=torch.channels_last)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
            module.to(dtype)  # autocast would cast the weights in each call

    @torch.inference_mode()
    @torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
    def predict_mask() -> np.ndarray:
        image = Image.open(io.BytesIO(jpeg)).convert("RGB")
        pixels = make_pixels(image, build_processor(config).compute_resized_size(*image.size), device)
        outputs = model(pixels, torch.tensor([tokenizer.encode(EXPRESSION).ids], device=device))
        best = outputs.logits[0, -1].argmax(0, keepdim=True)
        logits = model.predict_masks(outputs.mask_features, outputs.states[:, -1, best], outputs.boxes[:, -1, best])
        return (functional.interpolate(logits, image.size[::-1], mode="bilinear")[0, 0] > 0).cpu().numpy()

    return [add_peak_memory(time_function(predict_mask, workload, run_count=5), workload)]


def time_pcan_training(workload: Workload, preset: str) -> list[Row]:
    """Time PCAN's training step with clipping and fused AdamW. The batch is on the device, so loading is excluded."""
    device, dtype = set_up_torch(workload)
    config, batch_size = make_model_config(preset, workload.is_tiny), workload.get_training_image_count(preset)
    model = Pcan(config).train().to(device, memory_format=torch.channels_last)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-6, weight_decay=5e-4, fused=True)

    image = Image.open(io.BytesIO(make_jpeg()))
    width, height = build_processor(config).compute_resized_size(*image.size)
    pixels = make_pixels(image, (width, height), device).repeat(batch_size, 1, 1, 1)
    pixels = pixels.contiguous(memory_format=torch.channels_last)
    tokens = torch.tensor([make_tokenizer().encode(EXPRESSION).ids] * batch_size, device=device)
    boxes = torch.tensor([[0.4, 0.4, 0.6, 0.6]] * batch_size, device=device)
    masks = torch.rand(batch_size, height // config.mask_stride, width // config.mask_stride, device=device).round()

    def run_step() -> None:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = compute_loss(model, pixels, tokens, boxes, masks)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite(), f"expected a finite loss, got {loss}"  # this also waits for the device

    row = time_function(run_step, workload, run_count=3 if workload.is_cpu else 10, item_count=batch_size)
    return [add_peak_memory(row._replace(note=f"{batch_size} images of {width}×{height} per step"), workload)]


def time_cascade(workload: Workload) -> list[Row]:
    """Time OWL-ViT and SAM 2.1 on one expression from the bytes of a JPEG to the mask, and on each further one."""
    device, dtype = set_up_torch(workload)
    with device:
        model = Cascade(workload.is_tiny).eval().to(dtype)
    jpeg = make_jpeg()
    first_row, further_row = time_expressions(
        lambda expressions: model.predict_masks(Image.open(io.BytesIO(jpeg)).convert("RGB"), expressions), workload
    )
    return [add_peak_memory(first_row, workload), further_row]
