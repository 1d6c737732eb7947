import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import shardmill as sm
from shardmill.batching.formats import BatchFormat
from support.stored import ROWS, assert_same


def test_one_dtype_casts_every_number_and_keeps_complex_complex(stored):
    row = stored["arrow"].select(["u1", "iq", "hits", "flag", "when"]).with_format(dtype="f8")[1]
    event = stored["arrow"].with_format(dtype={"event": "f8"})[1]["event"]
    found = [str(values.dtype) for values in (*row.values(), event["p"])]
    assert found == ["float64", "complex128", "float64", "bool", "datetime64[ms]", "float64"]


def test_named_dtypes_cast_only_their_columns(stored, expected):
    batch = next(stored["parquet"].batches(4, dtype={"image": "f4", "flag": "u1", "gaps": "i8"}))
    assert_same(batch["image"], expected["image"][:4].astype("f4"))
    assert_same(batch["gaps"], expected["gaps"][:4].astype("i8"))
    assert (batch["flag"].dtype, batch["u1"].dtype) == ("u1", "u1")
    with pytest.raises(sm.UsageError, match="'iq' is complex"):
        stored["arrow"].select("iq").with_format(dtype="i4")[0]


@pytest.mark.parametrize(("pad", "fill"), [(True, 0), (0, 0), (-1, -1)])
def test_padding_gives_one_array_and_the_shapes(ds, expected, pad, fill):
    rows = [3, 20, 1]
    batch = next(ds.subset(rows).batches(3, columns=["hits", "patch", "n"], pad=pad))
    assert list(batch) == ["hits", "hits.shape", "patch", "patch.shape", "n"]
    assert batch["hits.shape"].tolist() == [[3], [-1], [1]]
    wanted = np.full((3, 3), fill, "f4")
    wanted[0], wanted[2, :1] = expected["hits"][3], expected["hits"][1]
    assert_same(batch["hits"], wanted)
    assert batch["patch"][:, :, 0].tolist() == [[3 + 1j, fill, fill], [20 + 1j] * 3, [1 + 1j, 1 + 1j, fill]]


def test_padding_only_nulls_keeps_the_dtype(stored):
    assert_same(stored["arrow"].with_format(pad=True)[[20]]["hits"], np.empty((1, 0), "f4"))


def test_padding_reaches_into_records_and_refuses_a_value_that_does_not_fit():
    batch = pa.record_batch({"track": [[{"id": 1}, {"id": 2}], []]})
    assert BatchFormat(pad=9).from_arrow(batch)["track"]["id"].tolist() == [[1, 2], [9, 9]]
    with pytest.raises(sm.UsageError, match="cannot be padded with nan"):
        BatchFormat(pad=np.nan).from_arrow(batch)


def test_pandas_keeps_shapes_dtypes_and_nulls(ds, expected):
    frame = ds.to_pandas()
    for name in ("image", "iq", "patch", "bits"):
        assert_same(frame[name][4], expected[name][4])
    for name in ("u8", "c16", "when"):
        assert_same(frame[name].to_numpy(), expected[name])
    assert_same(frame["event"][4]["p"], expected["event"]["p"][4])
    assert (frame["gaps"].dtype, frame["gaps"][2], frame["mode"].dtype) == ("Int32", pd.NA, "category")
    assert [len(piece) for piece in ds.batches(32, format="pandas")] == [32, 8]


def test_polars_and_duckdb_take_it_directly(ds, expected):
    rows = ds.select(["n", "iq", "name", "_source"]).subset(slice(3, None))
    assert pl.DataFrame(rows)["name"].to_list() == expected["name"][3:].tolist()
    counts = duckdb.sql("select _source, count(*) from rows group by 1 order by 1").fetchall()
    assert counts == [("f0", 12), ("f1", 11), ("f2", 14)]
    assert pa.table(rows.subset([5, 0]))["n"].to_pylist() == [8, 3]


def test_hugging_face_keeps_tensor_shapes(stored, expected):
    theirs = stored["arrow"].to_huggingface()
    assert (len(theirs), theirs[5]["mode"], theirs[39]["_source"]) == (ROWS, "on", "f2")
    assert_same(theirs.with_format("numpy", columns=["image"], dtype=None)[:]["image"], expected["image"])
    assert theirs[1]["patch"]["real"] == {"data": [1.0] * 4, "shape": [2, 2]}


def test_the_read_tasks_for_ray_give_every_row_with_its_shape(stored, expected):
    """As Ray's workers would run them, but with no cluster."""
    from ray.data.block import BlockAccessor

    from shardmill.dataset.ray_source import RaySource

    tasks = RaySource(stored["arrow"].select(["n", "image"]), 32).get_read_tasks(3)
    blocks = [BlockAccessor.for_block(block).to_numpy() for task in tasks for block in task()]
    assert [task.metadata.num_rows for task in tasks] == [14, 14, 12]
    assert_same(np.concatenate([block["image"] for block in blocks]), expected["image"])
