"""Hugging Face's zero-shot detectors, which run in PyTorch."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from ...errors import UserError
from .base import PhraseDetector, warn_truncated_text
from .owlvit import OwlVitDetector

try:
    import torch
    import transformers
except ImportError:
    raise UserError(
        "Hugging Face detectors need PyTorch: run pip install -e '.[torch]' in your clone of refseg-jax"
    ) from None

# The model types whose image encoder does not depend on the text, so that one forward pass scores all phrases.
LATE_FUSION_MODEL_TYPES = ("owlvit", "owlv2")
THRESHOLDS = {"owlvit": OwlVitDetector.threshold, "owlv2": 0.1}
DEFAULT_THRESHOLD = 0.25


class HuggingFaceDetector(PhraseDetector):
    """Any `AutoModelForZeroShotObjectDetection`, loaded from the Hub id or directory `name`, in float32."""

    def __init__(self, name: str, dtype: str) -> None:
        if dtype != "float32":
            raise UserError(f"{name} runs in float32 only: in {dtype}, its boxes would have errors of several pixels")
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        try:
            self._processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
            model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(
                name, dtype="float32", trust_remote_code=False
            )
        except (OSError, ValueError, ImportError) as error:
            cause = str(error).strip().splitlines()[0]
            raise UserError(f"{name} does not load as a zero-shot detector: {cause}") from None
        self._model = model.eval().to("cuda" if torch.cuda.is_available() else "cpu")
        if self._model.device.type == "cpu":  # transformers leaves the weights in a memory map of their file
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.data = tensor.data.clone()
        self.name = name
        self.threshold = THRESHOLDS.get(model.config.model_type, DEFAULT_THRESHOLD)

    def get_weights(self) -> Iterable[np.ndarray]:
        """Return the tensors of the state dict as float32, sorted by name."""
        return (weight.float().cpu().numpy() for _, weight in sorted(self._model.state_dict().items()))

    def score_phrases(self, image: Image.Image, phrases: list[str]) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """Yield, for each of `phrases`, its boxes [n, 4] in pixels of `image` and their scores [n]."""
        if self._model.config.model_type in LATE_FUSION_MODEL_TYPES:
            joint_outputs = self._run_model(image, phrases)
            phrase_outputs = [
                type(joint_outputs)(logits=logits, pred_boxes=joint_outputs.pred_boxes)
                for logits in joint_outputs.logits.split(1, dim=-1)
            ]
        else:
            phrase_outputs = [self._run_model(image, [phrase]) for phrase in phrases]
        for outputs in phrase_outputs:
            [result] = self._processor.post_process_grounded_object_detection(
                outputs, threshold=0.0, target_sizes=[(image.height, image.width)]
            )
            yield result["boxes"].double().cpu().numpy(), result["scores"].float().cpu().numpy()

    def _run_model(self, image: Image.Image, phrases: list[str]) -> Any:
        inputs = self._processor(images=image, text=[phrases], truncation=True, return_tensors="pt")
        tokenizer = self._processor.tokenizer
        for phrase in phrases:
            if len(tokenizer.encode(phrase, verbose=False)) > tokenizer.model_max_length:
                warn_truncated_text(phrase, self.name)
        with torch.inference_mode():
            return self._model(**inputs.to(self._model.device))
