"""Files that are not whole, not HDF5 or past a limit fail by cause, quickly and in little memory."""

import gzip
import os
import zlib

import h5py
import numpy as np
import pytest
from h5py import h5d, h5s, h5t

from shardmill.storage.errors import InputError, ShardmillError
from shardmill.tasks.readers.tree import Array
from support import convert, write_h5
from support.hdf5 import cells, open_tree, walk

VALUES = np.arange(4000).reshape(100, 40)


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"hello", "not an HDF5 file"),
        (b"\x89HDF\r\n\x1a\n\0", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (b"\x0e\x03\x13\x01" + bytes(600), "HDF4"),
        (bytes(128) + b"DICM" + bytes(400), "DICOM"),
        (b"GRIB\0\0\0\x02" + bytes(600), "GRIB"),
        (b"SIMPLE  =                    T".ljust(2880), "FITS"),
        (gzip.compress(b"\x5c\x01".ljust(344, b"\0") + b"n+1\0" + bytes(400), mtime=0), "NIfTI"),
        (b"root\0\0\xf3\x00" + bytes(600), "ROOT"),
    ],
)
def test_what_is_not_hdf5_is_named_for_what_it_is(path, out, content, cause):
    path.write_bytes(content)
    with pytest.raises(ShardmillError, match=f"(?s)a.h5.*{cause}|{cause}.*a.h5"):
        convert(path, out)
    assert not (out / "data").exists()


def test_one_member_of_a_family_of_files(path):
    with h5py.File(path.with_name("part%d.h5"), "w", driver="family", memb_size=4096) as file:
        file["x"] = VALUES
    with pytest.raises(InputError, match="one of several"):
        open_tree(path.with_name("part0.h5"))


def test_a_truncated_file(file, path):
    with file:
        file["x"] = VALUES
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(InputError, match="truncated"):
        open_tree(path)


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}, {"compression": "lzf"}, {"shuffle": True}])
def test_a_file_that_shrinks_while_it_is_read(path, storage):
    write_h5(path, {"x": VALUES}, **storage)
    with open_tree(path) as tree:
        array = tree.node("x")
        os.truncate(path, path.stat().st_size // 2)
        with pytest.raises(InputError, match="truncated"):
            tree.whole(array)


@pytest.mark.parametrize(
    ("storage", "cause"),
    [
        ({"compression": "gzip"}, "x: a compressed chunk is corrupt"),
        ({"fletcher32": True}, "x: a chunk fails its Fletcher-32 checksum"),
        (
            {"fletcher32": True, "compression": "szip"},
            "x: a chunk cannot be decompressed or fails its checksum",
        ),
    ],
)
def test_a_corrupt_chunk(file, path, storage, cause):
    with file:
        offset = (
            file.create_dataset("x", data=VALUES, chunks=(10, 40), **storage).id.get_chunk_info(4).byte_offset
        )
    overwrite(path, offset + 50, b"\xaa\x55")
    with pytest.raises(InputError, match=cause):
        cells(path, "x")


def test_a_chunk_that_inflates_to_too_little(file, path):
    with file:
        file.create_dataset("x", (9,), "u1", compression="gzip").id.write_direct_chunk(
            (0,), zlib.compress(b"ab")
        )
    with pytest.raises(InputError, match="wrong size"):
        cells(path, "x")


@pytest.mark.parametrize("count", [3, 300])
@pytest.mark.parametrize("fault", ["signature", "object", "length"])
def test_a_corrupt_heap(file, path, count, fault):
    with file:
        ids = file.create_dataset("x", data=["abc"] * count).id.get_offset()
    heap = path.read_bytes().index(b"GCOL")
    damage = {"signature": (heap, b"XXXX"), "object": (heap + 16, bytes(16)), "length": (ids, b"\xff" * 4)}
    overwrite(path, *damage[fault])
    with pytest.raises(InputError, match="x: its variable-length values are corrupt"):
        cells(path, "x")


def test_a_zeroed_heap_does_not_hang_h5py(file, path):
    with file:
        file.create_dataset("x", data=["abc"] * 9, compression="lzf")
    overwrite(path, path.read_bytes().index(b"GCOL") + 40, bytes(512))
    for reference in (False, True):
        with (
            open_tree(path, reference=reference) as tree,
            pytest.raises(InputError, match="values are corrupt"),
        ):
            tree.whole(tree.node("x"))


def test_a_tiny_dataset_in_a_huge_chunk_is_refused(file, path):
    with file:
        dataset = file.create_dataset(
            "x", (10,), "u1", maxshape=(None,), chunks=(1 << 30,), compression="gzip"
        )
        dataset.id.write_direct_chunk((0,), zlib.compress(bytes(10)))
    with pytest.raises(InputError, match="1,024 MiB each, over the limit of 128 MiB"):
        cells(path, "x")


def test_huge_declared_shapes_cost_nothing_to_describe(file, path):
    with file:
        file.create_dataset("long", (1 << 50,), h5py.string_dtype(), chunks=(8,))
        file.create_dataset("wide", (2, 1 << 40), h5py.string_dtype(), chunks=(1, 8), maxshape=(None, None))
    with open_tree(path) as tree:
        assert all(array.nbytes > 1 << 44 for array in walk(tree))


def test_groups_nested_too_deep(file, path):
    with file:
        file.create_group("/".join("g" * 2000))
    with open_tree(path) as tree, pytest.raises(InputError, match="nested more than 100 deep"):
        list(walk(tree))


def test_a_type_nested_too_deep(file, path):
    kind = h5t.STD_U8LE
    for _ in range(200):
        kind = h5t.array_create(kind, (1,))
    with file:
        h5d.create(file.id, b"x", kind, h5s.create_simple((1,)))
    with pytest.raises(InputError, match="nested more than 32 deep"):
        cells(path, "x")


def test_links_that_multiply_groups_without_end(path):
    with h5py.File(path, "w") as file:
        group = file["/"]
        for _ in range(60):
            group["b"] = group.create_group("a")
            group = group["a"]
    with open_tree(path) as tree, pytest.raises(InputError, match="repeat the same groups"):
        list(walk(tree))


@pytest.mark.parametrize("seed", range(3))
def test_any_damaged_byte_of_metadata_reads_or_is_an_input_error(file, path, seed):
    with file:
        file["a"], file["text"], file.attrs["note"] = VALUES[:2, :3], ["t"] * 3, "n"
        file.create_dataset("g/c", data=VALUES[:4, :4], chunks=(2, 2), compression="gzip")
    whole, rng, refused = path.read_bytes(), np.random.default_rng(seed), 0
    for offset in rng.choice(np.flatnonzero(np.frombuffer(whole, "u1")), 100):
        path.write_bytes(whole)
        overwrite(path, offset, bytes([rng.choice([0, 1, 128, 255])]))
        try:
            with open_tree(path) as tree:
                for array in walk(tree):
                    if isinstance(array, Array) and array.nbytes < 1 << 20:
                        tree.whole(array).validate(full=True)
        except InputError:
            refused += 1
    assert refused > 30
