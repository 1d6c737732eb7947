"""Filters leave rows unread, and give the same rows, numbers and gaps as if they had read them."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill as sm
from shardmill.storage.dataset.gaps import read_gaps
from shardmill.storage.dataset.manifest import load_catalog, load_manifest
from shardmill.storage.stores import open_store
from shardmill.tasks.query.steps import reader
from support import convert, verify, write_h5
from support.frames import convert_frame, rows_of

COUNT = 200
TIMES = np.datetime64("2020-01-01", "ms") + np.arange(COUNT) * 1000


@pytest.fixture
def read_rows(monkeypatch):
    """The rows of each batch that the steps were given with its columns."""
    counts, real = [], reader.without_dropped

    def spy(items, reading):
        items = list(items)
        counts.extend(len(i.rows.batch) for i in items if hasattr(i, "firsts") and i.rows.batch.num_columns)
        return real(items, reading)

    monkeypatch.setattr(reader, "without_dropped", spy)
    return counts


def gaps_of(location):
    store, gaps, start = open_store(str(location)), set(), 0
    for part in load_catalog(store, load_manifest(store)).parts:
        gaps.update((read_gaps(store, part) + start).tolist())
        start += part.file.rows
    return sorted(gaps)


def narrow_table():
    numbers = np.arange(COUNT)
    return {
        "n": numbers,
        "big": numbers.astype(np.uint64) + np.uint64(2**63 - 100),
        "f": np.where(numbers % 7, numbers / 10, np.nan).astype(np.float32),
        "t": TIMES,
    }


@pytest.mark.parametrize("kind", ["parquet", "dataset"])
@pytest.mark.parametrize(
    ("condition", "most"),
    [
        (lambda t: t["n"] < 30, 40),
        (lambda t: (t["n"] == 59) | (t["n"] >= 180), 40),
        (lambda t: (t["n"] > 20) & (t["n"] % 2 == 0) & (t["f"] <= 3.9), 20),
        (lambda t: t["f"] == 1.9, 20),  # The float32 nearest to it, at the end of a block.
        (lambda t: t["big"] >= 2**63 + 80, 20),
        (lambda t: t["t"] > TIMES[179], 20),
        (lambda t: t["n"] < 0, 0),
        (lambda t: ~(t["f"] < 100), COUNT),
        (lambda t: (t["n"] < 5) | (t["n"] % 50 == 0), COUNT),
    ],
)
def test_stored_bounds_rule_out_blocks(tmp_path, out, read_rows, kind, condition, most):
    columns, source = narrow_table(), tmp_path / "a.parquet"
    pq.write_table(pa.table(columns).replace_schema_metadata({"k": "v"}), source, row_group_size=20)
    if kind == "dataset":
        convert(source, source := tmp_path / "stored", shard_size=1)
    frame = sm.read(source)
    frame["row"] = frame.row_index()
    dataset, kept = convert_frame(frame[condition(frame)], out), np.flatnonzero(condition(columns))
    assert dataset["n"].tolist() == dataset["row"].tolist() == kept.tolist()
    assert sum(read_rows) <= most
    assert gaps_of(out) == np.flatnonzero(np.diff(kept, prepend=-1, append=COUNT) != 1).tolist()
    assert dataset.constants("a.parquet") == {"@k": "v"}
    assert verify(out) == []


def test_bounds_do_not_stand_for_a_column_that_a_step_has_changed(tmp_path):
    pq.write_table(pa.table(narrow_table()), tmp_path / "a.parquet", row_group_size=20)
    frame = sm.read(tmp_path / "a.parquet")
    assert rows_of(frame.assign(n=199 - frame.n).filter("n < 2"), "n") == [1, 0]
    assert rows_of(frame.rename({"n": "f", "f": "n"}).filter("f > 197"), "f") == [198, 199]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["plain", "chunked", "groups", "parquet"])
def test_the_other_columns_of_dropped_rows_stay_unread(tmp_path, out, read_rows, monkeypatch, kind, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr("shardmill.tasks.layout.reading._LEAST_SKIPPED_BYTES", seed * 900)
    monkeypatch.setattr("shardmill.tasks.query.skipping._MOST_RANGES", 4 if seed == 2 else 100)
    wide, kept = random.normal(size=(COUNT, 100)), np.sort(random.choice(COUNT, 5, replace=False))
    columns, source = {"keep": np.isin(np.arange(COUNT), kept) * 1, "x": wide}, tmp_path / "a.h5"
    if kind == "parquet":
        table = pa.table({"keep": columns["keep"] * 1.0, "x": wide.tolist()})
        pq.write_table(table, source := tmp_path / "a.parquet", row_group_size=4, write_statistics=False)
    elif kind == "groups":
        write_h5(
            source, {f"g{at}/{n}": v[at : at + 4] for at in range(0, COUNT, 4) for n, v in columns.items()}
        )
    else:
        write_h5(source, columns)
        if kind == "chunked":
            with h5py.File(source, "r+") as file:
                file.create_dataset("x", data=file.pop("x")[:], chunks=(4, 100), compression="gzip")
    frame = sm.read(source, groups="*", rows="slices") if kind == "groups" else sm.read(source)
    dataset = convert_frame(frame.filter("keep > 0"), out, shard_size=int(random.integers(30_000, 200_000)))
    assert np.array_equal(list(dataset["x"]), wide[kept])
    assert sum(read_rows) <= 40
    assert gaps_of(out) == np.flatnonzero(np.diff(kept, prepend=-1, append=COUNT) != 1).tolist()
    assert verify(out) == []


def test_a_row_group_is_read_only_up_to_its_last_kept_row(tmp_path, out, read_rows, monkeypatch):
    monkeypatch.setattr("shardmill.tasks.formats.tables.parquet._MOST_ROWS", 10)
    wide = np.random.default_rng(0).normal(size=(COUNT, 100))
    table = pa.table({"n": np.arange(COUNT) % 100, "x": wide.tolist()})
    pq.write_table(table, tmp_path / "a.parquet")
    dataset = convert_frame(sm.read(tmp_path / "a.parquet").filter("n == 15"), out)
    assert np.array_equal(list(dataset["x"]), wide[[15, 115]])
    assert gaps_of(out) == [0, 1, 2]
    assert sum(read_rows) == 120
    assert verify(out) == []
