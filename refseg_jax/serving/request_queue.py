"""Admits requests up to the limits of the queue, validates them, and waits for their responses."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from ..errors import UserError
from ..inference.predictor import Predictor
from ..io.image_repair import JPEG_SIGNATURE, PNG_SIGNATURE
from .batcher import Batcher, Job, ResponseBuilder
from .limits import MEBIBYTE, Limits
from .responses import make_error_response
from .uploads import Upload, open_upload, read_upload

MAX_INLINE_BYTES = 2**17
MAX_INLINE_CHARACTERS = 1000
RETRY_HEADERS = {"Retry-After": "1"}  # in seconds
CLIENT_CLOSED_STATUS = 499  # nginx's code for an abandoned request; no client receives it


class RequestQueue:
    """Passes each upload to the batcher, within `limits`. Only the event loop's thread may call it.

    An upload in progress counts only with the bytes that have arrived, so idle connections cannot fill the queue.

    Attributes:
        request_count: The number of requests that are uploaded and not yet answered.
        byte_count: The total size of their bodies and of the uploads in progress.
    """

    def __init__(self, predictor: Predictor, limits: Limits) -> None:
        self.predictor = predictor
        self.limits = limits
        self.batcher = Batcher(predictor)
        self.request_count = 0
        self.byte_count = 0

    async def handle_request(
        self, request: Request, build_response: ResponseBuilder, *, needs_expression: bool = True
    ) -> Response:
        """Return what `build_response` makes of the results for `request`, or an error response."""
        try:
            self._check_request_count()  # rejects the request before its body is uploaded
            with self._track_bytes() as reserve_bytes:
                upload = await read_upload(request, self.limits, reserve_bytes)
                if needs_expression and not upload.expressions:
                    raise UserError("the request must have at least one `expression` field")
                with self._reserve_slot():
                    if _is_fast_to_validate(upload):
                        job = self._make_job(upload, build_response, keeps_header=True)
                    else:  # an open image of another format or size may hold much memory
                        job = await asyncio.to_thread(self._make_job, upload, build_response, keeps_header=False)
                    return await self._run_job(request, job)
        except UserError as error:
            return make_error_response(422, str(error))
        except ClientDisconnect:
            return Response(status_code=CLIENT_CLOSED_STATUS)

    def _check_request_count(self) -> None:
        if self.request_count >= self.limits.max_queue:
            raise HTTPException(429, f"the queue is full at {self.limits.max_queue} requests: retry", RETRY_HEADERS)

    @contextlib.contextmanager
    def _reserve_slot(self) -> Iterator[None]:
        self._check_request_count()
        self.request_count += 1
        try:
            yield
        finally:
            self.request_count -= 1

    @contextlib.contextmanager
    def _track_bytes(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that adds bytes to `byte_count` or raises 429. They are subtracted on exit."""
        reserved_count = 0

        def reserve_bytes(count: int) -> None:
            nonlocal reserved_count
            if self.byte_count + count > self.limits.max_queue_mb * MEBIBYTE:
                raise HTTPException(429, f"the queue is full at {self.limits.max_queue_mb:g} MiB: retry", RETRY_HEADERS)
            self.byte_count += count
            reserved_count += count

        try:
            yield reserve_bytes
        finally:
            self.byte_count -= reserved_count

    def _make_job(self, upload: Upload, build_response: ResponseBuilder, *, keeps_header: bool) -> Job:
        """Check the expressions and the image's header. With `keeps_header`, the batcher need not parse it again."""
        for expression in upload.expressions:
            self.predictor.check_expression(expression)
        image = open_upload(upload, self.limits)
        return Job(upload, image.width * image.height, build_response, image if keeps_header else None)

    async def _run_job(self, request: Request, job: Job) -> Response:
        """Return the response of `job`, or cancel it and raise `ClientDisconnect` if its client disconnects first."""
        response = asyncio.wrap_future(job.future)
        disconnect = asyncio.ensure_future(request.receive())  # the only message that follows the body
        futures: list[asyncio.Future] = [response, disconnect]
        self.batcher.submit_job(job)
        try:
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            self.batcher.cancel_job(job)
        if job.future.cancelled():
            raise ClientDisconnect
        return job.future.result()


def _is_fast_to_validate(upload: Upload) -> bool:
    """Return whether validating `upload` costs about as little as a thread switch, so that the event loop may do it."""
    return (
        upload.content.startswith((JPEG_SIGNATURE, PNG_SIGNATURE))  # some other formats decode pixels when opened
        and len(upload.content) <= MAX_INLINE_BYTES
        and sum(map(len, upload.expressions)) <= MAX_INLINE_CHARACTERS
    )
