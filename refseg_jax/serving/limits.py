"""The server's limits on a request and its queue. `refseg serve --help` imports this module, so it must import fast."""

import dataclasses

from ..errors import UserError

MEBIBYTE = 2**20
MAX_MASK_MEGAPIXELS = 500  # pixels times expressions in one request, which bounds the time to build its masks


@dataclasses.dataclass(frozen=True)
class Limits:
    """Each field is also an option of `refseg serve`.

    Attributes:
        max_upload_mb: The size of a request's body, in MiB.
        max_megapixels: The size of an image. `io.images.MAX_PIXELS` applies too.
        max_expressions: The number of expressions in a request.
        max_queue: The number of requests that are uploaded and not yet answered.
        max_queue_mb: The total size of their bodies and of the uploads in progress, in MiB.
        upload_timeout: The time in which a request's body must arrive, in seconds.
    """

    max_upload_mb: float = 100
    max_megapixels: float = 179
    max_expressions: int = 32
    max_queue: int = 128
    max_queue_mb: float = 1024
    upload_timeout: float = 120

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not value > 0:
                raise UserError(f"--{name.replace('_', '-')} must be positive, got {value:g}")
        if self.max_queue_mb < self.max_upload_mb:
            raise UserError(
                f"--max-queue-mb must be at least --max-upload-mb ({self.max_upload_mb:g}), got {self.max_queue_mb:g}"
            )
