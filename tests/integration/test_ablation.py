"""The `refseg ablate` command."""

import json
import shutil
import statistics
from pathlib import Path
from unittest import mock

import pytest
from helpers.refer_files import make_dataset

from refseg_jax import cli
from refseg_jax.training import ablation

CONFIG_SOURCE = """
from helpers.tiny_models import POLYFORMER
from refseg_jax.training.config import base_config

def get_config():
    config = base_config(POLYFORMER)
    config.data.update(train="shapes:train", eval="shapes:val", workers=0)
    config.train.update(batch_size=8, expressions_per_image=2)
    config.optimizer.learning_rate = 0.02
    return config
"""
STUDY_SOURCE = """
steps = 4
seeds = [0, 5]
metrics = ["miou"]

[starts.first]
config = "tiny.py"
train.steps = 30

[rows.Plain]
config = "tiny.py"

[rows."Started | <b>"]
config = "tiny.py"
start = "first"
model.recipe.ordering = false
"""


@pytest.fixture
def study_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "studies").mkdir()
    (tmp_path / "studies" / "tiny.py").write_text(CONFIG_SOURCE)
    path = tmp_path / "studies" / "study.toml"
    path.write_text(STUDY_SOURCE)
    return path


@pytest.mark.slow
def test_study_resumes_and_tabulates_its_runs(study_path, tmp_path, monkeypatch):
    make_dataset(tmp_path / "shapes")
    train_spy = mock.Mock(wraps=ablation.train)
    monkeypatch.setattr(ablation, "train", train_spy)
    cli.main(["ablate", str(study_path), "--rows", "Plain", "--seeds", "5"])
    assert "| Plain | 1 |" in study_path.with_suffix(".md").read_text()
    cli.main(["ablate", str(study_path)])
    configs = [call.args[0] for call in train_spy.call_args_list]
    runs = [(config.seed, config.train.steps, bool(config.train.init_from)) for config in configs]
    assert runs == [(5, 4, False), (0, 4, False), (0, 30, False), (0, 4, True), (5, 4, True)]

    reports = (tmp_path / "runs" / "study").glob("started-b-*/eval/shapes_val/metrics.json")
    scores = [100 * json.loads(report.read_text())["miou"] for report in reports]
    row = rf"| Started \| \<b> | 2 | {statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f} |"
    assert study_path.with_suffix(".md").read_text().splitlines()[-1] == row

    study_path.with_name("tiny.py").write_text(CONFIG_SOURCE.replace("0.02", "0.03"))  # invalidates the stored results
    assert ablation.AblationStudy(study_path, tmp_path).format_table().splitlines()[-1].endswith("| 0 |")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("recipe.ordering", "recipe.order", r"'Started.*model\.recipe\.ordering"),
        ('start = "first"', 'start = "second"', "not among the starts"),
        ('start = "first"', "train.steps = 9", "sets train.steps, which the study sets"),
        ('[rows.Plain]\nconfig = "tiny.py"', "[rows.Plain]", "'Plain': it needs a `config`"),
        ('["miou"]', '["mIoU"]', "there is no metric 'mIoU'; the metrics are miou"),
        ('start = "first"', "train.epochs = 9", "sets train.epochs, which the study sets"),
        ("steps = 4", "steps: 4", "is not TOML"),
    ],
)
def test_invalid_study_is_rejected_before_training(study_path, tmp_path, old, new, message):
    study_path.write_text(STUDY_SOURCE.replace(old, new))
    with pytest.raises(SystemExit, match=message):
        cli.main(["ablate", str(study_path)])
    assert not (tmp_path / "runs").exists()


@pytest.fixture
def fake_train(monkeypatch):
    """Replace training with a function that logs a constant result."""

    def write_log(config, workdir):
        workdir.mkdir(parents=True, exist_ok=True)
        (workdir / "metrics.jsonl").write_text('{"step": 4, "shapes_val/miou": 0.5}\n')
        return True

    monkeypatch.setattr(ablation, "train", mock.Mock(wraps=write_log))
    return ablation.train


def test_results_belong_to_the_content_of_the_datasets(study_path, tmp_path, fake_train):
    def get_first_row():
        return ablation.AblationStudy(study_path, tmp_path).format_table().splitlines()[2]

    def move_boxes(instances, _):
        for annotation in instances["annotations"]:
            annotation["segmentation"] = [[value + 1 for value in ring] for ring in annotation["segmentation"]]

    make_dataset(tmp_path / "shapes")
    cli.main(["ablate", str(study_path)])
    (tmp_path / "shapes").rename(tmp_path / "moved")
    study_path.with_name("tiny.py").write_text(CONFIG_SOURCE.replace("shapes:", "moved:"))
    assert get_first_row() == "| Plain | 2 | 50.0 ± 0.0 |"
    shutil.rmtree(tmp_path / "moved")
    make_dataset(tmp_path / "moved", edit=move_boxes)
    assert get_first_row() == "| Plain | 0 |"


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".md", "# My notes\n"),
        (".md", "|  | Seeds |\n| --- | --- |\n| Plain | 0 |\n\nMy conclusion\n"),
        (".jsonl", '{"image": "a.jpg"}\n'),
    ],
)
def test_user_file_beside_the_study_is_not_modified(study_path, tmp_path, fake_train, suffix, content):
    make_dataset(tmp_path / "shapes")
    study_path.with_suffix(suffix).write_text(content)
    with pytest.raises(SystemExit, match=f"study{suffix} .*has content other than"):
        cli.main(["ablate", str(study_path)])
    assert study_path.with_suffix(suffix).read_text() == content
    fake_train.assert_not_called()


def test_committed_study_is_complete(tmp_path, fake_train):
    source = Path(__file__).parents[2] / "benchmarks" / "ablations"
    directory = shutil.copytree(source, tmp_path / "ablations")
    cli.main(["ablate", str(directory / "hard_scenes.toml"), "--workdir", str(tmp_path / "runs")])
    fake_train.assert_not_called()
    assert (directory / "hard_scenes.md").read_bytes() == (source / "hard_scenes.md").read_bytes()


def test_default_columns_include_the_no_target_metrics_if_a_split_has_them(study_path, tmp_path, fake_train):
    def write_log(config, workdir):
        workdir.mkdir(parents=True, exist_ok=True)
        metrics = {"miou": 0.5, "giou": 0.4, "ciou": 0.3, "n_acc": 0.2, "t_acc": 0.9}
        entry = {"step": 4, "plain/miou": 0.6} | {f"general/{key}": value for key, value in metrics.items()}
        return (workdir / "metrics.jsonl").write_text(json.dumps(entry) + "\n")

    fake_train.side_effect = write_log
    make_dataset(tmp_path / "shapes")
    study_path.write_text(STUDY_SOURCE.replace('metrics = ["miou"]', ""))
    cli.main(["ablate", str(study_path), "--rows", "Plain", "--seeds", "0"])
    header, _, row, _ = study_path.with_suffix(".md").read_text().splitlines()
    assert header.endswith(
        "| general/giou | general/ciou | general/n_acc | general/t_acc | plain/miou | general/miou |"
    )
    assert row == "| Plain | 1 | 40.0 | 30.0 | 20.0 | 90.0 | 60.0 | 50.0 |"
