"""The writer of dataset directories, which all readers share."""

import contextlib
import functools
import pickle
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from refseg_jax.data.storage import schema
from refseg_jax.data.storage.fingerprints import combine_digests
from refseg_jax.data.thumbnails import THUMBNAIL_DTYPE
from refseg_jax.errors import UserError
from refseg_jax.io.manifests import compute_checksums, write_manifest

from ..issues import IssueLog
from .automatic_split import select_val_images
from .jobs import JobSource, validate_split_name
from .progress import report_progress
from .replacement import check_output_directory, replace_dataset
from .serialization import JobResult, SerializedRecord, run_job
from .split_writer import TFDS_NAME, SplitWriter
from .summary import SUMMARY_FILE_NAME, format_issues, format_overlap, format_summary
from .workers import map_in_parallel

TFDS_VERSION = "1.0.0"
TFDS_MODULE_NAME = "refseg_jax.data_prep.writer"


def write_dataset(
    source: JobSource, output_directory: Path, issues: IssueLog | None = None, *, overwrite: bool = False
) -> str:
    """Run the jobs of `source`, write their records atomically as a dataset, and return its summary.

    Args:
        source: The output of a reader.
        output_directory: The dataset directory to create, local or in GCS.
        issues: The reader's log, to which the issues of the jobs are added.
        overwrite: Whether to replace an existing dataset.
    """
    issues = issues or IssueLog()
    check_output_directory(output_directory, overwrite)
    with replace_dataset(output_directory) as directory:
        try:
            writers = _write_splits(source, directory, issues)
        except RuntimeError as error:  # how ArrayRecord reports a full disk
            raise UserError(f"cannot write {output_directory}: {error}") from None
        if not writers:
            raise UserError("\n".join(["the annotations contain no usable example", *format_issues(issues)]))
        _check_unique_ids(writers.values())
        _write_tfds_metadata(directory, writers.values())
        notes = format_overlap(writers, source.splits_share_images)
        if source.model_labels:
            notes.append(f"Model-labelled: {source.model_labels}.")
        summary = format_summary(writers, issues, notes, verbose=True)
        (directory / SUMMARY_FILE_NAME).write_text(summary + "\n", "utf-8", "backslashreplace")
        _write_dataset_manifest(directory, writers, source)
        check_output_directory(output_directory, overwrite)  # again, because the jobs may have taken hours
    return format_summary(writers, issues, notes, verbose=False)


def _write_splits(source: JobSource, directory: Path, issues: IssueLog) -> dict[str, SplitWriter]:
    """Write all records, and return the finalized writers by split: train, then validation, then the others."""
    (directory / "tables").mkdir(parents=True)
    writers: dict[str, SplitWriter] = {}
    with contextlib.ExitStack() as stack:
        run_source_job = functools.partial(run_job, skip_bad=issues.skip_bad, is_published=bool(source.source_name))
        results = map_in_parallel(run_source_job, source.jobs)
        stack.callback(results.close)
        progress = report_progress(results, "Preparing", source.job_count)
        stack.callback(progress.close)
        for split, record in _assign_splits(progress, source.val_fraction, directory, issues):
            if split not in writers:
                writers[split] = SplitWriter(directory, validate_split_name(split))
                stack.callback(writers[split].close)
            writers[split].add_record(record)
        for writer in writers.values():
            writer.finalize_files()
    ordered_splits = sorted(writers, key=lambda split: (split != "train", not split.startswith("val"), split))
    return {split: writers[split] for split in ordered_splits}


def _assign_splits(
    results: Iterable[JobResult], val_fraction: float, temporary_directory: Path, issues: IssueLog
) -> Iterator[tuple[str, SerializedRecord]]:
    """Yield each record with its split, and add the issues of its job to `issues`.

    Records without a split are buffered on disk until all are known.
    """
    group_hashes, has_targets, thumbnail_bytes = [], [], bytearray()
    with tempfile.TemporaryFile(dir=temporary_directory) as buffer:
        for split, record, job_issues in results:
            issues.update(job_issues)
            if record is None:
                continue
            if split is None and val_fraction:
                pickle.dump(record, buffer)
                group_hashes.append(record.group_hash)
                has_targets.append(record.statistics.object_count > 0)
                thumbnail_bytes += record.thumbnail
            else:
                yield "train" if split is None else split, record

        if not group_hashes:
            return
        thumbnails = np.frombuffer(thumbnail_bytes, THUMBNAIL_DTYPE) if thumbnail_bytes else None
        buffer.seek(0)
        hashes = np.array(group_hashes, np.uint64)
        for is_val in select_val_images(hashes, thumbnails, val_fraction, issues, np.array(has_targets)):
            yield "val" if is_val else "train", pickle.load(buffer)


def _check_unique_ids(writers: Collection[SplitWriter]) -> None:
    hashes = np.concatenate([np.frombuffer(writer.id_hashes, np.uint64) for writer in writers])
    hashes.sort()
    duplicates = hashes[1:][hashes[1:] == hashes[:-1]]
    if duplicates.size:
        ids = [writer.find_id(int(duplicates[0])) for writer in writers]
        raise UserError(f"two expressions have the id {next(filter(None, ids))}")


def _write_tfds_metadata(directory: Path, writers: Iterable[SplitWriter]) -> None:
    """Write the files that `tfds.builder_from_directory` needs."""
    tfds = schema.import_tfds()
    split_infos = []
    for writer in writers:
        byte_count = sum((directory / name).stat().st_size for name in writer.shard_lengths)
        split_infos.append(tfds.core.SplitInfo(writer.split, list(writer.shard_lengths.values()), byte_count))
    identity = tfds.core.DatasetIdentity(TFDS_NAME, tfds.core.Version(TFDS_VERSION), str(directory), TFDS_MODULE_NAME)
    info = tfds.core.DatasetInfo(builder=identity, features=schema.get_features(), disable_shuffling=True)
    info.set_file_format("array_record")
    info.set_splits(tfds.core.SplitDict(split_infos))
    info.write_to_directory(directory)


def _write_dataset_manifest(directory: Path, writers: Mapping[str, SplitWriter], source: JobSource) -> None:
    manifest: dict[str, object] = {
        "source_name": source.source_name,
        "splits": {split: list(writer.shard_lengths) for split, writer in writers.items()},
        "splits_share_images": source.splits_share_images,
        "fingerprints": {split: combine_digests(writer.record_digests) for split, writer in writers.items()},
        "checksums": compute_checksums(directory, sorted((directory / "tables").iterdir())),
    }
    optional_values = {"model_labels": source.model_labels, "autolabel_fingerprint": source.autolabel_fingerprint}
    manifest |= {key: value for key, value in optional_values.items() if value}
    write_manifest(directory / schema.MANIFEST_NAME, "dataset", manifest)
