"""Measure `refseg serve` on loopback against `predict_batch`: python benchmarks/serving.py MODEL

Rounds of the two alternate on the same distinct inputs, and every response is compared with Python's result. A second
phase samples the server's memory while other clients send oversized, corrupt and abandoned requests.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import http.client
import io
import itertools
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import skimage.data
import urllib3
from PIL import Image

import refseg_jax
from refseg_jax.runtime.process import set_up_process

SAMPLE_EXPRESSIONS = {"coffee": "the spoon", "astronaut": "the helmet", "chelsea": "the nose", "rocket": "the rocket"}
BOUNDARY = "refseg-benchmark-boundary"
HEADERS = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}"}
BOX_TOLERANCE = 0.01  # in pixels; a row's rounding depends on the size of its batch
MEMORY_SAMPLE_INTERVAL = 250  # in requests


def make_inputs(count: int, use_scenes: bool) -> list[tuple[bytes, str]]:
    """Return `count` distinct JPEG files with an expression each: generated scenes, or crops of sample images."""
    scenes = refseg_jax.open_dataset("scenes", "val")
    inputs = []
    for index, (name, expression) in zip(range(count), itertools.cycle(SAMPLE_EXPRESSIONS.items()), strict=False):
        pixels = scenes[index].image if use_scenes else getattr(skimage.data, name)()[:, index % 256 :]
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "JPEG", quality=95)
        inputs.append((buffer.getvalue(), scenes[index].expression if use_scenes else expression))
    return inputs


def encode_body(content: bytes, expression: str) -> bytes:
    """Return the multipart body of a request for the image file `content`."""
    return urllib3.encode_multipart_formdata({"image": ("a.jpg", content), "expression": expression}, BOUNDARY)[0]


@contextlib.contextmanager
def start_server(model: str) -> Iterator[tuple[int, psutil.Process]]:
    """Run `refseg serve` with its default limits, and yield its port and its process once it is ready."""
    command = [sys.executable, "-c", "from refseg_jax.cli import main; main()", "serve", model]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            match = server.stdout and re.search(r":(\d+)/", server.stdout.readline())
            if not match:
                sys.exit("the server did not start")
            yield int(match[1]), psutil.Process(server.pid)
        finally:
            server.terminate()


def post_bodies(port: int, bodies: list[bytes], client_count: int) -> list[bytes]:
    """Return the response to each of `bodies`. Each client has one connection, and one request in flight."""
    responses = [b""] * len(bodies)

    def run_client(first_index: int) -> None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            for index in range(first_index, len(bodies), client_count):
                connection.request("POST", "/v1/segment", bodies[index], HEADERS)
                responses[index] = connection.getresponse().read()

    with concurrent.futures.ThreadPoolExecutor(client_count) as executor:
        list(executor.map(run_client, range(client_count)))
    return responses


def send_invalid_requests(port: int, content: bytes, expression: str) -> list[int]:
    """Send an oversized, a corrupt and two abandoned requests, and return the status codes of the first two."""
    body = encode_body(content, expression)
    corrupt_body = encode_body(content[: len(content) // 2], expression)
    status_codes = []
    for sent_body, length, is_abandoned in [
        (body, 2**31, False),
        (corrupt_body, len(corrupt_body), False),
        (body, len(body), True),
        (body[:500], len(body), True),
    ]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/segment", sent_body, HEADERS | {"Content-Length": str(length)})
            if not is_abandoned:
                status_codes.append(connection.getresponse().status)
    return status_codes


def count_correct(responses: list[bytes], expected_results: list[dict[str, Any]]) -> int:
    """Return how many `responses` have the expression, the exact mask and the box of their expected result."""
    count = 0
    for response, expected in zip(responses, itertools.cycle(expected_results), strict=False):
        for actual in json.loads(response).get("results", []):
            box_error = max(abs(first - second) for first, second in zip(actual["box"], expected["box"], strict=True))
            count += box_error <= BOX_TOLERANCE and all(
                actual[k] == expected[k] for k in ("expression", "segmentation")
            )
    return count


def time_call(function: Callable[[], Any], server: psutil.Process) -> tuple[Any, tuple[float, float, float]]:
    """Return what `function` returns, and its wall time, this process's CPU time and the CPU time of `server`."""

    def read_clocks() -> tuple[float, float, float]:
        return time.perf_counter(), time.process_time(), sum(server.cpu_times()[:2])

    start = read_clocks()
    output = function()
    end = read_clocks()
    return output, (end[0] - start[0], end[1] - start[1], end[2] - start[2])


def compare_throughput(
    args: argparse.Namespace, inputs: list[tuple[bytes, str]], port: int, server: psutil.Process
) -> list[dict[str, Any]]:
    """Print the median times of Python and of the server, and return Python's results."""
    model = refseg_jax.load(args.model)
    bodies = [encode_body(*pair) for pair in inputs]
    model.predict_batch(inputs[: args.warm_up_requests], with_attention=False)
    post_bodies(port, bodies[: args.warm_up_requests], args.clients)
    times = collections.defaultdict(list)
    correct_count = 0
    for _ in range(args.rounds):
        results, python_times = time_call(lambda: model.predict_batch(inputs, with_attention=False), server)
        texts, json_times = time_call(lambda batch=results: [json.dumps(item.to_json()) for item in batch], server)  # type: ignore[misc]
        responses, server_times = time_call(lambda: post_bodies(port, bodies, args.clients), server)
        expected_results = list(map(json.loads, texts))
        correct_count += count_correct(responses, expected_results)
        times["predict_batch"].append(python_times[:2])
        times["predict_batch and JSON"].append((python_times[0] + json_times[0], python_times[1] + json_times[1]))
        times["server"].append((server_times[0], server_times[2]))
        times["server and clients"].append((server_times[0], server_times[1] + server_times[2]))
    print(f"{correct_count} of {args.rounds * len(inputs)} responses equal Python's, with {args.clients} clients")
    medians = {name: list(map(statistics.median, zip(*rows, strict=True))) for name, rows in times.items()}
    for name, (wall_seconds, cpu_seconds) in medians.items():
        print(f"{name:24} {len(inputs) / wall_seconds:8.2f} per second {1000 * cpu_seconds / len(inputs):8.2f} CPU ms")
    for name in ("predict_batch", "predict_batch and JSON"):
        wall_ratio, cpu_ratio = (first / second for first, second in zip(medians[name], medians["server"], strict=True))
        print(f"server / {name}: {wall_ratio:.0%} by wall time, {cpu_ratio:.0%} by CPU time")
    return expected_results


def measure_memory(
    args: argparse.Namespace,
    inputs: list[tuple[bytes, str]],
    expected_results: list[dict[str, Any]],
    port: int,
    server: psutil.Process,
) -> None:
    """Print the server's resident memory after every `MEMORY_SAMPLE_INTERVAL` valid requests."""
    bodies = list(itertools.islice(itertools.cycle(encode_body(*pair) for pair in inputs), MEMORY_SAMPLE_INTERVAL))
    correct_count, status_counts = 0, collections.Counter[int]()
    print(f"{0:6} requests: {server.memory_info().rss / 2**20:.1f} MiB")
    for request_count in range(len(bodies), args.memory_requests + 1, len(bodies)):
        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            futures = [executor.submit(send_invalid_requests, port, *pair) for pair in inputs[:10]]
            correct_count += count_correct(post_bodies(port, bodies, args.clients), expected_results)
        status_counts.update(code for future in futures for code in future.result())
        print(f"{request_count:6} requests: {server.memory_info().rss / 2**20:.1f} MiB, {correct_count} correct")
    print(f"status codes of the oversized and corrupt requests: {dict(status_counts)}")


def main() -> None:
    """Run both phases."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--images", choices=["scenes", "samples"], default="scenes")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=256, help="in each round")
    parser.add_argument("--warm-up-requests", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--memory-requests", type=int, default=2000)
    args = parser.parse_args()
    set_up_process()  # the server has the same allocator settings
    inputs = make_inputs(args.requests, args.images == "scenes")
    with start_server(args.model) as (port, server):
        expected_results = compare_throughput(args, inputs, port, server)
        if args.memory_requests:
            measure_memory(args, inputs, expected_results, port, server)


if __name__ == "__main__":
    main()
