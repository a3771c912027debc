"""The sentences of the refer toolkit's `refs` files, and of gRefCOCO's, which refer to any number of objects."""

from pathlib import Path
from typing import Any, NamedTuple

from refseg_jax.errors import UserError, add_error_context
from refseg_jax.io.files import read_json
from refseg_jax.io.pickle_file import load_pickle

from ..annotations.texts import parse_text
from .coco_labels import normalize_id

NO_TARGET_ID = "-1"


class Sentence(NamedTuple):
    """An expression with the ids of its annotations. Ids are strings, because some tools quote them."""

    id: str
    text: str
    annotation_ids: tuple[str, ...]


def list_refs_paths(source: Path, name: str, split_by: str) -> list[Path]:
    """Return the possible paths of the refs of the partition `split_by` of the dataset `name`, in order of priority."""
    if name == "grefcoco":
        return [source / name / f"grefs({split_by}).{suffix}" for suffix in ("p", "json")]
    return [source / name / f"refs({split_by}).p"]


def read_sentences(path: Path, name: str) -> dict[tuple[str, str], list[Sentence]]:
    """Return the sentences by split and image id. Duplicates are kept, because the published counts include them."""
    refs = read_json(path) if path.suffix == ".json" else load_pickle(path.read_bytes(), path)
    sentences: dict[tuple[str, str], list[Sentence]] = {}
    with add_error_context(path):
        for ref in refs:
            annotation_ids = _parse_annotation_ids(ref)
            for fields in ref["sentences"]:
                sentence_id = f"{name}:{normalize_id(fields['sent_id'])}"
                sentence = Sentence(sentence_id, parse_text(fields["sent"]), annotation_ids)
                sentences.setdefault((str(ref["split"]), normalize_id(ref["image_id"])), []).append(sentence)
    if not sentences:
        raise UserError(f"{path} contains no expressions")
    return sentences


def _parse_annotation_ids(ref: dict[str, Any]) -> tuple[str, ...]:
    values = ref["ann_id"] if isinstance(ref["ann_id"], list | tuple) else [ref["ann_id"]]
    annotation_ids = tuple(dict.fromkeys(text for text in map(normalize_id, values) if text != NO_TARGET_ID))
    if ref.get("no_target") is bool(annotation_ids):
        raise UserError(f"ref {ref.get('ref_id')} has no_target={ref['no_target']}, but its ann_id is {values!r:.80}")
    return annotation_ids
