"""Each way that HDF5 stores values: layouts, chunk indexes and filters."""

import os
import subprocess
import sys
import zlib

import h5py
import hdf5plugin
import numpy as np
import pyarrow as pa
import pytest
from h5py import h5d, h5p

import shardmill as sm
from shardmill.tasks.formats.hdf5.direct import filters, sampling
from support import cli, convert, write_h5
from support.hdf5 import assert_holds, cells, open_tree, without_h5py

VALUES = np.arange(6000, dtype="i4").reshape(100, 60)


def test_compact_data(file, path):
    creation = h5p.create(h5p.DATASET_CREATE)
    creation.set_layout(h5d.COMPACT)
    with file:
        file.create_dataset("x", data=VALUES, dcpl=creation)
    assert_holds(cells(path, "x"), VALUES)


def test_a_deep_chunk_index_with_holes(file, path):
    values = np.full((3000, 3), -1, "i2")
    with file:
        dataset = file.create_dataset("x", values.shape, "i2", chunks=(1, 1), fillvalue=-1)
        for rows in (np.s_[2000:2900], np.s_[10:1200]):
            dataset[rows] = values[rows] = np.arange(9000).reshape(-1, 3)[rows]
    with open_tree(path) as tree:
        array = tree.node("x")
    with open_tree(path) as tree, without_h5py():
        for start in range(0, 3000, 250):
            pieces = tree.slices(tree.narrow(array, start, start + 250), start, start + 250, 100)
            assert_holds(pa.concat_arrays(list(pieces)), values[start : start + 250])


def test_a_dataset_that_grew_along_a_later_axis_and_then_shrank(file, path):
    with file:
        file.create_dataset("x", data=VALUES, chunks=(10, 10), maxshape=(100, None)).resize((95, 45))
    assert_holds(cells(path, "x"), VALUES[:95, :45])


def test_each_chunk_may_skip_filters(file, path):
    values = np.arange(16, dtype="<u4").reshape(4, 4)
    shuffled = [row.view("u1").reshape(4, 4).T.tobytes() for row in values]
    stored = [zlib.compress(shuffled[0]), zlib.compress(values[1]), shuffled[2], values[3].tobytes()]
    with file:
        dataset = file.create_dataset("x", (4, 4), "<u4", chunks=(1, 4), shuffle=True, compression="gzip")
        for mask, chunk in enumerate(stored):
            dataset.id.write_direct_chunk((mask, 0), chunk, mask)
    assert_holds(cells(path, "x", direct=True), values)


@pytest.mark.parametrize("size", [1, 2, 3, 4095, 4096, 4098, 300_001, 2_200_002])
@pytest.mark.parametrize("octet", [0, 255, None])
def test_fletcher32_agrees_with_hdf5(path, size, octet):
    values = np.random.default_rng(size).integers(0, 256, 2 * size, "u1")
    if octet is not None:
        values[:] = octet
    write_h5(path, {"x": values}, chunks=(size,), fletcher32=True)
    assert_holds(cells(path, "x", direct=True), values)


def test_a_checksum_may_come_before_shuffling_and_compression(file, path):
    creation = h5p.create(h5p.DATASET_CREATE)
    creation.set_chunk((7, 9))
    creation.set_fletcher32()
    creation.set_shuffle()
    creation.set_deflate(1)
    with file:
        file.create_dataset("x", data=VALUES.astype("f8"), dcpl=creation)
    assert_holds(cells(path, "x", direct=True), VALUES.astype("f8"))


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "szip"},
        {"scaleoffset": 0},
        {"shuffle": True},
        *map(dict, [hdf5plugin.Blosc(), hdf5plugin.Zstd(), hdf5plugin.LZ4(), hdf5plugin.Bitshuffle()]),
    ],
    ids=["szip", "scaleoffset", "shuffle", "blosc", "zstd", "lz4", "bitshuffle"],
)
def test_other_filters(path, options):
    write_h5(path, {"x": VALUES}, chunks=(32, 32), **options)
    assert_holds(cells(path, "x"), VALUES)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "fletcher32": True}])
def test_lzf_is_read_directly_or_else_by_h5py(path, monkeypatch, libver, options):
    values = np.random.default_rng(0).integers(0, 2**32, (50, 40), "u4")
    values[20:] //= 2**30  # The first chunks do not compress, so they skip the filter.
    with h5py.File(path, "w", libver=libver) as file:
        file.create_dataset("x", data=values, chunks=(10, 32), compression="lzf", **options)
    assert_holds(cells(path, "x", direct=True), values)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    assert_holds(cells(path, "x"), values)


def test_a_plugin_filter_loads_by_itself_or_names_its_extra(path, out, tmp_path, monkeypatch):
    write_h5(path, {"x": VALUES}, **hdf5plugin.Blosc())
    monkeypatch.delenv("HDF5_PLUGIN_PATH", raising=False)
    assert cli("convert", path, "-o", out).returncode == 0
    np.testing.assert_array_equal(sm.open(out)["x"], VALUES)
    (tmp_path / "hdf5plugin.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert "needs the 'filters' extra" in cli("convert", path, "-o", tmp_path / "other").stderr


def test_no_chunk_is_inflated_twice(path, monkeypatch):
    write_h5(path, {"x": VALUES}, chunks=(30, 7), compression="gzip")
    inflate, counts = filters._inflate, []
    monkeypatch.setattr(filters, "_inflate", lambda *given: counts.append(len(given[0])) or inflate(*given))
    with open_tree(path) as tree:
        assert_holds(pa.concat_arrays(list(tree.slices(tree.node("x"), 0, 100, 7))), VALUES)
    assert sum(counts) == 4 * 9


def test_a_burst_of_large_values_that_sampling_misses_gets_small_batches(path, out, monkeypatch):
    monkeypatch.setattr(sampling, "_AFFORDABLE_BYTES", 3 << 20)
    text = ["x"] * 30_000 + ["y" * 100_000] * 150 + ["z"] * 170_000
    write_h5(path, {"text": text, "n": np.arange(len(text))})
    table = convert(path, out).to_arrow()
    assert (table["text"].to_pylist(), table["n"].to_pylist()) == (text, list(range(len(text))))
    assert max(batch.nbytes for batch in table.to_batches()) < 8 << 20


@pytest.mark.parametrize("track_order", [False, True])
def test_a_plain_file_is_read_without_importing_h5py(file, path, track_order):
    with file:
        group = file.create_group("g", track_order=track_order)
        group.create_dataset("x", data=VALUES, chunks=(30, 30), compression="gzip", track_times=True)
        file.create_dataset("text", data=["a"] * 100, chunks=(100,), compression="gzip")
        file.attrs["note"] = "n"
    code = """if True:
        import sys
        from shardmill.storage.inputs import InputFile
        from shardmill.tasks.formats.hdf5 import signature
        assert "numpy" not in sys.modules
        from shardmill.tasks.formats.hdf5.tree import Hdf5Tree
        with Hdf5Tree(file := InputFile(sys.argv[1], "a.h5", 0, ""), file.open()) as tree:
            arrays = [tree.node("g/x"), tree.node("text"), *tree.attributes("")]
            print([len(tree.cells([array])) for array in arrays], "h5py" in sys.modules)
    """
    printed = subprocess.check_output([sys.executable, "-c", code, path.parent], text=True)
    assert printed.strip() == "[6000, 100, 1] False"


def test_a_file_that_the_caller_or_another_program_is_reading(path):
    write_h5(path, {"x": VALUES}, compression="szip")
    with h5py.File(path) as held:  # It takes a shared lock, which we do not disturb.
        dataset = held["x"]
        assert_holds(cells(path, "x"), VALUES)
        assert dataset[0, 1] == 1


def test_a_user_block_put_in_front_of_a_finished_file(file, path):
    with file:
        file["plain"], file["text"] = VALUES, ["a", "b"]
        file.create_dataset("chunked", data=VALUES, compression="gzip")
    path.write_bytes(bytes(1024) + path.read_bytes())
    assert_holds(cells(path, "plain", direct=True), VALUES)
    assert_holds(cells(path, "chunked", direct=True), VALUES)
    assert cells(path, "text", direct=True).to_pylist() == ["a", "b"]


def test_a_file_with_short_addresses(path):
    creation = h5p.create(h5p.FILE_CREATE)
    creation.set_sizes(4, 4)
    with h5py.File(h5py.h5f.create(bytes(path), fcpl=creation)) as file:
        file["x"] = ["a", "b"]
    assert cells(path, "x").to_pylist() == ["a", "b"]


def test_a_group_of_many_members(file, path):
    names = sorted(f"demo_{n}" for n in range(700))
    with file:
        for name in names:
            file[f"g/{name}"] = name
    with open_tree(path) as tree:
        assert tree.members("g") == names
        assert tree.cells([tree.node(f"g/{name}") for name in names]).to_pylist() == names
