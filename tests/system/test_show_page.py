"""The page of `refseg-prep show`, in a browser."""

import pytest
from helpers.browser import open_page
from helpers.label_files import prepare_examples, write_coco, write_image
from refseg_jax.data_prep import cli


@pytest.mark.slow
def test_page_shows_images_statistics_and_escaped_expressions(tmp_path):
    text = "<b>cup</b> & <script>document.title = 1</script>"
    annotations = [{"expressions": [text]}, {"category_id": 2, "segmentation": [], "bbox": [20, 2, 9, 9]}]
    names = [write_image(tmp_path / f"{number}.png").name for number in range(3)]
    prepare_examples("coco", write_coco(tmp_path / "c.json", annotations, names), tmp_path / "out")
    (tmp_path / "out" / "summary.txt").unlink()  # as in datasets of the first release
    cli.main(["show", str(tmp_path / "out"), "--count", "4"])
    with open_page((tmp_path / "out" / "show.html").as_uri()) as page:
        captions = [caption.splitlines()[0] for caption in page.locator("figcaption").all_inner_texts()]
        assert (page.title(), captions) == ("out", [text, "plate"] * 3)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.locator("tr", has_text="Box-only").locator("td").all_inner_texts() == ["2", "1"]
