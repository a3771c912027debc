"""Runs the HTTP server in a thread on the loopback interface, with a model whose timing a test controls."""

import concurrent.futures
import contextlib
import http.client
import json
import threading
import time

import httpx
import numpy as np
from helpers.fake_segmenter import FakeSegmenter, make_box_prediction
from PIL import Image

from refseg_jax.inference.predictor import Predictor
from refseg_jax.io.images import encode_png
from refseg_jax.serving.limits import Limits
from refseg_jax.serving.request_queue import RequestQueue
from refseg_jax.serving.server import Server, format_url, open_listener

TIMEOUT_SECONDS = 60
FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=boundary"}


def make_png(width=40, height=30):
    return encode_png(Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)))


PNG = make_png()


def encode_form(content=PNG, expressions=("cup",)):
    """Return a multipart body for `FORM_HEADERS`."""
    form = {"files": {"image": ("a.png", content)}, "data": {"expression": list(expressions)}}
    return httpx.Request("POST", "/", headers=FORM_HEADERS, **form).read()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def read_response(connection):
    """Return the status code and the JSON content of the next response on `connection`."""
    response = connection.getresponse()
    return response.status, json.loads(response.read())


class BatchSegmenter(FakeSegmenter):
    """Treats a whole stream as one batch. A box is [0, 0, the image's width, the expression's length].

    The expression "block" waits until `release` is set, and "fail" makes its batch raise an exception.
    """

    def __init__(self):
        super().__init__(self.predict_box, max_words=8)
        self.batches = []
        self.is_blocked, self.release = threading.Event(), threading.Event()

    def predict_box(self, image, expression):
        if expression == "block":
            self.is_blocked.set()
            assert self.release.wait(TIMEOUT_SECONDS)
        if expression == "fail":
            raise RuntimeError("cannot open /private/weights")
        return make_box_prediction([0, 0, image.width, len(expression)], image)

    def segment(self, requests, options):
        batch = list(requests)
        self.batches.append([expression for request in batch for expression in request.expressions])
        responses = list(super().segment(batch, options))
        self.requests.clear()
        return iter(responses)


class ServerThread(contextlib.ExitStack):
    """Serves `segmenter` until the context exits. `limits` are fields of `Limits`."""

    def __init__(self, segmenter=None, token=None, **limits):
        super().__init__()
        self.segmenter = segmenter or BatchSegmenter()
        self.queue = RequestQueue(Predictor(self.segmenter), Limits(**limits))
        self.server = Server(self.queue, "fake", token)
        self.is_ready = threading.Event()
        listener = self.enter_context(open_listener("127.0.0.1", 0))
        self.url, self.port = format_url(listener), listener.getsockname()[1]
        executor = self.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        self.stopped = executor.submit(self.server.serve_until_stopped, listener, self.is_ready.set)
        self.callback(self.stop)
        self.callback(self.segmenter.release.set)
        client = httpx.Client(base_url=self.url, timeout=TIMEOUT_SECONDS, trust_env=False, verify=False)
        self.client = self.enter_context(client)

    def stop(self):
        self.server.should_exit = True

    def post(self, content=PNG, expressions=("cup",), path="/v1/segment", headers=()):
        return self.client.post(path, content=encode_form(content, expressions), headers=FORM_HEADERS | dict(headers))

    def start_request(self, body, length=None, path="/v1/segment"):
        """Send `body` on a new connection and return the connection. `length` is the declared size."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        self.callback(connection.close)
        connection.request("POST", path, body, FORM_HEADERS | {"Content-Length": str(length or len(body))})
        return connection

    def block_model(self):
        """Occupy the model until `segmenter.release` is set, and return the connection of that request."""
        connection = self.start_request(encode_form(expressions=["block"]))
        assert self.segmenter.is_blocked.wait(TIMEOUT_SECONDS)
        return connection

    def enqueue_requests(self, bodies, path="/v1/segment"):
        """Send `bodies` while the model is blocked, wait until all are queued, and return their connections."""
        expected_count = len(self.queue.batcher._queued_jobs) + len(bodies)
        connections = [self.start_request(body, path=path) for body in bodies]
        wait_until(lambda: len(self.queue.batcher._queued_jobs) == expected_count)
        return connections
