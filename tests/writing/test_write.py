import collections
import contextlib
import datetime as dt
import decimal
import io
import sqlite3
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import shardmill as sm
from support import convert, merge, verify, write_numbered

TABLE = {"n": [1, 2, 3], "word": ["a", None, "ç"]}


def columns(dataset):
    return dataset.to_arrow().drop_columns("_source").to_pydict()


def test_an_array_is_the_column_data(out):
    values = (np.arange(24) * 1j).astype(">c8").reshape(2, 3, 4, order="F")
    dataset = sm.write(values, out)
    np.testing.assert_array_equal(dataset["data"], values)
    assert dataset.sources == ["memory"]
    assert verify(out, sources=False) == []


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_dict_of_columns_is_cut_into_parts(out, format):
    x = np.random.default_rng(0).random((3000, 32, 16), np.float32)
    data = {"x": x, "obs": {"n": np.arange(3000)}, "name": [f"r{n}" for n in range(3000)]}
    dataset = sm.write(data, out, shard_size="2MB", format=format)
    assert len(list((out / "data").iterdir())) > 1
    np.testing.assert_array_equal(dataset["x"], x)
    assert dataset.to_arrow().select(["obs", "name"])[-1:].to_pylist() == [
        {"obs": {"n": 2999}, "name": "r2999"}
    ]


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_late_change_of_type_or_shape_rewrites_the_earlier_parts(out, format):
    rows = [{"v": n, "a": np.ones((2, 2), "u1"), "price": decimal.Decimal("1.5")} for n in range(200)]
    rows.append({"v": 0.5, "a": np.ones((3, 1), "i2"), "late": "yes", "price": decimal.Decimal("100.125")})
    dataset = sm.write(iter(rows), out, format=format, shard_size=100)
    found = columns(dataset)
    assert found["v"] == [*range(200), 0.5]
    assert found["late"] == [None] * 200 + ["yes"]
    assert found["price"] == [row["price"] for row in rows]
    assert [dataset[row]["a"].shape for row in (0, 200)] == [(2, 2), (3, 1)]
    assert verify(out, sources=False) == []


def test_python_values_keep_their_precision(out):
    row = {
        "at": dt.datetime(9999, 1, 2, 3, 4, 5, 678901),
        "fine": pd.Timestamp("2020-01-01 00:00:00.123456789"),
        "zoned": dt.datetime(2020, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=2))),
        "day": dt.date(1, 1, 1),
        "span": dt.timedelta(microseconds=1),
        "huge": 2**64 - 1,
        "raw": b"\0\xff",
        "text": "a\0b",
        "id": uuid.UUID(int=7),
        "single": np.float32(0.1),
        "nested": {"lists": [[1], [], None]},
    }
    dataset = sm.write([row, {}], out)
    assert columns(dataset) == {name: [value, None] for name, value in row.items()}
    assert dataset.schema.field("single").type == pa.float32()


@pytest.mark.parametrize(
    "values",
    [
        [object()],
        [1, "a"],
        [True, 2],
        [2**70 + 1],
        [2**53 + 1, 0.5],
        [0.5, *[1] * 100, 2**53 + 1],
        [dt.datetime(2020, 1, 1), dt.datetime(2020, 1, 1, tzinfo=dt.UTC)],
        [dt.date(2020, 1, 1), dt.datetime(2020, 1, 1, 5)],
        [{"inner": {1, 2}}],
        ["\ud800"],
    ],
    ids=lambda values: repr(values)[:12].split()[0],
)
def test_values_that_arrow_cannot_hold_name_their_column_and_leave_nothing(out, values):
    with pytest.raises(sm.ShardmillError, match="'odd"):
        sm.write([{"odd": value} for value in values], out)
    assert not out.exists()


def test_columns_of_unequal_length_are_refused(out):
    with pytest.raises(sm.UsageError, match="'b' has 1 rows, but 'a' has 2"):
        sm.write({"a": [1, 2], "b": [1]}, out)


def test_a_generator_may_reuse_its_buffer(out):
    def rows():
        row = {"x": np.zeros(2)}
        for n in range(100):
            row["x"][:] = n
            yield row

    assert sm.write(rows(), out)["x"][:, 0].tolist() == list(range(100))


def test_batches_are_joined(out):
    batches = ({"n": np.arange(start, start + 5)} for start in (0, 5))
    assert columns(sm.write(batches, out, batched=True)) == {"n": list(range(10))}


def test_tuples_take_their_names_from_a_cursor_or_a_named_tuple(tmp_path):
    with sqlite3.connect(":memory:") as database:
        cursor = database.execute("select 1 as n, 'a' as word")
        assert columns(sm.write(cursor, tmp_path / "a")) == {"n": [1], "word": ["a"]}
    database.close()
    assert columns(sm.write([collections.namedtuple("P", "x y")(1, 2)], tmp_path / "b")) == {
        "x": [1],
        "y": [2],
    }


def test_pandas_keeps_its_index_categories_and_arrays(out):
    frame = pd.DataFrame(
        {
            "kind": pd.Categorical(["b", "a"], ["b", "a", "unused"]),
            "count": pd.array([1, None], "Int8"),
            "word": ["x", np.nan],
            "at": pd.to_datetime(["2020-01-01 00:00:00.000000001", None]).tz_localize("Europe/Paris"),
            7: [np.ones((2, 2)), np.ones((1, 3))],
        },
        index=pd.Index(["p", "q"], name="key"),
    )
    dataset = sm.write(frame, out)
    found = columns(dataset)
    assert (found["key"], found["count"], found["word"]) == (["p", "q"], [1, None], ["x", None])
    assert found["at"] == [frame["at"].iloc[0], None]
    assert dataset.to_arrow()["kind"].chunk(0).dictionary.to_pylist() == ["b", "a", "unused"]
    assert dataset[1]["7"].shape == (1, 3)


def test_a_hugging_face_dataset_keeps_its_order_and_tensors(out):
    import datasets

    x = np.arange(24, dtype="f4").reshape(4, 2, 3)
    features = datasets.Features({"x": datasets.Array2D((2, 3), "float32")})
    dataset = sm.write(datasets.Dataset.from_dict({"x": x}, features).select([3, 1]), out)
    assert dataset.schema.field("x").type == pa.fixed_shape_tensor(pa.float32(), (2, 3))
    np.testing.assert_array_equal(dataset["x"], x[[3, 1]])


def test_a_torch_dataset_gives_a_column_for_each_item(out):
    import torch

    x = torch.rand(5, 2, 3, requires_grad=True)
    dataset = sm.write(torch.utils.data.TensorDataset(x, torch.arange(5)), out)
    np.testing.assert_array_equal(dataset["column_1"], x.detach().numpy())
    assert dataset["column_2"].tolist() == list(range(5))


def test_polars(tmp_path):
    import polars

    assert columns(sm.write(polars.DataFrame(TABLE), tmp_path / "frame")) == TABLE
    assert columns(sm.write(polars.Series(TABLE["word"]), tmp_path / "series")) == {"data": TABLE["word"]}


def test_duckdb(out):
    import duckdb

    assert columns(sm.write(duckdb.from_arrow(pa.table(TABLE)).order("n"), out)) == TABLE


def test_an_adbc_query(out):
    from adbc_driver_sqlite import dbapi

    with dbapi.connect() as connection, connection.cursor() as cursor:
        cursor.adbc_ingest("t", pa.table(TABLE))
        cursor.execute("select * from t")
        assert columns(sm.write(cursor.fetch_record_batch(), out)) == TABLE


def test_a_delta_table_gives_only_its_live_rows(tmp_path, out):
    import deltalake

    deltalake.write_deltalake(tmp_path / "delta", pa.table({"n": [9], "word": ["gone"]}))
    deltalake.write_deltalake(tmp_path / "delta", pa.table(TABLE), mode="overwrite")
    assert columns(sm.write(deltalake.DeltaTable(tmp_path / "delta").scan(), out)) == TABLE


def test_no_rows_still_give_the_columns(out):
    dataset = sm.write(pa.table(TABLE)[:0], out)
    assert (len(dataset), dataset.schema.names) == (0, ["n", "word", "_source"])


def test_save_modes(out):
    sm.write({"n": [1]}, out, format="parquet")
    with pytest.raises(sm.UsageError, match="already holds a dataset"):
        sm.write({"n": [2]}, out)
    assert columns(sm.write({"n": [2]}, out, mode="ignore")) == {"n": [1]}
    dataset = sm.write({"n": [2.5], "m": [1]}, out, mode="append")
    assert (columns(dataset), dataset.sources) == ({"n": [1, 2.5], "m": [None, 1]}, ["memory", "memory-2"])
    assert verify(out, sources=False) == []
    assert columns(sm.write({"k": [3]}, out, mode="overwrite")) == {"k": [3]}
    assert len(list((out / "data").iterdir())) == 1


def test_a_stream_that_breaks_leaves_the_old_dataset(out):
    def rows():
        yield from ({"n": n} for n in range(1000))
        raise ConnectionError

    sm.write({"n": [7]}, out)
    before = sorted(path for path in out.rglob("*") if path.is_file())
    with pytest.raises(ConnectionError):
        sm.write(rows(), out, mode="overwrite", shard_size=100)
    assert sorted(path for path in out.rglob("*") if path.is_file()) == before
    assert columns(sm.open(out)) == {"n": [7]}


def test_written_rows_join_converted_ones_and_merge(tmp_path, out):
    convert(write_numbered(tmp_path / "in", [2]), out)
    sm.write({"n": [2]}, out, mode="append")
    sm.write({"n": [3]}, tmp_path / "more")
    merged = merge([out, tmp_path / "more"], tmp_path / "merged")
    assert columns(merged)["n"] == [0, 1, 2, 3]


def test_writing_to_a_bucket(bucket):
    assert columns(sm.write(TABLE, f"{bucket}/out")) == TABLE


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (pd.DataFrame({"a": [1, 2]}, index=[1001, 1007]), {"index": [1001, 1007], "a": [1, 2]}),
        (pd.DataFrame({"a": [1, 2]}, index=[0, 1]), {"a": [1, 2]}),
        (pd.DataFrame({"a": [5, 6]}).set_index("a", drop=False), {"a": [5, 6]}),
        (pd.DataFrame({"a": pd.PeriodIndex(["2020-01", None], freq="M")}), {"a": ["2020-01", None]}),
        (pd.DataFrame({"a": pd.arrays.SparseArray([0, 1])}), {"a": [0, 1]}),
    ],
)
def test_what_a_pandas_frame_shows_is_what_is_written(out, frame, expected):
    assert columns(sm.write(frame, out)) == expected


def test_pandas_reading_in_chunks(out):
    with pd.read_csv(io.StringIO("a\n1\n2\n"), chunksize=1) as chunks:
        assert columns(sm.write(chunks, out)) == {"a": [1, 2]}


def test_cursors_with_their_own_rows_or_no_iterator(tmp_path):
    import duckdb

    query, expected = "select 1 as n, 'a' as word", {"n": [1], "word": ["a"]}
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        assert columns(sm.write(database.execute(query), tmp_path / "a")) == expected
    assert columns(sm.write(duckdb.connect().execute(query), tmp_path / "b")) == expected


@pytest.mark.parametrize("values", [[1, [2, 3]], [{"a": 1}, {1: 2}]])
def test_lists_among_other_values_are_refused_in_whichever_batch_they_come(out, values):
    with pytest.raises(sm.UsageError, match="'v' holds"):
        sm.write({"v": values}, out)


def test_a_writer_that_is_overtaken_goes_again_unless_its_data_is_a_stream(out):
    class Overtaken(list):
        def __getitem__(self, rows):
            if rivals:
                sm.write({"n": [rivals.pop()]}, out, mode="append")
            return super().__getitem__(rows)

    def stream():
        sm.write({"n": [4]}, out, mode="append")
        yield {"n": 5}

    rivals = [1]
    sm.write({"n": [0]}, out)
    assert sm.write({"n": Overtaken([2, 3])}, out, mode="append")["n"].tolist() == [0, 1, 2, 3]
    with pytest.raises(sm.ShardmillError, match="another job committed"):
        sm.write(stream(), out, mode="append")
    assert sm.open(out)["n"].tolist() == [0, 1, 2, 3, 4]
