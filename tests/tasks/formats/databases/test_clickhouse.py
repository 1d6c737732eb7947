import datetime
import functools
from decimal import Decimal

import clickhouse_connect
import pytest

import shardmill as sm
from support.database_servers import IN_URL, clickhouse_server
from support.listing_contract import ListingContract
from support.sql_tables import SqlContract, SqlTable

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def make_table(tmp_path_factory):
    with clickhouse_server(tmp_path_factory.mktemp("clickhouse")) as port:
        client = clickhouse_connect.get_client(host="127.0.0.1", port=port)
        usual = {"columns": "n Int64, k Nullable(Int64)", "suffix": "ENGINE MergeTree ORDER BY n"}
        table = functools.partial(SqlTable, f"clickhouse://reader:{IN_URL}@127.0.0.1:{port}", client.command)
        yield lambda *given, **options: table(**usual | dict(zip(usual, given, strict=False)) | options)


class TestOneStream(ListingContract):
    reader = "sql"
    appends = shards = False

    @pytest.fixture
    def table(self, make_table):
        return make_table()


class TestKeyRanges(SqlContract):
    pass


MOMENT = datetime.datetime(2020, 1, 2, 1, tzinfo=datetime.UTC)
TYPES = [
    ("UInt64", 2**64 - 1, 2**64 - 1),
    ("Int256", f"'{-(2**200)}'", str(-(2**200))),
    ("Decimal(38, 20)", "'0.12345678901234567891'", Decimal("0.12345678901234567891")),
    ("Date", "'2020-01-02'", MOMENT.date()),
    ("DateTime", int(MOMENT.timestamp()), MOMENT),
    ("Array(Nullable(DateTime('Asia/Tokyo')))", "['2020-01-02 10:00:00', NULL]", [MOMENT, None]),
    ("DateTime64(6, 'UTC')", "'2020-01-02 01:00:00.000001'", MOMENT.replace(microsecond=1)),
    ("Enum8('a)' = 5, 'it''s' = 7)", 7, "it's"),
    ("String", "unhex('ff')", b"\xff"),
    ("LowCardinality(Nullable(String))", "'é'", "é"),
    ("Array(Array(String))", "[['a'], []]", [["a"], []]),
    ("Tuple(Date Date, b Enum8('x' = 1))", "('2020-01-02', 'x')", {"Date": MOMENT.date(), "b": "x"}),
    ("Map(String, IPv4)", "map('a', '1.2.3.4')", [("a", "1.2.3.4")]),
    ("UUID", "'00112233-4455-6677-8899-aabbccddeeff'", "00112233-4455-6677-8899-aabbccddeeff"),
    ("JSON", """'{"a": 9007199254740993}'""", '{"a":9007199254740993}'),
    ("Bool", "true", True),
]


def test_types_stay_exact(make_table, out):
    table = make_table(
        ", ".join(["n Int8", *(f"c{place} {kind}" for place, (kind, _, _) in enumerate(TYPES))])
    )
    found = table.insert([", ".join(["0", *(str(cell) for _, cell, _ in TYPES)])]).columns(out)
    for place, (kind, _, expected) in enumerate(TYPES):
        assert found[f"c{place}"].to_pylist() == [expected], kind


def test_replaced_rows_are_left_out(make_table, out):
    table = make_table(suffix="ENGINE ReplacingMergeTree ORDER BY n")
    table.execute(f"SYSTEM STOP MERGES {table.name}")
    table.insert(["0, 1", "1, 1"]).insert(["0, 2"])
    assert table.execute(f"SELECT count() FROM {table.name}") == 3
    assert table.convert(out)["k"].tolist() == [2, 1]


def test_a_merge_during_the_job_changes_nothing(make_table, out):
    table, contract = make_table(split_by="k"), TestKeyRanges()
    table.execute(f"SYSTEM STOP MERGES {table.name}")
    table.add(range(300, 600))
    table.add(range(300))
    contract.start(table, out)
    table.execute(f"SYSTEM START MERGES {table.name}")
    table.execute(f"OPTIMIZE TABLE {table.name} FINAL")
    assert contract.convert(table, out) == list(range(600))


def test_times_in_a_repeated_hour_make_exact_keys(make_table, out):
    table = make_table("n Int64, k DateTime('Europe/Paris')", split_by="k")
    table.insert(f"{n}, {1603584000 + 20 * n}" for n in range(300))
    assert table.convert(out, shard_size=500)["n"].tolist() == list(range(300))


def test_a_key_with_nan_is_refused(make_table, out):
    table = make_table("n Int64, k Float64", split_by="k").insert(["0, 1", "1, nan"])
    with pytest.raises(sm.UsageError, match="no place in its order"):
        table.convert(out)
