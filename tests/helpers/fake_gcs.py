"""A fake of Cloud Storage's JSON API on the loopback interface, with generations and their preconditions.

Like the real service, it cannot rename a directory. It runs in a separate process, because some clients hold the GIL
while they wait for a response.
"""

import atexit
import base64
import collections
import contextlib
import functools
import hashlib
import http.client
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

BUCKET, PRIVATE_BUCKET = "bucket", "private"  # the second denies all access


class FakeGcsClient:
    """The tests' client of the fake server, which shares no code with the clients under test."""

    def __init__(self, port, temporary_directory):
        self.port, url = port, f"http://127.0.0.1:{port}"
        # These point each client at the fake server, and prevent it from looking for credentials or a metadata server.
        self.environment = {
            # gcsfs
            "STORAGE_EMULATOR_HOST": url,
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GCSFS_NO_TELEMETRY": "1",
            "EPATH_USE_TF": "false",
            # TensorStore
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_URL": url,
            "TENSORSTORE_GCS_HTTP_VERSION": "v1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            # ArrayRecord
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": url,
            "ARRAY_RECORD_GCS_TRANSPORT": "http",
            # Orbax asks Google for the bucket's layout unless google-auth fails, as it does on a missing file.
            "GOOGLE_APPLICATION_CREDENTIALS": f"{temporary_directory}/no-credentials.json",
            "NO_GCE_CHECK": "true",
            "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
        }

    def _send_request(self, method, target, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, target, body)
            return connection.getresponse().read()

    def _quote_object_name(self, url):
        return quote(str(url).removeprefix(f"gs://{BUCKET}/"), safe="")

    def create_directory(self):
        """Return the URL of a new, empty directory."""
        return f"gs://{BUCKET}/{uuid.uuid4().hex}"

    def write(self, url, content):
        self._send_request(
            "POST", f"/upload/storage/v1/b/{BUCKET}/o?uploadType=media&name={self._quote_object_name(url)}", content
        )

    def read(self, url):
        return self._send_request("GET", f"/storage/v1/b/{BUCKET}/o/{self._quote_object_name(url)}?alt=media")

    def delete(self, url):
        self._send_request("DELETE", f"/storage/v1/b/{BUCKET}/o/{self._quote_object_name(url)}")

    def list_names(self, url):
        """Return the relative names of all objects below the directory `url`."""
        prefix = self._quote_object_name(f"{url}/")
        items = json.loads(self._send_request("GET", f"/storage/v1/b/{BUCKET}/o?prefix={prefix}"))["items"]
        return [item["name"].removeprefix(unquote(prefix)) for item in items]

    def count_downloads(self, url):
        return json.loads(self._send_request("GET", "/downloads")).get(unquote(self._quote_object_name(url)), 0)

    @contextlib.contextmanager
    def delay_downloads(self, latency_seconds):
        """Delay the response to each download, and restart the count of `get_peak_download_count`."""
        self._send_request("POST", "/latency", json.dumps(latency_seconds))
        try:
            yield
        finally:
            self._send_request("POST", "/latency", "0")

    def get_peak_download_count(self):
        """Return the largest number of concurrent downloads so far in the enclosing `delay_downloads`."""
        return json.loads(self._send_request("GET", "/peak-downloads"))["count"]

    @contextlib.contextmanager
    def fail_after_writes(self, write_count):
        """Accept `write_count` uploads and deletions and reject the rest, as if the writer had been killed."""
        self._send_request("POST", "/remaining-writes", json.dumps(write_count))
        try:
            yield
        finally:
            self._send_request("POST", "/remaining-writes", "Infinity")


@functools.cache
def start():
    """Start the server once and return its client. This process and its children use it from then on."""
    assert "gcsfs" not in sys.modules, "gcsfs has read its settings already"
    exit_stack = contextlib.ExitStack()
    atexit.register(exit_stack.close)
    server = subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    exit_stack.callback(server.wait)
    exit_stack.callback(server.terminate)
    client = FakeGcsClient(int(server.stdout.readline()), exit_stack.enter_context(tempfile.TemporaryDirectory()))
    os.environ.update(client.environment)
    import fsspec.config

    fsspec.config.set_conf_env(fsspec.config.conf)  # another library may have imported it earlier
    return client


class HttpError(Exception):
    """An error response. Its arguments are the status code and the message."""


class StorageService:
    """The server's state. `objects` maps each name to the object's metadata and content."""

    def __init__(self):
        self.objects, self.uploads, self.downloads = {}, {}, collections.Counter()
        self.generations, self.remaining_writes = itertools.count(1), float("inf")
        self.latency_seconds, self.active_download_count, self.peak_download_count = 0, 0, 0

    def handle_request(self, method, target, headers, body):
        """Return the response's status code, headers and body."""
        path, query = urlsplit(target).path, dict(parse_qsl(urlsplit(target).query))
        if path == "/remaining-writes":
            self.remaining_writes = json.loads(body)
            return 200, {}, b""
        if path == "/latency":
            self.latency_seconds, self.peak_download_count = json.loads(body), 0
            return 200, {}, b""
        if path == "/peak-downloads":
            return 200, {}, {"count": self.peak_download_count}
        if path == "/downloads":
            return 200, {}, self.downloads
        match = re.fullmatch(r"(/upload|/download)?/storage/v1/b/([^/]+)(/o)?(?:/(.+))?", path)
        if not match or (method not in ("GET", "DELETE") and match[1] != "/upload"):
            raise HttpError(400, f"the fake does not implement {method} {path}")
        endpoint, bucket, is_object_request, quoted_name = match.groups()
        if bucket == PRIVATE_BUCKET:
            raise HttpError(401, "Anonymous caller does not have storage.objects.list access")
        if bucket != BUCKET:
            raise HttpError(404, "The specified bucket does not exist")
        if endpoint == "/upload":
            return self.upload_object(method, path, query, headers, body)
        if not quoted_name:
            return (
                200,
                {},
                self.list_objects(query) if is_object_request else {"kind": "storage#bucket", "name": BUCKET},
            )
        name = unquote(quoted_name)
        generation = self.get_generation(name)
        if name not in self.objects or query.get("generation", generation) != generation:
            raise HttpError(404, f"No such object: {name}")
        self.check_preconditions(name, query, method)
        if method == "DELETE":
            self.count_write()
            del self.objects[name]
            return 204, {}, b""
        if query.get("alt") == "media":
            return self.download_object(name, headers)
        return 200, {}, self.objects[name][0]

    def get_generation(self, name):
        return self.objects[name][0]["generation"] if name in self.objects else "0"

    def check_preconditions(self, name, query, method):
        if query.get("ifGenerationMatch", self.get_generation(name)) != self.get_generation(name):
            raise HttpError(412, "Precondition failed")
        if query.get("ifGenerationNotMatch") == self.get_generation(name):
            raise HttpError(304 if method == "GET" else 412, "Not modified")

    def count_write(self):
        if self.remaining_writes <= 0:
            raise HttpError(403, "the fake accepts no more writes")
        self.remaining_writes -= 1

    def list_objects(self, query):
        prefix, items, directories = query.get("prefix", ""), [], set()
        for name, (metadata, _) in sorted(self.objects.items()):
            if name.startswith(prefix) and query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                if query.get("delimiter") and "/" in name[len(prefix) :]:
                    directories.add(name[: name.index("/", len(prefix)) + 1])
                else:
                    items.append(metadata)
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(directories)}

    def download_object(self, name, headers):
        metadata, content = self.objects[name]
        self.downloads[name] += 1
        response_headers = {"x-goog-generation": metadata["generation"], "x-goog-stored-content-length": len(content)}
        if "Range" not in headers:
            return 200, response_headers, content
        first, last = headers["Range"].removeprefix("bytes=").split("-")
        offsets = range(len(content))
        byte_range = offsets[int(first) : int(last or len(content)) + 1] if first else offsets[-int(last) :]
        if not byte_range:
            raise HttpError(416, "Range not satisfiable")
        response_headers["Content-Range"] = f"bytes {byte_range[0]}-{byte_range[-1]}/{len(content)}"
        return 206, response_headers, content[byte_range.start : byte_range.stop]

    def upload_object(self, method, path, query, headers, body):
        if upload_id := query.get("upload_id"):
            if method == "DELETE":
                return 499, {}, b""
            query, content = self.uploads[upload_id]
            content += body
            if headers["Content-Range"].rpartition("/")[2] != str(len(content)):
                return 308, {"Range": f"bytes=0-{len(content) - 1}"}, b""
            body = bytes(self.uploads.pop(upload_id)[1])
        elif query["uploadType"] == "resumable":
            upload_id = uuid.uuid4().hex
            self.uploads[upload_id] = (query | json.loads(body), bytearray())
            return 200, {"Location": f"http://{headers['Host']}{path}?upload_id={upload_id}"}, b""
        elif query["uploadType"] == "multipart":
            parts = body.split(b"--" + headers.get_boundary().encode())[1:3]
            metadata, body = (part.partition(b"\n\n")[2].removesuffix(b"\n") for part in parts)
            query |= json.loads(metadata)
        self.check_preconditions(query["name"], query, method)
        self.count_write()
        metadata = {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": query["name"],
            "size": str(len(body)),
            "generation": str(next(self.generations)),
            "metageneration": "1",
            "md5Hash": base64.b64encode(hashlib.md5(body).digest()).decode(),
            "updated": "2026-01-01T00:00:00.000Z",
        }
        self.objects[query["name"]] = metadata, body
        return 200, {}, metadata


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    service, lock = StorageService(), threading.Lock()

    def delay_download(self):
        service = self.service
        with self.lock:
            service.active_download_count += 1
            service.peak_download_count = max(service.peak_download_count, service.active_download_count)
        time.sleep(service.latency_seconds)
        with self.lock:
            service.active_download_count -= 1

    def send_service_response(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "alt=media" in self.path:
            self.delay_download()
        with self.lock:
            try:
                status, headers, body = self.service.handle_request(self.command, self.path, self.headers, body)
            except HttpError as error:
                status, message = error.args
                headers, body = {}, b"" if status == 304 else {"error": {"code": status, "message": message}}
            if isinstance(body, dict):
                headers, body = {"Content-Type": "application/json"}, json.dumps(body).encode()
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = send_service_response

    def handle(self):
        with contextlib.suppress(ConnectionError):  # clients drop requests whose responses they no longer need
            super().handle()


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def server_bind(self):
        self.socket.bind(self.server_address)  # without the base class's look-up of the host's name


if __name__ == "__main__":
    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.socket.getsockname()[1], flush=True)
    sys.stdin.read()  # returns when the test process exits, even if it is killed
