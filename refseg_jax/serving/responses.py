"""The JSON bodies of the API's responses. The classes describe them in the OpenAPI document."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, Field
from starlette.responses import JSONResponse

type Polygon = list[tuple[float, float]]


class Segmentation(BaseModel):
    """A mask in COCO's compressed run-length encoding, which `pycocotools.mask.decode` reads."""

    size: tuple[int, int] = Field(description="The height and the width of the image.")
    counts: str


class Instance(BaseModel):
    """One object. Coordinates are in pixels of the image after its EXIF rotation."""

    box: tuple[float, float, float, float] = Field(description="x0, y0, x1, y1.")
    score: float = Field(description="A confidence in [0, 1]. Scores of different models are not comparable.")
    polygons: list[Polygon] = Field(description="The boundary of each part of the mask, as vertices x, y.")
    holes: list[Polygon] = Field(description="The boundary of each hole in those parts.")
    segmentation: Segmentation


class Result(Instance):
    """The objects that one expression refers to. The box, the polygons and the mask describe their union."""

    expression: str
    found: bool = Field(description="False if nothing matches. The mask is then empty.")
    presence: float | None = Field(description="The probability of a match, if the model estimates it.")
    truncated: bool = Field(description="Whether PolyFormer reached its token limit before the polygon's end.")
    instances: list[Instance] = Field(description="The objects, best first.")


class Results(BaseModel):
    """The response to a valid request."""

    results: list[Result] = Field(description="One for each expression, in the order of the request.")


class Health(BaseModel):
    """The state of the server."""

    status: Literal["starting", "ready"]


class Error(BaseModel):
    """The response to a request that was rejected or failed."""

    detail: str = Field(description="The cause.")


def make_error_response(status_code: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    """Return an `Error` as a response. FastAPI formats an `HTTPException` in the same way."""
    return JSONResponse({"detail": detail}, status_code, headers)
