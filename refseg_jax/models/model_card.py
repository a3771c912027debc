"""The README.md of a model directory: the model's origin, data, metrics and licence. This module does not import JAX.

The card's data is stored in the directory's config.json, so that a copy, an export and a fine-tuned model inherit it.
The card ends with a checksum of its text, which shows whether the user has edited it.
"""

import dataclasses
import hashlib
import re
from pathlib import Path, PurePath
from typing import Any

import jinja2
import pydantic

from ..config.settings import Settings
from ..io import files
from .base import ModelConfig
from .custom_code import has_custom_network

CARD_FILENAME = "README.md"
TEMPLATE_PATH = Path(__file__).with_name("model_card.md.jinja")
_CHECKSUM_PREFIX = b"<!-- refseg-jax regenerates this card until you edit it. Checksum: "


@dataclasses.dataclass(frozen=True)
class DatasetSummary(Settings):
    """A dataset that a model was trained or evaluated on."""

    name: str  # without its directory
    fingerprint: str
    image_count: int
    expression_count: int
    model_labels: str = ""  # which labels a model made, such as "all labels by cascade-base"


@dataclasses.dataclass(frozen=True)
class EvaluationSummary(Settings):
    """A model's results on one dataset."""

    dataset: DatasetSummary
    protocol: str
    metrics: dict[str, float]  # by display name
    trained_image_count: int | None = None  # the dataset's images that the model was trained on; None if unknown


@dataclasses.dataclass(frozen=True)
class ModelCard(Settings):
    """What is known about how a model was made. It does not affect the model's predictions or its fingerprint."""

    origin: str = ""  # the model that it is, or that its first run started from
    origin_license: str = ""
    origin_accuracy: str = ""
    earlier_datasets: tuple[DatasetSummary, ...] = ()  # those of the runs between `origin` and the last run
    datasets: tuple[DatasetSummary, ...] = ()  # those of the last run
    loss: str = ""  # the name of the last run's custom loss
    step: int | None = None  # the step of the last run at which `evaluations` were computed
    evaluations: tuple[EvaluationSummary, ...] = ()


def parse_card(values: Any) -> ModelCard:
    """Return the card that a manifest stores as `values`. A missing or malformed one is empty, so the model loads."""
    try:
        return pydantic.TypeAdapter(ModelCard).validate_python(values)
    except pydantic.ValidationError:
        return ModelCard()


def format_public_name(source: str) -> str:
    """Return the name of a model or dataset without its directory. A Hub id such as "owner/name" is unchanged."""
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not Path(source).exists():
        return source
    path = PurePath(source)
    return f"{path.parent.name}/{path.name}" if path.name == "model_best" and path.parent.name else path.name


def render_card(config: ModelConfig, card: ModelCard) -> bytes:
    """Return the content of README.md, with front matter for the Hugging Face Hub."""
    networks = [getattr(config, name).pretrained for name in config.backbones]
    networks += getattr(config, "frozen_networks", ())
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"code": _format_code, "text": _format_text}
    text = environment.from_string(TEMPLATE_PATH.read_text("utf-8")).render(
        config=config,
        card=card,
        networks=list(dict.fromkeys(format_public_name(network) for network in networks if network)),
        needs_custom_code=has_custom_network(config),
    )
    return _append_checksum(text.encode(errors="replace"))


def is_card_replaceable(directory: Path) -> bool:
    """Return whether `directory` has no card, or one that this package wrote and that nobody has edited since."""
    path = directory / CARD_FILENAME
    if not path.is_file():
        return not path.exists()
    content = path.read_bytes()
    return content == _append_checksum(content.rpartition(_CHECKSUM_PREFIX)[0])


def write_card(directory: Path, config: ModelConfig, card: ModelCard) -> None:
    """Write the card of the model in `directory` atomically, unless the user wrote or edited the one there."""
    if is_card_replaceable(directory):
        with files.write_atomically(directory / CARD_FILENAME) as temporary_path:
            temporary_path.write_bytes(render_card(config, card))


def _append_checksum(content: bytes) -> bytes:
    return content + _CHECKSUM_PREFIX + hashlib.sha256(content).hexdigest()[:16].encode() + b" -->\n"


def _format_code(text: str) -> str:
    """Return `text` as a Markdown code span that cannot end early or split a table's cell."""
    return "`" + re.sub(r"[`|\s]+", " ", text) + "`"


def _format_text(text: str) -> str:
    """Return `text` as one line without Markdown or HTML markup."""
    return re.sub(r"[\\`*_\[\]<>|&#~]", r"\\\g<0>", " ".join(text.split()))
