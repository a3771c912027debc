"""Preparation in worker processes."""

import pytest
from helpers.label_files import prepare_examples, write_coco, write_file, write_image
from PIL import Image
from refseg_jax.data_prep.writer import workers

pytestmark = pytest.mark.slow


def write_source(directory, image_count):
    names = [write_image(directory / f"{number}.png").name for number in range(image_count)]
    return write_coco(directory / "c.json", names=names)


def test_workers_write_same_dataset_and_report_errors(tmp_path, monkeypatch):
    source = write_source(tmp_path, 20)
    prepare_examples("coco", source, tmp_path / "serial")
    monkeypatch.setattr(workers, "SERIAL_SECONDS", 0)
    prepare_examples("coco", source, tmp_path / "parallel")
    for path in [*tmp_path.glob("serial/*.array_record*"), *tmp_path.glob("serial/tables/*")]:
        assert path.read_bytes() == (tmp_path / "parallel" / path.relative_to(tmp_path / "serial")).read_bytes()
    write_file(tmp_path / "15.png", "not an image")
    with pytest.raises(SystemExit, match=r"(?s)15\.png is not an image.*--skip-bad"):
        prepare_examples("coco", source, tmp_path / "failed")
    assert not (tmp_path / "failed").exists()


@pytest.mark.filterwarnings("ignore")  # for this process only
def test_workers_hide_pillow_warnings(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(workers, "SERIAL_SECONDS", 0)  # only the first image is read in this process
    write_image(tmp_path / "first.png")
    write_image(tmp_path / "bad_exif.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x05\0truncated")
    Image.new("1", (12_000, 9_000)).save(tmp_path / "108_megapixels.png")
    names = ["first.png", "bad_exif.jpg", "108_megapixels.png"]
    source = write_coco(tmp_path / "c.json", [{"segmentation": [], "bbox": [2, 2, 8, 8]}], names, width=None)
    splits = prepare_examples("coco", source, tmp_path / "out", "--val-fraction", 0)
    assert len(splits["train"]) == 3
    assert capfd.readouterr().err == ""
