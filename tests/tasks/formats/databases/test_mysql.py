import datetime
import functools
import random
from decimal import Decimal

import pymysql
import pytest

import shardmill as sm
from support import cli
from support.database_servers import IN_URL, PASSWORD, mysql_server
from support.listing_contract import ListingContract
from support.sql_tables import SqlContract, SqlTable

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def make_table(tmp_path_factory):
    with (
        mysql_server(tmp_path_factory.mktemp("mysql")) as port,
        pymysql.connect(host="127.0.0.1", port=port, user="root", autocommit=True) as client,
    ):
        execute = client.cursor().execute
        execute("CREATE USER reader IDENTIFIED BY %s", [PASSWORD])
        for statement in ("CREATE DATABASE lab", "USE lab", "GRANT SELECT ON lab.* TO reader"):
            execute(statement)
        execute("SET sql_mode = '', time_zone = '+02:00'")
        yield functools.partial(SqlTable, f"mysql://root@127.0.0.1:{port}/lab", execute)


class TestOneStream(ListingContract):
    reader = "sql"
    appends = shards = False

    @pytest.fixture
    def table(self, make_table):
        return make_table("n BIGINT PRIMARY KEY, k BIGINT")


class TestKeyRanges(SqlContract):
    quote = "`"


TYPES = [
    ("FLOAT", 16777215, 16777215.0),
    ("FLOAT", 0.1, 0.10000000149011612),
    ("DOUBLE", "0.30000000000000004e0", 0.1 + 0.2),
    ("BIGINT UNSIGNED", 2**64 - 1, 2**64 - 1),
    ("TINYINT", -128, -128),
    ("INT(5) ZEROFILL", 42, 42),
    ("DECIMAL(65, 30)", f"-{'9' * 35}.{'1' * 30}", Decimal(f"-{'9' * 35}.{'1' * 30}")),
    ("DECIMAL(4, 2) UNSIGNED", "99.25", Decimal("99.25")),
    ("BIT(64)", 2**63 + 1, 2**63 + 1),
    ("YEAR", 2024, 2024),
    ("DATE", "'9999-12-31'", datetime.date.max),
    ("DATE", "'2020-00-00'", "2020-00-00"),
    ("DATETIME", "'0000-00-00'", "0000-00-00 00:00:00"),
    ("DATETIME(6)", "'2020-01-02 03:04:05.000006'", datetime.datetime(2020, 1, 2, 3, 4, 5, 6)),
    ("TIMESTAMP NULL", "'2020-01-02 03:00:00'", datetime.datetime(2020, 1, 2, 1, tzinfo=datetime.UTC)),
    ("TIME(6)", "'-100:00:01.000002'", -datetime.timedelta(hours=100, seconds=1, microseconds=2)),
    ("VARCHAR(9) CHARACTER SET latin1", "'é'", "é"),
    ("VARCHAR(9) COLLATE utf8mb4_bin", "'😀'", "😀"),
    ("BLOB", "x'00ff'", b"\0\xff"),
    ("ENUM('b', 'a')", "'a'", "a"),
    ("JSON", "'[9007199254740993]'", "[9007199254740993]"),
]


def test_cells_of_any_length_are_those_that_pymysql_gives(make_table, out):
    chance, table = random.Random(0), make_table("n INT PRIMARY KEY, a LONGBLOB, b LONGBLOB")
    sizes = ["NULL", 0, 1, 250, 251, 252, 255, 2**16 - 1, 2**16]
    pairs = [(2**24 - 9, 0), (2**24, 1), *(chance.choices(sizes, k=2) for _ in range(200))]
    table.insert(
        ", ".join([str(n), *(f"repeat(x'{chance.randrange(248, 256):x}', {size})" for size in pair)])
        for n, pair in enumerate(pairs)
    )
    table.execute(f"SELECT * FROM {table.name}")
    expected = list(table.execute.__self__.fetchall())
    found = table.convert(out).to_arrow().select(["n", "a", "b"]).to_pylist()
    assert [tuple(row.values()) for row in found] == expected


def test_types_stay_exact(make_table, out):
    table = make_table(", ".join(f"c{place} {kind}" for place, (kind, _, _) in enumerate(TYPES)))
    table.insert([", ".join(str(cell) for _, cell, _ in TYPES), ", ".join(["NULL"] * len(TYPES))])
    found = table.columns(out)
    for place, (kind, _, expected) in enumerate(TYPES):
        assert found[f"c{place}"].to_pylist() == [expected, None], kind


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("FLOAT", "{} / 7"),
        ("DECIMAL(30, 2)", "9007199254740993 + {} / 100"),
        ("VARBINARY(9)", "unhex(hex({}))"),
        ("VARCHAR(9)", "concat(IF({0} % 2, 'a\\\\', 'A\\\\'), {0} DIV 3)"),
        ("TIMESTAMP(6)", "from_unixtime(9 + {} / 8)"),
    ],
)
def test_keys_of_other_types_lose_nothing(make_table, out, kind, key):
    table = make_table(f"n INT, k {kind}", split_by="k").insert(f"{n}, {key.format(n)}" for n in range(300))
    assert sorted(table.convert(out, shard_size=500)["n"]) == list(range(300))


def test_a_key_that_sorts_and_compares_differently_is_refused(make_table, out):
    table = make_table("k ENUM('b', 'a')", split_by="k").insert(["'a'", "'b'"])
    with pytest.raises(sm.UsageError, match="no place in its order"):
        table.convert(out)


def test_a_password_logs_in_and_is_not_stored(make_table, out):
    table = make_table().insert(["1, 1"])
    address = table.address.replace("root@", f"reader:{IN_URL}@")
    assert cli("convert", address, "-o", out, f"--reader-option=table={table.name}").returncode == 0
    assert not [path for path in out.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]


def test_a_url_cannot_set_the_clients_other_arguments(make_table, out):
    table = make_table()
    table.address += "?init_command=SELECT+1"
    with pytest.raises(sm.UsageError, match="no parameter 'init_command'"):
        table.convert(out)
