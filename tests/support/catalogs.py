"""Loopback stubs of services that find tables, written from their published protocols."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from support.lakes import log_actions

TOKEN = "t0ken-of-the-recipient"
SIGNATURE = "s1gnature"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, body = self.server.answer(self.path, self.headers, json.loads(sent or "{}"))
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(answer):
    """Serve `answer(path, headers, body) -> (status, headers, body)`, and give the server's URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer = answer
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def refusal(headers):
    """Refuse a wrong token, and quote it as a careless server would."""
    given = headers.get("Authorization")
    error = {"message": f"not {given}", "type": "NotAuthorizedException", "code": 401}
    return given != f"Bearer {TOKEN}" and (401, {}, {"error": error})


class SharingServer:
    """Shares the Delta table in a folder as `s.lab.t`, two files to a page."""

    def __init__(self, folder, response_format):
        self.folder, self.format = folder, response_format
        self.url = ""
        self.has_history = True
        self.lifetime = None  # The number of reads after which every URL signed so far expires.
        self.spoil = lambda headers, body: (200, headers, body)
        self._epoch = self._reads = 0

    def __call__(self, path, headers, body):
        if path.startswith("/files/"):
            assert "Authorization" not in headers
            return self._file(path, headers)
        if path != "/shares/s/schemas/lab/tables/t/query":
            return 404, {}, {}
        if "version" in body and not self.has_history:
            return 400, {}, {"errorCode": "INVALID_PARAMETER_VALUE"}
        return refusal(headers) or self._query(body)

    def _file(self, path, headers):
        name, _, query = path.removeprefix("/files/").partition("?")
        if query != f"sig={SIGNATURE}{self._epoch}":
            return 403, {}, b"Request has expired"
        self._reads += 1
        self._epoch += bool(self.lifetime) and self._reads % self.lifetime == 0
        data = (self.folder / unquote(name)).read_bytes()
        start, last = map(int, re.findall(r"\d+", headers["Range"]))
        sent = data[start : last + 1]
        return 206, {"Content-Range": f"bytes {start}-{start + len(sent) - 1}/{len(data)}"}, sent

    def _signed(self, path):
        return f"{self.url}/files/{path}?sig={SIGNATURE}{self._epoch}"

    def _query(self, body):
        newest = len(list(self.folder.glob("_delta_log/*.json"))) - 1
        start, version = map(int, body.get("pageToken", f"0 {body.get('version', newest)}").split())
        state, live = {}, {}
        for action in log_actions(self.folder, version):
            state |= action
            if "remove" in action:
                del live[action["remove"]["path"]]
            if "add" in action:
                live[action["add"]["path"]] = action["add"]
        is_delta = self.format == "delta"
        lines = [
            {"protocol": {"deltaProtocol": state["protocol"]} if is_delta else {"minReaderVersion": 1}},
            {"metaData": {"deltaMetadata": state["metaData"]} if is_delta else state["metaData"]},
            *({"file": self._shared(add)} for add in list(live.values())[start : start + 2]),
            {
                "endStreamAction": {
                    "nextPageToken": f"{start + 2} {version}" if start + 2 < len(live) else None
                }
            },
        ]
        capabilities = f"responseformat={self.format};includeendstreamaction=true"
        headers = {"Delta-Table-Version": version, "delta-sharing-capabilities": capabilities}
        return self.spoil(headers, "".join(f"{json.dumps(line)}\n" for line in lines).encode())

    def _shared(self, add):
        file, url = {"id": hashlib.md5(add["path"].encode()).hexdigest()}, self._signed(add["path"])
        if self.format == "parquet":
            return file | {"url": url, "size": add["size"], "partitionValues": add["partitionValues"]}
        if vector := add.get("deletionVector"):
            file["deletionVectorFileId"] = path = "/".join(vector["pathOrInlineDv"].split("/")[-2:])
            add = add | {"deletionVector": vector | {"pathOrInlineDv": self._signed(path)}}
        return file | {"deltaSingleAction": {"add": add | {"path": url}}}
