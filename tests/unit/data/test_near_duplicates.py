"""Near-duplicate images in the automatic split, in held-out splits and in a model's record of its training images."""

import io
import itertools
import json

import numpy as np
import pytest
from helpers.goldens import SHARED
from helpers.label_files import prepare_examples, write_file
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from refseg_jax import open_dataset
from refseg_jax.data import leakage
from refseg_jax.data.near_duplicates import Similarity, group_near_duplicates
from refseg_jax.data.thumbnails import make_thumbnail

SIZE = 128
TRANSFORMS = {
    "reencoded": lambda image: Image.open(io.BytesIO(encode_jpeg(image, quality=40))),
    "resized": lambda image: image.resize((96, 80)),
    "flipped": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "rotated": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "darkened": lambda image: ImageEnhance.Brightness(image).enhance(0.8),
    "grayscale": lambda image: image.convert("L"),
    "panned": lambda image: image.resize((SIZE, SIZE), box=(image.width * 0.03, 0, image.width, image.height)),
}


def encode_jpeg(image, quality=90):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def make_texture(seed, width=SIZE):
    pixels = np.random.default_rng(seed).integers(40, 216, (8, width // 16, 3), np.uint8)
    return Image.fromarray(pixels).resize((width, SIZE), Image.Resampling.BICUBIC)


def draw_square(background, x, y, size, color="red"):
    image = background.copy()
    ImageDraw.Draw(image).rectangle((x, y, x + size, y + size), color)
    return image


def compute_groups(images):
    thumbnails = np.stack([make_thumbnail(encode_jpeg(image), "") for image in images])
    return group_near_duplicates(thumbnails, Similarity.FRAME, np.arange(len(images))).tolist()


def prepare_images(directory, images, *options):
    """Prepare `images`, by relative path without a suffix, as `directory`/out, and return the stems by split."""
    write_file(directory / "in" / "classes.txt", "cup")
    for name, image in images.items():
        write_file(directory / "in" / f"{name}.jpg", encode_jpeg(image))
        write_file(directory / "in" / f"{name}.txt", "0 .5 .5 .25 .5")
    splits = prepare_examples("yolo", directory / "in", directory / "out", *options)
    return {split: {item.id.partition(".")[0] for item in examples} for split, examples in splits.items()}


def get_trainable_mask(directory):
    return leakage.find_trainable_records([open_dataset(directory / "out")], [])[0].tolist()


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_copy_is_grouped_with_its_original(name):
    images = [make_texture(seed) for seed in range(10)]
    assert compute_groups([*images, *map(TRANSFORMS[name], images)]) == [*range(10)] * 2


@pytest.mark.slow
@pytest.mark.shared
def test_real_images_are_grouped_only_with_their_copies():
    images = [Image.open(path).convert("RGB").reduce(2) for path in sorted(SHARED.glob("data/coco/images/**/*.jpg"))]
    copies = [transform(images[index]) for index, transform in enumerate(TRANSFORMS.values())]
    assert compute_groups(images + copies) == [*range(len(images)), *range(len(copies))]


@pytest.mark.parametrize("color", ["black", "white", (114, 114, 114)])
@pytest.mark.parametrize("size", [(150, 150), (640, 640), (500, 200)])
def test_letterboxed_copy_is_grouped_with_its_original(color, size):
    images = [make_texture(seed, 192) for seed in range(6)]
    assert compute_groups([*images, *(ImageOps.pad(image, size, color=color) for image in images)]) == [*range(6)] * 2


def test_centered_shapes_of_different_sizes_are_not_merged():
    images = [Image.new("RGB", (SIZE, SIZE), "white") for _ in range(3)]
    for image, radius in zip(images, (15, 30, 50), strict=True):
        ImageDraw.Draw(image).circle((SIZE / 2, SIZE / 2), radius, "red")
    assert compute_groups(images) == [0, 1, 2]


def test_simple_images_are_not_merged():
    white, positions = Image.new("RGB", (SIZE, SIZE), "white"), range(8, 105, 24)
    images = [draw_square(white, x, y, 15, color) for x in positions for y in positions for color in ("red", "blue")]
    images += [Image.new("L", (SIZE, SIZE), level) for level in range(100, 110)]
    images += [Image.linear_gradient("L").rotate(angle) for angle in (0, 90, 180, 270)]
    assert compute_groups(images) == list(range(len(images)))


def test_automatic_split_keeps_near_duplicates_together(tmp_path):
    images = {
        f"{seed}-{name}": transform(make_texture(seed)) for seed in range(6) for name, transform in TRANSFORMS.items()
    }
    splits = prepare_images(tmp_path, images, "--val-fraction", 0.5)
    train, val = ({name[0] for name in splits[split]} for split in ("train", "val"))
    assert (len(train), len(val), train & val) == (3, 3, set())


def test_renamed_roboflow_copies_share_a_split(tmp_path):
    images = {f"{index % 4}_jpg_rf_{index:032x}": make_texture(index) for index in range(16)}
    splits = prepare_images(tmp_path, images, "--val-fraction", 0.5)
    assert [len({name[0] for name in names}) for names in splits.values()] == [2, 2]


def test_adding_images_moves_few_to_another_split(tmp_path):
    first, second = (
        prepare_images(tmp_path / str(count), {str(seed): make_texture(seed) for seed in range(count)})["val"]
        for count in (40, 41)
    )
    assert len(first - second) <= 1


@pytest.mark.parametrize("object_size", [1, 24])
def test_images_of_a_fixed_camera_are_split_and_trained_on(tmp_path, capsys, object_size):
    positions = itertools.product(range(0, 101, 25), range(0, 100, 25))
    images = {f"{x}-{y}": draw_square(make_texture(0), x, y, object_size) for x, y in positions}
    assert [len(names) for names in prepare_images(tmp_path, images).values()] == [18, 2]
    assert ("fixed camera" in capsys.readouterr().out) == (object_size == 1)
    assert get_trainable_mask(tmp_path) == [True] * 18
    assert ("keeping near-duplicates" in capsys.readouterr().out) == (object_size == 1)
    trained_on = leakage.collect_image_hashes([open_dataset(tmp_path / "out")], [np.ones(18, bool)])
    assert leakage.count_trained_images(open_dataset(tmp_path / "out:val"), trained_on) == 0


def test_one_video_is_split_by_order_and_training_excludes_the_boundary(tmp_path, capsys):
    panorama = make_texture(0, 2 * SIZE)
    frames = {f"{index:02}": panorama.crop((2 * index, 0, 2 * index + SIZE, SIZE)) for index in range(30)}
    assert prepare_images(tmp_path, frames)["val"] == {"27", "28", "29"}
    assert "split by order" in capsys.readouterr().out
    is_trainable = get_trainable_mask(tmp_path)
    assert (all(is_trainable[:20]), is_trainable[-1]) == (True, False)


def test_training_excludes_a_held_out_clip_even_if_it_has_most_images(tmp_path):
    frames = [make_texture(0, 2 * SIZE).crop((index // 4, 0, index // 4 + SIZE, SIZE)) for index in range(12)]
    images = {f"train/a{index}": draw_square(frame, index, 0, 1) for index, frame in enumerate(frames)}
    images |= {f"train/b{seed}": make_texture(seed) for seed in range(1, 5)}
    prepare_images(tmp_path, images | {"val/a": frames[5]})
    assert get_trainable_mask(tmp_path) == [False] * 12 + [True] * 4


def test_copies_of_one_image_get_no_val_split(tmp_path, capsys):
    images = {name: transform(make_texture(0)) for name, transform in TRANSFORMS.items()}
    assert list(prepare_images(tmp_path, images)) == ["train"]
    assert "no val split" in capsys.readouterr().out


def test_training_excludes_copies_of_held_out_images(tmp_path, capsys):
    images = {f"train/{seed}": make_texture(seed) for seed in range(4)}
    images |= {"val/a": TRANSFORMS["flipped"](make_texture(1)), "val/b": make_texture(9)}
    prepare_images(tmp_path, images)
    assert "near-duplicate in another split: 1" in capsys.readouterr().out
    assert get_trainable_mask(tmp_path) == [True, False, True, True]
    trained_on = leakage.collect_image_hashes([open_dataset(tmp_path / "out")], [np.ones(4, bool)])
    assert leakage.count_trained_images(open_dataset(tmp_path / "out:val"), trained_on) == 1

    # A published dataset keeps its counts, and so does an older one, which has no thumbnails.
    manifest_path = tmp_path / "out" / "refseg.json"
    manifest = json.loads(manifest_path.read_text())
    for changes in ({"source_name": "refcoco"}, {"checksums": {}}):
        write_file(manifest_path, manifest | changes)
        assert get_trainable_mask(tmp_path) == [True] * 4
