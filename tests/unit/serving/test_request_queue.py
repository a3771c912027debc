"""Batching across clients, the bounds of the queue, and the isolation of requests from each other."""

import gc
import tracemalloc

import pytest

pytest.importorskip("fastapi", reason="needs pip install '.[serve]'")

from helpers.serving import PNG, TIMEOUT_SECONDS, ServerThread, encode_form, make_png, read_response, wait_until

from refseg_jax.errors import UserError
from refseg_jax.serving import batcher


def read_box(connection):
    status_code, content = read_response(connection)
    assert status_code == 200, content
    return content["results"][0]["box"]


def test_32_clients_and_the_page_share_a_batch_and_get_their_own_results():
    with ServerThread() as server:
        server.block_model()
        connections = server.enqueue_requests([encode_form(make_png(50 + n), ["x" * (n + 1)]) for n in range(32)])
        [page_connection] = server.enqueue_requests([encode_form()], "/demo/segment")
        server.segmenter.release.set()
        assert list(map(read_box, connections)) == [[0, 0, 50 + n, n + 1] for n in range(32)]
        assert "box 0, 0, 40, 3" in read_response(page_connection)[1]["summary"]
        assert len(server.segmenter.batches[-1]) == 33


def test_decoded_pixels_in_a_batch_are_bounded(monkeypatch):
    monkeypatch.setattr(batcher, "MAX_ACTIVE_PIXELS", 2 * 40 * 30)
    with ServerThread() as server:
        server.block_model()
        connections = server.enqueue_requests([encode_form()] * 3)
        connections += server.enqueue_requests([encode_form(make_png(100), ["large"])])
        server.segmenter.release.set()
        assert [read_box(connection)[2] for connection in connections] == [40, 40, 40, 100]
        assert server.segmenter.batches[-3:] == [["cup", "cup"], ["cup"], ["large"]]


def test_a_corrupt_image_and_a_model_failure_affect_only_their_own_requests(caplog):
    bodies = [encode_form(), encode_form(PNG[:1000]), encode_form(PNG, ["fail"]), encode_form(PNG, ["spoon"])]
    with ServerThread() as server:
        server.block_model()
        first, corrupt, failing, last = server.enqueue_requests(bodies)
        server.segmenter.release.set()
        assert [read_box(first), read_box(last)] == [[0, 0, 40, 3], [0, 0, 40, 5]]
        assert read_response(corrupt)[0] == 422
        status_code, content = read_response(failing)
    assert status_code == 500
    assert "/private" not in content["detail"]
    assert "/private/weights" in caplog.text


def test_a_segmenter_that_fails_before_reading_its_requests_gives_status_500():
    with ServerThread() as server:
        assert server.post().status_code == 200
        server.segmenter.segment = lambda requests, options: 1 / 0
        assert server.post().status_code == 500


def test_a_user_error_of_the_model_is_logged_and_gives_status_500(caplog):
    def raise_user_error(requests, options):
        raise UserError("/private/weights was overwritten")

    with ServerThread() as server:
        assert server.is_ready.wait(TIMEOUT_SECONDS)
        server.segmenter.segment = raise_user_error
        response = server.post()
    assert response.status_code == 500
    assert "/private" not in response.text
    assert "/private/weights" in caplog.text


def test_a_full_queue_answers_429_and_recovers():
    with ServerThread(max_queue=3) as server:
        connections = [server.block_model(), *server.enqueue_requests([encode_form()] * 2)]
        for path in ("/v1/segment", "/demo/segment", "/demo/preview"):
            response = server.post(path=path)
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert server.client.get("/health").status_code == 200
        server.segmenter.release.set()
        assert [read_response(connection)[0] for connection in connections] == [200] * 3
        assert server.post().status_code == 200


def test_uploads_in_progress_count_with_their_bytes_but_take_no_slot():
    content = PNG + bytes(600_000)
    with ServerThread(max_queue=1, max_upload_mb=1, max_queue_mb=1) as server:
        connection = server.start_request(encode_form(content)[:500_000], length=700_000)
        wait_until(lambda: server.queue.byte_count == 500_000)
        assert server.post(content).status_code == 429
        assert server.post().status_code == 200
        connection.close()
        wait_until(lambda: server.queue.byte_count == 0)
        assert server.post(content).status_code == 200


def test_a_stalled_upload_times_out():
    with ServerThread(upload_timeout=0.05) as server:
        status_code, content = read_response(server.start_request(encode_form()[:500], length=5000))
        assert (status_code, content) == (408, {"detail": "the body did not arrive within 0.05 seconds"})
        assert server.queue.byte_count == 0


def test_abandoned_requests_free_their_slots_and_skip_the_model(caplog):
    with ServerThread() as server:
        running = server.block_model()
        abandoned, remaining = server.enqueue_requests([encode_form(PNG, ["abandoned"]), encode_form()])
        running.close()
        abandoned.close()
        wait_until(lambda: server.queue.request_count == 1)
        server.segmenter.release.set()
        assert read_box(remaining) == [0, 0, 40, 3]
        assert server.segmenter.batches[-2:] == [["block"], ["cup"]]
    assert not caplog.text


def test_uploads_are_freed_without_the_garbage_collector(monkeypatch):
    """The commands collect rarely, so a reference cycle through an exception would retain many uploads."""
    monkeypatch.setattr(batcher.logger, "disabled", True)  # pytest keeps the tracebacks of log records
    padding = bytes(2**20)
    bodies = [
        encode_form(PNG + padding),
        encode_form(padding),
        encode_form(PNG[:1000] + padding),
        encode_form(PNG + padding, ["fail"]),
        encode_form(PNG + padding, [" "]),
        encode_form(PNG + padding, ["cup"] * 33),
        encode_form(PNG + padding)[:-10],
    ]
    with ServerThread() as server:

        def send_bodies():
            return [read_response(server.start_request(body))[0] for body in bodies]

        assert send_bodies() == [200, 422, 422, 500, 422, 422, 400]
        server.callback(gc.enable)
        server.callback(tracemalloc.stop)
        gc.disable()
        tracemalloc.start()
        for _ in range(5):
            send_bodies()
        assert tracemalloc.get_traced_memory()[0] < 4 * len(padding)  # a leak in one case would retain 5 uploads
