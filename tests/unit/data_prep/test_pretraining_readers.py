"""The readers of the pre-training datasets: ReferIt, Visual Genome, Flickr30k Entities and SeqTR."""

import json
import pickle
import shutil

import numpy as np
import pytest
from helpers.goldens import SHARED
from helpers.label_files import HEIGHT, SQUARE, WIDTH, get_mask_areas, prepare_examples, write_file, write_image

from refseg_jax.data.storage import schema
from refseg_jax.structures import masks

SIZE = {"width": WIDTH, "height": HEIGHT}
IMAGE_DATA = [
    {"image_id": 1, "coco_id": None, "flickr_id": None, **SIZE},
    {"image_id": 2, "coco_id": 42, "flickr_id": 77, **SIZE},
]


def summarize_examples(examples):
    return [(example.record.source_id, example.expression, example.box.tolist()) for example in examples]


def read_source_name(directory):
    return json.loads((directory / schema.MANIFEST_NAME).read_text())["source_name"]


def test_referit_masks_are_traced(tmp_path):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[2:10, 3:12] = True
    write_image(tmp_path / "images" / "saiapr_tc-12" / "19" / "images" / "19135.jpg")
    annotation = {"id": "19135_1", "image_id": 19135, "bbox": [3, 2, 9, 8], "segmentation": [masks.encode(mask)]}
    images = [{"id": 19135, "file_name": "19/images/19135.jpg", **SIZE}]
    write_file(tmp_path / "refclef" / "instances.json", {"images": images, "annotations": [annotation]})
    ref = {"ann_id": "19135_1", "image_id": 19135, "split": "test", "sentences": [{"sent_id": 5, "sent": "sky"}]}
    write_file(tmp_path / "refclef" / "refs(berkeley).p", pickle.dumps([ref]))
    [example] = prepare_examples("refer", tmp_path, tmp_path / "out", "--name", "ReferIt")["test"]
    assert (example.id, example.record.source_id) == ("refclef:5", "saiapr:19135")
    assert [ring.tolist() for ring in example.polygons] == [[[3, 2], [12, 2], [12, 10], [3, 10]]]
    assert read_source_name(tmp_path / "out") == "refclef"


def test_visual_genome_regions_ids_and_errors(tmp_path):
    def make_region(number, phrase, x=2, width=8):
        return {"region_id": number, "phrase": phrase, "x": x, "y": 1, "width": width, "height": 4}

    write_image(tmp_path / "VG_100K" / "1.jpg")
    write_image(tmp_path / "VG_100K_2" / "2.jpg")
    regions = [
        make_region(1, "tree "),
        make_region(2, "tree", x=-3),
        make_region(3, " "),
        make_region(4, "line", width=0),
    ]
    entries = [{"regions": regions, "id": 1}, {"regions": [make_region(5, "sky")], "id": 2}, {"regions": [], "id": 3}]
    path = write_file(tmp_path / "region_descriptions.json", entries)
    with pytest.raises(SystemExit, match=r"image_data\.json does not exist"):
        prepare_examples("visual-genome", tmp_path, tmp_path / "out")
    write_file(tmp_path / "image_data.json", IMAGE_DATA)
    examples = prepare_examples("visual-genome", tmp_path, tmp_path / "out")["train"]
    assert summarize_examples(examples) == [
        ("vg:1", "tree", [2, 1, 10, 5]),
        ("vg:1", "tree", [0, 1, 5, 5]),
        ("coco:42", "sky", [2, 1, 10, 5]),
    ]
    aliases = np.load(tmp_path / "out" / "tables" / "train.aliases.npy")
    assert aliases.tolist() == [(1, schema.compute_short_hash(b"vg:2")), (1, schema.compute_short_hash(b"flickr:77"))]
    write_file(path, path.read_text()[:-9])
    with pytest.raises(SystemExit, match="not valid JSON"):
        prepare_examples("visual-genome", tmp_path, tmp_path / "truncated", "--skip-bad")
    assert read_source_name(tmp_path / "out") == "vg"


@pytest.mark.shared
def test_real_visual_genome_excerpt(tmp_path):
    write_image(tmp_path / "images" / "1.jpg", size=(800, 600))
    source = SHARED / "data" / "formats" / "visual-genome"
    examples = prepare_examples("visual-genome", source, tmp_path / "out", "--images", tmp_path / "images")["train"]
    assert summarize_examples(examples)[1] == ("vg:1", "shade is along the street", [194, 372, 376, 481])


def write_flickr_lists(root, name):
    for split in ("train", "val", "test"):
        write_file(root / f"{split}.txt", name * (split == "val"))


def test_flickr30k_phrase_refers_to_union_of_its_chain(tmp_path):
    def format_object(names, *corners):
        tags = ["xmin", "ymin", "xmax", "ymax"]
        sides = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, corners, strict=True))
        return f"<object>{''.join(f'<name>{name}</name>' for name in names)}<bndbox>{sides}</bndbox></object>"

    objects = (
        format_object([1], 1, 1, 5, 5)
        + format_object([1, 2], 11, 3, 20, 9)
        + "<object><name>3</name><scene>1</scene></object>"
    )
    write_file(tmp_path / "Annotations" / "77.xml", f"<annotation>{objects}</annotation>")
    sentences = (
        "[/EN#1/people\xa0Two men] in [/EN#3/scene a yard] .\n[/EN#2/people/other One , tall] [/EN#0/notvisual it]\n"
    )
    write_file(tmp_path / "Sentences" / "77.txt", sentences)
    write_image(tmp_path / "flickr30k-images" / "77.jpg")
    write_flickr_lists(tmp_path, "77")
    examples = prepare_examples("flickr30k", tmp_path, tmp_path / "out")["val"]
    assert summarize_examples(examples) == [
        ("flickr:77", "Two men", [0, 0, 20, 9]),
        ("flickr:77", "One , tall", [10, 2, 20, 9]),
    ]
    assert read_source_name(tmp_path / "out") == "flickr30k"


@pytest.mark.shared
def test_real_flickr30k_excerpt(tmp_path):
    shutil.copytree(SHARED / "data" / "formats" / "flickr30k-entities", tmp_path / "in")
    (tmp_path / "in").chmod(0o755)
    write_image(tmp_path / "in" / "1000092795.jpg", size=(333, 500))
    write_flickr_lists(tmp_path / "in", "1000092795")
    examples = prepare_examples("flickr30k", tmp_path / "in", tmp_path / "out")["val"]
    assert summarize_examples(examples)[0] == ("flickr:1000092795", "Two young guys", [158, 109, 261, 373])
    assert len(examples) == 6


def make_seqtr_entry(image_id, *expressions, **fields):
    return {"image_id": image_id, "bbox": [2, 2, 8, 8], "expressions": list(expressions), **SIZE, **fields}


def test_seqtr_mixed_file_keeps_collections_apart(tmp_path):
    for name in ["mscoco/train2014/COCO_train2014_000000000002", "visual-genome/2", "flickr30k/2", "saiaprtc12/2"]:
        write_image(tmp_path / "images" / f"{name}.jpg")
    train = [
        make_seqtr_entry(2, f"a\n{name}", data_source=name) for name in ["vg", "coco", "flickr", "saiaprtc12", "vg"]
    ]
    content = {"train": train, "val_empty": [], "val_refcoco_unc": [make_seqtr_entry(2, "x", "y", data_source="coco")]}
    source = write_file(tmp_path / "annotations" / "mixed" / "instances.json", content)
    with pytest.raises(SystemExit, match="--image-data"):
        prepare_examples("seqtr", source, tmp_path / "out", "--skip-bad")
    write_file(tmp_path / "images" / "visual-genome" / "image_data.json", IMAGE_DATA)
    splits = prepare_examples("seqtr", source, tmp_path / "out")
    expected = [
        ("coco:2", "a coco"),
        ("flickr:2", "a flickr"),
        ("saiapr:2", "a saiaprtc12"),
        *[("coco:42", "a vg")] * 2,
    ]
    assert [row[:2] for row in summarize_examples(splits["train"])] == expected
    assert get_mask_areas(splits["val_refcoco_unc"]) == {"x": None, "y": None}
    assert read_source_name(tmp_path / "out") == "seqtr"


def test_seqtr_directory_name_gives_collection(tmp_path):
    write_image(tmp_path / "images" / "COCO_train2014_000000000002.jpg")
    write_file(tmp_path / "refcoco-unc" / "instances.json", {"testA": [make_seqtr_entry(2, "cup", mask=[SQUARE])]})
    splits = prepare_examples("seqtr", tmp_path / "refcoco-unc", tmp_path / "out", "--images", tmp_path / "images")
    assert get_mask_areas(splits["testA"]) == {"cup": 64}


@pytest.mark.parametrize("format_name", ["visual-genome", "seqtr"])
def test_invalid_visual_genome_images_are_dropped_and_counted(tmp_path, capsys, format_name):
    directory = tmp_path / "images" / "visual-genome"
    write_image(directory / "1.jpg")
    write_image(directory / "2.jpg", size=(HEIGHT, WIDTH))
    write_file(directory / "3.jpg", b"")
    write_file(directory / "1592.jpg", write_image(directory / "1592.jpg").read_bytes()[:-200])
    image_ids = [1, 2, 3, 1592, 1722]
    write_file(directory / "image_data.json", [{"image_id": number, "coco_id": None, **SIZE} for number in image_ids])
    region = {"phrase": "dot", "x": 0, "y": 0, "width": 1, "height": 1}
    regions = [{"id": number, "regions": [{"id": number, **region}]} for number in image_ids]
    entries = [make_seqtr_entry(number, "dot", data_source="vg", bbox=[0, 0, 1, 1]) for number in image_ids]
    sources = {
        "visual-genome": write_file(directory / "region_descriptions.json", regions),
        "seqtr": write_file(tmp_path / "mixed" / "instances.json", {"train": entries}),
    }
    examples = prepare_examples(format_name, sources[format_name], tmp_path / "out")["train"]
    assert summarize_examples(examples) == [("vg:1", "dot", [0, 0, 1, 1])]
    summary = capsys.readouterr().out
    assert "3 × dropped: a corrupt Visual Genome image" in summary
    assert "1 × dropped: a Visual Genome image whose stated size is wrong" in summary


def test_missing_refcoco_files_name_their_download_addresses(tmp_path):
    with pytest.raises(SystemExit, match=r"web\.archive\.org/web/20220413011656/.*/refcoco\+\.zip"):
        prepare_examples("refer", tmp_path, tmp_path / "out", "--name", "refcoco+")
    write_file(tmp_path / "refcoco" / "refs(unc).p", b"")
    with pytest.raises(SystemExit, match=r"images\.cocodataset\.org/zips/train2014\.zip"):
        prepare_examples("refer", tmp_path, tmp_path / "out")
