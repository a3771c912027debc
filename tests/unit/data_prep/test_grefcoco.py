"""The gRefCOCO reader."""

import json
import pickle

import pytest
from helpers.goldens import SHARED
from helpers.label_files import prepare_examples, write_file
from helpers.refer_files import make_dataset, prepare_refer, write_refer

import refseg_jax
from refseg_jax.data.leakage import find_trainable_records


def make_ref(number, annotation_ids, image_id=1, **fields):
    sentences = [{"sent_id": number, "sent": f"text {number}"}]
    return {"ann_id": annotation_ids, "image_id": image_id, "split": "train", "sentences": sentences} | fields


def write_source(root, refs, image_ids=(1,), **changes):
    """Write gRefCOCO with `refs`. Image i has the objects 10i to 10i + 2, and `changes` apply to the second one."""

    def edit(instances, _):
        instances["categories"].append({"id": 2, "name": "other"})
        instances["annotations"][1].update(changes)

    write_refer(root, {"train": image_ids}, "grefcoco", edit)
    write_file(root / "grefcoco" / "grefs(unc).json", refs)
    return root


def prepare_source(source, *options):
    return prepare_examples("refer", source, source.with_name("out"), "--name", "grefcoco", *options)


def test_refs_have_zero_one_or_several_targets(tmp_path):
    annotation_ids = [[-1], -1.0, [10], 11.0, [10, 12, 10], ["10", "11"]]
    refs = [make_ref(number, ids) for number, ids in enumerate(annotation_ids)]
    examples = prepare_source(write_source(tmp_path / "in", refs, category_id=2))["train"]
    assert [example.id for example in examples] == [f"grefcoco:{number}" for number in range(6)]
    assert [example.label for example in examples] == ["", "", "thing", "other", "thing", ""]
    left_edges = [[target.box[0] for target in example.targets] for example in examples]
    assert left_edges == [[], [], [4], [26], [4, 0], [4, 26]]
    assert examples[5].mask.tolist() == (examples[2].mask | examples[3].mask).tolist()
    assert refseg_jax.open_dataset(tmp_path / "out").source_name == "grefcoco"


@pytest.mark.shared
def test_official_no_target_ref_is_read(tmp_path):
    refs = json.loads((SHARED / "data" / "formats" / "grefcoco" / "grefs(unc).json").read_text())
    [example] = prepare_source(write_source(tmp_path / "in", refs, [909]))["val"]
    assert (example.id, example.record.source_id, example.is_present) == ("grefcoco:400", "coco:909", False)
    assert example.expression.startswith("the b;ack keyboard")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({"iscrowd": 1}, ["text 0", "text 2"]), ({"bbox": [1, 2, 3]}, ["text 2"]), ({"id": 99}, ["text 2"])],
)
def test_excluded_or_skipped_object_never_makes_an_expression_absent(tmp_path, changes, expected):
    refs = [make_ref(0, [10, 11]), make_ref(1, [11]), make_ref(2, [10])]
    examples = prepare_source(write_source(tmp_path / "in", refs, **changes), "--skip-bad")["train"]
    assert {example.expression: example.mask.sum() for example in examples} == dict.fromkeys(expected, 256)


def test_pickle_takes_precedence_over_json(tmp_path):
    source = write_source(tmp_path / "in", [make_ref(0, [10])])
    write_file(source / "grefcoco" / "grefs(unc).p", pickle.dumps([make_ref(1, [10])]))
    assert [example.expression for example in prepare_source(source)["train"]] == ["text 1"]


@pytest.mark.parametrize(
    ("ref", "message"),
    [
        (make_ref(0, [10], no_target=True), "no_target=True"),
        (make_ref(0, [-1], no_target=False), "no_target=False"),
        (make_ref(0, [10, 99]), "lacks annotation 99"),
    ],
)
def test_contradictory_ref_is_rejected(tmp_path, ref, message):
    with pytest.raises(SystemExit, match=message):
        prepare_source(write_source(tmp_path / "in", [ref]))


def test_images_of_refcoco_val_are_excluded_from_training(tmp_path):
    source = write_source(tmp_path / "in", [make_ref(number, [-1], number) for number in (1, 7)], [1, 7])
    with next(source.rglob("7.jpg")).open("ab") as file:
        file.write(b"trailer")  # so that only the id identifies the image
    training = refseg_jax.open_dataset(prepare_refer(source, tmp_path / "out", "--name", "grefcoco"))
    validation = refseg_jax.open_dataset(make_dataset(tmp_path / "refcoco"), "val")
    assert find_trainable_records([training], [validation])[0].tolist() == [True, False]
