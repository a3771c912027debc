"""Segment scikit-image's public-domain and CC0 sample images with the default model.

python examples/demo.py [OUTPUT_DIRECTORY]
"""

import sys
from pathlib import Path

import skimage.data
from PIL import Image

import refseg_jax

EXPRESSIONS = {
    "astronaut": ["the woman in the orange suit", "the helmet"],
    "coffee": ["the spoon", "the cup of coffee"],
    "rocket": ["the rocket in the middle", "the tower on the left"],
    "chelsea": ["the eye on the right", "the cat"],
}
TILE_HEIGHT = 320  # in pixels
GAP = 4  # between tiles, in pixels


def make_overview(overlays: list[Image.Image]) -> Image.Image:
    """Return `overlays` in two rows, with one column for each sample image."""
    rows = [overlays[0::2], overlays[1::2]]
    width = max(sum(overlay.width + GAP for overlay in row) for row in rows) - GAP
    overview = Image.new("RGB", (width, 2 * TILE_HEIGHT + GAP), "white")
    for row_index, row in enumerate(rows):
        left = 0
        for overlay in row:
            overview.paste(overlay, (left, row_index * (TILE_HEIGHT + GAP)))
            left += overlay.width + GAP
    return overview


def run_demo(output_directory: Path) -> None:
    """Save an overlay for each expression in `output_directory`, and all of them together as `overview.jpg`."""
    model = refseg_jax.load()
    overlays = []
    for name, expressions in EXPRESSIONS.items():
        image = getattr(skimage.data, name)()  # uint8 [height, width, 3]
        for result in model.predict(image, expressions):
            path = result.save(output_directory / f"{name}_{result.expression.replace(' ', '_')}.jpg")
            print(f"{result.expression}: score {result.score:.2f} -> {path}")
            long_side = round(TILE_HEIGHT * max(result.image.size) / result.image.height)
            overlays.append(result.draw(long_side))
    make_overview(overlays).save(output_directory / "overview.jpg", quality=88)
    print(f"Open {output_directory / 'overview.jpg'} to see them all.")


if __name__ == "__main__":
    run_demo(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/demo"))
