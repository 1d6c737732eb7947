import subprocess
import sys
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import shardmill as sm
from support import convert, write_h5, write_numbered
from support.stored import ROWS, assert_same, indexed, store_columns

numbers = st.integers(-ROWS, ROWS - 1)
several = st.slices(ROWS) | st.lists(numbers, max_size=60) | npst.arrays(bool, ROWS)


@given(numbers | several)
def test_every_index_reads_as_numpy_does(ds, expected, index):
    assert_same(ds[index], indexed(expected, index))


@settings(max_examples=15)
@given(several, st.slices(ROWS))
def test_a_subset_of_a_subset_reads_as_numpy_does(ds, expected, outer, inner):
    assert_same(ds.subset(outer).subset(inner)[:], indexed(indexed(expected, outer), inner))


@settings(max_examples=15)
@given(several)
def test_arrow_rows_are_those_of_the_whole_table(ds, index):
    view = ds.select(["_source", "n", "name", "hits", "mode", "bits"])
    rows = view.to_arrow().to_pylist()
    wanted = [rows[row] for row in np.arange(ROWS)[index]]
    assert view.with_format("arrow")[index].to_pylist() == view.subset(index).to_arrow().to_pylist() == wanted


def test_columns_and_iteration_read_as_numpy_does(ds, expected):
    assert_same({name: ds[name] for name in ds.columns}, expected)
    for number, row in zip(range(ROWS), ds, strict=True):
        assert_same(row, indexed(expected, number))
    assert ds.to_arrow().schema == ds.schema == ds.with_format("arrow")[[3, 30]].schema


def test_converted_files_read_back_with_their_constants(tmp_path, out):
    x = np.arange(24, dtype="f4").view("c8").reshape(3, 2, 2)
    write_h5(tmp_path / "in/a.h5", {"x": x}, {"gain": np.float32(0.5), "taps": np.arange(3, dtype="u2")})
    ds = convert(tmp_path / "in", out, rows="slices")
    assert_same(ds["x"], x)
    assert_same(ds.constants("a.h5"), {"@gain": np.float32(0.5), "@taps": np.arange(3, dtype="u2")})
    with pytest.raises(KeyError, match=r"no source 'b\.h5': choose from a\.h5"):
        ds.constants("b.h5")


def test_consecutive_rows_are_views_of_the_file(stored):
    ds, before = stored["arrow"], pa.total_allocated_bytes()
    table = ds.to_arrow()
    assert pa.total_allocated_bytes() - before < table.nbytes / 100
    assert np.shares_memory(ds[0:4]["image"], ds[2]["image"])
    assert not next(ds.batches(4))["image"].flags.writeable


@pytest.mark.parametrize("index", [0, slice(0, 3), [0], [0, 1, 2]])
def test_changing_a_result_never_changes_the_dataset(ds, expected, index):
    for name in ("image", "hits"):
        values = ds[index][name]
        for array in values if values.dtype == object else [values]:
            assert array.flags.writeable or not isinstance(index, list) or not array.size
            if array.flags.writeable:
                array[...] = 0
    assert_same(ds[:3], indexed(expected, slice(3)))


def test_select_keeps_the_order_asked_for(ds):
    assert list(ds.select(["_source", "iq", "n"])[0]) == ds[["_source", "iq", "n"]].schema.names
    with pytest.raises(sm.UsageError, match="no column 'iq': choose from n"):
        ds.select("n")["iq"]


@pytest.mark.parametrize("index", [ROWS, -ROWS - 1, [0, ROWS], [True], np.array([2**64 - 1], "u8")])
def test_rows_that_do_not_exist_are_refused(numbered, index):
    with pytest.raises(IndexError, match="40"):
        numbered[index]


@pytest.mark.parametrize("index", [1.0, [0.5], (0, 1), None, True, [[0]]])
def test_other_keys_are_refused(numbered, index):
    with pytest.raises(TypeError, match="index with"):
        numbered[index]


def test_a_comparison_with_a_null_picks_nothing(stored):
    ds = stored["arrow"]
    assert set(range(ROWS)) - set(ds[ds["gaps"] != 0.5]["n"]) == {2, 30}


def test_a_dataset_with_no_rows_keeps_its_types(tmp_path, out):
    ds = convert(write_numbered(tmp_path / "in", [0]), out, rows="slices")
    assert (len(ds), list(ds), list(ds.batches(4, shuffle=True)), ds.sources) == (0, [], [], ["f0.h5"])
    assert_same(ds["x"], np.empty((0, 8), "f4"))
    assert (len(ds.to_pandas()), len(ds.windows(2)), list(ds.groupby("n"))) == (0, 0, [])
    assert ds.summary()["x"]["mean"] is None


def test_large_batches_of_complex_rows_are_joined_piece_by_piece(out):
    x = np.random.default_rng(0).random((200, 4096), "f4").view("c8")
    assert_same(store_columns(out, {"x": x}, [[70, 30], [100]])[::-1]["x"], x[::-1])


def test_reading_numbers_imports_no_heavy_library(out):
    store_columns(out, {"x": np.zeros((40, 2, 2), "c8")})
    script = (
        "import sys, shardmill as sm; ds = sm.open(sys.argv[1]); ds[0]; list(ds.batches(8, shuffle=True));"
        "ds.to_arrow(); print({'pandas', 'torch', 'pyarrow.compute', 'h5py'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, out], text=True) == "set()\n"


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_hundreds_of_columns_and_a_large_one_keep_their_own_values(tmp_path, format):
    random = np.random.default_rng(0)
    dtypes = ["i1", "u2", "f4", "i4", "f8", "?"]
    columns = {f"c{n}": random.integers(0, 99, 60).astype(dtypes[n % 6]) for n in range(200)}
    columns["pixels"] = random.integers(0, 256, (60, 100, 100), np.uint8)
    convert(write_h5(tmp_path / "wide.h5", columns), tmp_path / "out", format=format, rows="slices")
    ds, rows = sm.open(tmp_path / "out").select(list(columns)), random.permutation(60)
    assert_same(ds[rows], indexed(columns, rows))
    assert {name: found["max"] for name, found in ds.summary().items()} == {
        name: values.max() for name, values in columns.items()
    }


@pytest.mark.parametrize("shape", [(1,), (8,), (16,), (3, 3), (129, 131), (512, 513)])
def test_masks_of_any_size_are_gathered_in_a_few_times_their_memory(out, shape):
    masks = np.random.default_rng(0).integers(2, size=(17, *shape), dtype=bool)
    ds, order = store_columns(out, {"mask": masks}, [[9, 8]]), np.arange(17)[::-1]
    ds[order]
    tracemalloc.start()
    found = ds[order]["mask"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_same(found, masks[order])
    assert peak < 3 * masks.nbytes + 100_000


def test_a_null_row_number_picks_no_row(numbered):
    assert numbered[np.ma.MaskedArray([3, 1], False)]["n"].tolist() == [3, 1]
    with pytest.raises(IndexError, match="null"):
        numbered[np.ma.MaskedArray([3, 1], [False, True])]
