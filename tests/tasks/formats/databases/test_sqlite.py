import contextlib
import functools
import sqlite3
import subprocess
import sys

import pytest

import shardmill as sm
from shardmill.tasks.formats.databases.sql.sqlite import Sqlite
from support import convert, verify
from support.listing_contract import ListingContract
from support.sql_tables import SqlContract, SqlTable


@pytest.fixture
def make_table(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "a b.db", isolation_level=None)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF")
        yield functools.partial(SqlTable, f"sqlite:///{tmp_path}/a b.db", connection.execute)


class TestOneStream(ListingContract):
    reader = "sql"
    appends = shards = False

    @pytest.fixture
    def table(self, make_table):
        return make_table()


class TestKeyRanges(SqlContract):
    pass


@pytest.mark.parametrize("padding", [0, 300])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["NULL", 2**53 + 1], [None, 2**53 + 1]),
        ([1, 1.5], [1.0, 1.5]),
        ([2**53 + 1, 0.5], ["9007199254740993", "0.5"]),
        ([0.1234567890123, "'x'"], ["0.1234567890123", "x"]),
        (["'é'", "x'ff'"], ["é".encode(), b"\xff"]),
        (["x'ff'", 12], [b"\xff", b"12"]),
    ],
)
def test_mixed_columns_stay_exact(make_table, out, cells, expected, padding):
    table = make_table("v").insert([cells[0]] * padding + cells)
    assert table.columns(out)["v"].to_pylist() == [expected[0]] * padding + expected


def test_keys_of_mixed_types_lose_nothing(make_table, out):
    keys = [key for n in range(150) for key in (n, n + 0.1, f"'{n}'", f"x'{n:02x}'", "NULL")]
    table = make_table("n, k", split_by="k").insert(f"{n}, {key}" for n, key in enumerate(keys))
    assert sorted(table.convert(out, shard_size=1000)["n"]) == list(range(len(keys)))


@pytest.mark.parametrize("suffix", ["", "WITHOUT ROWID"])
def test_an_index_does_not_choose_the_order(make_table, out, suffix):
    table = make_table("id INTEGER PRIMARY KEY, n, wide", suffix).insert(["1, 9, 0", "2, 8, 0"])
    table.execute(f"CREATE INDEX by_n ON {table.name} (n)")
    assert table.convert(out, include=["n"])["n"].tolist() == [9, 8]


def test_a_client_that_a_fork_breaks_runs_in_another_process(make_table, out, monkeypatch):
    monkeypatch.setattr(Sqlite, "survives_fork", False)
    monkeypatch.setattr(Sqlite, "open", None)  # In this process alone.
    table = make_table(split_by="k").insert(["1, 1"])
    table.convert(out)
    assert table.insert(["2, 2"]).convert(out, mode="append")["n"].tolist() == [1, 2]


# A batch function that writes to the table, the first `writes` times that it sees the row 300.
DISTURBED_JOB = """
import sqlite3, sys
import shardmill as sm

address, table, out, writes = sys.argv[1:]

@sm.batch_function
def disturb(batch):
    if 300 in batch["n"]:
        with sqlite3.connect(address.removeprefix("sqlite:///")) as database:
            database.execute(f"UPDATE {table} SET version = version + 1 WHERE version < {writes}")
    return {"seen": batch["version"]}

rows = sm.read(address, reader_options={"table": table, "split_by": "n"})
rows.map_batches(disturb).convert(out, workers=1, shard_size=2000)
"""


@pytest.mark.parametrize("writes", [2, 3])
def test_a_job_whose_version_is_lost_starts_again_twice(make_table, out, writes):
    table = make_table("n, version").insert(f"{n}, 0" for n in range(600))
    command = [sys.executable, "-c", DISTURBED_JOB, table.address, table.name, out, str(writes)]
    job = subprocess.run(command, capture_output=True, text=True)
    if writes == 2:
        assert sm.open(out)["seen"].tolist() == [2] * 600
    else:
        assert "is gone: run again" in job.stderr


def test_head_reads_only_the_first_rows(make_table):
    endless = "WITH RECURSIVE s(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM s) SELECT n FROM s"
    frame = sm.read(make_table().address, reader_options={"query": endless})
    assert frame.head(3)["n"].tolist() == [0, 1, 2]


def test_a_relative_path_is_stored_whole(make_table, tmp_path, out, monkeypatch):
    table = make_table().insert(["1, 1"])
    monkeypatch.chdir(tmp_path)
    convert("sqlite:///a b.db", out, reader_options=table.options)
    monkeypatch.chdir("/")
    assert verify(out) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "table=NAME or query=SQL"),
        ({"table": "t", "query": "SELECT 1"}, "not both"),
        ({"query": "SELECT 1 AS a", "split_by": "b"}, "no column 'b' for split_by: choose from a"),
    ],
)
def test_wrong_options_are_explained(make_table, out, options, message):
    with pytest.raises(sm.UsageError, match=message):
        convert(make_table().address, out, reader_options=options)


def test_a_missing_file_is_not_created(tmp_path, out):
    with pytest.raises(sm.UsageError, match="there is no file"):
        convert(f"sqlite:///{tmp_path}/none.db", out, reader_options={"table": "t"})
    assert not (tmp_path / "none.db").exists()
