"""Time each database's reader beside a plain loop on its client. The servers share the same cores.

They are those of the tests, so run `make test-services` first, and put `tests` on PYTHONPATH.
"""

import argparse
import contextlib
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow.dataset

from benchmarks.measure import SHARDMILL, measure, race
from support import database_servers as servers

COLUMNS = "n BIGINT PRIMARY KEY, label INT, x DOUBLE PRECISION, name VARCHAR(40)"
NUMBERS = "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {})"


@contextlib.contextmanager
def sqlite(folder: Path, rows: int) -> Iterator[str]:
    values = f"{NUMBERS.format(rows)} SELECT n, n % 10, n / 7.0, hex(randomblob(16)) FROM s"
    sqlite3.connect(folder / "a.db").executescript(f"CREATE TABLE t ({COLUMNS}); INSERT INTO t {values}")
    yield f"sqlite:///{folder}/a.db"


@contextlib.contextmanager
def postgresql(folder: Path, rows: int) -> Iterator[str]:
    import adbc_driver_postgresql.dbapi

    values = f"{NUMBERS.format(rows)} SELECT n::bigint, n % 10 k, n / 7::float x, md5(n::text) FROM s"
    with servers.postgresql_server() as port:
        url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
        with adbc_driver_postgresql.dbapi.connect(url, autocommit=True) as client, client.cursor() as cursor:
            cursor.executescript(f"CREATE TABLE t AS {values}")
            cursor.executescript("VACUUM ANALYZE t")
        yield url


@contextlib.contextmanager
def mysql(folder: Path, rows: int) -> Iterator[str]:
    import pymysql

    values = f"{NUMBERS.format(rows)} SELECT n, n % 10, n / 7e0, hex(random_bytes(16)) FROM s"
    with servers.mysql_server(folder) as port:
        execute = pymysql.connect(host="127.0.0.1", port=port, user="root", autocommit=True).cursor().execute
        execute(f"SET cte_max_recursion_depth = {rows}")
        for statement in (
            "CREATE DATABASE lab",
            f"CREATE TABLE lab.t ({COLUMNS})",
            f"INSERT INTO lab.t {values}",
        ):
            execute(statement)
        yield f"mysql://root@127.0.0.1:{port}/lab"


@contextlib.contextmanager
def clickhouse(folder: Path, rows: int) -> Iterator[str]:
    import clickhouse_connect

    values = (
        f"SELECT number AS n, n % 10 AS label, n / 7 AS x, hex(MD5(toString(n))) AS name FROM numbers({rows})"
    )
    with servers.clickhouse_server(folder) as port:
        url = f"clickhouse://127.0.0.1:{port}/default"
        clickhouse_connect.get_client(dsn=url).command(
            f"CREATE TABLE t ENGINE MergeTree ORDER BY n AS {values}"
        )
        yield url


@contextlib.contextmanager
def mongodb(folder: Path, rows: int) -> Iterator[str]:
    import pymongo

    with servers.mongodb_server(folder) as port, pymongo.MongoClient("127.0.0.1", port) as client:
        client.lab.t.insert_many(
            {"_id": n, "label": n % 10, "x": n / 7, "name": f"{n:032}"} for n in range(rows)
        )
        yield f"mongodb://127.0.0.1:{port}/lab"


@contextlib.contextmanager
def kafka(folder: Path, rows: int) -> Iterator[str]:
    from confluent_kafka import Producer

    with servers.kafka_server() as broker:
        # The mock keeps 5 MB of each partition, as compressed.
        producer = Producer({"bootstrap.servers": broker, "compression.type": "zstd", "log_level": 0})
        for n in range(rows):
            producer.produce("t", b"%050d" % (n % 10), b"key", n % 4)
            if n % 50_000 == 0:
                producer.flush()
        producer.flush()
        yield f"kafka://{broker}/t"


# The server, the number of rows, and the reader options.
CASES = {
    "sqlite": (sqlite, 1_000_000, ["table=t"]),
    "sqlite-split": (sqlite, 1_000_000, ["table=t", "split_by=n"]),
    "postgresql": (postgresql, 3_000_000, ["table=t"]),
    "mysql": (mysql, 500_000, ["table=t"]),
    "mysql-split": (mysql, 500_000, ["table=t", "split_by=n"]),
    "clickhouse": (clickhouse, 4_000_000, ["table=t"]),
    "mongodb": (mongodb, 500_000, ["collection=t"]),
    "kafka": (kafka, 1_000_000, []),
}


def run(case: str, scale: float, repeats: int, *, has_loop: bool) -> list[str]:
    server, rows, options = CASES[case]
    rows = int(rows * scale)
    with tempfile.TemporaryDirectory() as folder, server(Path(folder), rows) as url:
        ours, theirs = Path(folder, "ours"), Path(folder, "loop")
        command = [*SHARDMILL, "convert", url, "-o", ours, "--workers=2"]
        command += [f"--reader-option={option}" for option in options]
        if not has_loop:
            return [f"{measure(command).megabytes:.0f} MB"]
        loop = [sys.executable, "-m", "benchmarks.peers.databases", url, theirs]
        mine, plain = race({"ours": (command, ours), "loop": (loop, theirs)}, repeats).values()
        if {pyarrow.dataset.dataset(at, format="arrow").count_rows() for at in (ours / "data", theirs)} != {
            rows
        }:
            sys.exit(f"shardmill or the loop did not write {rows:,} rows from {case}")
    cells = [f"{one.seconds:.2f} s, {one.megabytes:.0f} MB" for one in (mine, plain)]
    return [f"{rows:,}", *cells, f"{plain.seconds / mine.seconds:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--memory", action="store_true", help="instead, compare a job with one ten times its size"
    )
    options = parser.parse_args()
    headings = ["A job", "Ten times the size"] if options.memory else ["Rows", "shardmill", "Loop", "Speed"]
    print(f"| Case | {' | '.join(headings)} |\n{'|---' * (len(headings) + 1)}|")
    scales = [options.scale / 10, options.scale] if options.memory else [options.scale]
    for case in options.cases:
        runs = (run(case, scale, options.repeats, has_loop=not options.memory) for scale in scales)
        print(f"| {case} | {' | '.join(cell for cells in runs for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main()
