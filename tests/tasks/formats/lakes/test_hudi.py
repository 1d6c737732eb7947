"""No Python library writes Hudi. Copy-on-write tables are laid out by hand, and Spark wrote the corpus's."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill as sm
from support import convert
from support.datasets import numbers, part_names
from support.lakes import numbered, rows_of
from support.s3 import upload

PROPERTIES = """hoodie.table.name=t
hoodie.table.type=COPY_ON_WRITE
hoodie.table.version=6
hoodie.timeline.layout.version=1
hoodie.table.recordkey.fields=n
hoodie.table.keygenerator.class=org.apache.hudi.keygen.NonpartitionedKeyGenerator
"""
FIELDS = [{"name": "n", "type": ["null", "long"]}, {"name": "word", "type": ["null", "string"]}]


def commit(folder, day, groups, *, is_complete=True):
    """Write a new base file for each file group."""
    instant, written = f"202401{day:02}000000000", []
    for group, values in groups.items():
        name, rows = f"{group}-0_0-0-0_{instant}.parquet", numbered(values)
        for column in ("file_name", "partition_path", "record_key", "commit_seqno", "commit_time"):
            rows = rows.add_column(0, f"_hoodie_{column}", [[instant] * len(rows)])
        pq.write_table(rows, folder / name)
        written.append({"fileId": f"{group}-0", "path": name})
    schema = json.dumps({"type": "record", "name": "t", "fields": FIELDS})
    metadata = {"partitionToWriteStats": {"": written}, "extraMetadata": {"schema": schema}}
    (folder / f".hoodie/{instant}.{'commit' if is_complete else 'inflight'}").write_text(json.dumps(metadata))


@pytest.fixture
def table(tmp_path):
    (tmp_path / "t/.hoodie").mkdir(parents=True)
    (tmp_path / "t/.hoodie/hoodie.properties").write_text(PROPERTIES)
    commit(tmp_path / "t", 1, {"a": [1, 2], "b": [3, 4]})
    return tmp_path / "t"


def read(folder):
    from hudi import HudiTable

    rows = pa.Table.from_batches(HudiTable(str(folder)).read())
    return rows.select([name for name in rows.column_names if not name.startswith("_hoodie")])


def test_sync_takes_the_newest_committed_file_of_each_group(table, out):
    convert(table, out, shard_size=1)
    kept = part_names(out)[0]
    commit(table, 2, {"b": [4, 5]})
    commit(table, 3, {"a": [99]}, is_complete=False)
    with pytest.raises(sm.UsageError, match="--mode sync"):
        convert(table, out, mode="append")
    assert rows_of(convert(table, out, mode="sync", shard_size=1)) == rows_of(read(table))
    assert numbers(out) == [1, 2, 4, 5]
    assert kept in part_names(out)
    sm.verify(out, sources=True)


def test_an_earlier_version_is_read_from_a_bucket(table, bucket, out):
    commit(table, 3, {"b": [5]})
    convert(upload(table, f"{bucket}/t"), out, reader_options={"version": "20240102"})
    assert numbers(out) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("path", "text", "name"),
    [
        ("hoodie.properties", PROPERTIES + "hoodie.bootstrap.base.path=/old", "bootstrap"),
        (
            "hoodie.properties",
            PROPERTIES + "hoodie.datasource.write.drop.partition.columns=true",
            "drop.part",
        ),
        (".schema/1.schemacommit", "{}", "schema on read"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(table, out, path, text, name):
    (table / ".hoodie/.schema").mkdir()
    (table / ".hoodie" / path).write_text(text)
    with pytest.raises(sm.UsageError, match=name):
        convert(table, out)


@pytest.mark.corpus
@pytest.mark.parametrize(("name", "count"), [("v6_trips_8i3d", 5), ("v6_trips_8i1u", 8)])
def test_logs_are_merged_once_they_are_committed(corpus, tmp_path, out, name, count):
    shutil.unpack_archive(corpus / f"tables/hudi-rs__{name}.zip", tmp_path)
    first, second = sorted((table := tmp_path / name).glob(".hoodie/*.deltacommit"))
    expected = rows_of(read(table), "uuid")
    second.rename(tmp_path / "held back")
    before = rows_of(convert(table, out), "uuid")
    (tmp_path / "held back").rename(second)
    assert rows_of(convert(table, out, mode="sync"), "uuid") == expected != before
    assert (len(before), len(expected)) == (8, count)
    assert (
        rows_of(convert(table, tmp_path / "first", reader_options={"version": first.stem}), "uuid") == before
    )
