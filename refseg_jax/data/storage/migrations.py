"""Upgrading the manifests and records of older datasets, so that no other module needs to know their format."""

from typing import Any

import numpy as np

# An older manifest has no `source_name`, but each reader of a published dataset put a prefix on its example ids.
_SOURCE_NAMES_BY_ID_PREFIX = {
    **{name: name for name in ("refcoco", "refcoco+", "refcocog", "refclef", "vg", "flickr30k", "seqtr", "davis")},
    "davis-train": "davis",
}


def migrate_manifest(manifest: dict[str, Any], first_example_id: str) -> dict[str, Any]:
    """Return a copy of a dataset's `manifest` that has the keys `source_name` and `splits_share_images`.

    A key that is present is retained. A missing one is derived from `first_example_id`, of any of the splits.
    """
    migrated = dict(manifest)
    id_prefix = first_example_id.partition(":")[0]
    migrated.setdefault("source_name", _SOURCE_NAMES_BY_ID_PREFIX.get(id_prefix, ""))
    # RefCOCOg has two partitions: Google's shares images between splits, and UMD's has a test split.
    is_google_partition = migrated["source_name"] == "refcocog" and manifest["splits"].keys() == {"train", "val"}
    migrated.setdefault("splits_share_images", is_google_partition)
    return migrated


def migrate_record_fields(fields: dict[str, list]) -> dict[str, list]:
    """Return the values of a record's `fields` in format 2. In format 1, an expression has one target and no label."""
    if "target_counts" in fields:
        return fields
    expression_count = len(fields["ids"])
    return fields | {"target_counts": [np.ones(expression_count, "<i4").tobytes()], "labels": [b""] * expression_count}
