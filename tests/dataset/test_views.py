import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill as sm
from support import convert, merge, write_numbered
from support.stored import ROWS, assert_same, indexed, store_columns


@given(st.integers(1, 15), st.integers(1, 4), st.booleans())
def test_windows_never_cross_a_source(numbered, length, stride, shuffle):
    spans = [(0, 15), (15, 26), (26, 40)]
    wanted = [
        list(range(n, n + length)) for low, high in spans for n in range(low, high - length + 1, stride)
    ]
    windows = numbered.windows(length, stride)
    assert windows["n"].tolist() == [window["n"].tolist() for window in windows] == wanted
    batches = windows.batches(3, shuffle=shuffle, buffer_size=300)
    assert sorted(window for batch in batches for window in batch["n"].tolist()) == wanted


def test_windows_add_an_axis_to_every_column_but_the_source(ds, expected):
    windows = ds.windows(3)
    assert_same(windows[13], indexed(expected, slice(15, 18)) | {"_source": "f1"})
    rows = np.array([[15, 16, 17], [4, 5, 6]])
    assert_same(windows[[13, 4]], indexed(expected, rows) | {"_source": expected["_source"][[15, 4]]})


def test_windows_never_bridge_rows_that_a_subset_left_out(numbered):
    assert numbered.subset([0, 1, 3, 4, 5, 9]).windows(2)["n"].tolist() == [[0, 1], [3, 4], [4, 5]]


def test_windows_run_across_the_parts_of_one_source(tmp_path, out):
    ds = convert(write_numbered(tmp_path / "in", [600], width=1024), out, shard_size="1MB")
    assert len(list((out / "data").iterdir())) > 1
    assert len(ds.windows(10)) == 591


@pytest.mark.parametrize("column", ["_source", "mode", "flag", "gaps", "name", "when"])
def test_groups_hold_each_value_s_rows_in_order(stored, expected, column):
    wanted = {}
    for row in range(ROWS):
        wanted.setdefault(indexed(expected[column], row), []).append(row)
    assert {key: group["n"].tolist() for key, group in stored["arrow"].groupby(column)} == wanted


def test_arrays_cannot_be_grouped_by(stored):
    with pytest.raises(sm.UsageError, match="one plain value"):
        stored["arrow"].groupby("image")


def test_a_split_is_a_seeded_partition(numbered):
    def sides(seed):
        return [side["n"].tolist() for side in numbered.split([0.7, 0.2], seed=seed)]

    assert list(map(len, sides(0))) == [28, 8, 4]
    assert sorted(row for side in sides(0) for row in side) == list(range(ROWS))
    assert sides(0) == sides(0) != sides(1)


@given(st.floats(0.01, 0.99), st.integers(0, 99))
def test_a_split_by_source_keeps_each_source_on_one_side(numbered, fraction, seed):
    first, second = numbered.split(fraction, seed=seed, by="_source")
    assert first.sources
    assert second.sources
    assert sorted(first.sources + second.sources) == numbered.sources
    assert len(first) + len(second) == ROWS


@pytest.mark.parametrize("fractions", [80, 0, [0.6, 0.6], [], [0.25] * 4])
def test_impossible_splits_are_refused(numbered, fractions):
    with pytest.raises(sm.UsageError, match=r"add up to|needs as many"):
        numbered.split(fractions, by="_source")


@pytest.mark.parametrize("other", ["arrow", "lists", "parquet"])
def test_concat_reads_as_numpy_does(stored, expected, other):
    joined = sm.concat([stored["arrow"].subset([30, 2]), stored[other], stored["arrow"].subset(slice(4, 9))])
    wanted = indexed(expected, [30, 2, *range(ROWS), *range(4, 9)])
    del wanted["_source"]
    assert_same(joined.select(list(wanted))[:], wanted)
    assert joined.to_arrow()["_source"].to_pylist() == joined["_source"].tolist()


@pytest.mark.parametrize("encoding", ["arrow", "parquet"])
def test_concat_widens_types_and_shows_what_is_absent(tmp_path, encoding):
    first = {"n": np.array([1, 2], "u1"), "x": np.ones((2, 2), "f4"), "only": np.array([5, 6], "i2")}
    second = {"n": np.array([-3], "i1"), "x": np.ones((1, 3), "f4")}
    ds = sm.concat(
        [store_columns(tmp_path / "a", first, [[2]]), store_columns(tmp_path / "b", second, [[1]], encoding)]
    )
    assert_same(ds[[2, 0]]["n"], np.array([-3, 1], "i2"))
    assert [row.shape for row in ds["x"]] == [(2,), (2,), (3,)]
    assert ds["only"].tolist() == [5, 6, None]
    assert ds.to_arrow()["_source"].to_pylist() == ["a/f0", "a/f0", "b/f0"]


def test_concat_tells_apart_sources_of_one_name(tmp_path):
    a, b = (convert(write_numbered(tmp_path / f"in{name}", [3, 2]), tmp_path / name) for name in "ab")
    ds = sm.concat([a, b])
    assert ds.sources == ["a/f0.h5", "a/f1.h5", "b/f0.h5", "b/f1.h5"]
    assert ds.constants("b/f1.h5") == {"@index": 1}
    assert len(ds.windows(2)) == 6


def test_concat_refuses_only_conflicts_among_the_selected_columns(tmp_path):
    a = store_columns(tmp_path / "a", {"n": np.arange(ROWS), "x": np.arange(ROWS)})
    b = store_columns(tmp_path / "b", {"n": np.arange(ROWS), "x": np.arange(ROWS).astype("U")})
    with pytest.raises(sm.UsageError, match="'x' holds int64 and text"):
        sm.concat([a, b])
    with pytest.raises(sm.UsageError, match="only some of the datasets select x"):
        sm.concat([a, a.select("n")])
    assert sm.concat([a.select("n"), b.select("n")])[[1, 42]]["n"].tolist() == [1, 2]


def test_only_a_whole_dataset_stands_for_its_location(tmp_path, out):
    ds = convert(write_numbered(tmp_path / "in", [3]), out)
    assert merge([ds], tmp_path / "copy")["n"].tolist() == [0, 1, 2]
    for view in (ds.select("n"), ds.subset([2, 1, 0]), sm.concat([ds, sm.open(tmp_path / "copy")])):
        with pytest.raises(sm.UsageError, match="has no location"):
            merge([view], tmp_path / "other")
