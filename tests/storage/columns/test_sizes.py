"""A small input must not become a huge batch through absent columns or repeated values."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill as sm
from shardmill.storage.columns.batches import in_slices
from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.sizes import MOST_BATCH_BYTES, least_bytes, most_rows
from shardmill.storage.dataset.parts import PartWriter
from shardmill.tasks.readers.base import Rows
from shardmill.tasks.readers.batches import cut_to_fit, joined_runs
from support import convert, merge, verify

ROWS = 12_000
WIDE = {f"k{number}": 1.5 for number in range(500)}
NAMES = [letter * 4000 for letter in "abc"]
REPEATED = pa.DictionaryArray.from_arrays(np.arange(ROWS, dtype="i4") % 3, NAMES)


@pytest.fixture
def written(monkeypatch):
    """The size of every batch that is written to a part."""
    sizes, write = [], PartWriter.write
    monkeypatch.setattr(
        PartWriter, "write", lambda self, batch: sizes.append(batch.nbytes) or write(self, batch)
    )
    return sizes


def assert_bounded(sizes):
    assert max(sizes) < 1.2 * MOST_BATCH_BYTES < sum(sizes) / 2


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
@pytest.mark.parametrize("place", [0, ROWS])
def test_json_with_one_wide_row(tmp_path, out, written, suffix, place):
    rows = [{"k0": number + 0.5} for number in range(ROWS)]
    rows.insert(place, WIDE)
    path = tmp_path / f"a.{suffix}"
    path.write_text(json.dumps(rows) if suffix == "json" else "".join(f"{json.dumps(row)}\n" for row in rows))
    dataset = convert(path, out, compression="lz4")
    assert dataset["k0"].tolist() == [row["k0"] for row in rows]
    assert_bounded(written)


@pytest.mark.parametrize("is_nested", [False, True])
def test_parquet_with_long_text_that_repeats(tmp_path, out, written, is_nested):
    offsets = np.r_[np.zeros(100), np.arange(ROWS + 1)].astype("i4")
    column = pa.ListArray.from_arrays(offsets, REPEATED) if is_nested else REPEATED
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet", store_schema=False)
    dataset = convert(tmp_path / "a.parquet", out, compression="lz4")
    assert dataset.to_arrow()["text"][-3:].to_pylist() == column[-3:].to_pylist()
    assert_bounded(written)


@pytest.mark.parametrize(
    "column",
    [
        REPEATED,
        pa.StructArray.from_arrays([REPEATED], ["text"]),
        pa.RunEndEncodedArray.from_arrays([ROWS], NAMES[:1]),
    ],
    ids=["dictionary", "nested", "runs"],
)
def test_slices_are_sized_as_if_decoded(column):
    lengths = [len(piece) for piece in in_slices(pa.record_batch({"x": column}), 400_000)]
    assert sum(lengths) == ROWS
    assert 50 < max(lengths) <= 100


@pytest.fixture
def uneven(tmp_path):
    """A folder of one file with many columns, and one with many rows."""
    pq.write_table(pa.Table.from_pylist([WIDE]), tmp_path / "a.parquet")
    pq.write_table(pa.table({"k0": np.arange(ROWS, dtype="f8")}), tmp_path / "b.parquet")
    return tmp_path / "*.parquet"


def test_a_long_file_beside_a_wide_one(uneven, out, written):
    assert convert(uneven, out, compression="lz4")["k0"].tolist() == [1.5, *range(ROWS)]
    assert_bounded(written)
    assert verify(out) == []
    assert max(batch.nbytes for _, batch in sm.read(uneven)._stream()) < 1.2 * MOST_BATCH_BYTES


def test_cutting_a_batch_keeps_its_sources_and_gaps():
    schema = schema_of(pa.RecordBatch.from_pylist([WIDE]))
    gaps = np.array([0, 5, most_rows(least_bytes(schema)), 9000, ROWS])
    rows = Rows(pa.record_batch({"k0": np.zeros(ROWS)}), [("a", 5000), ("b", ROWS - 5000)], gaps)
    pieces = list(cut_to_fit([rows], schema))
    starts = np.cumsum([0, *(len(piece.batch) for piece in pieces)])
    assert (len(pieces), starts[-1]) == (3, ROWS)
    assert list(joined_runs(run for piece in pieces for run in piece.runs)) == rows.runs
    assert {gap + start for piece, start in zip(pieces, starts, strict=False) for gap in piece.gaps} == {
        *gaps
    }


def test_a_long_dataset_merged_with_a_wide_one(tmp_path, uneven, out, written):
    both = [convert(tmp_path / f"{name}.parquet", tmp_path / name) for name in "ab"]
    assert merge(both, out, compression="lz4")["k0"].tolist() == [1.5, *range(ROWS)]
    assert_bounded(written)


@pytest.mark.parametrize("place", [0, ROWS])
def test_rows_from_memory_with_one_wide_row(out, written, place):
    rows = [{"k0": 0.5}] * ROWS
    rows.insert(place, WIDE)
    assert len(sm.write(rows, out, compression="lz4")) == ROWS + 1
    assert_bounded(written)
