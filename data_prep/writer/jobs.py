"""The interface between the readers and the writer."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from refseg_jax.data.records import Record
from refseg_jax.data.storage import schema
from refseg_jax.errors import UserError

from ..issues import IssueLog

DEFAULT_VAL_FRACTION = 0.1
MAX_SPLIT_NAME_LENGTH = 100


class Job(NamedTuple):
    """The work for one image."""

    split: str | None  # None leaves the choice to the automatic split
    load_record: Callable[[IssueLog], Record | None]  # must pickle, to run in a worker; None drops the image
    file_name: str = ""  # the image's file name, by which the automatic split recognizes augmented copies
    alias_hashes: Sequence[int] = ()  # those of a record that is copied from a dataset, which stores no aliases


class JobSource(NamedTuple):
    """The jobs for one dataset, and what the writer must know about their source."""

    jobs: Iterable[Job]  # each split keeps this order
    job_count: int | None = None  # for the progress bar
    val_fraction: float = 0.0  # the fraction of the images without a split that go to `val`
    splits_share_images: bool = False  # whether the source's splits overlap by design
    source_name: str = ""  # the published dataset, such as "refcoco"; empty for a user's own data
    model_labels: str = ""  # which labels a model made, as in `Dataset.model_labels`
    autolabel_fingerprint: str = ""  # identifies the job of `refseg-prep autolabel` that made all labels, if one did


def validate_split_name(split: str) -> str:
    """Return `split`, or raise `UserError` if it is not a valid split name."""
    is_identifier = isinstance(split, str) and schema.SPLIT_NAME_PATTERN.fullmatch(split)
    if not is_identifier or len(split) > MAX_SPLIT_NAME_LENGTH or split == "all":
        raise UserError(f"{split!r:.120} is not a valid split name: use letters, digits and _, and not 'all'")
    return split


def make_user_source(jobs: Sequence[Job], val_fraction: float | None, issues: IssueLog) -> JobSource:
    """Return the source for the `jobs` of a user's own annotations, whose splits are preserved.

    `val_fraction` of the training images are held out, unless there is a `val` split. If it is None, the default
    fraction applies only to annotations that have no split other than `train`.
    """
    held_out_splits = {job.split for job in jobs} - {None, "train"}
    if val_fraction is None:
        val_fraction = 0 if held_out_splits else DEFAULT_VAL_FRACTION
    elif val_fraction and "val" in held_out_splits:
        issues.add_issue("ignored: the annotations have their own val split", "--val-fraction")
        val_fraction = 0
    jobs = [job._replace(split=None) if job.split == "train" else job for job in jobs]
    return JobSource(jobs, len(jobs), val_fraction)
