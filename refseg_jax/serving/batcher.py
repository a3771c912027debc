"""The thread that runs the model on the requests of all clients."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Self

from PIL import Image
from starlette.responses import Response

from ..data.prefetch import prefetch_map
from ..errors import UserError
from ..inference.predictor import ACCELERATOR_READ_THREAD_COUNT, Predictor
from ..inference.result import Result
from ..io.images import open_image
from ..structures.requests import Request, SegmentOptions
from .responses import make_error_response
from .uploads import Upload

MAX_ACTIVE_PIXELS = 200_000_000  # in all decoded images; Pillow stores 4 bytes for each
WARM_UP_EXPRESSION = "the object on the left"
WARM_UP_SECONDS = 30  # after this time the warm-up compiles no further batch size

type ResponseBuilder = Callable[[Upload, Image.Image, list[Result]], Response]

logger = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Job:
    """A validated request.

    Attributes:
        upload: The image file and the expressions. Without expressions, the image is only decoded.
        pixel_count: The size of the image.
        build_response: Converts the upload, its decoded image and its results to the response.
        opened_image: The image with its header parsed, until it is decoded. If None, the upload is opened again.
        future: Gets the response, also after a failure: an exception's traceback would keep the images in memory.
    """

    upload: Upload
    pixel_count: int
    build_response: ResponseBuilder
    opened_image: Image.Image | None = None
    future: Future[Response] = dataclasses.field(default_factory=Future)


class Batcher:
    """Feeds the queued jobs to the `Segmenter` as one stream, which the segmenter groups into batches.

    A stream ends when the queue is empty, so no job waits for others to fill a batch. An image is decoded only when
    the segmenter asks for it, and a job is answered as soon as its own predictions exist.

    As a context manager, it starts the thread, and on exit waits until the queued jobs are answered.

    Attributes:
        warm_up: Completes when the model has run for the first time, or holds the exception that it raised.
    """

    def __init__(self, predictor: Predictor) -> None:
        self.warm_up: Future[None] = Future()
        self._predictor = predictor
        self._queued_jobs: collections.deque[Job] = collections.deque()
        self._active_jobs: list[Job] = []  # taken by the current stream and unanswered; only the thread uses it
        self._condition = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run_thread, name="batcher", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        self._thread.join()

    def submit_job(self, job: Job) -> None:
        """Append `job` to the queue. The caller bounds the number of jobs."""
        with self._condition:
            self._queued_jobs.append(job)
            self._condition.notify()

    def cancel_job(self, job: Job) -> None:
        """Drop `job`, unless it is answered. If the segmenter already has it, its predictions are discarded."""
        if job.future.cancel():
            with self._condition, contextlib.suppress(ValueError):
                self._queued_jobs.remove(job)

    def _run_thread(self) -> None:
        try:
            self._compile_model()
        except Exception as error:
            self.warm_up.set_exception(error)
        else:
            self.warm_up.set_result(None)
        while self._wait_for_job():
            jobs = self._take_jobs()
            # One job is taken at once, so that the queue shrinks even if the segmenter fails before it reads any.
            if self._run_stream(itertools.chain(list(itertools.islice(jobs, 1)), jobs)):
                self._retry_jobs_separately()

    def _compile_model(self) -> None:
        """Run the model on a generated image, at each batch size that is a power of two."""
        segmenter = self._predictor.segmenter
        image = Image.radial_gradient("L").resize((640, 480)).convert("RGB")
        max_batch_size = getattr(segmenter, "batch_size", 1)  # only a segmenter that batches expressions has it
        deadline = time.monotonic() + WARM_UP_SECONDS
        for exponent in range(max_batch_size.bit_length()):
            list(segmenter.segment([Request(image, [WARM_UP_EXPRESSION] * 2**exponent, None)], SegmentOptions()))
            if self._is_closed or time.monotonic() > deadline:
                break

    def _wait_for_job(self) -> bool:
        """Block until a job is queued. Return False if the batcher is closed and has none left."""
        with self._condition:
            self._condition.wait_for(lambda: self._queued_jobs or self._is_closed)
            return bool(self._queued_jobs) or not self._is_closed

    def _take_jobs(self) -> Iterator[Job]:
        """Move jobs from the queue to `_active_jobs` and yield them, while they fit in `MAX_ACTIVE_PIXELS`."""
        while True:
            pixel_count = sum(job.pixel_count for job in self._active_jobs)
            with self._condition:
                if not self._queued_jobs:
                    return
                if pixel_count and pixel_count + self._queued_jobs[0].pixel_count > MAX_ACTIVE_PIXELS:
                    return
                job = self._queued_jobs.popleft()
            self._active_jobs.append(job)
            yield job

    def _run_stream(self, jobs: Iterable[Job]) -> Response | None:
        """Answer `jobs`. If the model fails, leave the unanswered ones in `_active_jobs` and return the error."""
        emits_masks = self._predictor.capabilities.emits_masks
        try:
            for response in self._predictor.segmenter.segment(self._read_requests(jobs), SegmentOptions()):
                job, image = response.metadata
                results = [
                    Result.from_prediction(prediction, expression, image, emits_masks=emits_masks)
                    for prediction, expression in zip(response.predictions, job.upload.expressions, strict=True)
                ]
                self._active_jobs.remove(job)
                _answer_job(job, image, results)
        except Exception as error:  # the inputs are valid, so even a `UserError` is about the model's files
            return _report_server_error(error)
        return None

    def _retry_jobs_separately(self) -> None:
        """Run each job of a failed stream alone, so that only the one that caused the failure gets an error."""
        jobs = self._active_jobs
        for job in jobs:
            self._active_jobs = [job]
            if error_response := self._run_stream([job]):
                _set_response(job, error_response)
        self._active_jobs = []

    def _read_requests(self, jobs: Iterable[Job]) -> Iterator[Request[tuple[Job, Image.Image]]]:
        if self._predictor.capabilities.uses_accelerator:
            decoded_jobs = prefetch_map(_decode_image, jobs, ACCELERATOR_READ_THREAD_COUNT)
        else:  # the model has all the cores, so another thread would only add context switches
            decoded_jobs = map(_decode_image, jobs)
        for job, image in decoded_jobs:
            if image is None or job.future.done():
                self._active_jobs.remove(job)
            else:
                yield Request(image, job.upload.expressions, (job, image))


def _decode_image(job: Job) -> tuple[Job, Image.Image | None]:
    """Return `job` and its image. A job that needs no model, or whose image is corrupt, is answered here."""
    source, job.opened_image = job.opened_image or job.upload.content, None
    try:
        image = open_image(source, name=job.upload.file_name)
    except Exception as error:
        is_invalid_image = isinstance(error, UserError)
        _set_response(job, make_error_response(422, str(error)) if is_invalid_image else _report_server_error(error))
        return job, None
    if not job.upload.expressions:
        _answer_job(job, image, [])
    return job, image


def _answer_job(job: Job, image: Image.Image, results: list[Result]) -> None:
    if job.future.cancelled():
        return
    try:
        response = job.build_response(job.upload, image, results)
    except Exception as error:
        response = _report_server_error(error)
    _set_response(job, response)


def _set_response(job: Job, response: Response) -> None:
    with contextlib.suppress(InvalidStateError):  # the job was cancelled
        job.future.set_result(response)


def _report_server_error(error: Exception) -> Response:
    """Log `error`, and return a response with status 500 that omits its message, which may name the server's files."""
    logger.error("a request failed", exc_info=error)
    return make_error_response(500, "the server failed to process this request; its log has the cause")
