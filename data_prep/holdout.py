"""A copy of a training split from which a validation split is held out."""

import functools
from pathlib import Path, PurePosixPath

import numpy as np

from refseg_jax.data.leakage import find_trainable_records
from refseg_jax.data.records import Record
from refseg_jax.data.storage.stored_dataset import StoredDataset

from .issues import IssueLog
from .writer.dataset_writer import write_dataset
from .writer.jobs import Job, JobSource


def copy_with_val_split(dataset: StoredDataset, output_directory: Path, val_fraction: float) -> None:
    """Write the records of `dataset` as a new dataset, whose `val` split has `val_fraction` of them.

    The copy lacks the prior boxes, and the images that training would exclude because another split has them.
    """
    [is_trainable] = find_trainable_records([dataset], [])
    alias_hashes: dict[int, list[int]] = {}
    for record_index, alias_hash in dataset.aliases.tolist():
        alias_hashes.setdefault(record_index, []).append(alias_hash)
    jobs = []
    for record_index in np.flatnonzero(is_trainable).tolist():
        image_name, _, _ = dataset.get_id(int(dataset.record_offsets[record_index])).rpartition(":")
        load_record = functools.partial(_read_record, dataset, record_index)
        jobs.append(Job(None, load_record, PurePosixPath(image_name).name, alias_hashes.get(record_index, ())))
    # The count of model-labelled masks is that of both new splits together.
    model_labels = dataset.model_labels + (" in train and val" if dataset.mask_store else "")
    write_dataset(JobSource(jobs, len(jobs), val_fraction, model_labels=model_labels), output_directory)


def _read_record(dataset: StoredDataset, record_index: int, _issues: IssueLog) -> Record:
    return dataset.read_record(record_index)
