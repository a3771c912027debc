"""A small valid input for each file reader, which `fuzzing.py` mutates. Each function writes under `root`."""

import base64
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from helpers.goldens import FORMAT_1
from helpers.label_files import HEIGHT, SQUARE, WIDTH, write_coco, write_file, write_image
from helpers.refer_files import write_refer
from PIL import Image
from refseg_jax.data_prep import cli as prep_cli

import refseg_jax
from refseg_jax import cli
from refseg_jax.structures import masks

IMAGE_SIZE = {"width": WIDTH, "height": HEIGHT}
MASK_WITH_HOLE = np.pad(np.pad(np.zeros((2, 2), bool), 3, constant_values=True), [(2, HEIGHT - 10), (2, WIDTH - 10)])
VISUAL_GENOME_IMAGES = [{"image_id": 1, "coco_id": 42, "flickr_id": None, **IMAGE_SIZE}]


class Sample(NamedTuple):
    paths: list[Path]  # the files to mutate; a repeated path is chosen more often
    read: Callable  # `read(output_directory, rng)` runs the reader on the files


def _write_mask(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(MASK_WITH_HOLE * np.uint8(1)).convert("P").save(path)
    return path


def _encode_base64(path):
    return base64.b64encode(path.read_bytes()).decode()


def _make_prep_reader(label_format, source):
    """Return a function that runs `refseg-prep` on `source` and reads every example of the result."""

    def read(output_directory, rng):
        options = ["--skip-bad"] if rng.randrange(2) else []
        prep_cli.main([label_format, str(source), str(output_directory), *options])
        for split in json.loads((output_directory / "refseg.json").read_text())["splits"]:
            assert all(np.isfinite(example.box).all() for example in refseg_jax.open_dataset(output_directory, split))

    return read


def write_coco_sample(root):
    uncompressed_rle = {"size": [HEIGHT, WIDTH], "counts": [45, 9, HEIGHT * WIDTH - 54]}
    annotations = [
        {"bbox": [2, 2, 8, 8], "expressions": ["the cup"]},
        {"segmentation": masks.encode(MASK_WITH_HOLE), "attributes": {"expression": "a ring"}},
        {"segmentation": uncompressed_rle},
        {"segmentation": [], "bbox": [9, 3, 8, 8], "category_id": 2, "attributes": {"rotation": 30}},
    ]
    path = write_coco(root / "labels.json", annotations, names=["a.jpg"])
    return Sample([path] * 6 + [write_image(root / "a.jpg")], _make_prep_reader("coco", path))


def write_labelme_sample(root):
    encoded_mask = _encode_base64(_write_mask(root / "mask.png"))
    shapes = [{"shape_type": name, "points": [[9, 9], [14, 12]]} for name in ("rectangle", "circle", "line")]
    shapes += [
        {"points": [[2, 2], [30, 4], [9, 15]]},
        {"shape_type": "mask", "points": [[0, 0], [9, 9]], "mask": encoded_mask},
    ]
    shapes = [shape | {"label": f"cup {index % 2}", "group_id": index % 3} for index, shape in enumerate(shapes)]
    content = {"shapes": shapes, "imagePath": "a.png", "imageWidth": WIDTH, "imageHeight": HEIGHT}
    embedded_image = {"imageData": _encode_base64(write_image(root / "b.webp"))}
    paths = [write_file(root / "a.json", content), write_file(root / "b.json", content | embedded_image)]
    return Sample(paths * 3 + [write_image(root / "a.png")], _make_prep_reader("labelme", root))


def write_yolo_sample(root):
    config_text = "path: .\ntrain: images/train\nval: [val.txt]\nnames:\n  0: cup\n  1: plate\n"
    label_text = "0 0.1 0.1 0.9 0.2 0.5 0.8\n1 0.5 0.5 0.2 0.4\n"
    paths = [write_file(root / "data.yaml", config_text)]
    for split in ("train", "val"):
        write_image(root / "images" / split / f"{split}_1.png")
        paths.append(write_file(root / "labels" / split / f"{split}_1.txt", label_text))
    paths.append(write_file(root / "val.txt", "images/val/val_1.png\n"))
    return Sample(paths, _make_prep_reader("yolo", root))


def write_table_sample(root):
    row = {"image": "a.tif", "expression": "the cup, left", "mask": "m.png", "split": "val", "mask_value": 1}
    csv_text = 'Labels\nimage,expression,mask,split,mask_value\na.tif,"the cup, left",m.png,val,1\na.tif,it,m.png,,\n'
    table_paths = [write_file(root / "rows.csv", csv_text), write_file(root / "rows.jsonl", f"{json.dumps(row)}\n" * 2)]
    image_paths = [write_image(root / "a.tif"), _write_mask(root / "m.png")]

    def read(output_directory, rng):
        _make_prep_reader("table", rng.choice(table_paths))(output_directory, rng)

    return Sample(table_paths * 2 + image_paths, read)


def write_refer_sample(root):
    write_refer(root, {"train": [1], "val": [2]})
    paths = [root / "refcoco" / "instances.json"] + [root / "refcoco" / "refs(unc).p"] * 3
    return Sample(paths, _make_prep_reader("refer", root))


def write_visual_genome_sample(root):
    write_image(root / "VG_100K" / "1.jpg")
    regions = [{"region_id": x, "phrase": "a [tree", "x": x, "y": 1, "width": 8, "height": 4} for x in (1, 2)]
    regions_path = write_file(root / "region_descriptions.json", [{"regions": regions, "id": 1}])
    images_path = write_file(root / "image_data.json", VISUAL_GENOME_IMAGES)
    return Sample([regions_path, regions_path, images_path], _make_prep_reader("visual-genome", root))


def write_flickr30k_sample(root):
    write_image(root / "images" / "7.jpg")
    box = "<object><name>1</name><bndbox><xmin>2</xmin><ymin>3</ymin><xmax>9</xmax><ymax>8</ymax></bndbox></object>"
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    boxes_path = write_file(root / "Annotations" / "7.xml", f"<annotation>{size}{box}{box}</annotation>")
    sentences_path = write_file(root / "Sentences" / "7.txt", "[/EN#1/people Two men] in [/EN#3/scene a yard] .\n")
    write_file(root / "train.txt", "")
    write_file(root / "test.txt", "")
    paths = [boxes_path, boxes_path, sentences_path, write_file(root / "val.txt", "7\n")]
    return Sample(paths, _make_prep_reader("flickr30k", root))


def write_seqtr_sample(root):
    write_image(root / "images" / "visual-genome" / "1.jpg")
    write_image(root / "images" / "flickr30k" / "1.jpg")
    entry = {"image_id": 1, "bbox": [2, 2, 8, 8], "expressions": ["a cup", "it"], **IMAGE_SIZE}
    content = {"train": [entry | {"data_source": "vg"}], "val": [entry | {"data_source": "flickr", "mask": [SQUARE]}]}
    path = write_file(root / "instances.json", content)
    images_path = write_file(root / "image_data.json", VISUAL_GENOME_IMAGES)
    return Sample([path] * 4 + [images_path], _make_prep_reader("seqtr", path))


def write_davis_sample(root):
    paths = [
        write_file(root / "davis_text_annotations" / f"Davis17_annot{annotator}.txt", 'a 1 "it"\nb 1 "a cub"\n')
        for annotator in (1, 2)
    ]
    for split, video in [("train", "a"), ("val", "b")]:
        write_image(root / "JPEGImages" / "480p" / video / "00000.jpg")
        paths.append(_write_mask(root / "Annotations" / "480p" / video / "00000.png"))
        paths.append(write_file(root / "ImageSets" / "2017" / f"{split}.txt", f"{video}\n"))
    return Sample(paths, _make_prep_reader("davis", root))


def write_results_sample(root):
    """Write a dataset, and a results file for `refseg score` and `refseg-prep boxes --from`."""
    write_image(root / "a.png")
    prep_cli.main(["coco", str(write_coco(root / "a.json", [{}, {"category_id": 2}])), str(root / "data")])
    results = [
        {"id": f"a.png:{index}", "bbox": [2, 2, 8, 8], "score": 0.5, "outline": [SQUARE], "segmentation": segmentation}
        for index, segmentation in enumerate([[SQUARE], masks.encode(MASK_WITH_HOLE)])
    ]
    path = write_file(root / "results.json", results)

    def read(output_directory, rng):
        if protocol := rng.choice(["native", "polyformer", None]):
            options = [f"--out={output_directory}", f"--protocol={protocol}"]
            cli.main(["score", f"{root / 'data'}:train", str(path), *options])
        else:
            prep_cli.main(["boxes", str(shutil.copytree(root / "data", output_directory)), f"--from={path}"])

    return Sample([path], read)


def write_checkpoints_sample(root):
    """Write checkpoints in the official PolyFormer and GLIP formats."""
    from helpers import glip_files, polyformer_files

    from refseg_jax.models.glip import convert as glip_convert
    from refseg_jax.models.polyformer import convert as polyformer_convert
    from refseg_jax.runtime.process import enable_compilation_cache

    enable_compilation_cache()  # it also caches the parameter shapes
    polyformer_path = polyformer_files.write_official_checkpoint("mini", root / "a.pt")
    glip_path = glip_files.write_official_checkpoint("mini", root / "b.pt")
    original_polyformer_bytes = polyformer_path.read_bytes()

    def read(output_directory, rng):
        if polyformer_path.read_bytes() == original_polyformer_bytes:
            glip_convert.read_official_checkpoint(glip_path, **glip_files.HEAD_COUNTS["mini"])
        else:
            polyformer_convert.read_official_checkpoint(polyformer_path)

    return Sample([polyformer_path, glip_path, polyformer_path, polyformer_path], read)


def write_directories_sample(root):
    """Write a dataset directory and two model directories in this package's formats."""
    from refseg_jax.models.bundle import read_model, save_model

    model_names = ("model", "run")  # a PCAN and a PolyFormer
    shutil.copytree(FORMAT_1 / "dataset", root / "dataset")
    for name in model_names:
        save_model(read_model(FORMAT_1 / name), root / name)

    def read(output_directory, rng):
        for name in model_names:
            read_model(root / name)
        for split in ("train", "val"):
            dataset = refseg_jax.open_dataset(root / "dataset", split)
            list(dataset)
            list(dataset.get_corpus())
            list(map(dataset.get_summary, range(len(dataset))))

    return Sample(sorted(filter(Path.is_file, root.rglob("*"))), read)
