"""The categories of a COCO file, and what its annotations show about the categories of each image."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from refseg_jax.errors import UserError

from ..annotations.negatives import LabelPool
from ..annotations.texts import parse_texts
from ..issues import IssueLog

INCOMPLETE_CATEGORY = "dropped: the name of a category that is not exhaustively annotated in its image"


class Annotation(NamedTuple):
    """The fields of one annotation that make its object and its expressions."""

    location: str
    bbox: Any
    segmentation: Any
    texts: list[str]
    category: str  # "" if it has none


@dataclasses.dataclass
class ImageLabels:
    """What is known about the categories in one image."""

    pool: LabelPool  # the categories that would be annotated if they occurred
    present_texts: set[str]  # those of all its objects, also of skipped ones; "" for an object of unknown category
    incomplete_categories: set[str]  # those of which only some objects are annotated

    def update(self, other: ImageLabels) -> None:
        """Add what `other` knows about the same image."""
        self.present_texts |= other.present_texts
        self.incomplete_categories |= other.incomplete_categories

    def select_negatives(self, file_name: str, max_count: int) -> list[str]:
        """Return up to `max_count` categories that the image `file_name` is known to lack."""
        if "" in self.present_texts:
            return []
        return self.pool.select_negatives(file_name, self.present_texts | self.incomplete_categories, max_count)


class FileLabels:
    """The labels of one COCO file, from its `categories` by id and the valid `annotations` of each image.

    Only a category whose name is the text of an annotation can be a negative. One without annotations may be a parent
    or may have been filtered out, and objects with their own expressions are usually a selection.
    """

    def __init__(self, categories: Mapping[str, dict[str, Any]], annotations: Iterable[Sequence[Annotation]]) -> None:
        self._categories = categories
        self._pool = LabelPool(category for group in annotations for category in _find_named_categories(group))

    def describe_image(
        self, entry: dict[str, Any], category_ids: Iterable[str], annotations: Sequence[Annotation]
    ) -> ImageLabels:
        """Return the labels of the image `entry`. Its `category_ids` include those of skipped `annotations`."""
        present_texts = {text for annotation in annotations for text in annotation.texts}
        for category_id in category_ids:
            present_texts.add(get_category_field(self._categories, category_id))
            if (parent := get_category_field(self._categories, category_id, "supercategory")) in self._pool:
                present_texts.add(parent)
        pool = self._pool
        if entry.keys() & {"neg_category_ids", "not_exhaustive_category_ids"}:  # LVIS lists the verified absences
            pool = LabelPool(self._get_names(entry.get("neg_category_ids")))
        return ImageLabels(pool, present_texts, self._get_names(entry.get("not_exhaustive_category_ids")))

    def _get_names(self, category_ids: Any) -> set[str]:
        if not isinstance(category_ids, list | None):
            raise UserError(f"expected a list of category ids, got {category_ids!r:.80}")
        return {get_category_field(self._categories, normalize_id(value)) for value in category_ids or []} - {""}


def _find_named_categories(annotations: Iterable[Annotation]) -> set[str]:
    """Return the categories whose names are among the texts of their own `annotations`."""
    return {annotation.category for annotation in annotations if annotation.category in annotation.texts}


def assign_texts(
    annotations: Sequence[Annotation], incomplete_categories: set[str], issues: IssueLog
) -> list[Annotation]:
    """Return the `annotations` of one image with texts in which a category's name refers to all of its objects.

    Objects with their own expressions get the name too, and the names of `incomplete_categories` are removed.
    """
    named_categories = _find_named_categories(annotations)
    assigned = []
    for annotation in annotations:
        category, texts = annotation.category, annotation.texts
        if category in incomplete_categories:
            if category in texts:
                issues.add_issue(INCOMPLETE_CATEGORY, annotation.location)
            annotation = annotation._replace(texts=[text for text in texts if text != category])
        elif category in named_categories and category not in texts:
            annotation = annotation._replace(texts=[*texts, category])
        assigned.append(annotation)
    return assigned


def find_text_categories(annotations: Iterable[Annotation]) -> dict[str, str]:
    """Return the category of each text of `annotations`, or "" if objects of several categories have that text."""
    categories: dict[str, str] = {}
    for annotation in annotations:
        for text in annotation.texts:
            if categories.setdefault(text, annotation.category) != annotation.category:
                categories[text] = ""
    return categories


def get_category_field(categories: Mapping[str, dict[str, Any]], category_id: str, field: str = "name") -> str:
    """Return the text in `field` of the item `category_id` of `categories`, or "" if it is missing or invalid."""
    with contextlib.suppress(LookupError, ValueError):
        return parse_texts(categories[category_id][field])[0]
    return ""


def index_by_id(items: list[dict[str, Any]], field_name: str) -> dict[str, dict[str, Any]]:
    """Return `items`, which are the list `field_name` of a COCO file, by their normalized ids."""
    items_by_id: dict[str, dict[str, Any]] = {}
    for item in items:
        if items_by_id.setdefault(normalize_id(item["id"]), item) != item:
            raise UserError(f"two {field_name} have the id {item['id']}")
    return items_by_id


def normalize_id(value: Any) -> str:
    """Return an id as a string. Tools write 1 or "1", and data frames write 1.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
