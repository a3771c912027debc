"""The FastAPI application: the JSON API, its OpenAPI document, and the routes of the demo page."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from PIL import Image

from ..inference.result import Result
from . import demo_page, responses
from .access import HEALTH_PATH, AccessMiddleware
from .request_queue import RETRY_HEADERS, RequestQueue
from .uploads import Upload

ERROR_DESCRIPTIONS = {
    400: "The multipart body is malformed.",
    401: "The token is missing or wrong.",
    403: "The request comes from a page of another origin, or its Host header is not allowed.",
    408: "The body did not arrive in time.",
    413: "The body or the image is too large.",
    415: "The body is not multipart/form-data.",
    422: "A field is missing or unknown, the image is unreadable, or the expressions are invalid or too many.",
    429: "The queue is full. Retry after the time in the Retry-After header.",
    500: "The model failed on this request.",
}


def create_app(queue: RequestQueue, model_name: str, token: str | None) -> FastAPI:
    """Return the application that serves the model of `queue`.

    Args:
        queue: Runs the requests. The caller starts its batcher.
        model_name: The name that the demo page shows.
        token: The secret that clients must send, or None for a server on the loopback interface.
    """
    app = FastAPI(
        title="refseg",
        summary="Segments the objects that an expression refers to.",
        version="1",
        docs_url=None,  # both viewers of the OpenAPI document load their scripts from a CDN
        redoc_url=None,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    app.add_middleware(AccessMiddleware, token=token)

    @app.post(
        "/v1/segment",
        operation_id="segment_image",
        response_model=responses.Results,
        responses={code: {"model": responses.Error, "description": text} for code, text in ERROR_DESCRIPTIONS.items()},
        openapi_extra=_describe_request(queue.limits.max_expressions, token is not None),
    )
    async def segment_image(request: Request) -> Response:
        """Segment the objects that each expression refers to in the image."""
        return await queue.handle_request(request, _build_results_response)

    @app.get(
        HEALTH_PATH,
        operation_id="get_health",
        response_model=responses.Health,
        responses={503: {"model": responses.Health, "description": "The model is warming up."}},
    )
    async def get_health() -> Response:
        """Report whether the model is ready. This needs no token."""
        warm_up = queue.batcher.warm_up
        if warm_up.done() and not warm_up.exception():
            return JSONResponse({"status": "ready"})
        return JSONResponse({"status": "starting"}, 503, RETRY_HEADERS)

    app.include_router(demo_page.create_router(queue, model_name), include_in_schema=False)
    app.openapi()["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return app


def _build_results_response(upload: Upload, image: Image.Image, results: list[Result]) -> Response:
    return JSONResponse({"results": [result.to_json() for result in results]})


def _describe_request(max_expressions: int, needs_token: bool) -> dict[str, Any]:
    """Return the OpenAPI description of the form. FastAPI's own form parameters would spool the image to the disk."""
    fields = {
        "image": {"type": "string", "format": "binary", "description": "An image file, such as a JPEG, PNG or HEIC."},
        "expression": {
            "type": "array",
            "items": {"type": "string", "examples": ["the dog on the left"]},
            "minItems": 1,
            "maxItems": max_expressions,
            "description": "A phrase to segment. Repeat the field for several.",
        },
    }
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {
        "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}},
        "security": [{"token": []}] if needs_token else [],
    }
