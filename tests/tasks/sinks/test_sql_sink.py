"""Exports to SQLite, PostgreSQL and ClickHouse, as their own clients see them."""

import contextlib
import decimal
import itertools
import json
import os
import shutil
import sqlite3
from unittest import mock

import pyarrow as pa
import pytest

import shardmill as sm
from shardmill.outcomes import JobError
from shardmill.plugin import SinkContract
from shardmill.plugin.contracts.read_back import comparable
from shardmill.plugin.contracts.sinks import sample_columns
from shardmill.storage.errors import UsageError
from shardmill.tasks.sinks.sql.sink import SqlSink
from support import cli, convert, export, write_h5, write_numbered
from support.database_servers import IN_URL, PASSWORD, clickhouse_server, postgresql_server

DATABASES = (f"db{number}" for number in itertools.count())


@pytest.fixture(autouse=True)
def _own_environment(tmp_path):
    with mock.patch.dict(os.environ, XDG_STATE_HOME=str(tmp_path / "state")):
        yield


class SqlContract(SinkContract):
    sink = "sql"
    sink_options = {"table": 'it\'s "a" table'}  # noqa: RUF012
    keeps_order = False

    def constants(self, output):
        rows = self.query(output, 'SELECT source, value FROM "it\'s ""a"" table__constants"')
        return [{"source": source, "value": json.loads(value)} for source, value in rows]

    def test_our_reader_reads_it_back_and_no_staging_is_left(self, folder, tmp_path):
        self.export(folder, output := self.output(tmp_path, "out"), shard_size=1)
        back = convert(output, tmp_path / "back", reader_options=self.sink_options).to_arrow().sort_by("n")
        assert back.select(["n", "__source"]).to_pydict() == {
            "n": [0, 1, 2, 3],
            "__source": ["a.h5", "a.h5", "b.h5", "b.h5"],
        }
        assert len(self.query(output, self.tables)) == 3

    def test_a_table_that_was_emptied_takes_all_the_inputs_again(self, folder, tmp_path):
        self.export(folder, output := self.output(tmp_path, "out"))
        self.query(output, 'DELETE FROM "it\'s ""a"" table" WHERE n >= 0')
        self.export(folder, output, mode="append")
        assert (self.numbers(output), len(self.constants(output))) == ([[0, 1, 2, 3]], 2)

    def test_the_database_tells_every_machine_what_was_exported(self, folder, tmp_path):
        output = self.output(tmp_path, "out")

        def append(inputs, machine):
            return self.export(inputs, output, mode="append", state=str(tmp_path / machine)).state

        assert append(folder / "a.h5", "first") == append(folder, "second") == "committed"
        assert append(folder, "first") == append(folder, "third") == "unchanged"
        rows = self.query(output, 'SELECT n FROM "it\'s ""a"" table"')
        assert sorted(int(n) for (n,) in rows) == [0, 1, 2, 3]

    def test_an_append_that_another_machine_has_overtaken_adds_nothing(self, folder, tmp_path, monkeypatch):
        self.export(folder / "a.h5", output := self.output(tmp_path, "out"))
        publish = SqlSink.publish

        def publish_second(sink, publication):
            monkeypatch.setattr(SqlSink, "publish", publish)
            self.export(folder, output, mode="append", state=str(tmp_path / "rival"))
            publish(sink, publication)

        monkeypatch.setattr(SqlSink, "publish", publish_second)
        with pytest.raises(Exception, match="another state has committed"):
            self.export(folder, output, mode="append")
        assert self.export(folder, output, mode="append").state == "unchanged"
        assert len(self.query(output, 'SELECT n FROM "it\'s ""a"" table"')) == 4


class TestSqlite(SqlContract):
    refuses = "duration"
    tables = "SELECT name FROM sqlite_master WHERE type = 'table'"

    def output(self, folder, name):
        return f"sqlite:///{folder}/{name}.db"

    def query(self, output, sql):
        with contextlib.closing(sqlite3.connect(output.removeprefix("sqlite:///"))) as connection, connection:
            return connection.execute(sql).fetchall()

    @staticmethod
    def read(output):
        import decimal
        import json
        import sqlite3

        import numpy as np

        sqlite3.register_converter("JSON_TEXT", json.loads)
        sqlite3.register_converter("DECIMAL_TEXT", lambda text: decimal.Decimal(text.decode()))
        sqlite3.register_converter("TIME_TEXT", lambda text: np.datetime64(text.decode().removesuffix("Z")))
        connection = sqlite3.connect(output.removeprefix("sqlite:///"), detect_types=sqlite3.PARSE_DECLTYPES)
        connection.row_factory = sqlite3.Row
        rows = map(dict, connection.execute('SELECT * FROM "it\'s ""a"" table"'))
        return [{name: np.nan if cell == "NaN" else cell for name, cell in row.items()} for row in rows]

    def test_our_reader_restores_what_is_stored_as_text(self, tmp_path):
        columns = sample_columns() | {
            "holes": pa.array([[float("nan"), -0.0], None, [float("-inf")]]),
            "tiny": pa.array([None, decimal.Decimal("1e-9"), decimal.Decimal(0)]),
        }
        del columns["duration"]
        export(sm.write(pa.table(columns), tmp_path / "rows"), output := self.output(tmp_path, "out"), "sql")
        back = convert(output, tmp_path / "back", reader_options={"table": "data"}).to_arrow()
        for name, column in columns.items():
            assert comparable(back[name]) == comparable(column), name

    @pytest.mark.parametrize("stranger", ["'x'", "5", "x'ff'", "'2020-01-01 00:00:00.5'"])
    def test_a_value_that_no_export_wrote_keeps_its_column_as_stored(self, tmp_path, stranger):
        columns = {name: sample_columns()[name].take([0] * 200) for name in ("seconds", "decimal", "vector")}
        export(sm.write(pa.table(columns), tmp_path / "rows"), output := self.output(tmp_path, "out"), "sql")
        self.query(output, f"INSERT INTO data VALUES ({stranger}, {stranger}, {stranger}, NULL)")
        back = convert(output, tmp_path / "back", reader_options={"table": "data"}).to_arrow()
        for name in columns:
            stored = [cell for (cell,) in self.query(output, f"SELECT CAST({name} AS BLOB) FROM data")]
            assert back[name].cast(pa.binary()).to_pylist() == stored, name

    def test_a_name_in_another_case_is_the_same_table(self, folder, tmp_path):
        export(folder, output := self.output(tmp_path, "out"), "sql")
        with pytest.raises(UsageError, match="other settings"):
            export(folder, output, "sql", mode="append", sink_options={"table": "DATA"})

    def test_no_table_is_replaced_for_having_a_name_like_ours(self, folder, tmp_path):
        self.query(output := self.output(tmp_path, "out"), "CREATE TABLE data__constants (mine)")
        with pytest.raises(UsageError, match="data__constants exists"):
            export(folder, output, "sql")
        for table in ("shardmill_commits", "data__constants", "_shardmill_1"):
            with pytest.raises(UsageError, match="their own tables"):
                export(folder, output, "sql", mode="overwrite", sink_options={"table": table})

    def test_a_constraint_that_fails_changes_nothing_and_blocks_no_later_export(self, folder, tmp_path):
        output, options = self.output(tmp_path, "out"), {"sink_options": {"source": False}, "mode": "append"}
        self.query(output, "CREATE TABLE data (id INTEGER PRIMARY KEY, n INTEGER CHECK (n < 3))")
        with pytest.raises(UsageError, match="source=false"):
            export(folder, output, "sql", mode="append")
        with pytest.raises(Exception, match="CHECK constraint"):
            export(folder, output, "sql", **options)
        export(folder / "a.h5", output, "sql", **options)
        assert self.query(output, "SELECT * FROM data") == [(1, 0), (2, 1)]


@pytest.mark.services
class TestPostgresql(SqlContract):
    refuses = "nanoseconds duration"
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def server(cls):
        with postgresql_server() as port:
            cls.address = f"postgresql://postgres@127.0.0.1:{port}/postgres"
            yield

    def output(self, folder, name):
        self.query(self.address, f"CREATE SCHEMA {(schema := next(DATABASES))}")
        return f"{self.address}?options=-csearch_path%3D{schema}"

    def query(self, output, sql):
        import adbc_driver_postgresql.dbapi

        with (
            adbc_driver_postgresql.dbapi.connect(output, autocommit=True) as client,
            client.cursor() as cursor,
        ):
            return cursor.execute(sql).fetchall()

    @staticmethod
    def read(output):
        import decimal
        import json

        import adbc_driver_postgresql.dbapi

        def parser(field):
            is_numeric = b"numeric" in (field.metadata or {}).values() or "numeric" in str(field.type)
            return decimal.Decimal if is_numeric else json.loads if "json" in str(field.type) else None

        with adbc_driver_postgresql.dbapi.connect(output) as client, client.cursor() as cursor:
            table = cursor.execute('SELECT * FROM "it\'s ""a"" table"').fetch_arrow_table()
        parsers = {field.name: parser(field) for field in table.schema}
        return [
            {name: parsers[name](cell) if cell and parsers[name] else cell for name, cell in row.items()}
            for row in table.to_pylist()
        ]

    def test_a_password_is_neither_stored_nor_printed(self, tmp_path):
        self.query(self.address, f"CREATE USER writer SUPERUSER PASSWORD '{PASSWORD}'")
        folder, shown = write_numbered(tmp_path / "in", [3, 3]), ""
        for password, status in (("hunter-wrong", 1), (IN_URL, 0)):
            url = self.address.replace("postgres@", f"writer:{password}@")
            done = cli("export", folder, "-o", url, "--to", "sql", "--json")
            assert done.returncode == status, done.stderr
            shown += done.stdout + done.stderr
        stored = b"".join(path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file())
        assert b"writer" in stored
        assert b"hunter" not in stored + shown.encode()
        assert self.query(self.address, "SELECT x FROM data WHERE n = 5") == [([5.0] * 8,)]


@pytest.mark.services
class TestClickhouse(SqlContract):
    refuses = "duration"
    tables = "SHOW TABLES"

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def server(cls, tmp_path_factory):
        with clickhouse_server(tmp_path_factory.mktemp("clickhouse")) as port:
            cls.address = f"clickhouse://127.0.0.1:{port}"
            yield

    def output(self, folder, name):
        self.query(self.address, f"CREATE DATABASE {(database := next(DATABASES))}")
        return f"{self.address}/{database}"

    def query(self, output, sql):
        import clickhouse_connect

        with contextlib.closing(clickhouse_connect.get_client(dsn=output)) as client:
            return json.loads(client.raw_query(sql, fmt="JSONCompact") or '{"data": []}')["data"]

    @staticmethod
    def read(output):
        import json

        import clickhouse_connect
        import pyarrow as pa

        settings = {"output_format_arrow_string_as_string": 0}
        table = clickhouse_connect.get_client(dsn=output).query_arrow(
            'SELECT * FROM "it\'s ""a"" table"', settings=settings, use_strings=False
        )

        def value(name, cell):
            if not cell.is_valid or name == "bytes" or cell.type != pa.binary():
                return cell
            is_json = name in ("complex", "list", "words", "ragged", "record")
            return json.loads(cell.as_py()) if is_json else cell.as_py().decode()

        return [
            {name: value(name, table[name][row]) for name in table.schema.names} for row in range(len(table))
        ]

    @pytest.mark.parametrize("mode", ["append", "overwrite"])
    def test_a_kill_at_each_statement_lets_no_other_state_repeat_rows(self, folder, tmp_path, mode):
        from shardmill.tasks.sinks.sql.clickhouse import ClickhouseDestination

        class Killed(BaseException):
            pass

        def execute_and_die(database, sql, execute=ClickhouseDestination.execute):
            execute(database, sql)
            if not sql.startswith("INSERT") and next(count) == number:
                raise Killed

        refusals = 0
        for number in itertools.count():
            self.export(folder / "a.h5", output := self.output(tmp_path, "out"))
            count = itertools.count()
            dying = mock.patch.object(ClickhouseDestination, "execute", execute_and_die)
            with dying, contextlib.suppress(Killed):
                self.export(folder, output, mode=mode)
                break
            try:
                self.export(folder, output, mode="append", state=str(tmp_path / f"rival{number}"))
            except JobError as error:
                refusals += "has not finished its commit" in str(error)
                self.export(folder, output, mode=mode)
            assert self.export(folder, output, mode="append").state == "unchanged"
            rows = self.query(output, 'SELECT n FROM "it\'s ""a"" table"')
            assert sorted(int(n) for (n,) in rows) == [0, 1, 2, 3]
            assert len(self.constants(output)) == 2
        assert refusals

    def test_tables_that_a_lost_state_left_staged_take_no_rows_from_a_new_one(self, folder, tmp_path):
        self.export(folder / "a.h5", output := self.output(tmp_path, "out"))
        with mock.patch.object(SqlSink, "clear"):  # As if each job were killed before it had cleared up.
            for inputs in (folder, write_h5(tmp_path / "c.h5", {"n": [4]}, {"first": 4})):
                shutil.rmtree(tmp_path / "state")
                self.export(inputs, output, mode="append")
        assert self.numbers(output) == [[0, 1, 2, 3, 4]]

    def test_the_engine_and_the_ordering_are_options(self, folder, tmp_path):
        output, options = (
            self.output(tmp_path, "out"),
            {"engine": "ReplacingMergeTree", "order_by": "n,_source"},
        )
        export(folder, output, "sql", sink_options=options)
        described = "SELECT engine, sorting_key FROM system.tables WHERE name = 'data'"
        assert self.query(output, described) == [["ReplacingMergeTree", "n, _source"]]
        with pytest.raises(UsageError, match="MergeTree family"):
            export(folder, output, "sql", sink_options={"engine": "MergeTree AS SELECT 1"})
