"""Traps for someone who trains on a dataset."""

import dataclasses
import itertools

import numpy as np
import pytest

import shardmill as sm
from support import convert, write_h5

ROWS = np.arange(53)


@pytest.fixture
def dataset(tmp_path, out):
    columns = {"n": ROWS, "id": 2**53 + ROWS, "offset": (ROWS - 1).astype("i1"), "x": ROWS / 7}
    convert(write_h5(tmp_path / "in/a.h5", columns), out, format="parquet", shard_size=400)
    return sm.open(out)


@pytest.mark.parametrize(("start", "buffer_size"), [(0, "1MB"), (2, 200)])
def test_unshuffled_batches_keep_the_stored_order_whatever_the_workers(dataset, start, buffer_size):
    """Or predictions would not line up with `ds["label"]`."""
    view, epoch = dataset._plan(4, {"columns": ["n"], "start": start, "buffer_size": buffer_size})
    workers = (dataclasses.replace(epoch, worker=worker, workers=3).seeded() for worker in range(3))
    turns = itertools.zip_longest(*map(view._batches, workers))
    rows = [row for turn in turns for batch in turn if batch for row in batch["n"]]
    assert rows == ROWS[4 * start :].tolist()


@pytest.mark.parametrize(("column", "dtype"), [("id", "float32"), ("id", "float64"), ("offset", "uint8")])
def test_one_dtype_for_all_columns_never_changes_an_integer(dataset, column, dtype):
    assert dataset.with_format(dtype=dtype)["n"].tolist() == ROWS.tolist()
    with pytest.raises(sm.UsageError, match=f"'{column}' holds integers that {dtype} would change"):
        dataset.with_format(dtype=dtype)[column]
    assert (dataset.with_format(dtype={column: dtype})[column] == dataset[column].astype(dtype)).all()


def test_in_asks_for_a_column(dataset):
    assert "x" in dataset
    assert "x" not in dataset.select("n")


def test_an_unknown_option_of_batches_lists_the_others(dataset):
    with pytest.raises(sm.UsageError, match=r"no option 'num_workers'.*prefetch"):
        dataset.batches(4, num_workers=2)
