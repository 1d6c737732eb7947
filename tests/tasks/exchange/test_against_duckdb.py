"""Shuffle, sort, unique and sample give DuckDB's or NumPy's rows, however the work is cut."""

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill as sm
from shardmill.tasks.exchange import planning
from shardmill.tasks.query.reordering import orders, sorted_rows, spills
from support import verify
from support.frames import convert_frame

KEYS = ["few", "wide", "real", "word", "when", "flag", "same", "_source"]


def write_tables(folder, rng):
    """Write files with skewed keys, nulls and ragged rows, and return all their rows with `_source`."""
    folder.mkdir()
    tables, start = [], 0
    for number, rows in enumerate([*rng.integers(1, 120, 3), 0]):

        def nulls(rows=rows):
            return rng.random(rows) < rng.choice([0, 0.2])

        table = pa.table(
            {
                "id": np.arange(start, start + rows),
                "few": pa.array(np.minimum(rng.zipf(2, rows), 99).astype("i1") - 3, mask=nulls()),
                "wide": rng.choice([-(2**63), 0, 2**62], rows) + rng.integers(0, 20, rows),
                "real": pa.array(rng.choice([-np.inf, -1.5, -0.0, 0.0, 2.0, 1e300], rows), mask=nulls()),
                "word": pa.array(rng.choice(["", "a", "B", "ab", "é"], rows), pa.string(), mask=nulls()),
                "when": rng.integers(-5, 5, rows).astype("M8[ms]"),
                "flag": pa.array(rng.random(rows) < 0.5, mask=nulls()),
                "same": np.ones(rows, "u2"),
                "ragged": pa.array([[n] * (n % 4) for n in range(rows)], pa.list_(pa.int32()), mask=nulls()),
                "x": pa.FixedSizeListArray.from_arrays(rng.random(rows * 3, dtype="f4"), 3),
            }
        )
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=25)
        tables.append(table.append_column("_source", pa.array([f"{number}.parquet"] * rows, pa.string())))
        start += rows
    return pa.concat_tables(tables)


def stored(dataset):
    return dataset.to_arrow().to_pylist()


@pytest.fixture(params=range(6))
def case(request, tmp_path, monkeypatch):
    """A frame, its rows, a generator, and a function that converts with some size of shards and runs."""
    rng = np.random.default_rng(request.param)
    table = write_tables(tmp_path / "in", rng)
    if request.param % 2:
        monkeypatch.setattr(spills, "RUN_BYTES", 3000)
        monkeypatch.setattr(planning, "MOST_RUNS", 3)
        monkeypatch.setattr(sorted_rows, "_FEW_SOURCES", 1)

    def convert(frame):
        options = {"shard_size": [None, 100_000, 6000][request.param % 3], "mode": "overwrite"}
        dataset = convert_frame(
            frame, tmp_path / "out", format=["arrow", "parquet"][request.param // 3], **options
        )
        assert verify(tmp_path / "out") == []
        return stored(dataset)

    return sm.read(tmp_path / "in"), table, rng, convert


def rows_by_sql(table, query):
    ids = duckdb.connect().register("t", table).sql(f"select id from t {query}").fetchnumpy()["id"]
    return table.take(ids).to_pylist()


def test_sort_equals_duckdb(case):
    frame, table, rng, convert = case
    for count in (1, 2):
        keys, ways = rng.choice(KEYS, count, replace=False).tolist(), (rng.random(count) < 0.5).tolist()
        order = ", ".join(f'"{key}" {"desc" * way} nulls last' for key, way in zip(keys, ways, strict=True))
        assert convert(frame.sort(keys, descending=ways)) == rows_by_sql(table, f"order by {order}, id")


def test_unique_equals_duckdb(case):
    frame, table, rng, convert = case
    keys = rng.choice(KEYS, rng.integers(1, 4), replace=False).tolist()
    parts = ", ".join(f'"{key}"' for key in keys)
    firsts = f"qualify row_number() over (partition by {parts} order by id) = 1 order by id"
    assert convert(frame.unique(keys)) == rows_by_sql(table, firsts)


def test_a_seed_gives_one_order_and_a_sample_is_its_start(case):
    frame, table, rng, convert = case
    seed, kept = int(rng.integers(99)), table.filter(table["id"].to_numpy() % 3 > 0)
    frame = frame.filter("id % 3 > 0")
    order = orders.random_keys(seed, 0, len(kept)).argsort()
    assert convert(frame.shuffle(seed)) == kept.take(order).to_pylist()
    assert frame.shuffle(seed).head(9)["id"].tolist() == kept["id"].take(order[:9]).to_pylist()
    assert convert(frame.sample(0.3, seed)) == kept.take(np.sort(order[: round(0.3 * len(kept))])).to_pylist()


def test_chained_steps_equal_duckdb(case):
    frame, table, _, convert = case
    frame = (
        frame.shuffle(1).filter("id % 5 > 0").sort("id", descending=True).unique(["few", "word"]).sort("when")
    )
    query = "where id % 5 > 0 qualify row_number() over (partition by few, word order by id desc) = 1"
    assert convert(frame) == rows_by_sql(table, f'{query} order by "when", id desc')


@pytest.mark.parametrize("dtype", ["i1", "u1", "i8", "u8", "f2", "f4", "f8"])
def test_the_order_of_numbers_is_numpy_s(dtype):
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 2**64, 50, "u8")[rng.integers(0, 50, 3000)] ^ rng.integers(0, 4, 3000, "u8")
    for values in (every := bits.view(dtype), every[every == every]):
        assert (
            orders.stable_order([pa.array(values)], [False]).tolist()
            == values.argsort(kind="stable").tolist()
        )


def test_each_row_is_as_likely_at_each_place():
    places = np.array([orders.random_keys(seed, 0, 8).argsort() for seed in range(4000)])
    assert np.abs(np.array([np.bincount(column) for column in places.T]) - 500).max() < 90
    order = orders.random_keys(0, 0, 100_000).argsort()
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.015
    assert len(np.unique(np.diff(order))) > 50_000


def test_ids_sort_by_their_bytes_and_nan_comes_before_null_in_either_direction(tmp_path):
    ids = pa.array([bytes([n]) * 16 for n in (3, 1, 2, 0)], pa.uuid())
    sm.write(pa.table({"n": range(4), "id": ids, "real": [None, np.nan, 1.0, 2.0]}), tmp_path / "in")
    frame = sm.read(tmp_path / "in")
    found = [frame.sort(*key).head()["n"].tolist() for key in (("id",), ("real",), ("real", True))]
    assert found == [[3, 1, 2, 0], [2, 3, 1, 0], [3, 2, 1, 0]]
