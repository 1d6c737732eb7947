"""Rows that are copied by address equal those that Arrow takes."""

import decimal
import itertools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.dataset.addresses import Runs, addresses_of
from support.stored import ROWS, assert_same, indexed, store_columns

COUNT = 90
N = range(COUNT)
NUMBERS = pa.array(N, pa.int16())
TEXT = pa.array([None if n % 7 == 3 and n > 30 else "é" * (n % 5) for n in N])
COLUMNS = {
    "numbers": NUMBERS,
    "nothing": pa.nulls(COUNT),
    "bools": pa.array([None if n % 11 == 0 and n < 20 else n % 3 == 0 for n in N]),
    "decimals": pa.array(map(decimal.Decimal, N)),
    "text": TEXT,
    "views": TEXT.cast(pa.string_view()),
    "bytes": pa.array([bytes([n]) * n * 500 for n in N], pa.large_binary()),
    "labels": TEXT.dictionary_encode(),
    "lists": pa.array([None if n % 9 == 0 else [[n, None], None, []][: n % 4] for n in N]),
    "masks": pa.array([[bool(n >> at & 1) for at in range(21)] for n in N], pa.list_(pa.bool_(), 21)),
    "tensors": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(COUNT * 6.0).reshape(-1, 2, 3)),
    "maps": pa.array([[(str(n), n)] * (n % 2) for n in N], pa.map_(pa.string(), pa.int8())),
    "records": pa.StructArray.from_arrays(
        [NUMBERS, TEXT], ["a", "b"], mask=pa.array([n % 4 == 1 for n in N])
    ),
    "unions": pa.UnionArray.from_sparse(pa.array([n % 2 for n in N], pa.int8()), [NUMBERS, TEXT]),
}


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, COUNT), max_size=4),
    st.lists(st.tuples(st.integers(0, COUNT - 1), st.integers(1, 30)), min_size=1, max_size=20),
    st.booleans(),
)
def test_runs_of_any_type_equal_slices(cuts, ranges, is_sliced):
    edges = np.array([0, *sorted(cuts), COUNT])
    starts, stops = np.array([(start, min(COUNT, start + count)) for start, count in ranges]).T
    runs = Runs.between(starts, stops, edges)
    for name, column in COLUMNS.items():
        blocks = [column[start:stop] for start, stop in itertools.pairwise(edges)]
        if not is_sliced:  # Then each block has its own dictionary, and a bitmap only if it has nulls.
            blocks = [
                pa.concat_arrays([each]) if name != "labels" else each.cast("string").dictionary_encode()
                for each in blocks
            ]
        rows = column.to_pylist()
        for taken in map(addresses_of(blocks).take, (runs, runs.singly())):
            taken.validate(full=True)
            assert taken.type == column.type, name
            assert taken.to_pylist() == [
                row for a, b in zip(starts, stops, strict=True) for row in rows[a:b]
            ], name


def test_long_runs_are_read_as_single_rows_are(ds, expected):
    for length in (9, ROWS):
        rows = (
            np.random.default_rng(0).integers(ROWS - length + 1, size=(60, 1)) + np.arange(length)
        ).ravel()
        narrow = ds.select([name for name in ds.columns if "wide" not in name])
        assert_same(narrow[rows], indexed({name: expected[name] for name in narrow.columns}, rows))


@pytest.mark.parametrize("encoding", ["arrow", "parquet"])
def test_shuffled_tiles_equal_slices_whatever_the_rows_later_axes(tmp_path, encoding):
    random = np.random.default_rng(0)
    rows = np.empty(ROWS, object)
    rows[:] = [random.random((3 + n % 4, 2 + n % 5, *[2, 3][: n % 3])) for n in range(ROWS)]
    ds = store_columns(tmp_path, {"n": np.arange(ROWS), "x": rows}, encoding=encoding)
    tiles, seen = ds.patches("x", (2, 3), stride=(1, 2)), set()
    for batch in tiles.batches(16, shuffle=True):
        for n, tile, (top, left) in zip(batch["n"], batch["x"], batch["x.start"], strict=True):
            assert_same(tile, rows[n][top : top + 2, left : left + 3])
            seen.add((n, top, left))
    assert len(seen) == len(tiles) == sum((len(row) - 1) * ((row.shape[1] - 1) // 2) for row in rows)


@pytest.mark.parametrize("stride", [1, 700])
def test_long_windows_from_a_buffer_that_holds_only_some_blocks(tmp_path, stride):
    ds = store_columns(tmp_path, {"n": np.arange(3000)}, [[100] * 30], "parquet").select("n")
    windows = ds.windows(600, stride)
    found = np.concatenate([batch["n"] for batch in windows.batches(50, shuffle=True, buffer_size="12kB")])
    assert_same(found[found[:, 0].argsort()], np.arange(0, 2401, stride)[:, None] + np.arange(600))


def test_empty_lists_whose_text_has_no_offsets_at_all():
    nothing = pa.Array.from_buffers(pa.string(), 0, [None, pa.py_buffer(b""), pa.py_buffer(b"")])
    blocks = [pa.ListArray.from_arrays([0, 0], nothing), pa.array([["a"]])]
    assert addresses_of(blocks).take(Runs(np.array([0, 1]), np.array([0, 0]))).to_pylist() == [[], ["a"]]
