"""The demo page and the routes that its script calls. They share the API's queue, and keep every file in memory."""

import base64
import functools
import html
import io
import itertools
import json
import secrets
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import jinja2
import skimage.data
from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from PIL import Image

from ..data.synthetic.scenes import Scenes
from ..inference.predictor import Predictor
from ..inference.result import JPEG_QUALITY, MASK_SUFFIX, Result
from ..io.file_names import sanitize_name
from ..io.images import encode_png, mask_to_image
from ..structures.prediction import Instance
from ..visualization.overlays import INSTANCE_COLORS, compute_scaled_size
from .request_queue import RequestQueue
from .uploads import Upload

TEMPLATE_PATH = Path(__file__).with_name("demo_page.html.jinja")
PREVIEW_LONG_SIDE = 1280  # the size of the image on the page, in pixels; downloads have the size of the upload
MAX_JPEG_SIDE = 65500  # in pixels
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; img-src 'self' blob: data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# The names of scikit-image's sample images that have no copyright restrictions, with an expression for each.
SAMPLE_EXPRESSIONS = [
    ("coffee", "the spoon"),
    ("astronaut", "the helmet"),
    ("coins", "all the coins"),
    ("rocket", "the rocket in the middle"),
    ("coffee", "the dog"),
]
SCENE_EXPRESSION = "the yellow triangle"  # in the first validation image of the dataset `scenes`


class Example(NamedTuple):
    """An input that the page offers."""

    name: str
    expression: str
    png: bytes


@functools.cache
def load_examples() -> list[Example]:
    """Return the sample images, and a generated scene for the small models that were trained on such scenes."""
    inputs = [(name, expression, getattr(skimage.data, name)()) for name, expression in SAMPLE_EXPRESSIONS]
    inputs.append(("scene", SCENE_EXPRESSION, Scenes("val")[0].image))
    return [Example(name, expression, encode_png(Image.fromarray(pixels))) for name, expression, pixels in inputs]


def create_router(queue: RequestQueue, model_name: str) -> APIRouter:
    """Return the routes of the page, which shows `model_name`."""
    router = APIRouter()
    template = jinja2.Template(TEMPLATE_PATH.read_text("utf-8"), autoescape=True)

    @router.get("/")
    def get_page() -> Response:
        nonce = secrets.token_urlsafe()
        page = template.render(model_name=model_name, examples=load_examples(), nonce=nonce)
        return HTMLResponse(page, headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY.format(nonce=nonce)})

    @router.get("/demo/examples/{index:int}.png")
    def get_example_image(index: int) -> Response:
        if index >= len(load_examples()):
            raise HTTPException(404, f"there is no example {index}")
        return Response(load_examples()[index].png, media_type="image/png")

    @router.post("/demo/preview")  # most browsers cannot show HEIC or TIFF themselves
    async def preview_image(request: Request) -> Response:
        return await queue.handle_request(request, _build_preview_response, needs_expression=False)

    @router.post("/demo/segment")
    async def segment_image(request: Request) -> Response:
        return await queue.handle_request(request, functools.partial(_build_result_response, queue.predictor))

    return router


def format_summary(result: Result) -> str:
    """Return HTML with the expression and the scores. Several instances are listed in the colors of the overlay."""
    parts = [f"Score {result.score:.2f}" if result.found else "<strong>not found</strong>"]
    if result.presence is not None:
        parts.append(f"presence {result.presence:.2f}")
    instance_list = ""
    if len(result.instances) > 1:
        parts.append(f"{len(result.instances)} instances")
        items = [
            f'<li><i style="background: rgb{color}"></i>Score {instance.score:.2f} · {_format_box(instance)}</li>'
            for instance, color in zip(result.instances, itertools.cycle(INSTANCE_COLORS), strict=False)
        ]
        instance_list = f"<ol>{''.join(items)}</ol>"
    elif result.found:
        parts.append(_format_box(result))
    return f'<h3 dir="auto">{html.escape(result.expression)}</h3><p>{" · ".join(parts)}</p>{instance_list}'


def _build_preview_response(upload: Upload, image: Image.Image, results: list[Result]) -> Response:
    preview = image.resize(compute_scaled_size(image, PREVIEW_LONG_SIDE / max(image.size)))
    return JSONResponse({"preview": _encode_base64(_encode_jpeg(preview))})


def _build_result_response(predictor: Predictor, upload: Upload, image: Image.Image, results: list[Result]) -> Response:
    """Return the summary, the preview and the files of `refseg predict` for the first of `results`."""
    result = results[0]
    warnings = []
    if unknown_words := sorted(set(predictor.segmenter.find_unknown_words(result.expression))):
        warnings.append(f"words that are not in the model's vocabulary: {', '.join(unknown_words)}")
    if result.truncated:
        warnings.append("the polygon is truncated: decoding reached max_tokens")
    stem = "_".join(filter(None, map(sanitize_name, [PurePosixPath(upload.file_name).stem, result.expression])))
    files = {
        ".jpg": _encode_jpeg(result.draw(MAX_JPEG_SIDE if max(image.size) > MAX_JPEG_SIDE else None)),
        MASK_SUFFIX: encode_png(mask_to_image(result.mask)),
        ".json": (json.dumps({"image": upload.file_name} | result.to_json()) + "\n").encode(),
    }
    content = {
        "summary": format_summary(result),
        "warnings": warnings,
        "preview": _encode_base64(_encode_jpeg(result.draw(PREVIEW_LONG_SIDE))),
        "files": {(stem or "result") + suffix: _encode_base64(content) for suffix, content in files.items()},
    }
    return JSONResponse(content)


def _format_box(instance: Instance) -> str:
    return "box " + ", ".join(f"{value:.0f}" for value in instance.box)


def _encode_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
