import datetime
import functools
import os
import subprocess
import sys
from decimal import Decimal

import adbc_driver_postgresql.dbapi
import pytest

import shardmill as sm
from shardmill.storage.errors import TransientError
from shardmill.storage.secrets import secret_variable
from support import cli, run, verify
from support.database_servers import IN_URL, PASSWORD, postgresql_server
from support.listing_contract import ROWS, ListingContract
from support.servers import RedisServer, Worker
from support.sql_tables import SqlContract, SqlTable

HOLDERS = "FROM pg_stat_activity WHERE application_name LIKE 'shardmill %'"


@pytest.fixture(scope="module")
def make_table():
    with postgresql_server() as port:
        address = f"postgresql://postgres@127.0.0.1:{port}/postgres"
        with (
            adbc_driver_postgresql.dbapi.connect(address, autocommit=True) as client,
            client.cursor() as cursor,
        ):
            cursor.executescript(f"CREATE USER reader PASSWORD '{PASSWORD}' IN ROLE pg_read_all_data")
            yield functools.partial(SqlTable, address, cursor.executescript)


class TestPages(ListingContract):
    reader = "sql"
    appends = False

    @pytest.fixture
    def table(self, make_table):
        return make_table()

    def test_updates_during_the_job_repeat_no_row(self, filled, out):
        spec = self.start(filled, out)
        filled.execute(f"UPDATE {filled.name} SET k = -1")
        filled.execute(f"VACUUM {filled.name}")
        run(spec)
        assert sm.open(out)["k"].tolist() == list(range(ROWS))

    @pytest.mark.parametrize("name", [None, "pg_am"])  # The catalog's rows are of a permanent transaction.
    def test_other_transactions_and_freezing_are_no_change(self, filled, make_table, out, name):
        filled.options["table"] = name or filled.name
        filled.convert(out)
        make_table().add([1])
        filled.execute(f"VACUUM FREEZE {filled.name}")
        assert run(self.spec(filled, out)).state == "unchanged"

    def test_a_row_that_takes_a_deleted_ones_place_is_a_change(self, table, out):
        table.add([1])
        table.convert(out)
        table.execute(f"SELECT pg_terminate_backend(pid, 9000) {HOLDERS}")
        table.remove(1)
        table.execute(f"VACUUM {table.name}")
        table.add([2])
        assert self.convert(table, out, mode="sync") == [2]

    @pytest.mark.parametrize("is_changed", [False, True])
    def test_a_lost_snapshot_matters_only_if_rows_changed(self, filled, out, is_changed):
        spec = self.start(filled, out)
        filled.execute(f"SELECT pg_terminate_backend(pid, 9000) {HOLDERS}")
        filled.execute(f"UPDATE {filled.name} SET k = -1 WHERE n = {ROWS - 1} AND {is_changed}")
        assert ("is gone: run again" in run(spec).message) == is_changed
        assert filled.convert(out)["k"].tolist() == [*range(ROWS - 1), -1 if is_changed else ROWS - 1]

    @pytest.mark.parametrize(
        "rewrite", ["TRUNCATE {0}", "CREATE INDEX {0}i ON {0} (n DESC); CLUSTER {0} USING {0}i"]
    )
    def test_a_rewritten_table_stops_the_job(self, filled, out, rewrite):
        spec = self.start(filled, out)
        for statement in rewrite.format(filled.name).split(";"):
            filled.execute(statement)
        assert "is gone: run again" in run(spec).message

    def test_a_read_that_fails_is_tried_again(self, filled, out):
        spec = self.start(filled, out)
        filled.execute(f"ALTER TABLE {filled.name} RENAME TO away")
        with pytest.raises(TransientError, match="does not exist"):
            run(spec)
        filled.execute(f"ALTER TABLE away RENAME TO {filled.name}")
        assert run(spec).rows == ROWS


class TestKeyRanges(SqlContract):
    keeps_versions = True


UTC = datetime.UTC
TYPES = [
    ("bigint", [2**63 - 1], [2**63 - 1]),
    ("real", [16777215], [16777215.0]),
    ("numeric", ["0.12345678901234567890", 10], [Decimal("0.12345678901234567890"), 10]),
    ("numeric(60, 2)", ["9" * 58 + ".25"], [Decimal("9" * 58 + ".25")]),
    ("numeric", ["'NaN'", "1.5"], ["NaN", "1.5"]),
    ("money", ["'12.34'"], [Decimal("12.34")]),
    ("date", ["'0001-01-01'"], [datetime.date.min]),
    ("date", ["'infinity'", "'2020-01-02'"], ["infinity", "2020-01-02"]),
    ("timestamp", ["'-infinity'"], ["-infinity"]),
    ("timestamptz", ["'2020-01-02 03:00:00.000001+02'"], [datetime.datetime(2020, 1, 2, 1, 0, 0, 1, UTC)]),
    ("time", ["'24:00'"], ["24:00:00"]),
    ("interval", ["'1 month 2 days 3 us'"], [(1, 2, 3000)]),
    ("int[]", ["'{1,NULL}'", "'{}'"], [[1, None], []]),
    ("int[]", ["'[0:1]={1,2}'"], ["[0:1]={1,2}"]),
    (
        "int[]",
        ["'{{1,2,3},{4,5,6}}'", "'{7}'"],
        [{"data": [1, 2, 3, 4, 5, 6], "shape": [2, 3]}, {"data": [7], "shape": [1]}],
    ),
    ("numeric[]", ["'{1.10}'"], [["1.10"]]),
    ("jsonb", ["'[9007199254740993]'"], ["[9007199254740993]"]),
    ("bytea", [r"'\x00ff'"], [b"\0\xff"]),
    ("aclitem", ["'reader=r/postgres'"], ["reader=r/postgres"]),
    ("int4range", ["'[1,3]'"], ["[1,4)"]),
    ("information_schema.cardinal_number", [3], [3]),
]


def test_types_stay_exact(make_table, out):
    table = make_table(", ".join(f"c{place} {kind}" for place, (kind, _, _) in enumerate(TYPES)))
    table.insert(", ".join(str([*cells, "NULL", "NULL"][row]) for _, cells, _ in TYPES) for row in range(3))
    found = table.columns(out)
    for place, (kind, _, expected) in enumerate(TYPES):
        assert found[f"c{place}"].to_pylist() == [*expected, None, None][:3], kind


@pytest.mark.parametrize(
    "key", ["(n / 7.0)::real", "n / 8.0", "md5(n::text)::uuid", "chr(92) || n", "to_timestamp(n / 7.0)"]
)
def test_keys_of_other_types_lose_nothing(make_table, out, key):
    table = make_table()
    table.options = {"query": f"SELECT n, {key} AS k FROM generate_series(0, 299) AS n", "split_by": "k"}
    assert sorted(table.convert(out, shard_size=1000)["n"]) == list(range(300))


def test_head_reads_only_the_first_rows(make_table):
    query = "SELECT n, 1 / (50000000 - n) AS fails_late FROM (SELECT generate_series(0, 50000000) AS n) AS s"
    frame = sm.read(make_table().address, reader_options={"query": query})
    assert frame.head(3)["n"].tolist() == [0, 1, 2]


def test_an_append_may_bring_more_decimal_places(make_table, out):
    table = make_table("k numeric", split_by="k").insert(["1.5"])
    table.convert(out)
    found = table.insert(["2.125"]).convert(out, mode="append").to_arrow()["k"]
    assert found.to_pylist() == [Decimal("1.5"), Decimal("2.125")]


def test_a_partitioned_table_is_read_whole(make_table, out):
    table = make_table(suffix="PARTITION BY HASH (n)")
    for part in (0, 1):
        table.execute(
            f"CREATE TABLE {table.name}_{part} PARTITION OF {table.name} "
            f"FOR VALUES WITH (MODULUS 2, REMAINDER {part})"
        )
    table.add(range(ROWS))
    table.options["table"] = f"public.{table.name}"
    assert sorted(table.convert(out, shard_size=1000)["n"]) == list(range(ROWS))


def test_a_function_in_a_query_cannot_write(make_table, out):
    table = make_table("n serial")
    table.options = {"query": f"SELECT nextval('{table.name}_n_seq')"}
    with pytest.raises(sm.ShardmillError, match="read-only transaction"):
        table.convert(out)


# The caller uses the client. Then, mid-job, every row changes and the worker that changed them is killed.
SABOTAGED_JOB = """
import os, signal, sys
import adbc_driver_postgresql.dbapi as client
import shardmill as sm

address, table, out = sys.argv[1:]

def execute(sql):
    with client.connect(address, autocommit=True) as connection, connection.cursor() as cursor:
        cursor.executescript(sql)

@sm.batch_function
def copy(batch):
    if 3000 in batch["n"] and not os.path.exists(out + ".killed"):
        os.mkdir(out + ".killed")
        execute(f"UPDATE {table} SET k = -1")
        os.kill(os.getpid(), signal.SIGKILL)
    return {"copy": batch["k"]}

execute("SELECT 1")
sm.read(address, reader_options={"table": table}).map_batches(copy).convert(out, workers=2, shard_size=8000)
"""


def test_a_killed_worker_and_a_writer_leave_the_pinned_rows(make_table, out):
    table = make_table()
    table.add(range(6000))
    subprocess.run([sys.executable, "-c", SABOTAGED_JOB, table.address, table.name, out], check=True)
    assert os.path.exists(f"{out}.killed")
    assert sm.open(out)["copy"].tolist() == list(range(6000))


def test_a_password_is_never_stored_queued_or_printed(make_table, tmp_path, out):
    table = make_table().insert(["1, 1"])
    public = table.address.replace("postgres@", "reader@")
    right, wrong = (public.replace("reader@", f"reader:{password}@") for password in (IN_URL, "hunter3"))
    refused = cli("convert", wrong, "-o", out, f"--reader-option=table={table.name}")
    assert "password authentication failed" in refused.stderr
    with (
        RedisServer(tmp_path, "--appendonly", "yes") as redis,
        Worker(redis.url, tmp_path, env={secret_variable(public): PASSWORD}),
    ):
        sm.submit(right, out, reader_options=table.options, redis=redis.url).wait()
    assert sm.open(out)["n"].tolist() == [1]
    assert verify(out) == []
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert public.encode() in written
    assert b"hunter" not in written + (refused.stdout + refused.stderr).encode()
