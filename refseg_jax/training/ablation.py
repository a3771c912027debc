"""Ablation studies: variants of a run, trained for the same number of steps from several seeds, and their table."""

import dataclasses
import hashlib
import json
import re
import statistics
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..config.overrides import flatten_settings
from ..config.settings import NonNegativeInt, PositiveInt, Settings, parse_settings
from ..data.sources import open_datasets
from ..data.storage.stored_dataset import StoredDataset
from ..errors import UserError
from ..evaluation.metrics.summary import IOU_THRESHOLDS, METRIC_LABELS
from ..io import files
from .config import RunConfig, base_config, load_config
from .metric_log import read_metric_log
from .run_identity import PRIORS_KEY, fingerprint_datasets, fingerprint_inputs
from .trainer import train

# The key `config` names a preset or a file, the optional `start` names one of `StudyConfig.starts`, and all other
# keys are overrides.
Variant = dict[str, Any]

METRIC_NAMES = (
    *("miou", "oiou", "miou_with_holes", "miou_without_holes", "box_precision@0.5", "truncated"),
    *(f"precision@{threshold}" for threshold in IOU_THRESHOLDS),
    *("giou", "ciou", "n_acc", "t_acc", "box_accuracy@0.5", "candidate_recall"),
    *("j&f", "j", "f"),
)
ANNOTATOR_METRIC_PATTERN = re.compile(r"(j&f|j|f)/\w+")
TABLE_PATTERN = re.compile(
    rb"\|  \| Seeds \|.*\n(\| ---.*\n)(\| .* \| \d+ \|[ \d.|\xc2\xb1]*\r?\n)*"
)  # the bytes are "±"
RESULT_KEYS = {"seed", "metrics", "recipe"}


class PreemptedError(Exception):
    """SIGTERM stopped a run, after it saved a checkpoint."""


@dataclasses.dataclass(frozen=True)
class StudyConfig(Settings):
    """The content of a study's TOML file."""

    steps: PositiveInt  # the training steps of each row
    rows: dict[str, Variant]  # the variants to compare, by their title in the table
    # Runs that are trained once, and from whose weights rows are initialized.
    starts: dict[str, Variant] = dataclasses.field(default_factory=dict)
    seeds: tuple[NonNegativeInt, ...] = (0, 1, 2)  # each row is trained once per seed
    # The table's columns. A metric that a dataset does not have is omitted.
    metrics: tuple[str, ...] = tuple(key for key in METRIC_LABELS if key != "precision@0.5")

    def __post_init__(self) -> None:
        for metric in self.metrics:
            if metric not in METRIC_NAMES and not ANNOTATOR_METRIC_PATTERN.fullmatch(metric):
                raise UserError(f"metrics: there is no metric {metric!r}; the metrics are {', '.join(METRIC_NAMES)}")
        if any("start" in start for start in self.starts.values()):
            raise UserError("a start cannot have a start of its own")
        for title, row in self.rows.items():
            reserved_keys = flatten_settings(row).keys() & {"seed", "train.steps", "train.epochs", "train.min_steps"}
            if reserved_keys:
                raise UserError(f"{title!r} sets {min(reserved_keys)}, which the study sets for all rows")
            if "start" in row and row["start"] not in self.starts:
                raise UserError(f"{title!r} starts from {row['start']!r}, which is not among the starts")


class AblationStudy:
    """A study's TOML file, with its results (.jsonl) and its table (.md) in the same directory."""

    def __init__(self, path: Path, workdir: Path) -> None:
        """Read the study at `path` and validate every row's config. The run directories are created in `workdir`."""
        self.path = path
        self.workdir = workdir
        self._results_path = path.with_suffix(".jsonl")
        self._table_path = path.with_suffix(".md")
        self._fingerprints: dict[RunConfig, dict[str, str]] = {}
        try:
            values = tomllib.loads(path.read_text("utf-8-sig"))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is not TOML: {error}") from None
        self.config: StudyConfig = parse_settings(StudyConfig, values, str(path))
        for title in self.config.rows:  # before the datasets are opened, which is slow
            self._load_run_config(title, self._get_row_variant(title, 0))
        self._recipes = {title: self._make_recipe(title, self._get_row_variant(title, 0)) for title in self.config.rows}

    def run(self, titles: Sequence[str] = (), seeds: Sequence[int] = ()) -> None:
        """Train each combination of `titles` and `seeds` that has no result yet. An empty argument selects all."""
        unknown_titles = set(titles) - self.config.rows.keys()
        if unknown_titles:
            known_titles = ", ".join(map(repr, self.config.rows))
            raise UserError(f"{self.path} has no row {min(unknown_titles)!r}; it has {known_titles}")
        self._check_table_is_replaceable()
        for seed in seeds or self.config.seeds:
            for title in titles or self.config.rows:
                if self._find_result(title, seed) is None:
                    print(f"{title}, seed {seed}", flush=True)
                    run_directory = self._train_variant(title, self._get_row_variant(title, seed))
                    self._append_result(title, seed, run_directory)
                self._write_table()

    def format_table(self) -> str:
        """Return a Markdown table of each metric's mean and standard deviation over the seeds, in percent."""
        results_by_title = {title: self._list_results(title) for title in self.config.rows}
        keys = dict.fromkeys(key for results in results_by_title.values() for result in results for key in result)
        columns = [key for metric in self.config.metrics for key in keys if key.endswith(f"/{metric}")]
        table = [["", "Seeds", *columns], ["---"] * (2 + len(columns))]
        for title, results in results_by_title.items():
            row = [_escape_markdown(title), str(len(results))]
            for key in columns:
                row.append(_format_mean_and_deviation([100 * result[key] for result in results if key in result]))
            table.append(row)
        return "".join(f"| {' | '.join(row)} |\n" for row in table)

    def _check_table_is_replaceable(self) -> None:
        content = self._table_path.read_bytes() if self._table_path.exists() else b""
        if content and not TABLE_PATTERN.fullmatch(content):
            raise UserError(
                f"{self._table_path} has content other than the study's table, which would replace it: "
                f"rename that file or {self.path.name}"
            )

    def _write_table(self) -> None:
        self._check_table_is_replaceable()
        with files.write_atomically(self._table_path) as temporary_path:
            temporary_path.write_text(self.format_table(), "utf-8")

    def _read_results(self) -> list[dict[str, Any]]:
        lines = self._results_path.read_bytes().splitlines() if self._results_path.exists() else []
        try:
            results = [json.loads(line) for line in lines if line]
            if all(isinstance(result, dict) and result.keys() >= RESULT_KEYS for result in results):
                return results
        except ValueError:
            pass
        raise UserError(
            f"{self._results_path} is corrupt, or has content other than the study's results: "
            f"rename that file or {self.path.name}"
        )

    def _list_results(self, title: str) -> list[dict[str, float]]:
        results = [self._find_result(title, seed) for seed in self.config.seeds]
        return [result for result in results if result]

    def _find_result(self, title: str, seed: int) -> dict[str, float] | None:
        for result in self._read_results():
            if (result["recipe"], result["seed"]) == (self._recipes[title], seed):
                return result["metrics"]
        return None

    def _append_result(self, title: str, seed: int, run_directory: Path) -> None:
        final_entry = read_metric_log(run_directory)[-1]
        metrics = {key: value for key, value in final_entry.items() if "/" in key and isinstance(value, int | float)}
        line = json.dumps({"seed": seed, "metrics": metrics, "recipe": self._recipes[title]})
        with self._results_path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            separator = "" if file.read(1) in (b"", b"\n") else "\n"  # an editor may have removed the last newline
            file.write(f"{separator}{line}\n".encode())

    def _get_row_variant(self, title: str, seed: int) -> Variant:
        return self.config.rows[title] | {"train.steps": self.config.steps, "seed": seed}

    def _load_run_config(self, title: str, variant: Variant) -> RunConfig:
        overrides = {key: str(value) for key, value in flatten_settings(variant).items() if key != "start"}
        config_name = overrides.pop("config", "")
        try:
            if not config_name:
                raise UserError("it needs a `config`: a preset's name, or a file")
            sibling_path = self.path.parent / config_name
            config = load_config(str(sibling_path) if sibling_path.is_file() else config_name, overrides)
            if not config.data.eval:
                raise UserError("data.eval is empty, so it would have no result")
        except UserError as error:
            raise UserError(f"{self.path}: {title!r}: {error}") from None
        return config

    def _make_recipe(self, title: str, variant: Variant) -> dict[str, Any]:
        """Return the non-default settings of the variant and of its start, which identify a stored result.

        Each path of a dataset or a model is replaced with the fingerprint of its content.
        """
        config = self._load_run_config(title, variant)
        defaults = flatten_settings(base_config(type(config.model)()).to_dict()) | {"model.name": None}
        settings = flatten_settings(dataclasses.asdict(config))
        recipe = {key: value for key, value in settings.items() if value != defaults.get(key)}
        recipe |= self._get_fingerprints(config)
        if start_name := variant.get("start"):
            recipe["start"] = self._make_recipe(start_name, self.config.starts[start_name])
        return json.loads(json.dumps(recipe))  # tuples become lists, as in the results file

    def _get_fingerprints(self, config: RunConfig) -> dict[str, str]:
        """Return the fingerprints of the files that `config` reads. A generated dataset is identified by its name."""
        config = dataclasses.replace(config, seed=0)
        if config not in self._fingerprints:
            train_datasets = open_datasets(config.data.train, "data.train")
            eval_datasets = open_datasets(config.data.eval, "data.eval")
            fingerprints = fingerprint_inputs(config, train_datasets, is_resumed=False)
            if not any(isinstance(dataset, StoredDataset) for dataset in train_datasets):
                del fingerprints["data.train"]
                fingerprints.pop(PRIORS_KEY, None)
            if any(isinstance(dataset, StoredDataset) for dataset in eval_datasets):
                fingerprints["data.eval"] = fingerprint_datasets(eval_datasets)
            self._fingerprints[config] = fingerprints
        return self._fingerprints[config]

    def _train_variant(self, title: str, variant: Variant) -> Path:
        """Train the variant's start and then the variant, unless they are finished, and return its run directory."""
        recipe_json = json.dumps(self._make_recipe(title, variant), sort_keys=True)
        recipe_hash = hashlib.sha256(recipe_json.encode()).hexdigest()[:8]
        if start_name := variant.get("start"):
            variant = variant | {"train.init_from": self._train_variant(start_name, self.config.starts[start_name])}
        config = self._load_run_config(title, variant)
        title_words = re.findall("[a-z0-9]+", title.lower())[:6]
        run_directory = self.workdir / "-".join([*title_words, str(config.seed), recipe_hash])
        # A finished run is not locked again, so several jobs can use the same start.
        is_finished = any(run_directory.glob("eval/*/metrics.json"))
        if not is_finished and not train(config, run_directory):
            raise PreemptedError
        return run_directory


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\|<*_`\[])", r"\\\1", text)


def _format_mean_and_deviation(values: Sequence[float]) -> str:
    if not values:
        return ""
    if len(values) == 1:
        return f"{values[0]:.1f}"
    return f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"
