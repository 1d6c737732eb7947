"""What Delta, Iceberg and Lance tables all promise. The oracle is each one's own library."""

import datetime
import decimal
import shutil

import pyarrow as pa
import pytest

import shardmill as sm
from support import convert
from support.datasets import numbers, part_names
from support.lakes import Delta, Iceberg, Lance, numbered, rows_of
from support.s3 import upload


@pytest.fixture(params=[Delta, Iceberg, Lance])
def empty(request, tmp_path):
    return request.param(tmp_path / "runs")


@pytest.fixture
def table(empty):
    return empty.append(numbered(range(4))).append(numbered(range(4, 8)))


def test_rows_come_oldest_first_and_verify_after_the_table_has_moved_on(table, out):
    dataset = convert(table.folder, out)
    assert numbers(out) == list(range(8))
    assert [source.partition("/")[0] for source in dataset.sources] == ["runs", "runs"]
    table.delete(5)
    sm.verify(out, sources=True)


def test_values_are_those_that_the_library_reads(empty, out):
    rows = {
        "n": [2**53 + 1, -1, 0],
        "price": pa.array([decimal.Decimal("12345678901234567890.123"), None, 0], pa.decimal128(30, 3)),
        "at": pa.array([datetime.datetime(9999, 1, 2, 3, 4, 5, 6), None, 0], pa.timestamp("us", "UTC")),
        "day": [datetime.date(1, 1, 1), None, datetime.date(2020, 2, 29)],
        "raw": [b"\xff\0", b"", None],
        "trace": [[1.5, None], [], None],
        "probe": [{"id": 1, "tags": ["a"]}, None, {"id": None, "tags": None}],
        "notes": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int64())),
    }
    empty.append(pa.table(rows))
    assert rows_of(convert(empty.folder, out)) == rows_of(empty.read()) == rows_of(pa.table(rows))
    assert (
        convert(empty.folder, out.with_name("one"), include="probe").to_arrow()["probe"][0]["id"].as_py() == 1
    )


def test_an_earlier_version_can_be_named(table, out):
    version = table.version()
    table.delete(1)
    convert(table.folder, out, reader_options={"version": version})
    assert numbers(out) == list(range(8))
    with pytest.raises(sm.UsageError, match="99"):
        convert(table.folder, out.with_name("other"), reader_options={"version": 99})


def test_sync_redoes_only_what_changed(table, out):
    convert(table.folder, out, shard_size=1)
    before = part_names(out)
    table.delete(5)
    table.append(numbered([8]))
    with pytest.raises(sm.UsageError, match="--mode sync"):
        convert(table.folder, out, mode="append")
    assert rows_of(convert(table.folder, out, mode="sync", shard_size=1)) == rows_of(table.read())
    assert before[0] in part_names(out)
    assert before[-1] not in part_names(out)


def test_append_takes_new_rows_and_columns_until_files_are_compacted(table, out):
    convert(table.folder, out)
    table.add_column("extra")
    table.append(numbered([8]).append_column("extra", [[80]]))
    assert rows_of(convert(table.folder, out, mode="append")) == rows_of(table.read())
    table.compact()
    with pytest.raises(sm.UsageError, match=r"the table no longer has runs/.*--mode sync"):
        convert(table.folder, out, mode="append")
    assert rows_of(convert(table.folder, out, mode="sync")) == rows_of(table.read())


def test_an_empty_table_has_its_columns_and_takes_appends(empty, out):
    empty.append(numbered([]))
    assert convert(empty.folder, out).to_arrow().column_names[:2] == ["n", "word"]
    empty.append(numbered([1]))
    convert(empty.folder, out, mode="append")
    assert numbers(out) == [1]


def test_a_version_that_was_cleaned_away_is_never_mixed_with_the_next(table, out):
    convert(table.folder, out)
    table.compact()
    table.clean()
    with pytest.raises(sm.ShardmillError, match="no longer has"):
        sm.verify(out, sources=True)


def test_a_copy_in_a_bucket_is_read_from_there(table, bucket, out):
    table.delete(2)
    expected = rows_of(table.read())
    upload(table.folder, f"{bucket}/copy")
    shutil.rmtree(table.folder)
    assert rows_of(convert(f"{bucket}/copy", out)) == expected


def test_the_folder_of_data_files_is_refused(table, out):
    with pytest.raises(sm.UsageError, match=r"runs is an? \w+ table"):
        convert(table.folder / ("*.parquet" if isinstance(table, Delta) else "data"), out)


def test_a_stores_refusal_is_reported_without_the_keys_that_it_quotes(table, bucket, s3_server, out):
    upload(table.folder, f"{bucket}/t")
    quoting = "<Error><Code>InvalidToken</Code><Token-0>hunter2</Token-0></Error>"
    s3_server.control(faults=[{"path": "/t/", "times": 99, "status": 400, "body": quoting}])
    with pytest.raises(sm.ShardmillError, match="400") as caught:
        convert(f"{bucket}/t", out)
    assert "hunter2" not in str(caught.value)
