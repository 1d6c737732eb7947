"""A real `shardmill dashboard` on a free port, and a plain HTTP client for it."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
from typing import NamedTuple
from urllib.parse import urlsplit


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Dashboard(contextlib.AbstractContextManager):
    def __init__(self, *arguments, port=0, env=None):
        command = [sys.executable, "-m", "shardmill", "dashboard", "--json", f"--port={port}", *arguments]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("SHARDMILL_")}
        self.process = subprocess.Popen(
            map(str, command), stdout=subprocess.PIPE, env=inherited | (env or {})
        )
        self.port = urlsplit(json.loads(self.process.stdout.readline())["url"]).port
        self.url = f"http://127.0.0.1:{self.port}"

    def get(self, path, **headers):
        return self.request("GET", path, None, headers)

    def post(self, path, body=None, **headers):
        return self.request("POST", path, body, headers)

    def request(self, method, path, body, headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, path, body, {name.replace("_", "-"): v for name, v in headers.items()})
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read().decode())

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate()


def assert_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.set_viewport_size({"width": 1280, "height": 720})
