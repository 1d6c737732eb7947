"""Dask and Modin are the real libraries. The others are imitated, by the calls that their manuals give."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import shardmill as sm

FRAME = pd.DataFrame({"n": [2**53 + 1, 2, 3, 4, 5], "x": [0.5, 1, 2, 3, 4], "word": [*"abcd", None]})
TABLE = pa.table(FRAME)


def columns(dataset):
    return dataset.to_arrow().drop_columns("_source").to_pydict()


def imitation(module, **members):
    return type("Data", (), {"__module__": module, **members})()


def test_a_dask_frame_is_computed_a_partition_at_a_time(tmp_path):
    import dask.dataframe as dd

    frame = dd.from_pandas(FRAME, npartitions=3)
    assert columns(sm.write(frame, tmp_path / "all")) == TABLE.to_pydict()
    assert columns(sm.write(frame[frame.n > 3], tmp_path / "some")) == TABLE.take([0, 3, 4]).to_pydict()
    assert columns(sm.write(frame.n, tmp_path / "series")) == {"n": FRAME.n.tolist()}
    assert columns(sm.write(frame.set_index("x"), tmp_path / "indexed")) == TABLE.to_pydict()


def test_a_dask_array_and_bag(tmp_path):
    import dask
    import dask.array as da
    import dask.bag as db

    values = np.arange(60, dtype="u2").reshape(5, 3, 4)
    written = sm.write(da.from_array(values, chunks=2), tmp_path / "array")
    np.testing.assert_array_equal(written["data"], values, strict=True)
    with dask.config.set(scheduler="sync"):
        assert (
            columns(sm.write(db.from_sequence(TABLE.to_pylist(), 2), tmp_path / "bag")) == TABLE.to_pydict()
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("index", [range(5), [0, 1, 7, 8, 9], pd.Index([*"vwxyz"], name="key")])
def test_a_modin_frame_is_written_as_its_pandas_twin_is(tmp_path, monkeypatch, index):
    monkeypatch.setenv("MODIN_ENGINE", "python")
    monkeypatch.setattr("shardmill.writing.partitions._MODIN_CELLS", 8)
    import modin.pandas

    frame = FRAME.set_axis(index)
    written = columns(sm.write(modin.pandas.DataFrame(frame), tmp_path / "modin"))
    assert written == columns(sm.write(frame, tmp_path / "pandas"))
    assert written["n"][0] == 2**53 + 1
    assert columns(sm.write(modin.pandas.Series(FRAME.n), tmp_path / "series")) == {"n": FRAME.n.tolist()}


def spark_frame(table):
    def map_in_arrow(_, function, schema):
        assert schema == "batch binary"
        rows = (
            tuple(row.values()) for batch in function(iter(table.to_batches(2))) for row in batch.to_pylist()
        )
        return imitation("pyspark.sql", toLocalIterator=lambda _: rows)

    return imitation(
        "pyspark.sql",
        mapInArrow=map_in_arrow,
        limit=lambda _, count: spark_frame(table[:count]),
        toArrow=lambda _: table,
    )


def ray_batches(_, *, batch_size, batch_format):
    assert (batch_size, batch_format) == (None, "pyarrow")
    return [TABLE[:2], TABLE[2:]]


def tensorflow_dataset(cardinality):
    rows = lambda _: iter(TABLE.to_pylist())  # noqa: E731
    return imitation("tensorflow.python", as_numpy_iterator=rows, cardinality=lambda _: cardinality)


@pytest.mark.parametrize(
    "data",
    [
        imitation("daft.dataframe", to_arrow_iter=lambda _: iter(TABLE.to_batches(2))),
        imitation("ray.data", iter_batches=ray_batches),
        spark_frame(TABLE),
        tensorflow_dataset(5),
    ],
    ids=["daft", "ray", "spark", "tensorflow"],
)
def test_imitated_libraries(data, out):
    assert columns(sm.write(data, out)) == TABLE.to_pydict()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tensorflow_dataset(-1), "repeats for ever"),
        (
            imitation("other.core", columns=["n"], __array__=lambda _: FRAME.to_numpy()),
            "other.Data is not a kind",
        ),
        (
            imitation("other", columns=["n"], dtypes=[], __iter__=lambda _: iter(["n"])),
            "other.Data is not a kind",
        ),
        (imitation("other", __dataframe__=None), "other.Data is not a kind"),
        (object(), "no array, table or iterable"),
    ],
)
def test_what_would_be_written_wrongly_is_refused(data, message, out):
    with pytest.raises(sm.UsageError, match=message):
        sm.write(data, out)
