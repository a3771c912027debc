"""Writing and running the graphs of one small network, and rejecting changed files."""

import importlib.util
import json
import shutil
import zlib
from typing import ClassVar

import flax.linen as nn
import jax
import numpy as np
import pytest

from refseg_jax.errors import UserError
from refseg_jax.export.recording import RecordingNetwork
from refseg_jax.export.writer import write_network
from refseg_jax.models.networks.exported import open_exported_network
from refseg_jax.models.networks.flax_network import FlaxNetwork

NEEDS_ONNX = pytest.mark.skipif(not importlib.util.find_spec("jax2onnx"), reason="needs the `onnx` extra")
WIDTH = 64
KERNEL = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype(np.float32) / 8
ROW = np.linspace(-1, 1, WIDTH, dtype=np.float32)[None]


class PowerIteration(nn.Module):
    float32_modules: ClassVar = ()

    def setup(self):
        self.kernel = self.param("kernel", nn.initializers.zeros, KERNEL.shape)
        self.unused = self.param("unused", nn.initializers.zeros, (1,))

    def multiply(self, rows, scale=1):
        return scale * rows @ self.kernel

    def iterate(self, inputs):
        def run_step(state):
            return state[0] + 1, state[1] @ self.kernel

        state = jax.lax.while_loop(lambda state: state[0] < inputs["count"], run_step, (0, inputs["rows"]))
        return {"count": state[0], "rows": state[1]}


def write_small_network(directory, graph_format):
    network = RecordingNetwork(FlaxNetwork(PowerIteration(), {"kernel": KERNEL, "unused": np.zeros(1)}, "float32"))
    for rows in (ROW, -ROW, np.tile(ROW, (2, 1))):
        network.apply("multiply", rows, scale=2)
    network.apply("iterate", {"count": np.int32(1), "rows": ROW})
    write_network(network, None, directory, graph_format)
    return directory


@pytest.fixture(scope="module", params=["stablehlo", pytest.param("onnx", marks=[NEEDS_ONNX, pytest.mark.slow])])
def original_directory(request, tmp_path_factory):
    return write_small_network(tmp_path_factory.mktemp(request.param) / "network", request.param)


@pytest.fixture
def directory(original_directory, tmp_path):
    return shutil.copytree(original_directory, tmp_path / "network")


def test_graphs_compute_the_methods_on_new_inputs(directory):
    network, rows = open_exported_network(directory), np.concatenate([ROW, ROW**2])
    np.testing.assert_allclose(network.apply("multiply", rows, scale=2), 2 * rows @ KERNEL, atol=1e-5)
    for count in (0, 3):
        outputs = network.apply("iterate", {"count": count, "rows": ROW})
        assert outputs["count"] == count
        np.testing.assert_allclose(outputs["rows"], ROW @ np.linalg.matrix_power(KERNEL, count), atol=1e-5)


def test_each_shape_has_one_graph_and_no_graph_contains_the_weights(directory):
    graphs = open_exported_network(directory).manifest.graphs
    assert [graph.filename.rpartition(".")[0] for graph in graphs] == ["multiply.0", "multiply.1", "iterate.0"]
    assert {graph.weights for graph in graphs} == {("kernel",)}
    assert [path.name for path in directory.iterdir() if KERNEL[0].tobytes() in path.read_bytes()] == [
        "model.safetensors"
    ]


def test_conversion_leaves_jax_unchanged(original_directory):
    assert jax.numpy.cumsum.__module__.startswith("jax.")


def test_files_contain_no_local_path(directory):
    assert [path.name for path in directory.iterdir() if __file__.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(("rows", "scale"), [(ROW, 3), (np.tile(ROW, (3, 1)), 2)])
def test_call_without_a_graph_is_rejected(directory, rows, scale):
    with pytest.raises(UserError, match="has no graph of multiply"):
        open_exported_network(directory).apply("multiply", rows, scale=scale)


@pytest.mark.parametrize("pattern", ["model.safetensors", "iterate.*"])
def test_corrupt_or_missing_file_is_rejected(directory, pattern):
    [path] = directory.glob(pattern)
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match=f"{path.name} is corrupt"):
        open_exported_network(directory)
    path.unlink()
    with pytest.raises(UserError, match=f"has no {path.name}"):
        open_exported_network(directory)


def test_manifest_cannot_name_a_file_outside_its_directory(directory):
    path = directory / "network.json"
    path.write_text(path.read_text().replace("multiply.0", "../multiply.0"))
    with pytest.raises(UserError, match="should match pattern"):
        open_exported_network(directory)


def test_stablehlo_graph_with_a_custom_call_is_rejected(tmp_path):
    directory = write_small_network(tmp_path / "network", "stablehlo")
    exported = jax.export.export(jax.jit(jax.numpy.linalg.cholesky), platforms=["cpu"])(KERNEL)  # calls LAPACK
    (directory / "multiply.0.stablehlo").write_bytes(exported.serialize())
    manifest = json.loads((directory / "network.json").read_text())
    manifest["checksums"]["multiply.0.stablehlo"] = zlib.crc32(exported.serialize())
    (directory / "network.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="custom call to 'lapack_"):
        open_exported_network(directory)


@NEEDS_ONNX
@pytest.mark.slow
def test_onnx_loop_does_not_carry_weights_and_replaced_weights_are_detected(tmp_path):
    import onnx

    directory = write_small_network(tmp_path / "network", "onnx")
    onnx.checker.check_model(directory / "iterate.0.onnx")
    [loop] = [node for node in onnx.load(directory / "iterate.0.onnx").graph.node if node.op_type == "Loop"]
    assert len(loop.output) == 2  # the count and the rows

    network = open_exported_network(directory)
    shutil.copy(directory / "model.safetensors", tmp_path / "copy")
    (tmp_path / "copy").replace(directory / "model.safetensors")
    with pytest.raises(UserError, match="load the model again"):
        network.apply("multiply", ROW, scale=2)


@NEEDS_ONNX
@pytest.mark.slow
def test_onnx_weights_that_are_overwritten_in_place_are_detected(tmp_path):
    network = open_exported_network(write_small_network(tmp_path / "network", "onnx"))
    network.apply("multiply", ROW, scale=2)
    path = tmp_path / "network" / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(KERNEL.tobytes(), (-KERNEL).tobytes()))
    with pytest.raises(UserError, match="was overwritten while it was in use"):
        network.apply("multiply", ROW, scale=2)
