"""A small generated source in the layout of Ref-DAVIS17, and functions to score predictions on it."""

import itertools

import numpy as np
from PIL import Image
from refseg_jax.data_prep.cli import main as prepare_dataset

from refseg_jax import open_dataset
from refseg_jax.evaluation.metrics.davis import compute_video_metrics
from refseg_jax.structures import masks
from refseg_jax.structures.prediction import Prediction

HEIGHT, WIDTH, FRAME_COUNT = 90, 160, 4
ANNOTATORS = ("annot1", "annot1_full_video", "annot2", "annot2_full_video")
# With the quirks of the official files: misspelled video names, mixed line endings and extra whitespace.
EXPRESSION_LINES = (
    'clasic-car 2 "a café"\r\nclasic-car  1 "a car" \n\nmotor-bike 1 "it"\nbear 1 "a bear"\nbear 2 "a cub"'
)


def make_label_map(frame_index):
    """Return the ids of two moving objects, uint8 [HEIGHT, WIDTH]. Object 2 is absent from frame 2."""
    label_map = np.zeros((HEIGHT, WIDTH), np.uint8)
    label_map[10:50, 10 + 5 * frame_index : 60] = 1
    label_map[30 + frame_index :, 60:120] = 0 if frame_index == 2 else 2
    return label_map


def save_label_map(path, label_map):
    """Save `label_map` [height, width] as a palette PNG."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(label_map.astype(np.uint8))
    image.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    image.save(path)


def write_davis(source):
    """Write one training video and two validation videos under `source`, and return it. "motorbike" has one object."""
    root = source / "DAVIS"
    for video, frame_index in itertools.product(["classic-car", "motorbike", "bear"], range(FRAME_COUNT)):
        label_map = make_label_map(frame_index) % 2 if video == "motorbike" else make_label_map(frame_index)
        save_label_map(root / f"Annotations/480p/{video}/{frame_index:05d}.png", label_map)
        (root / "JPEGImages/480p" / video).mkdir(parents=True, exist_ok=True)
        Image.fromarray(label_map * 50 + len(video)).save(root / f"JPEGImages/480p/{video}/{frame_index:05d}.jpg")
    (root / "ImageSets/2017").mkdir(parents=True)
    (root / "ImageSets/2017/val.txt").write_text("classic-car\nmotorbike\n")
    (root / "ImageSets/2017/train.txt").write_text("bear\n")
    (source / "davis_text_annotations").mkdir()
    for annotator in ANNOTATORS:
        encoding = "latin-1" if "annot2" in annotator else "utf-8"
        (source / f"davis_text_annotations/Davis17_{annotator}.txt").write_bytes(EXPRESSION_LINES.encode(encoding))
    return source


def prepare_davis(source, dataset_directory):
    """Run `refseg-prep davis` on `source`, and return the validation split."""
    prepare_dataset(["davis", str(source), str(dataset_directory)])
    return open_dataset(dataset_directory, "val")


def parse_expression_id(expression_id):
    """Return the video, the frame index, the object id and the annotator in `expression_id`."""
    video, frame, object_id, annotator = expression_id.partition(":")[2].split("/")
    return video, int(frame), int(object_id), annotator


def make_mask_prediction(mask, score=0.5):
    """Return a prediction of `mask` [height, width] with an empty box."""
    return Prediction(np.zeros(4), masks.encode(mask), score)


def score_video_predictions(dataset, predict):
    """Return the video metrics of `predict(example)` on all of `dataset`."""
    examples = list(dataset)
    return compute_video_metrics(dataset, [example.id for example in examples], list(map(predict, examples)))
