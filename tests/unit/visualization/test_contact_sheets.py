"""The layout of a contact sheet."""

from PIL import Image

from refseg_jax.visualization.contact_sheets import CAPTION_HEIGHT, COLUMN_COUNT, COLUMN_GAP, draw_contact_sheet


def test_images_wrap_to_the_next_row():
    tile_size = 32
    images = [Image.new("RGB", (tile_size, 16), (index, 0, 0)) for index in range(COLUMN_COUNT + 1)]
    sheet = draw_contact_sheet(images, ["caption"] * len(images), tile_size)
    column_width, row_height = tile_size + COLUMN_GAP, tile_size + CAPTION_HEIGHT
    assert sheet.size == (COLUMN_COUNT * column_width, 2 * row_height)
    assert sheet.getpixel((column_width, CAPTION_HEIGHT)) == (1, 0, 0)
    assert sheet.getpixel((0, row_height + CAPTION_HEIGHT)) == (COLUMN_COUNT, 0, 0)
