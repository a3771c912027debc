"""The settings that the runner passes to each benchmark case, and the sizes that follow from them."""

import dataclasses
from pathlib import Path

EXPRESSION = "man in a red shirt on the far left"  # 20 tokens with PolyFormer's prompt
# The expressions about one image, from which the time of each further expression is computed.
IMAGE_EXPRESSIONS = ["the cup of coffee", "spoon on the right", "the red saucer", "the handle", "the wooden table"]
OUTPUT_TOKEN_COUNT = 50  # that PolyFormer decodes, in the cases with a fixed length


@dataclasses.dataclass(frozen=True)
class Workload:
    """What a case runs, and on which kind of device."""

    directory: Path  # for the generated models and datasets, and the runs
    platform: str  # "cpu", "gpu" or "tpu"
    dtype: str  # "float32" or "bfloat16"
    is_tiny: bool = False  # whether tiny models replace the published sizes, to test the benchmarks themselves
    scale: int = 1  # a multiplier of the batch sizes and the dataset sizes
    data: Path | None = None  # a prepared dataset, whose training split supplies the images and realistic examples
    cascade_model: str | None = None  # a stored cascade model; None selects random weights
    runner_pid: int | None = None  # the process that runs other cases at the same time, if there is one

    @property
    def is_cpu(self) -> bool:
        """Whether the models compute on a CPU."""
        return self.platform == "cpu"

    def get_training_image_count(self, model_name: str) -> int:
        """Return the number of images in a training step. On an accelerator, PCAN has the batch size of its paper."""
        return self.scale * (2 if self.is_cpu else 16 if model_name.startswith("pcan") else 32)
