"""Small synthetic sources in the layout of the refer toolkit."""

import json
import pickle

from helpers.label_files import write_image
from refseg_jax.data_prep import cli

IMAGE_DIRECTORY = "images/mscoco/images/train2014"
WIDTH, HEIGHT = 48, 32
SQUARE = [[4, 4, 20, 4, 20, 20, 4, 20]]
_OBJECTS = [  # segmentation, bbox, expression
    (SQUARE, [4, 4, 16, 16], "the left cup"),
    ([[26, 6, 44, 8, 30, 28]], [26, 6, 18, 22], "the right dog"),
    ([[0, 24, 8, 24, 8, 30]], [0, 24, 8, 6], None),
]


def write_refer(root, splits=None, name="refcoco", edit=None):
    """Write the dataset `name` under `root`, and return `root`.

    `splits` lists the image ids of each split. Image i has three objects, two of which have 1 + i % 3 sentences.
    `edit(instances, refs)` may modify the annotations before they are written.
    """
    instances = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "thing"}]}
    refs = []
    for split, image_ids in (splits or {"train": range(1, 7), "val": [7, 8]}).items():
        for image_id in image_ids:
            path = write_image(root / IMAGE_DIRECTORY / f"{image_id}.jpg", seed=image_id, size=(WIDTH, HEIGHT))
            instances["images"].append({"id": image_id, "file_name": path.name, "height": HEIGHT, "width": WIDTH})
            for index, (segmentation, bbox, text) in enumerate(_OBJECTS):
                annotation_id = 10 * image_id + index
                fields = {"category_id": 1, "bbox": list(bbox), "segmentation": [list(ring) for ring in segmentation]}
                instances["annotations"].append({"id": annotation_id, "image_id": image_id, **fields})
                if text:
                    sentences = [
                        {"sent_id": 10 * annotation_id + number, "sent": text, "raw": "RAW"}
                        for number in range(1 + image_id % 3)
                    ]
                    refs.append({"ann_id": annotation_id, "image_id": image_id, "split": split, "sentences": sentences})
    if edit:
        edit(instances, refs)
    (root / name).mkdir(parents=True)
    (root / name / "instances.json").write_text(json.dumps(instances))
    (root / name / "refs(unc).p").write_bytes(pickle.dumps(refs, protocol=0))
    return root


def prepare_refer(source, out, *options):
    """Run `refseg-prep refer SOURCE OUT OPTIONS...` in process, and return `out`."""
    cli.main(["refer", str(source), str(out), *options])
    return out


def make_dataset(directory, **options):
    """Prepare a dataset in `directory` from a source next to it, and return `directory`. See `write_refer`."""
    source = write_refer(directory.with_name(f"{directory.name}_source"), **options)
    return prepare_refer(source, directory)
