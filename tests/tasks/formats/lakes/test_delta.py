import datetime
import decimal
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill as sm
from support import convert
from support.datasets import catalog, numbers
from support.lakes import (
    Delta,
    commit_actions,
    delete_by_vector,
    last,
    numbered,
    reader_features,
    rows_of,
)


@pytest.mark.parametrize("storage", "uip")
def test_deletion_vectors_apply_across_row_groups_and_shards(tmp_path, out, storage):
    from deltalake import WriterProperties

    table = Delta(tmp_path / "a b", writer_properties=WriterProperties(max_row_group_size=100))
    table.append(numbered(range(1000)))
    deleted = {*random.Random(storage).sample(range(1000), 200), *range(300, 400), 0, 999}
    delete_by_vector(table, deleted, storage)
    assert rows_of(convert(table.folder, out, shard_size=4000)) == rows_of(table.read())
    assert numbers(out) == [n for n in range(1000) if n not in deleted]
    assert len(catalog(out).parts) > 1
    delete_by_vector(table, deleted | set(range(10)), storage)
    assert rows_of(convert(table.folder, out, mode="sync")) == rows_of(table.read())


def test_a_damaged_deletion_vector_fails_its_file(tmp_path, out):
    table = Delta(tmp_path / "t").append(numbered(range(9)))
    delete_by_vector(table, [3], "u")
    (path,) = table.folder.glob("ab/*.bin")
    path.write_bytes(path.read_bytes()[:-6] + b"\4" + path.read_bytes()[-5:])
    with pytest.raises(sm.JobError, match="deletion vector is damaged"):
        convert(table.folder, out)


@pytest.mark.parametrize("mode", ["none", "name", "id"])
def test_partition_values_come_from_the_log_with_their_types(tmp_path, out, mode):
    rows = {
        "n": [1, 2, 3],
        "site": ["a b/%41=é", None, "007"],
        "day": [datetime.date(2020, 1, 2), None, datetime.date(2020, 1, 2)],
        "at": pa.array([1, 2, None], pa.timestamp("us", "UTC")),
        "dose": [decimal.Decimal("1.50")] * 3,
        "hits": [[{"x": 1}, None], None, []],
    }
    partitions, settings = ["site", "day", "at", "dose"], {"delta.columnMapping.mode": mode}
    table = Delta(tmp_path / "t", partition_by=partitions, configuration=settings).append(pa.table(rows))
    assert rows_of(convert(table.folder, out)) == rows_of(table.read()) == rows_of(pa.table(rows))
    assert len(convert(table.folder, tmp_path / "sites", include="site")) == 3


@pytest.mark.parametrize("mode", ["name", "id"])
def test_sync_follows_columns_that_swap_their_names(tmp_path, out, mode):
    table = Delta(tmp_path / "t", configuration={"delta.columnMapping.mode": mode})
    table.append(pa.table({"n": [1], "a": [2], "b": [{"x": 3, "y": 4}]}))
    convert(table.folder, out)
    metadata = last(table, "metaData")
    schema = json.loads(metadata["schemaString"])
    for one, other in (schema["fields"][1:], schema["fields"][2]["type"]["fields"]):
        one["name"], other["name"] = other["name"], one["name"]
    commit_actions(table.folder, {"metaData": metadata | {"schemaString": json.dumps(schema)}})
    expected = [{"n": 1, "b": 2, "a": {"y": 3, "x": 4}}]
    assert rows_of(convert(table.folder, out, mode="sync")) == rows_of(table.read()) == expected


@pytest.mark.parametrize("feature", ["futureThing", "variantShredding-preview", "catalogManaged"])
def test_an_unknown_feature_is_refused_by_name(tmp_path, out, feature):
    table = Delta(tmp_path / "t").append(numbered([1]))
    commit_actions(table.folder, reader_features(feature))
    with pytest.raises(sm.UsageError, match=f"(?i){feature[:7]}"):
        convert(table.folder, out)


def test_a_file_outside_the_folder_is_read_only_if_asked(tmp_path, out):
    table = Delta(tmp_path / "t").append(numbered([1]))
    pq.write_table(numbered([2]), other := tmp_path / "private.parquet")
    commit_actions(table.folder, {"add": last(table, "add") | {"path": other.as_uri()}})
    with pytest.raises(sm.UsageError, match=r"private\.parquet, which is outside"):
        convert(table.folder, out)
    convert(table.folder, out, reader_options={"outside": True})
    assert sorted(numbers(out)) == [1, 2]


@pytest.mark.corpus
@pytest.mark.parametrize(("name", "count"), [("table-with-dv-small", 8), ("table_with_column_mapping", 5)])
def test_tables_that_databricks_wrote(corpus, out, name, count):
    table = Delta(corpus / f"tables/delta-rs__{name}")
    key = table.read().column_names[-1]
    assert rows_of(convert(table.folder, out), key) == rows_of(table.read(), key)
    assert len(sm.open(out)) == count
