"""The reader for Flickr30k Entities, which is box-only.

Each marked phrase belongs to a coreference chain, and refers to the box that encloses all boxes of that chain.
"""

import collections
import functools
import re
from pathlib import Path
from xml.etree import ElementTree

from refseg_jax.data.records import AnnotatedObject, Expression, Record, merge_objects
from refseg_jax.errors import UserError, add_error_context

from ..annotations.images import parse_image_size, read_source_image
from ..annotations.records import build_record
from ..annotations.texts import parse_text
from ..issues import IssueLog
from ..writer.jobs import Job, JobSource
from .paths import ImagePathResolver, list_files, read_text_file

PHRASE_PATTERN = re.compile(r"\[/EN#(\d+)/[\w/]+\s+([^][\s][^][]*)\]")  # chain id, phrase
IMAGE_DIRECTORIES = ("flickr30k-images", "flickr30k_images", "images", ".")
BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")


def read_flickr30k(source: Path, image_directory: Path | None, issues: IssueLog) -> JobSource:
    """Return a job for each image. `source` contains Sentences/, Annotations/, train.txt, val.txt and test.txt."""
    sentence_paths = list_files(source / "Sentences", ".txt")
    splits = _read_split_lists(source)
    for image_id in sorted(splits.keys() - {path.stem for path in sentence_paths}):
        with issues.skip_invalid():
            missing_path = source / "Sentences" / f"{image_id}.txt"
            raise UserError(f"{missing_path} does not exist, but {splits[image_id]}.txt lists it")

    default_directories = [source / name for name in IMAGE_DIRECTORIES]
    resolver = ImagePathResolver(default_directories, [image_directory] if image_directory else [])
    jobs = []
    for sentence_path in sentence_paths:
        image_id = sentence_path.stem
        if image_id not in splits:
            issues.add_issue("dropped: an image that no split lists", sentence_path)
            continue
        with issues.skip_invalid():
            xml_path = source / "Annotations" / f"{image_id}.xml"
            image_path = resolver.resolve_path(f"{image_id}.jpg")
            jobs.append(Job(splits[image_id], functools.partial(_load_record, sentence_path, xml_path, image_path)))
    return JobSource(jobs, len(jobs), source_name="flickr30k")


def _read_split_lists(source: Path) -> dict[str, str]:
    """Return the split of each image id."""
    splits = {}
    for split in ("train", "val", "test"):
        path = source / f"{split}.txt"
        if not path.is_file():
            raise UserError(f"{path} does not exist: it lists a split's images, and comes with the annotations")
        for name in read_text_file(path).split():
            splits[name.removesuffix(".jpg")] = split
    return splits


def _load_record(sentence_path: Path, xml_path: Path, image_path: Path, issues: IssueLog) -> Record | None:
    image_id = sentence_path.stem
    try:
        root = ElementTree.fromstring(read_text_file(xml_path))
    except ElementTree.ParseError as error:
        raise UserError(f"{xml_path} is not valid XML: {error}") from None
    with add_error_context(xml_path):
        size = parse_image_size(root.findtext("size/width"), root.findtext("size/height"))
    image = read_source_image(image_path, size, ids=[f"flickr:{image_id}"])
    builder = image.make_builder(issues)

    chains: dict[str, list[AnnotatedObject]] = collections.defaultdict(list)
    for number, element in enumerate(root.iterfind("object[bndbox]"), 1):
        with issues.guard_annotation(f"{xml_path}: box {number}"):
            x0, y0, x1, y1 = (float(element.findtext(f"bndbox/{tag}", "")) for tag in BOX_TAGS)
            if target := builder.build_from_box([x0 - 1, y0 - 1, x1, y1]):  # the bounds are inclusive and 1-based
                for name in element.iterfind("name"):
                    chains[str(name.text).strip()].append(target)

    object_indices = {chain_id: index for index, chain_id in enumerate(chains)}
    expressions = []
    for number, (chain_id, phrase) in enumerate(PHRASE_PATTERN.findall(read_text_file(sentence_path))):
        with issues.guard_annotation(f"{sentence_path}: {phrase!r:.80}"):
            if chain_id in object_indices:
                expression_id = f"flickr30k:{image_id}:{number}"
                expressions.append(Expression(expression_id, parse_text(phrase), (object_indices[chain_id],)))
            else:
                issues.add_issue("dropped: a phrase that has no box")
    objects = [merge_objects(members) for members in chains.values()]
    return build_record(image, image_path.name, objects, expressions, issues)
