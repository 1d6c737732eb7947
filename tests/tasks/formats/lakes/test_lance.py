import shutil

import numpy as np
import pyarrow as pa
import pytest

import shardmill as sm
from support import convert
from support.datasets import catalog, numbers
from support.lakes import Lance, numbered, rows_of


def test_a_fragment_is_shared_out_by_its_live_rows(tmp_path, out):
    table = Lance(tmp_path / "t").append(numbered(range(1000)))
    table.open().delete("n % 7 = 0 OR n BETWEEN 300 AND 500")
    convert(table.folder, out, shard_size=2000)
    assert numbers(out) == table.read()["n"].to_pylist()
    assert len(catalog(out).parts) > 2


def test_tensors_and_blobs_keep_their_values(tmp_path, out):
    import lance

    images = np.arange(24, dtype="u1").reshape(2, 3, 4)
    blobs = lance.blob_array([b"one", b"two" * 50_000])
    rows = pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(images), "clip": blobs})
    dataset = convert(Lance(tmp_path / "t").append(rows).folder, out)
    np.testing.assert_array_equal(dataset["image"], images, strict=True)
    assert dataset.to_arrow()["clip"].to_pylist() == [b"one", b"two" * 50_000]


def test_sync_follows_renamed_and_computed_columns_and_a_tag_stays_put(tmp_path, out):
    table = Lance(tmp_path / "t").append(numbered(range(3)))
    table.open().tags.create("first", 1)
    convert(table.folder, out)
    table.open().alter_columns({"path": "word", "name": "label"})
    assert rows_of(convert(table.folder, out, mode="sync")) == rows_of(table.read())
    table.open().add_columns({"twice": "n * 2"})
    assert rows_of(convert(table.folder, out, mode="sync")) == rows_of(table.read())
    tagged = convert(table.folder, tmp_path / "first", reader_options={"version": "first"})
    assert rows_of(tagged) == rows_of(numbered(range(3)))


def test_a_long_fragment_is_read_in_several_scans(tmp_path, out, monkeypatch):
    monkeypatch.setattr("shardmill.tasks.formats.lakes.lance._MOST_ROWS", 3)
    table = Lance(tmp_path / "t").append(numbered(range(50)))
    for number in (0, 12, 13, 30):
        table.delete(number)
    assert rows_of(convert(table.folder, out)) == rows_of(table.read())


def test_a_table_that_is_made_again_is_not_taken_for_the_pinned_one(tmp_path, out):
    table = Lance(tmp_path / "t").append(numbered([1]))
    convert(table.folder, out)
    shutil.rmtree(table.folder)
    table.append(numbered([2]))
    with pytest.raises(sm.ShardmillError, match="no longer has version 1"):
        sm.verify(out, sources=True)
    convert(table.folder, out, mode="sync")
    assert numbers(out) == [2]
