import json
import os
import types
import zipfile

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

from shardmill.outcomes import JobError
from shardmill.storage.errors import UsageError
from shardmill.tasks.formats.arrays import flat, npy
from shardmill.tasks.formats.arrays.slabs import in_steps
from shardmill.tasks.formats.arrays.zarr_chunks import ZarrChunks
from shardmill.tasks.readers import settings
from support import convert, inspect, verify
from support.contract import ReaderContract

CUBE = np.arange(60 * 3 * 4).reshape(60, 3, 4)
ARRAYS = {
    "fortran": np.asfortranarray(CUBE),
    "big-endian": CUBE.astype(">f4"),
    "complex": np.asfortranarray(CUBE * (1 + 2j)).astype(">c8"),
    "structured": np.array([(n, (n, -n)) for n in range(60)], [("名", ">i2"), ("pair", "f8", (2,))]),
    "bool": CUBE % 3 == 0,
    "times": np.arange(60).astype("M8[ms]"),
    "text": np.array([f"é{n}" for n in range(60)]),
}


class TestNpz(ReaderContract):
    reader, suffix, splits_files = "numpy", ".npz", True
    save = staticmethod(np.savez)

    def write(self, path, numbers, dtype="u1"):
        self.save(path, n=np.array(numbers, dtype), x=np.ones((len(numbers), 2, 3)))

    def write_wider(self, path, numbers):
        self.write(path, numbers, "i4")


class TestNpy(TestNpz):
    suffix = ".npy"

    def save(self, path, n, x):
        np.save(path, np.stack([n] * 8, axis=1))

    def numbers(self, dataset):
        return dataset["data"][:, 0].tolist()


class TestZarr(TestNpz):
    reader, suffix = "zarr", ".zarr"
    test_a_file_of_no_bytes_fails_by_name = None

    def save(self, path, **arrays):
        group = zarr.open_group(path, mode="w")
        for name, values in arrays.items():
            group.create_array(name, data=values, chunks=(500, *values.shape[1:]))

    def truncate(self, path):
        super().truncate(path / "x/c/0/0/0")


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("rows", ["slices", "whole"])
def test_arrays_come_back_as_numpy_loads_them(tmp_path, out, name, save, rows):
    path = tmp_path / ("a.npy" if save is np.save else "a.npz")
    save(path, ARRAYS[name])
    found = convert(path, out, rows=rows, shard_size=300)["data" if save is np.save else "arr_0"]
    for field in ARRAYS[name].dtype.names or [...]:
        values = found[field] if rows == "slices" else found[field][0]
        assert values.tolist() == ARRAYS[name][field].tolist()
    assert verify(out) == []


@pytest.mark.parametrize("gap", [0, 1 << 20])
def test_fortran_order_is_read_in_slabs(tmp_path, out, monkeypatch, gap):
    monkeypatch.setattr(flat, "SLAB_BYTES", 1)
    monkeypatch.setattr(flat, "CHEAP_GAP_BYTES", gap)
    values = np.asfortranarray(np.arange(900_000).reshape(-1, 5, 4))
    np.save(tmp_path / "a.npy", values)
    np.testing.assert_array_equal(convert(tmp_path / "a.npy", out, shard_size="5MB")["data"], values)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("options", [{}, {"shard_size": 2000}, {"axis": 1}, {"rows": "whole"}])
def test_large_members_of_an_archive_are_read_in_any_order(tmp_path, out, monkeypatch, save, order, options):
    monkeypatch.setattr(npy, "_SMALL_BYTES", 0)
    save(tmp_path / "a.npz", x=np.asarray(CUBE, order=order))
    expected = CUBE[None] if "rows" in options else np.moveaxis(CUBE, options.get("axis", 0), 0)
    np.testing.assert_array_equal(convert(tmp_path / "a.npz", out, **options)["x"], expected)


@pytest.mark.parametrize("seed", range(40))
def test_chunks_decode_as_zarr_decodes_them(seed):
    rng, memory = np.random.default_rng(seed), {}

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    dtype, shape = (
        pick("?", "u1", ">i2", "<i4", ">f4", "f8", ">c8"),
        rng.integers(1, 9, pick(1, 2, 3)).tolist(),
    )
    if seed % 2:
        filters = [numcodecs.Delta(dtype)] * (dtype == "<i4")
        codec = pick(None, numcodecs.Zlib(), numcodecs.Blosc(), numcodecs.LZ4())
        settings = {"zarr_format": 2, "compressors": codec, "filters": filters, "order": pick("C", "F")}
    else:
        codec = pick(None, zarr.codecs.ZstdCodec(), zarr.codecs.BloscCodec(), zarr.codecs.GzipCodec())
        settings = {"compressors": codec, "serializer": zarr.codecs.BytesCodec(endian=pick("big", "little"))}
    chunks, fill = rng.integers(1, 6, len(shape)).tolist(), pick(None, 1)
    array = zarr.create_array(memory, shape=shape, dtype=dtype, chunks=chunks, fill_value=fill, **settings)
    array[2:] = rng.integers(0, 100, shape).astype(dtype)[2:]

    def read(key):
        if key not in memory:
            raise FileNotFoundError(key)
        return memory[key].to_bytes()

    store = types.SimpleNamespace(read=read, for_each=lambda function, items: list(map(function, items)))
    for axis, length in enumerate(shape):
        start, stop = sorted(rng.choice(length + 1, 2, replace=False).tolist())
        expected = array[(*[slice(None)] * axis, slice(start, stop))]
        np.testing.assert_array_equal(ZarrChunks.of(store, array).read(start, stop, axis), expected)


@given(*[st.integers(1, 12)] * 4)
def test_slabs_are_regrouped_into_exact_steps(start, count, step, slab):
    stop = start + count
    found = [piece.to_pylist() for piece in in_steps(np.arange, start, stop, step, slab)]
    assert found == [list(range(at, min(at + step, stop))) for at in range(start, stop, step)]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_object_arrays_are_refused_and_never_unpickled(tmp_path, out):
    np.savez(tmp_path / "a.npz", x=np.ones((2, 50)), odd=np.array([Trap(tmp_path / "sprung")] * 2))
    with pytest.raises(JobError, match=r"a\.npz.*odd.*pickled"):
        convert(tmp_path / "a.npz", out)
    assert len(convert(tmp_path / "a.npz", out, exclude="odd")) == 2
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("codec", [{"filters": [{"id": "pickle"}]}, {"compressor": {"id": "pickle"}}])
def test_a_pickle_codec_is_refused(tmp_path, out, codec):
    zarr.create_array(tmp_path / "a.zarr", data=np.ones(3), zarr_format=2, compressors=None)
    metadata = tmp_path / "a.zarr/.zarray"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | codec))
    (tmp_path / "a.zarr/0").write_bytes(f"cos\nmkdir\n(V{tmp_path}/sprung\ntR.".encode())
    with pytest.raises(JobError, match="pickle"):
        convert(tmp_path / "a.zarr", out)
    assert not (tmp_path / "sprung").exists()


def test_arrays_saved_after_the_first_are_not_dropped(tmp_path, out):
    with (tmp_path / "a.npy").open("wb") as file:
        np.save(file, np.ones(3))
        np.save(file, np.ones(3))
    with pytest.raises(JobError, match="perhaps more arrays"):
        convert(tmp_path / "a.npy", out)


def test_a_flipped_bit_in_an_archive_is_noticed(tmp_path, out):
    np.savez(tmp_path / "a.npz", x=np.zeros(2000))
    content = bytearray((tmp_path / "a.npz").read_bytes())
    content[9000] ^= 1
    (tmp_path / "a.npz").write_bytes(content)
    with pytest.raises(JobError, match="CRC"):
        convert(tmp_path / "a.npz", out)


def test_an_archive_that_expands_too_far_is_refused_from_its_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "FREE_EXPANSION", 1 << 20)
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(500_000))
    assert "max_expansion" in inspect(tmp_path / "a.npz").failures[0].cause


def test_folders_in_an_archive_are_groups(tmp_path, out):
    np.savez(tmp_path / "a.npz", **{f"ep{n}/obs": np.full((n + 1, 2), n) for n in range(3)})
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.mkdir("ep0")
    assert convert(tmp_path / "a.npz", out, groups="ep*", rows="whole")[2]["obs"].shape == (3, 2)


@pytest.mark.parametrize("version", [2, 3])
def test_a_zarr_store_keeps_groups_attributes_and_unwritten_chunks(tmp_path, out, version):
    group = zarr.open_group(tmp_path / "in/a.zarr", mode="w", zarr_format=version)
    group.attrs.update(site="Lima", axes=[1, 2.5], nested={"k": [1]})
    shards = {"shards": (14, 3, 4)} if version == 3 else {"order": "F"}
    x = group.create_array("obs/x", shape=CUBE.shape, dtype=">i4", chunks=(7, 3, 2), fill_value=-1, **shards)
    x[:40] = CUBE[:40]
    x.attrs["units"] = "V"
    group.create_array("name", shape=(60,), dtype=str)[:] = ARRAYS["text"]
    dataset = convert(tmp_path / "in", out, shard_size=1000)
    np.testing.assert_array_equal(dataset["obs/x"], x[:])
    assert dataset["name"].tolist() == ARRAYS["text"].tolist()
    constants = dataset.constants("a.zarr")
    assert constants.pop("@axes").tolist() == [1, 2.5]
    assert constants == {"@site": "Lima", "@nested": '{"k": [1]}', "obs/x@units": "V"}
    assert verify(out) == []


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("dtype", ["i8", "M8[ms]"])  # Zarr itself decodes the second.
def test_a_blosc_chunk_that_is_cut_short_is_refused(tmp_path, out, version, dtype):
    codec = numcodecs.Blosc() if version == 2 else zarr.codecs.BloscCodec()
    values = np.random.default_rng(0).integers(0, 1 << 40, 6).astype(dtype)
    zarr.create_array(tmp_path / "a.zarr", data=values, compressors=codec, zarr_format=version)
    np.testing.assert_array_equal(convert(tmp_path / "a.zarr", tmp_path / "whole")["data"], values)
    (chunk,) = (tmp_path / "a.zarr").rglob("0")
    os.truncate(chunk, chunk.stat().st_size - 8)
    with pytest.raises(JobError, match="0 is cut short"):
        convert(tmp_path / "a.zarr", out)


def test_a_changed_chunk_is_a_changed_input(tmp_path, out):
    array = zarr.create_array(tmp_path / "a.zarr", data=CUBE, chunks=(10, 3, 4))
    convert(tmp_path / "*.zarr", out)
    array[59] = 1
    with pytest.raises(UsageError, match=r"changed: a\.zarr"):
        convert(tmp_path / "*.zarr", out)
    np.testing.assert_array_equal(convert(tmp_path / "a.zarr", out, mode="sync")["data"], array[:])


@pytest.mark.parametrize("version", [2, 3])
def test_xarrays_packed_values_are_unpacked_with_their_gaps(tmp_path, out, version):
    import xarray

    values = np.array([[0.5, np.nan], [1.5, 2], [0, 0]])
    packing = {"t": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -9}}
    xarray.Dataset({"t": (("time", "x"), values)}).to_zarr(
        tmp_path / "a.zarr", zarr_format=version, encoding=packing, consolidated=False
    )
    np.testing.assert_array_equal(convert(tmp_path / "a.zarr", out)["t"], values)


def test_features_and_labels_are_not_stacked_in_one_column_unasked(tmp_path, out):
    np.save(tmp_path / "X.npy", np.ones((3, 2)))
    np.save(tmp_path / "y.npy", np.ones(3))
    with pytest.raises(UsageError, match=r"X\.npy has the shape \(3, 2\) and y\.npy"):
        convert(tmp_path / "*.npy", out)
    assert len(convert(tmp_path / "*.npy", out, rows="slices")) == 6
