"""The note that a run has a better model than its last one."""

import json

import pytest

from refseg_jax.io.files import write_json
from refseg_jax.io.manifests import write_manifest
from refseg_jax.models.best_model import report_better_model


@pytest.mark.parametrize(
    ("giou", "t_acc", "expected"),
    [(0.4, 0.9, "gave gIoU 0.400"), (0.7, 0.1, "gave T-acc 0.100"), (0.5, 0.4, "gave T-acc 0.400"), (0.5, 0.9, None)],
)
def test_note_follows_the_selection_rule(tmp_path, capsys, giou, t_acc, expected):
    write_manifest(tmp_path / "config.json", "run", {})
    write_json(tmp_path / "model_best" / "best.json", {"step": 1, "giou": 0.5, "t_acc": 0.8})
    entry = {"step": 2, "val/box_precision@0.5": 0.1, "val/giou": giou, "val/t_acc": t_acc}
    (tmp_path / "metrics.jsonl").write_text(json.dumps(entry) + "\n")
    report_better_model(tmp_path)
    note = capsys.readouterr().err
    assert expected in note if expected else not note
