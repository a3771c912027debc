"""Expressions made from templates and the categories and boxes of exhaustively labelled images.

They name objects of every size, and teach positions, ordinals, which noun of a relation is its subject, plurals and
absence.
"""

import collections
import functools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refseg_jax.data.records import AnnotatedObject, Expression, Record
from refseg_jax.models.cascade.inflection import pluralize_name
from refseg_jax.structures.boxes import compute_area, compute_overlap, xyxy_to_cxcywh

from .annotations.images import SourceImage
from .annotations.records import LabeledObject, build_record
from .annotations.texts import escape_file_name, normalize_label
from .borrowed_phrases import Phrase, limit_phrases, read_refer_phrases, sample_absent_phrases, select_naming_phrases
from .issues import IssueLog
from .readers.coco import read_coco
from .readers.coco_annotations import get_category_names
from .writer.jobs import Job

CROWD_TAG = "crowd"
POSITIONS_PER_IMAGE, RELATIONS_PER_IMAGE = 3, 2
ABSENT_NAMES_PER_IMAGE, BORROWED_PHRASES_PER_IMAGE = 2, 4
SINGLE_PLURAL_PROBABILITY = 0.2  # of describing an object that is alone in its category with a plural
# These are formatted with a category's name and its plural.
GROUP_TEMPLATES = ["{0}", "{0}", "{0}", "{1}", "the {1}", "all the {1}", "all {1}", "every {0}"]
ABSENT_TEMPLATES = [*GROUP_TEMPLATES, "{0}", "the {0}", "the {0}", "a {0}", "the {0} on the left", "the rightmost {0}"]
MIN_GAP = 0.08  # between two objects' centers, in fractions of the image, for their order to be unambiguous
MIN_RELATION_AREA = 0.005  # the minimum area of each object in a relation, as a fraction of the image
ADJACENCY_MARGIN = 0.03  # between boxes that are next to each other, in fractions of the image
MAX_GROUP_SIZE = 6  # a larger group is rarely counted, and may be labelled as a crowd

Description = tuple[str, int]  # a text, and the index of its object
GroupDescription = tuple[str, tuple[int, ...], str]  # a text, the indices of its objects, and their category
Groups = dict[str, list[int]]  # object indices by category


def read_templates(source: Path, image_directory: Path | None, issues: IssueLog) -> list[Job]:
    """Return a job for each image of `source`, which is a COCO file or a directory of them.

    If the `refer` toolkit's `refs(*).p` files lie beside `source`, their training expressions become negatives too.
    """
    categories: dict[str, str] = {}  # by annotation id
    names: list[Phrase] = []  # one for each annotation, so that a name is absent about as often as it is present
    borrowed_phrases: list[Phrase] = []

    def get_texts(annotation: dict[str, Any], category_names: dict[str, Any]) -> list[str]:
        category = normalize_label(get_category_names(annotation, category_names)[0])
        categories[str(annotation.get("id"))] = category
        names.append(Phrase(category, category))
        return [category, CROWD_TAG] if annotation.get("iscrowd") else [category]

    # The jobs run later, when these lists are complete.
    build_templated_record = functools.partial(_build_templated_record, names, borrowed_phrases)
    jobs = read_coco(source, image_directory, issues, get_texts, build_templated_record)
    refs_paths = sorted(source.parent.glob("refs(*).p")) if source.is_file() else []
    borrowed_phrases += limit_phrases(select_naming_phrases(read_refer_phrases(refs_paths, categories)))
    names[:] = limit_phrases(names)
    return jobs


def _build_templated_record(
    names: Sequence[Phrase],
    borrowed_phrases: Sequence[Phrase],
    image: SourceImage,
    name: str,
    labeled_objects: Sequence[LabeledObject],
    issues: IssueLog,
) -> Record | None:
    """Return the record of one image. Its negatives are sampled from `names` and `borrowed_phrases`."""
    # A crowd contains an unknown number of objects, so no expression about its category is reliable.
    crowd_categories = {category for _, (category, *tags) in labeled_objects if CROWD_TAG in tags}
    objects: list[AnnotatedObject] = []
    groups: Groups = collections.defaultdict(list)
    for target, (category, *_) in labeled_objects:
        if target and category not in crowd_categories:
            groups[category].append(len(objects))
            objects.append(target)
    boxes = np.array([target.box for target in objects]).reshape(-1, 4) / ((image.width, image.height) * 2)
    rng = random.Random(image.ids[0])
    labels = {index: category for category, indices in groups.items() for index in indices}
    descriptions: list[tuple[str, tuple[int, ...], str]]
    descriptions = [(text, (index,), labels[index]) for text, index in describe_objects(boxes, groups, rng)]
    descriptions += describe_groups(boxes, groups, rng)

    present_categories = {category for _, (category, *_) in labeled_objects}
    for _, category in sample_absent_phrases(names, present_categories, ABSENT_NAMES_PER_IMAGE, rng):
        descriptions.append((rng.choice(ABSENT_TEMPLATES).format(category, pluralize_name(category)), (), category))
    for text, category in sample_absent_phrases(borrowed_phrases, present_categories, BORROWED_PHRASES_PER_IMAGE, rng):
        descriptions.append((text, (), category))
    name = escape_file_name(name)
    expressions = [Expression(f"{name}:{number}", *description) for number, description in enumerate(descriptions)]
    return build_record(image, name, objects, expressions, issues)


def describe_groups(boxes: np.ndarray, groups: Groups, rng: random.Random) -> list[GroupDescription]:
    """Return a label or a plural for each category with several objects, and one for those in a half of the image.

    The arguments are those of `describe_objects`.
    """
    descriptions, halves = [], []
    offsets = xyxy_to_cxcywh(boxes)[:, 0] - 0.5
    for category, indices in groups.items():
        plural = pluralize_name(category)
        if len(indices) > 1:
            descriptions.append((rng.choice(GROUP_TEMPLATES).format(category, plural), tuple(indices), category))
        elif rng.random() < SINGLE_PLURAL_PROBABILITY:
            descriptions.append((f"all the {plural}", tuple(indices), category))
        if np.abs(offsets[indices]).min() > MIN_GAP / 2:
            for side, sign in (("left", -1), ("right", 1)):
                members = tuple(index for index in indices if sign * offsets[index] > 0)
                if 1 < len(members) < len(indices):
                    halves.append((f"the {plural} on the {side}", members, category))
    return descriptions + rng.sample(halves, min(1, len(halves)))


def describe_objects(boxes: np.ndarray, groups: Groups, rng: random.Random) -> list[Description]:
    """Return the name of each object that is alone in its category, and a sample of positions and relations.

    Args:
        boxes: The objects' corners [n, 4], in fractions of the image size.
        groups: The indices into `boxes` by category.
        rng: The source of randomness for the wording and the sample.
    """
    descriptions = [
        (rng.choice([category, category, f"the {category}"]), indices[0])
        for category, indices in groups.items()
        if len(indices) == 1
    ]
    positions = list(_describe_positions(boxes, groups, rng))
    relations = list(_describe_relations(boxes, groups, rng))
    descriptions += rng.sample(positions, min(POSITIONS_PER_IMAGE, len(positions)))
    return descriptions + rng.sample(relations, min(RELATIONS_PER_IMAGE, len(relations)))


def _describe_positions(boxes: np.ndarray, groups: Groups, rng: random.Random) -> Iterator[Description]:
    x, y = xyxy_to_cxcywh(boxes).T[:2]
    log_size = np.log(compute_area(boxes)) / 8  # `MIN_GAP` is then a factor of nearly 2
    axes = [  # a sort key, two templates for the first object, and one for the second
        (x, "the leftmost {}", "the {} on the left", "the second {} from the left"),
        (-x, "the rightmost {}", "the {} on the right", "the second {} from the right"),
        (y / 2, "the top {}", "the {} at the top", None),
        (-y / 2, "the bottom {}", "the {} at the bottom", None),
        (-log_size, "the biggest {}", "the large {}", None),
        (log_size, "the smallest {}", "the small {}", None),
    ]
    for category, indices in groups.items():
        if not 2 <= len(indices) <= MAX_GROUP_SIZE:
            continue
        for values, superlative, plain, second in axes:
            order = sorted(indices, key=values.__getitem__)
            has_gap = np.diff(values[order]) > MIN_GAP
            if has_gap[0]:
                yield rng.choice([superlative, plain]).format(category), order[0]
            if second and len(order) > 2 and has_gap[:2].all():
                yield second.format(category), order[1]
            if values is x and len(order) == 3 and has_gap.all():
                yield f"the {category} in the middle", order[1]


def _describe_relations(boxes: np.ndarray, groups: Groups, rng: random.Random) -> Iterator[Description]:
    """Relate an object to a landmark that is alone in its category, if no other of its kind has that relation."""
    is_visible = compute_area(boxes) >= MIN_RELATION_AREA
    x = xyxy_to_cxcywh(boxes)[:, 0]
    landmarks = {name: indices[0] for name, indices in groups.items() if len(indices) == 1 and is_visible[indices[0]]}
    for landmark_name, landmark in landmarks.items():
        neighborhood = boxes[landmark] + ADJACENCY_MARGIN * np.array([-1, -1, 1, 1])
        is_adjacent = compute_overlap(boxes, neighborhood)[0] > 0
        relations = [
            (is_adjacent, ["next to", "near", "with", "that is close to"]),
            (x < x[landmark], ["to the left of"]),
            (x > x[landmark], ["to the right of"]),
        ]
        for category, indices in groups.items():
            for has_relation, phrases in relations:
                matches = [index for index in indices if has_relation[index] and index != landmark]
                if len(matches) != 1 or not is_visible[matches[0]]:
                    continue
                if has_relation is is_adjacent or abs(x[matches[0]] - x[landmark]) > 3 * MIN_GAP:
                    yield f"the {category} {rng.choice(phrases)} the {landmark_name}", matches[0]
