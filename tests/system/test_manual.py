"""Checks the manual: its links, its generated reference, and its examples, which run on tiny fakes of their inputs."""

import argparse
import functools
import importlib.util
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import jax
import pytest
from helpers import fuzz_samples, glip_files, polyformer_files
from helpers.checkpoints import write_owlvit, write_sam2
from helpers.custom_code import restore_registries
from helpers.label_files import write_file, write_image
from helpers.refer_files import prepare_refer, write_refer
from helpers.tiny_models import POLYFORMER, make_untrained_model
from helpers.videos import make_quadrant_image, write_clip
from refseg_jax.data_prep import cli as prep_cli

import refseg_jax
from refseg_jax import cli, main
from refseg_jax.io.downloads import OWLVIT_BASE, SAM2_TINY
from refseg_jax.models.bundle import save_model
from refseg_jax.models.custom_code import get_loss_method
from refseg_jax.models.glip import convert as glip_convert
from refseg_jax.models.modules import trace_parameter_shapes
from refseg_jax.models.registry import build_module, build_processor
from refseg_jax.training import api
from refseg_jax.training.initialization import resolve_model

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES_WITH_EXAMPLES = [page for page in PAGES if re.search("^```(sh|python)$", page.read_text(), re.MULTILINE)]
# These need a bucket, a download, hours, finished runs or a model that finds objects, or never exit.
# Their arguments and configs are validated without a run.
PARSE_ONLY = re.compile(
    r"gs://|GLIPModel|data/warehouse|refseg (serve|ablate|train|compare)|jax\.main(?!.*(--mode=eval|=finetune))"
)


class ArgumentsParsedError(Exception):
    """Stops a benchmark script after it has parsed its arguments."""


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_links(page):
    """Return the target file and the anchor of each relative link of `page`."""
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", CODE_BLOCK.sub("", page.read_text()))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_resolve(page):
    for target, anchor in list_links(page):
        assert target.exists()
        assert not anchor or anchor in list_anchors(target), f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_repository_paths_exist(page):
    paths = re.findall(r"`((?:refseg_jax|data_prep|tests|benchmarks|docs|launch)/[\w./-]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in list_links(ROOT / "README.md")}


@pytest.fixture(scope="module")
def generator():
    return argparse.Namespace(**runpy.run_path(str(ROOT / "docs" / "generate_reference.py")))


def test_generated_reference_is_current(generator):
    for path, expected in generator.render_pages().items():
        assert path.read_text(encoding="utf-8") == expected, "run `python docs/generate_reference.py`"


def test_every_config_key_has_a_description(generator):
    keys = [
        key
        for config_type, (_, prefix) in generator.CONFIG_SECTIONS.items()
        for key in generator.list_config_keys(config_type, prefix)
    ]
    assert "train.steps" in {key.name for key in keys}
    assert [key.name for key in keys if not key.description] == []


def write_fake_models(root):
    """Write tiny models under the names that the examples use. A local path takes precedence over a download."""
    model = make_untrained_model(POLYFORMER)
    for name in ("MODEL", "runs/a", "runs/quickstart", "cascade-base"):
        save_model(model, root / name)
    write_sam2(root / SAM2_TINY)
    write_owlvit(root / OWLVIT_BASE)
    polyformer_files.write_official_checkpoint("mini", root / "polyformer_b_refcoco.pt")
    write_file(root / "bert-base-uncased/tokenizer.json", model.tokenizer.to_str())
    write_file(root / "glip/bert-base-uncased/tokenizer.json", glip_files.make_caption_tokenizer().to_str())
    glip_files.write_official_checkpoint("mini", root / "glip" / glip_convert.FILE)


def write_fake_datasets(root):
    splits = {"train": [3], "val": [6], "testA": [9], "testB": [12]}
    for name, partition in [("refcoco", "unc"), ("refcoco+", "unc"), ("refcocog", "umd"), ("refclef", "berkeley")]:
        directory = write_refer(root / "refer", splits, name) / name
        (directory / "refs(unc).p").rename(directory / f"refs({partition}).p")
    shutil.copytree(root / "refer/images/mscoco/images/train2014", root / "refer/images/saiapr_tc-12")
    prepare_refer(root / "refer", root / "data/refcoco")
    write_file(root / "detections.json", [{"id": "refcoco:300", "bbox": [1, 1, 5, 5], "score": 0.5}])
    write_file(root / "predictions.json", [{"id": "refcoco:600", "bbox": [1, 1, 5, 5]}])

    fuzz_samples.write_visual_genome_sample(root / "visual-genome")
    fuzz_samples.write_flickr30k_sample(root / "flickr30k-entities")
    fuzz_samples.write_seqtr_sample(root / "seqtr/annotations/mixed")
    fuzz_samples.write_davis_sample(root / "ref-davis")
    fuzz_samples.write_labelme_sample(root / "labels")
    prep_cli.main(["labelme", str(root / "labels"), str(root / "data/mine")])


@pytest.fixture(scope="module")
def example_inputs(tmp_path_factory):
    """A directory with a tiny fake of each file that an example reads."""
    root = tmp_path_factory.mktemp("manual")
    write_fake_models(root)
    write_fake_datasets(root)
    for name in ("photo.jpg", "image.jpg", "other.jpg", "photos/a.jpg", "images/a.jpg", "frames/1.jpg"):
        write_image(root / name, size=(320, 440))
    write_clip(root / "clip.mp4", [make_quadrant_image()] * 2)
    return root


def check_launcher(script, arguments):
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    options, trainer_arguments = arguments[:separator_index], arguments[separator_index:]
    subprocess.run([ROOT / script, *options, "--dry-run", *trainer_arguments], check=True, capture_output=True)
    if trainer_arguments:
        check_trainer_arguments(trainer_arguments[1:])


@pytest.fixture(autouse=True)
def forbid_bucket_access(monkeypatch):
    """The examples name buckets on the real service, which no test may contact."""
    monkeypatch.setattr("refseg_jax.io.files.import_gcs", lambda: pytest.fail("an example accessed a bucket"))


def check_trainer_arguments(arguments):
    with mock.patch.object(main, "_run_mode") as run_mode:
        main.main([argument for argument in arguments if argument != "--distributed"])
    run_mode.assert_called_once()
    return run_mode.call_args.args[1]


@pytest.fixture(autouse=True)
def skip_python_training(monkeypatch):
    """Make `refseg_jax.train` validate its arguments and its config, and return the fake model."""
    monkeypatch.setattr(api, "fine_tune", mock.create_autospec(api.fine_tune))
    monkeypatch.setattr(api, "run_training", mock.create_autospec(api.run_training))
    monkeypatch.setattr(api, "load", lambda _: refseg_jax.load("MODEL"))


def check_config_file(source):
    """Load the config file with the text `source`. If it has custom code, trace its model and loss on one batch."""
    with restore_registries():
        config = check_trainer_arguments([f"--config={write_file(Path('mine.py'), source)}"])
        if "register_model" in source:
            dataset = refseg_jax.open_dataset(config.data.train)
            model = resolve_model(config, [dataset])
            module = build_module(model.config)
            batch = refseg_jax.FlaxModel(module, None, build_processor(model.config), model.tokenizer).make_batch(
                dataset, 2
            )
            compute_losses = functools.partial(module.apply, method=get_loss_method(config.train.loss))
            assert jax.eval_shape(compute_losses, {"params": trace_parameter_shapes(module)}, batch)["loss"].shape == ()


def check_script_arguments(script, arguments):
    """Run `script` until its own parser has accepted all of `arguments`."""
    parse_known_args = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(parser, *args, **kwargs):
        assert parse_known_args(parser, *args, **kwargs)[1] == []
        raise ArgumentsParsedError

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", parse_and_stop),
        mock.patch.object(sys, "argv", [script, *arguments]),
        mock.patch.object(sys, "path", [str((ROOT / script).parent), *sys.path]),
        pytest.raises(ArgumentsParsedError),
    ):
        runpy.run_path(str(ROOT / script), run_name="__main__")


def check_pip_extras(arguments):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.fullmatch(r"\.\[(.+)\]", arguments[-1])[1].split(",")
    assert set(extras) <= project["optional-dependencies"].keys()


def run_prep_command(arguments):
    if arguments[0] not in ("show", "masks"):  # the output may exist from the fixture or from an earlier example
        shutil.rmtree(Path(arguments[1], "boxes") if arguments[0] == "boxes" else arguments[2], ignore_errors=True)
    prep_cli.main(arguments)


def check_command(words):
    """Run the command `words`, or validate its arguments if it cannot run in a test."""
    is_parse_only = PARSE_ONLY.search(" ".join(words))
    match [words[0].removeprefix(".venv/bin/"), *words[1:]]:
        case ["make", *targets]:
            subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)
        case ["pip", "install", *arguments]:
            check_pip_extras(arguments)
        case ["python", "-m", "refseg_jax.main", *arguments] if is_parse_only:
            check_trainer_arguments(arguments)
        case ["python", "-m", "refseg_jax.main", *arguments]:
            step_override = [] if "--mode=eval" in arguments else ["--config.train.steps=1"]
            main.main([*arguments, *step_override, "--config.data.workers=0"])
        case ["python", script, *arguments]:
            check_script_arguments(script, arguments)
        case ["refseg" | "refseg-prep" as command, *arguments] if is_parse_only:
            (cli if command == "refseg" else prep_cli).build_parser().parse_args(arguments)
        case ["refseg", *arguments]:
            cli.main(arguments)
        case ["refseg-prep", *arguments]:
            run_prep_command(arguments)
        case [script, *arguments] if script.startswith("launch/"):
            check_launcher(script, arguments)
        case _:
            pytest.fail(f"no check is defined for {shlex.join(words)}")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:words that are not in the model's vocabulary")
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=get_page_id)
def test_examples_run(page, example_inputs, tmp_path, monkeypatch):
    if "--format onnx" in page.read_text() and not importlib.util.find_spec("jax2onnx"):
        pytest.skip("needs the `onnx` extra")
    monkeypatch.chdir(shutil.copytree(example_inputs, tmp_path / "inputs"))
    # A GLIP checkpoint does not store its head counts, and those of the mini checkpoint are not the defaults.
    read_mini_glip = functools.partial(glip_convert.read_official_checkpoint, **glip_files.HEAD_COUNTS["mini"])
    monkeypatch.setattr(glip_convert, "read_official_checkpoint", read_mini_glip)
    namespace = {"refseg_jax": refseg_jax}
    for language, block in CODE_BLOCK.findall(page.read_text()):
        if language == "sh":
            for line in block.replace("\\\n", " ").splitlines():
                if words := shlex.split(line, comments=True):
                    check_command(words)
        elif block.startswith("# mine.py"):
            check_config_file(block)
        elif language == "python" and ("supervision" not in block or importlib.util.find_spec("supervision")):
            exec(compile(block, page.name, "exec"), namespace)
