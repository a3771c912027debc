"""Small synthetic images and annotation files, as labeling tools write them."""

import json

import numpy as np
from PIL import Image
from refseg_jax.data_prep import cli

import refseg_jax
from refseg_jax.data.storage.stored_dataset import list_split_files

WIDTH, HEIGHT = 40, 20
SQUARE = [2, 2, 10, 2, 10, 10, 2, 10]  # a COCO polygon that covers 64 pixels


def write_image(path, seed=None, size=(WIDTH, HEIGHT), **options):
    """Write a noise image to `path`, and return `path`. Without `seed`, the noise depends on the file name."""
    rng = np.random.default_rng(list(path.name.encode()) if seed is None else seed)
    width, height = size
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(path, **options)
    return path


def write_file(path, content):
    """Write `content` to `path`, as JSON unless it is a string or bytes, and return `path`."""
    if not isinstance(content, str | bytes):
        content = json.dumps(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_coco(path, annotations=({},), names=("a.png",), **image):
    """Write a COCO file in which each image of `names` has all `annotations`, and return `path`.

    Each of `annotations` overrides the fields of a `SQUARE` in the category "cup". `image` overrides image fields.
    """
    categories = [{"id": 1, "name": "cup"}, {"id": 2, "name": "plate"}]
    content = {"images": [], "annotations": [], "categories": categories}
    for image_id, name in enumerate(names):
        content["images"].append({"id": image_id, "file_name": name, "width": WIDTH, "height": HEIGHT} | image)
        for index, overrides in enumerate(annotations):
            defaults = {"id": 100 * image_id + index, "image_id": image_id, "category_id": 1, "segmentation": [SQUARE]}
            content["annotations"].append(defaults | overrides)
    return write_file(path, content)


def prepare_examples(kind, source, out, *options):
    """Run `refseg-prep KIND SOURCE OUT OPTIONS...` in process, and return the examples by split."""
    cli.main([kind, str(source), str(out), *map(str, options)])
    return {split: list(refseg_jax.open_dataset(out, split)) for split in list_split_files(out)}


def get_mask_areas(examples):
    """Return the mask area of each of `examples` by expression. It is None for a box-only example."""
    return {example.expression: None if example.mask is None else int(example.mask.sum()) for example in examples}
