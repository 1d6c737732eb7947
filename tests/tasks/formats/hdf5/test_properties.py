"""Seeded random files: the fast path, h5py and a converted dataset all give what was written."""

import math
from contextlib import nullcontext

import h5py
import numpy as np
import pyarrow as pa
import pytest

import shardmill as sm
from shardmill.tasks.formats.hdf5 import read_ahead
from shardmill.tasks.formats.hdf5.direct import chunks
from support import convert, verify
from support.hdf5 import assert_holds, open_tree, without_h5py

NUMBERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_dtype(rng, depth=0):
    number = np.dtype(pick(rng, "<", ">") + pick(rng, *NUMBERS))
    match pick(
        rng, *["number"] * 4, "bool", "fixed", "text", "list", "enum", "opaque", "compound", "compound"
    ):
        case "bool":
            return np.dtype("?")
        case "fixed":
            return np.dtype(f"S{rng.integers(1, 12)}")
        case "text":
            return h5py.string_dtype()
        case "list" if not depth:
            return h5py.vlen_dtype(pick(rng, "u1", "i2", "f4", "i8"))
        case "enum":
            return h5py.enum_dtype({"low": 0, "mid": 1, "high": 7}, pick(rng, "u1", "<i2", ">i4"))
        case "opaque":
            return np.dtype(f"V{rng.integers(1, 7)}")
        case "compound" if depth < 2:
            members = [random_dtype(rng, depth + 1) for _ in range(rng.integers(1, 4))]
            shapes = [() if member.hasobject else pick(rng, (), (), (3,), (2, 2)) for member in members]
            fields = [(f"m{n}", *field) for n, field in enumerate(zip(members, shapes, strict=True))]
            return np.dtype(fields, align=pick(rng, False, True))
    return number


def random_values(rng, dtype, shape):
    values, count = np.zeros(shape, dtype), math.prod(shape)
    flat = values.reshape(-1)
    if dtype.names:
        for name in dtype.names:
            values[name] = random_values(rng, dtype[name].base, shape + dtype[name].shape)
    elif h5py.check_string_dtype(dtype):
        flat[:] = [
            f"{n}é".encode() * (n % 4) if dtype.hasobject else b"%d" % n for n in rng.integers(0, 999, count)
        ]
    elif base := h5py.check_vlen_dtype(dtype):
        for place in range(count):
            flat[place] = rng.integers(0, 40, rng.integers(0, 9)).astype(base)
    elif members := h5py.check_enum_dtype(dtype):
        flat[:] = rng.choice(list(members.values()), count)
    else:
        flat.view("u1")[:] = rng.integers(0, 2 if dtype.kind == "b" else pick(rng, 3, 256), values.nbytes)
    return values


def random_storage(rng, dtype, shape):
    if rng.random() < 0.25:
        return {}
    limits = tuple(pick(rng, length, length, length + 5, None) for length in shape)
    chunk = tuple(
        pick(rng, 1, length, int(rng.integers(1, length + 1)), limit or length + 2)
        for length, limit in zip(shape, limits, strict=True)
    )
    if rng.random() < 0.4:
        limits, chunk = shape, tuple(map(min, chunk, shape))
    if rng.random() < 0.3:
        chunk = chunk[:1] + shape[1:]
    options = {"chunks": chunk, "maxshape": limits}
    if rng.random() < 0.7:
        options |= {"compression": "gzip", "shuffle": pick(rng, False, True)}
    if not dtype.hasobject and rng.random() < 0.3:
        options["fletcher32"] = True
    if dtype.kind in "iuf" and not dtype.metadata and rng.random() < 0.5:
        options["fillvalue"] = 7
    return options


def write_random(rng, path):
    """A few datasets of one length, some with rows that were never written."""
    rows, written = int(rng.integers(1, 90)), {}
    options = {
        "libver": pick(rng, "earliest", "earliest", "v108", "v110", "latest"),
        "track_order": rng.random() < 0.3,
    }
    with h5py.File(path, "w", userblock_size=pick(rng, 0, 0, 512, 4096), **options) as file:
        for name in ("a", "g/b", "g/h/c"):
            dtype, shape = random_dtype(rng), (rows, *rng.integers(1, 6, rng.integers(0, 4)).tolist())
            values, storage = random_values(rng, dtype, shape), random_storage(rng, dtype, shape)
            dataset = file.create_dataset(name, shape, dtype, **storage)
            first = int(rng.integers(rows)) if storage and not dtype.hasobject and rng.random() < 0.3 else 0
            values[:first] = storage.get("fillvalue", np.zeros((), dtype))
            dataset.write_direct(values, np.s_[first:], np.s_[first:])
            written[name] = values
    return written


@pytest.mark.parametrize("seed", range(30))
def test_any_range_of_rows_reads_as_written_on_both_paths(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    if seed % 2:  # Small enough that these files cross every boundary that large ones do.
        monkeypatch.setattr(read_ahead, "BAND_BYTES", 300)
        monkeypatch.setattr(read_ahead, "_LOCAL", read_ahead._Sizes(64, 2000, 4000, 40))
        for name in ("_DECODE_BYTES", "_LOCAL_FETCH_BYTES", "_MOST_CHUNKS"):
            monkeypatch.setattr(chunks, name, 50)
        monkeypatch.setattr(chunks, "_LOOKED_UP_CHUNKS", 5)
    for number in range(8):
        written = write_random(rng, path := tmp_path / f"{number}.h5")
        start, stop = sorted(rng.choice(len(written["a"]) + 1, 2, replace=False).tolist())
        step = int(rng.integers(1, 60))
        with open_tree(path) as tree:
            arrays = [tree.narrow(tree.node(name), start, stop) for name in written]
        with open_tree(path) as tree, without_h5py() if is_direct(path, written) else nullcontext():
            check_slices(tree, arrays, written, range(start, stop, step))
        with open_tree(path, reference=True) as tree:
            check_slices(tree, arrays, written, range(start, stop, step))


def is_direct(path, names):
    """All but one kind of chunk index, which only the latest format has."""
    with h5py.File(path) as file:
        limits = [file[name].maxshape for name in names]
        is_latest = file.id.get_create_plist().get_version()[0] >= 2
    return not is_latest or not any(limit.count(None) == 1 and limit[0] for limit in limits)


def check_slices(tree, arrays, written, rows):
    streams = [tree.slices(array, rows.start, rows.stop, rows.step) for array in arrays]
    # Gathered first, so that a buffer that is reused too soon would show.
    for array, pieces in zip(arrays, zip(*zip(*streams, strict=True), strict=True), strict=True):
        for start, piece in zip(rows, pieces, strict=True):
            assert_holds(piece, written[array.path][start : min(start + rows.step, rows.stop)])


@pytest.mark.parametrize("seed", range(100, 130))
def test_a_converted_dataset_holds_what_was_written(seed, tmp_path, out):
    rng = np.random.default_rng(seed)
    written = write_random(rng, path := tmp_path / "in.h5")
    run = convert if seed % 10 else sm.convert
    run(str(path), out, rows="slices", shard_size=max(256, path.stat().st_size // int(rng.integers(1, 9))))
    table = sm.open(out).to_arrow()
    for name, values in written.items():
        assert_holds(pa.concat_arrays(table[name].chunks), values)
    assert verify(out) == []
