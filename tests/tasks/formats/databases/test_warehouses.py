"""BigQuery, Snowflake and Databricks. SQLite runs their statements, so nothing here shows that they would.

Google's client talks to a stub on loopback. The other two connectors never connect: they would reach for
metadata addresses and send telemetry. All three are imported late, as only `make test-services` has them.
"""

import contextlib
import functools
import inspect
import json
import socket
import sqlite3
import threading
import zlib
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock
from urllib.parse import parse_qsl, urlsplit

import pyarrow as pa
import pytest

import shardmill as sm
from shardmill.storage.errors import TransientError
from shardmill.tasks.jobs import isolation
from support.listing_contract import ListingContract
from support.sql_tables import SqlTable

pytestmark = pytest.mark.services

PAGE_ROWS = 70
JOB = {"projectId": "project", "jobId": "job", "location": "EU"}


class Engine:
    """Answers statements in pages. A `fault` strikes each result at its third."""

    def __init__(self):
        self.fault = None
        self.sqlite = sqlite3.connect(":memory:", check_same_thread=False)
        for name in ("hash", "farm_fingerprint", "to_json_string", "struct"):
            self.sqlite.create_function(name, -1, lambda *values: zlib.crc32(repr(values).encode()))
        self.sqlite.create_function("mod", 2, int.__mod__)

    def answer(self, sql):
        cursor = self.sqlite.execute(sql.replace(" AS STRING)", " AS TEXT)"))
        names, rows = [field[0] for field in cursor.description], cursor.fetchall()
        kinds = [pa.string() if name.startswith("CAST(") else pa.int64() for name in names]
        columns = [pa.array([row[place] for row in rows], kind) for place, kind in enumerate(kinds)]
        table = pa.table(columns, names)
        return table[: 2 * PAGE_ROWS] if self.fault == "truncated" else table

    def page(self, table, start):
        if self.fault == "expired" and len(table) > start >= 2 * PAGE_ROWS:
            raise LookupError("the link has expired")
        return table[start : start + PAGE_ROWS]


@pytest.fixture
def engine(monkeypatch):
    """Also keeps every client in this process, where it is patched, and off all addresses but loopback."""
    look_up, connect = socket.getaddrinfo, socket.socket.connect

    def loopback_only(host):
        assert host == "127.0.0.1"
        return host

    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest: look_up(loopback_only(host), *rest))
    monkeypatch.setattr(socket.socket, "connect", lambda own, to: connect(own, (loopback_only(to[0]), to[1])))
    monkeypatch.setattr(isolation, "is_fork_of_clean_process", lambda: True)
    monkeypatch.setattr(isolation, "_Interpreter", None)
    monkeypatch.setenv("no_proxy", "*")
    engine = Engine()
    with contextlib.closing(engine.sqlite):
        yield engine


class Cursor(contextlib.AbstractContextManager):
    """The calls that we make of either connector's cursor. Each must also suit the `real` class."""

    def __init__(self, engine, real):
        self.engine, self.real, self.position = engine, real, 0

    def __exit__(self, *_):
        pass

    def check(self, name, *arguments, **keywords):
        inspect.signature(getattr(self.real, name)).bind(self, *arguments, **keywords)

    def execute(self, sql):
        self.table = self.engine.answer(sql)
        self.rowcount = len(self.table)

    def fetch_arrow_all(self, **keywords):
        self.check("fetch_arrow_all", **keywords)
        return self.table

    def fetch_arrow_batches(self):
        self.check("fetch_arrow_batches")
        return (self.engine.page(self.table, start) for start in range(0, len(self.table), PAGE_ROWS))

    def fetchmany_arrow(self, size):
        self.check("fetchmany_arrow", size)
        page = self.engine.page(self.table, self.position)[:size]
        self.position += len(page)
        return page


def inject(monkeypatch, module, engine, real_cursor):
    connect = mock.Mock()
    connect.return_value.cursor = functools.partial(Cursor, engine, real_cursor)
    monkeypatch.setattr(module, "connect", connect)
    return connect


class WarehouseContract(ListingContract):
    reader = "sql"
    keeps_versions = False
    address: str

    @pytest.fixture
    def table(self, engine, client):
        return SqlTable(self.address, engine.sqlite.execute, split_by="k")

    @pytest.mark.parametrize("split_by", ["k", ""])
    @pytest.mark.parametrize(
        ("fault", "message"), [("truncated", "sent 140 rows"), ("expired", "has expired")]
    )
    def test_part_of_a_result_is_never_committed(self, filled, engine, out, split_by, fault, message):
        engine.fault, filled.options["split_by"] = fault, split_by
        with pytest.raises(TransientError if fault == "truncated" else sm.ShardmillError, match=message):
            filled.convert(out, on_error="skip")
        assert not list(out.glob("data/*"))
        engine.fault = None
        assert len(filled.convert(out)) == 600

    def test_a_query_keeps_its_order(self, filled, out):
        filled.options = {"query": f"SELECT * FROM {filled.name} ORDER BY n DESC;"}
        assert self.convert(filled, out, exclude=["k"]) == list(range(600))[::-1]


class TestSnowflake(WarehouseContract):
    address = "snowflake://me:hunter2@account.invalid/lab/public?warehouse=small"

    @pytest.fixture
    def client(self, engine, monkeypatch):
        import snowflake.connector.cursor

        return inject(monkeypatch, snowflake.connector, engine, snowflake.connector.cursor.SnowflakeCursor)

    def test_the_connector_is_told_to_be_exact_and_quiet(self, table, client, out):
        from snowflake.connector.connection import DEFAULT_CONFIGURATION

        table.convert(out)
        given = client.call_args.kwargs
        assert all(isinstance(value, DEFAULT_CONFIGURATION[name][1]) for name, value in given.items())
        assert (given["password"], given["schema"], given["warehouse"]) == ("hunter2", "public", "small")
        assert (given["arrow_number_to_decimal"], given["platform_detection_timeout_seconds"]) == (True, 0)

    def test_chunks_may_differ_in_the_width_of_a_number(self, table, out, monkeypatch):
        chunks = [pa.array([1], pa.int8()), pa.array([10**30], pa.decimal128(38))]
        usual = Cursor.fetch_arrow_batches

        def fetch(cursor):
            is_data = cursor.table.column_names == ["n", "k"]
            return (pa.table({"n": chunk, "k": [1]}) for chunk in chunks) if is_data else usual(cursor)

        monkeypatch.setattr(Cursor, "fetch_arrow_batches", fetch)
        table.add([1, 2])
        assert table.convert(out).to_arrow()["n"].to_pylist() == [Decimal(1), Decimal(10**30)]


class TestDatabricks(WarehouseContract):
    address = "databricks://workspace.invalid/sql/1.0/warehouses/a"

    @pytest.fixture
    def client(self, engine, monkeypatch):
        import databricks.sql.client

        monkeypatch.setenv("DATABRICKS_HOST", "https://workspace.invalid/")
        monkeypatch.setenv("DATABRICKS_TOKEN", "hunter2")
        return inject(monkeypatch, databricks.sql, engine, databricks.sql.client.Cursor)

    def test_a_token_goes_only_to_its_own_workspace(self, table, client, tmp_path):
        table.convert(tmp_path / "first")
        given = client.call_args.kwargs
        assert (given["access_token"], given["enable_telemetry"]) == ("hunter2", False)
        table.address = table.address.replace("workspace", "other")
        with pytest.raises(sm.UsageError, match="needs a token"):
            table.convert(tmp_path / "second")


class BigqueryStub(BaseHTTPRequestHandler):
    """The REST methods `jobs.query`, `jobs.get` and `jobs.getQueryResults`."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert request["defaultDataset"] == {"projectId": "project", "datasetId": "lab"}
        self.server.result = self.server.engine.answer(request["query"])
        self.do_GET()

    def do_GET(self):
        if "/jobs/" in self.path:
            job = {"jobReference": JOB, "status": {"state": "DONE"}, "configuration": {"query": {}}}
            return self.reply(200, job)
        start, table = int(dict(parse_qsl(urlsplit(self.path).query)).get("pageToken", 0)), self.server.result
        try:
            page = self.server.engine.page(table, start)
        except LookupError as error:
            return self.reply(404, {"error": {"message": str(error), "errors": [{"reason": "notFound"}]}})
        fields = [
            {"name": one.name, "type": "STRING" if one.type == "string" else "INTEGER"}
            for one in table.schema
        ]
        rows = zip(*(column.cast(pa.string()).to_pylist() for column in page.columns), strict=True)
        body = {
            "jobComplete": True,
            "jobReference": JOB,
            "schema": {"fields": fields},
            "totalRows": str(len(table)),
            "rows": [{"f": [{"v": cell} for cell in row]} for row in rows],
        }
        following = start + PAGE_ROWS
        return self.reply(200, body | ({"pageToken": str(following)} if following < len(table) else {}))

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class TestBigquery(WarehouseContract):
    address = "bigquery://project/lab"
    shards = False

    @pytest.fixture
    def client(self, engine, monkeypatch):
        from google.auth.credentials import AnonymousCredentials
        from google.cloud import bigquery, bigquery_storage

        with HTTPServer(("127.0.0.1", 0), BigqueryStub) as server:
            server.engine = engine
            endpoint = {"api_endpoint": f"http://127.0.0.1:{server.server_port}"}
            local = functools.partial(
                bigquery.Client, credentials=AnonymousCredentials(), client_options=endpoint
            )
            monkeypatch.setattr(bigquery, "Client", local)
            monkeypatch.setattr(bigquery_storage, "BigQueryReadClient", contextlib.nullcontext)
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            yield
            server.shutdown()
