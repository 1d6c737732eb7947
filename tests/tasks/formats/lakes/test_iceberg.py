import datetime
import json
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill as sm
from support import convert
from support.datasets import numbers
from support.lakes import Iceberg, deletion_vector, numbered, rows_of


@pytest.fixture
def table(tmp_path):
    return Iceberg(tmp_path / "t", properties={"write.parquet.row-group-limit": "50"})


def add_file(table, path, content, file_format="PARQUET"):
    """Commit a kind of file that pyiceberg knows but does not write."""
    from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
    from pyiceberg.typedef import Record

    file = DataFile.from_args(
        content=DataFileContent[content],
        file_path=path.as_uri(),
        file_format=FileFormat[file_format],
        partition=Record(),
        record_count=1,
        file_size_in_bytes=path.stat().st_size,
    )
    file.spec_id = 0
    with table.open().transaction() as change, change.update_snapshot().fast_append() as append:
        append.append_data_file(file)


def write_puffin(path, deleted):
    body, blobs = b"PFA1", []
    for target, positions in deleted.items():
        vector = deletion_vector(positions)
        properties = {"referenced-data-file": target, "cardinality": str(len(positions))}
        blob = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
        blobs.append(blob | {"offset": len(body), "length": len(vector), "properties": properties})
        body += vector
    footer = json.dumps({"blobs": blobs}).encode()
    path.write_bytes(body + b"PFA1" + footer + len(footer).to_bytes(4, "little") + bytes(4) + b"PFA1")


@pytest.mark.parametrize("file_format", ["PARQUET", "PUFFIN"])
def test_deletes_apply_to_their_own_files_even_once_the_table_has_moved(table, tmp_path, out, file_format):
    table.append(numbered(range(200))).append(numbered(range(200, 400)))
    choose = random.Random(0).sample
    deleted = {
        task.file.file_path: sorted(choose(range(200), 60)) for task in table.open().scan().plan_files()
    }
    path = table.folder / "data/deletes"
    if file_format == "PUFFIN":
        write_puffin(path, deleted)
    else:
        pairs = [{"file_path": target, "pos": at} for target in sorted(deleted) for at in deleted[target]]
        pq.write_table(pa.Table.from_pylist(pairs), path, row_group_size=50)
    add_file(table, path, "POSITION_DELETES", file_format)
    expected = rows_of(table.read())
    assert len(expected) == 280
    assert rows_of(convert(shutil.move(table.folder, tmp_path / "moved"), out, shard_size=1000)) == expected


@pytest.mark.parametrize(
    ("content", "file_format", "name"),
    [("EQUALITY_DELETES", "PARQUET", "equality deletes"), ("DATA", "AVRO", "AVRO files")],
)
def test_what_cannot_be_read_is_refused_by_name(table, out, content, file_format, name):
    table.append(numbered([1]))
    (path := table.folder / "data/other").write_bytes(b"rows")
    add_file(table, path, content, file_format)
    with pytest.raises(sm.UsageError, match=f"uses {name}, which cannot be read"):
        convert(table.folder, out)


def test_columns_are_followed_by_id_through_renames_drops_and_promotions(table, out):
    from pyiceberg.types import LongType, StringType

    table.append(pa.table({"n": pa.array([1], "int32"), "a": ["x"], "old": ["y"], "s": [[{"p": 1, "q": 2}]]}))
    convert(table.folder, out)
    with table.open().update_schema() as change:
        change.rename_column("a", "b").delete_column("old").update_column("n", LongType())
        change.rename_column("s.element.p", "r")
    table.open().update_schema().add_column("old", StringType()).commit()
    expected = [{"n": 1, "b": "x", "s": [{"r": 1, "q": 2}], "old": None}]
    assert rows_of(convert(table.folder, out, mode="sync")) == rows_of(table.read()) == expected


def test_imported_files_are_read_by_mapped_names_and_take_partition_values(table, out):
    day = datetime.date(2020, 1, 2)
    rows = pa.table({"n": [1, 2], "day": [day, day]})
    table.create(rows.schema).update_spec().add_identity("day").commit()
    pq.write_table(rows, path := table.folder / "imported.parquet")
    table.open().add_files([path.as_uri()])
    pq.write_table(rows.select(["n"]), path)  # As Hive's files are.
    table.open().update_schema().rename_column("n", "m").commit()
    expected = [{"m": 1, "day": day}, {"m": 2, "day": day}]
    assert rows_of(convert(table.folder, out), "m") == rows_of(table.read(), "m") == expected


def test_a_tag_is_a_version(table, out):
    table.append(numbered([1])).open().manage_snapshots().create_tag(table.version(), "first").commit()
    convert(table.append(numbered([2])).folder, out, reader_options={"version": "first"})
    assert numbers(out) == [1]


def test_doubt_about_the_current_metadata_is_an_error(table, out):
    table.append(numbered([1])).append(numbered([2]))
    table.catalog.drop_table(table.name)
    current = table.append(numbered([3])).open().metadata_location.rpartition("/")[2]
    with pytest.raises(sm.UsageError, match="metadata of several tables"):
        convert(table.folder, out)
    shutil.copy(table.folder / "metadata" / current, table.folder / "metadata/00002-rival.metadata.json")
    with pytest.raises(sm.UsageError, match="may be current"):
        convert(table.folder, out)
    convert(table.folder, out, reader_options={"version": current})
    assert numbers(out) == [3]


def test_a_tables_properties_cannot_name_code_to_run(table, out):
    table.append(numbered([1]))
    path = max(table.folder.glob("metadata/*.metadata.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"properties": {"py-io-impl": "sys.exit"}}))
    assert len(convert(table.folder, out)) == 1
