"""`write` and batch functions turn Python values into the same columns."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import shardmill as sm
from support import write_h5
from support.frames import convert_frame


def through_a_function(tmp_path, make):
    """The column that a function gives when it returns `make(row numbers)`."""
    frame = sm.read(write_h5(tmp_path / "a.h5", {"n": np.arange(3)}), rows="slices")
    function = sm.batch_function(lambda batch: {"y": make(batch["n"].tolist())}, name="values")
    return convert_frame(frame.map_batches(function), tmp_path / "mapped").to_arrow()["y"]


@pytest.mark.parametrize(
    ("values", "container"),
    [
        ([1, None, 2**62 + 1], list),
        ([0.5, 1.0, None], list),
        ([np.float32(1), np.float32(2), None], tuple),
        (["a", "b\0", None], list),
        ([datetime.date(2020, 1, day) for day in (1, 2, 3)], list),
        ([decimal.Decimal("1.10"), decimal.Decimal("2.25"), None], list),
        ([{"a": 1}, {"a": 2, "b": "x"}, None], list),
        ([1, None, 2**60 + 1], lambda values: pd.Series(values, dtype="Int64")),
        (["a", None, "c"], pl.Series),
    ],
)
def test_both_store_the_values_exactly_and_in_one_type(tmp_path, values, container):
    mapped = through_a_function(tmp_path, lambda rows: container([values[row] for row in rows]))
    written = sm.write({"y": container(values)}, tmp_path / "written").to_arrow()["y"]
    assert mapped.type == written.type
    assert mapped.to_pylist() == written.to_pylist() == pa.array(values, written.type).to_pylist()


def test_a_functions_lists_of_one_length_are_an_array(tmp_path):
    column = through_a_function(tmp_path, lambda rows: [[row, 0.5] for row in rows])
    assert (column.type, column.to_pylist()) == (pa.list_(pa.float64(), 2), [[0, 0.5], [1, 0.5], [2, 0.5]])


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: [2**60 + 1 if row else 0.5 for row in rows],
        lambda rows: [[2**60 + 1, 0.5] for _ in rows],
        lambda rows: [[1, "a"] for _ in rows],
    ],
)
def test_a_function_cannot_round_or_respell_a_value(tmp_path, make):
    with pytest.raises(sm.ShardmillError, match="no type is exact"):
        through_a_function(tmp_path, make)
