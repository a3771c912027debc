"""The start and the shutdown of the server."""

import socket
import sys

import pytest

pytest.importorskip("fastapi", reason="needs pip install '.[serve]'")

from helpers.serving import TIMEOUT_SECONDS, BatchSegmenter, ServerThread, encode_form, read_response, wait_until

from refseg_jax import cli
from refseg_jax.errors import UserError
from refseg_jax.models.registered_models import DEFAULT_MODEL
from refseg_jax.serving import batcher
from refseg_jax.serving import server as server_module


def test_health_is_ready_only_after_the_warm_up(monkeypatch):
    monkeypatch.setattr(batcher, "WARM_UP_EXPRESSION", "block")
    segmenter = BatchSegmenter()
    segmenter.batch_size = 4
    with ServerThread(segmenter) as server:
        response = server.client.get("/health")
        assert (response.status_code, response.json()) == (503, {"status": "starting"})
        [early_request] = server.enqueue_requests([encode_form()])
        assert not server.is_ready.is_set()
        segmenter.release.set()
        assert server.is_ready.wait(TIMEOUT_SECONDS)
        assert server.client.get("/health").json() == {"status": "ready"}
        assert read_response(early_request)[0] == 200
        assert list(map(len, segmenter.batches)) == [1, 2, 4, 1]


def test_a_failed_warm_up_stops_the_server(monkeypatch):
    monkeypatch.setattr(batcher, "WARM_UP_EXPRESSION", "fail")
    with ServerThread() as server, pytest.raises(RuntimeError, match="cannot open"):
        server.stopped.result(TIMEOUT_SECONDS)
    assert not server.is_ready.is_set()


def test_shutdown_answers_the_queue_and_closes_stalled_connections(monkeypatch):
    monkeypatch.setattr(server_module, "SHUTDOWN_GRACE_SECONDS", 0.3)
    with ServerThread() as server:
        stalled_upload = server.start_request(encode_form()[:500], length=5000)
        connections = [server.block_model(), *server.enqueue_requests([encode_form()] * 3)]
        server.stop()
        wait_until(lambda: not server.server.servers[0].is_serving())
        with pytest.raises(TimeoutError):  # the queue outlasts the grace period
            server.stopped.result(0.6)
        server.segmenter.release.set()
        assert [read_response(connection)[0] for connection in connections] == [200] * 4
        server.stopped.result(TIMEOUT_SECONDS)
        with pytest.raises(ConnectionError):
            stalled_upload.getresponse()


def test_the_default_port_is_the_first_free_one(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        monkeypatch.setattr(server_module, "DEFAULT_PORTS", [occupied.getsockname()[1], 0])
        with server_module.open_listener("127.0.0.1", None) as listener:
            assert listener.getsockname() != occupied.getsockname()


def test_the_defaults_are_the_default_model_and_loopback():
    args = cli.build_parser().parse_args(["serve"])
    assert (args.model, args.host) == (DEFAULT_MODEL, "127.0.0.1")


def run_serve_command(*arguments):
    """Run the command in this process, without its process-wide settings."""
    args = cli.build_parser().parse_args(["serve", "./missing-model", *arguments])
    args.run(args)


def test_a_port_in_use_is_reported_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        port = occupied.getsockname()[1]
        with pytest.raises(UserError, match=f"cannot listen on 127.0.0.1:{port}"):
            run_serve_command(f"--port={port}")


def test_a_missing_library_is_reported_with_the_extra_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(UserError, match=r"needs uvicorn: run pip install -e '\.\[serve\]'"):
        run_serve_command()
