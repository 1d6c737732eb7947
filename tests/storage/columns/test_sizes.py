"""A small input must not become a huge batch through absent columns or repeated values."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.storage.columns.batches import in_slices
from shardmill.storage.columns.sizes import MOST_BATCH_BYTES
from shardmill.storage.dataset.parts import PartWriter
from support import convert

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
