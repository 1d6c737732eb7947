"""An S3 server for tests: moto, on loopback, with dummy keys and instance metadata turned off.

Import the fixtures `s3_server` and `bucket`. The server can also delay, count and fail requests.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import threading
import time
import urllib.request
import uuid
from collections import Counter
from pathlib import Path

import pytest

_CONTROL = "/_control"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class S3Server:
    def __init__(self, port):
        self.endpoint = f"http://127.0.0.1:{port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "dummy-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": self.endpoint,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def request(self, method, path, data=None):
        headers = {"Content-Type": "application/octet-stream", "Authorization": "dummy"}
        with _DIRECT.open(
            urllib.request.Request(self.endpoint + path, data, headers, method=method)
        ) as reply:
            return reply.read()

    def new_bucket(self):
        name = f"b{uuid.uuid4().hex[:12]}"
        self.request("PUT", f"/{name}")
        return f"s3://{name}"

    def control(self, delay=0, faults=()):
        """Set what happens to the next requests, and return the counts since the last call.

        A fault is a dict: the first `times` requests with this `method` and `path` fragment get the `status`
        and `code`; with `after`, once they have taken effect. `header` narrows it to the requests that
        have it, and `body` replaces the error. In place of a status, `ignore` names a header that the server
        overlooks. The counts are `requests`, each method, and the `bytes` of objects sent.
        """
        settings = json.dumps({"delay": delay, "faults": list(faults)}).encode()
        return Counter(json.loads(self.request("POST", _CONTROL, settings)))

    @contextlib.contextmanager
    def in_environment(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                patch.delenv(name)
            for name, value in self.environment.items():
                patch.setenv(name, value)
            yield


@contextlib.contextmanager
def serve():
    command = [sys.executable, "-P", __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield S3Server(int(process.stdout.readline()))
        finally:
            process.kill()


@pytest.fixture(scope="session")
def s3_server():
    with serve() as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    """The URL of a new bucket. The environment leads this process and its children to it."""
    s3_server.control()
    with s3_server.in_environment():
        yield s3_server.new_bucket()


def upload(folder, url):
    """Copy a folder's files to a URL, and return the URL."""
    from shardmill.storage.stores import open_store

    for path in Path(folder).rglob("*"):
        if path.is_file():
            open_store(url).write(path.relative_to(folder).as_posix(), path.read_bytes())
    return url


class _Front:
    """Stands before moto, and lets it take one request at a time, as its conditional writes need."""

    def __init__(self, moto):
        self._moto, self._lock = moto, threading.Lock()
        self._settings, self._counts = {"delay": 0, "faults": []}, Counter()

    def __call__(self, environ, start_response):
        from werkzeug import Request, Response

        if environ["PATH_INFO"] == _CONTROL:
            self._settings, counts, self._counts = json.loads(Request(environ).data), self._counts, Counter()
            return Response(json.dumps(counts))(environ, start_response)
        time.sleep(self._settings["delay"])
        with self._lock:
            method, fault = environ["REQUEST_METHOD"], self._fault(environ)
            if fault and "ignore" in fault:
                environ.pop(_variable(fault["ignore"]), None)
                fault = None
            if not fault or fault.get("after"):
                response = Response.from_app(self._moto, environ, buffered=True)
            if fault:
                response = Response(
                    fault.get("body", f"<Error><Code>{fault.get('code')}</Code></Error>"), fault["status"]
                )
            self._counts.update(["requests", method])
            if method == "GET" and "ETag" in response.headers:
                self._counts["bytes"] += len(response.data)
        return response(environ, start_response)

    def _fault(self, environ):
        for fault in self._settings["faults"]:
            is_method = fault.get("method") in (None, environ["REQUEST_METHOD"])
            is_place = fault.get("path", "") in environ["PATH_INFO"]
            if (
                fault["times"]
                and is_method
                and is_place
                and _variable(fault.get("header", "Host")) in environ
            ):
                fault["times"] -= 1
                return fault
        return None


def _variable(header):
    return f"HTTP_{header.upper().replace('-', '_')}"


def _main():
    import logging

    from moto.s3.models import FakeKey
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    # moto reads the whole of an object for each range of it.
    whole = FakeKey.value
    cached = functools.lru_cache(4)(lambda key, _etag, _size: whole.fget(key))
    FakeKey.value = whole.getter(
        lambda key: cached(key, key._etag, key.size) if key.size > 1 << 24 else whole.fget(key)
    )
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, _Front(create_backend_app("s3")), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()  # Ends with the process that started it.


if __name__ == "__main__":
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    _main()
