"""Serve chdb, which is ClickHouse as a library, by the part of the HTTP interface that its client uses.

Run it with a folder and the password of the user `reader`. It prints its port.
"""

import base64
import re
import sys
import tempfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import chdb

FOLDER, PASSWORD = sys.argv[1:]
NOT_SETTINGS = {"query", "query_id", "database", "session_id", "wait_end_of_query", "client_protocol_version"}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        parameters = dict(parse_qsl(urlsplit(self.path).query))
        request = self.rfile.read(int(self.headers["Content-Length"] or 0))
        head, is_insert, rows = request.partition(b" FORMAT ArrowStream\n")
        sql = parameters.get("query", "") + head.decode()
        try:
            with tempfile.NamedTemporaryFile(buffering=0) as file:  # chdb takes no data after a query.
                file.write(rows)
                sql += f" FROM INFILE '{file.name}' FORMAT ArrowStream FORMAT CSV" * bool(is_insert)
                status, body = 200, self.answer(sql, parameters)
        except RuntimeError as error:
            status, body = 500, str(error).encode()
        self.send_response(status)
        if status != 200:
            self.send_header("X-ClickHouse-Exception-Code", "1")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def answer(self, sql, parameters):
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if login not in ("", "default:", f"reader:{PASSWORD}"):
            raise RuntimeError("Authentication failed")
        connection = chdb.connect(FOLDER)
        try:
            connection.query(f"USE {parameters.get('database', 'default')}")
            if settings := [
                f"{name} = '{value}'" for name, value in parameters.items() if name not in NOT_SETTINGS
            ]:
                connection.query(f"SET {', '.join(settings)}")
            sql, form = re.fullmatch(r"(.*?)(?:\s+FORMAT (\w+))?\s*", sql, re.S).groups()
            return connection.query(sql, form or "TabSeparated").bytes()
        finally:
            connection.close()

    def log_message(self, *_):
        pass


engine = chdb.connect(FOLDER)  # It stops when its last connection closes.
server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
