"""Assembly of an image, its objects and their texts into a record."""

from collections.abc import Mapping, Sequence

from refseg_jax.data.records import AnnotatedObject, Expression, Record
from refseg_jax.data.tokenization import has_word
from refseg_jax.errors import add_error_context

from ..issues import IssueLog
from .images import SourceImage
from .texts import escape_file_name, normalize_label

UNLABELED_IMAGE = "dropped: an image with no labeled object"
REPEATED_OBJECT = "merged: annotations with the same box and mask are one object"

LabeledObject = tuple[AnnotatedObject | None, Sequence[str]]  # an object, or None if it was dropped, and its labels


def build_record(
    image: SourceImage,
    name: str,
    objects: Sequence[AnnotatedObject],
    expressions: Sequence[Expression],
    issues: IssueLog,
) -> Record | None:
    """Return the record of `image`, or None if it has no `expressions`. `name` identifies it in messages."""
    if not expressions:
        issues.add_issue(UNLABELED_IMAGE, name)
        return None
    with add_error_context(f"{name}: an id is not valid Unicode"):
        "".join([*image.ids, *(expression.id for expression in expressions)]).encode()
    return Record(
        source_id=image.ids[0],
        encoded_image=image.encoded,
        height=image.height,
        width=image.width,
        objects=tuple(objects),
        expressions=tuple(expressions),
        upright=image.upright,
        aliases=image.ids[1:],
    )


def build_labeled_record(
    image: SourceImage,
    name: str,
    labeled_objects: Sequence[LabeledObject],
    issues: IssueLog,
    *,
    categories: Mapping[str, str] | None = None,
    negatives: Sequence[str] = (),
) -> Record | None:
    """Return the record of a user's `image`, with one expression for each distinct text of `labeled_objects`.

    Args:
        image: The image.
        name: The prefix of the expressions' ids.
        labeled_objects: The objects with their texts. An expression refers to all objects that have its text.
        issues: The log for duplicates and unusual texts.
        categories: The label of each text that has one. By default, a text is its own label.
        negatives: The labels that the image lacks, which become expressions without a target.
    """
    name = escape_file_name(name)
    objects: list[AnnotatedObject] = []
    object_indices: dict[tuple[bytes, str | None], int] = {}  # by box and mask, so that a repeated object counts once
    groups: dict[str, tuple[str, set[int]]] = {}  # by normalized text: its first spelling and its objects' indices
    for target, texts in labeled_objects:
        if target is None:
            continue
        index = object_indices.setdefault((target.box.tobytes(), target.rle and target.rle["counts"]), len(objects))
        if index == len(objects):
            objects.append(target)
        else:
            issues.add_issue(REPEATED_OBJECT, name)
        for text in texts:
            _, members = groups.setdefault(normalize_label(text), (text, set()))
            members.add(index)

    descriptions = []  # the text, the targets and the label
    for text, members in groups.values():
        descriptions.append((text, tuple(sorted(members)), text if categories is None else categories.get(text, "")))
        _log_label_issues(name, text, [objects[index] for index in members], issues)
    descriptions += [(label, (), label) for label in negatives]
    expressions = [Expression(f"{name}:{number}", *fields) for number, fields in enumerate(descriptions)]
    return build_record(image, name, objects, expressions, issues)


def _log_label_issues(name: str, text: str, objects: Sequence[AnnotatedObject], issues: IssueLog) -> None:
    if not has_word(text):
        issues.add_issue("kept: a label without a word, which `predict` would reject", f"{name}: {text!r}")
    if 0 < sum(member.rle is None for member in objects) < len(objects):
        issues.add_issue("kept: an expression that is box-only, because one of its objects is", f"{name}: {text!r}")
