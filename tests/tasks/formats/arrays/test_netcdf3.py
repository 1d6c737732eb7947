"""netCDF-3 files give what the netCDF library and xarray read from them."""

import gzip
import lzma
import os

import hdf5plugin  # noqa: F401  # Before netCDF4, whose own filters would otherwise take the place of these.
import netCDF4
import numpy as np
import pytest
import scipy.io
import xarray as xr

from shardmill.outcomes import JobError
from support import convert, inspect, verify
from support.contract import ReaderContract

VERSIONS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]


class TestNetcdf3(ReaderContract):
    reader, suffix, splits_files = "hdf5", ".nc", True

    def write(self, path, numbers, dtype="i2"):
        with scipy.io.netcdf_file(path, "w") as file:
            file.createDimension("step", None)
            file.createVariable("n", dtype, ("step",))[:] = numbers
            file.createVariable("twice", "f8", ("step",))[:] = np.multiply(numbers, 2)

    def write_wider(self, path, numbers):
        self.write(path, numbers, "i4")


@pytest.mark.parametrize("seed", range(18))
def test_stored_values_are_those_of_the_library(tmp_path, out, seed):
    rng, version = np.random.default_rng(seed), VERSIONS[seed % 3]
    dtypes = ["i1", "i2", "i4", "f4", "f8", *["u1", "u2", "u4", "i8", "u8"] * version.endswith("DATA")]
    rows, sizes = int(rng.integers(1, 40)), {"a": 3, "b": 1, "wide": 4099}
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=version) as file:
        for name, size in {"step": None if seed % 4 else rows, **sizes}.items():
            file.createDimension(name, size)
        file.setncatts({"title": "Zürich", "limits": np.float32([1, 2.5])})
        file.createVariable("scalar", "f8")[...] = 7.5
        for number in range(1 if seed < 4 else rng.integers(2, 6)):  # A lone record variable is not padded.
            axes = [str(axis) for axis in rng.choice(list(sizes), rng.integers(3), replace=False)]
            variable = file.createVariable(f"v{number}", str(rng.choice(dtypes)), ("step", *axes))
            variable[:] = rng.integers(100, size=(rows, *map(sizes.get, axes)))
    dataset = convert(tmp_path / "a.nc", out, raw=True, rows="slices", shard_size=50_000)
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        file.set_auto_maskandscale(False)
        for name in file.variables.keys() - {"scalar"}:
            np.testing.assert_array_equal(dataset[name], file[name][:], strict=True)
    constants = dataset.constants("a.nc")
    assert (constants["scalar"], constants["@title"], list(constants["@limits"])) == (7.5, "Zürich", [1, 2.5])
    assert verify(out) == []


@pytest.mark.parametrize("seed", range(4))
def test_versions_3_and_4_mix_and_decode_as_xarray_does(tmp_path, out, seed):
    rng = np.random.default_rng(seed)
    (folder := tmp_path / "in").mkdir()
    for number, version in enumerate(rng.permutation(["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT"])):
        heat = np.where(rng.random((4, 2, 5)) < 0.2, np.nan, rng.uniform(250, 300, (4, 2, 5)))
        packing = {
            "dtype": "i2",
            "scale_factor": rng.uniform(0.01, 1),
            "add_offset": 270.0,
            "_FillValue": -9999,
        }
        xr.Dataset(
            {"heat": (("time", "y", "x"), heat), "site": ("time", np.array([b"a", b"bcd", b"", b"ef"]))},
            {"time": np.datetime64(f"200{number}-01-01", "ns") + np.arange(4) * np.timedelta64(6, "h")},
        ).to_netcdf(folder / f"{number}.nc", format=version, encoding={"heat": packing})
    dataset = convert(folder, out)
    expected = xr.concat([xr.load_dataset(path) for path in sorted(folder.iterdir())], "time")
    np.testing.assert_allclose(dataset["heat"], expected["heat"], rtol=1e-12)
    np.testing.assert_array_equal(dataset["time"], expected["time"])
    assert dataset["site"].tolist() == expected["site"].values.astype(str).tolist()
    assert verify(out) == []


def test_characters_are_text_even_beside_an_empty_variable_of_that_length(tmp_path, out):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=VERSIONS[0]) as file:
        for name, size in {"history": None, "profile": 2, "letters": 3}.items():
            file.createDimension(name, size)
        file.createVariable("step", "S1", ("history", "profile", "letters"))
        file.createVariable("float", "S1", ("profile", "letters"))[:] = np.array(
            [list("abc"), list("def")], "S1"
        )
    assert convert(tmp_path / "a.nc", out)["float"].tolist() == ["abc", "def"]


def test_a_file_cut_anywhere_is_truncated_and_never_read_as_zeros(tmp_path):
    TestNetcdf3().write(path := tmp_path / "a.nc", [1, 2, 3])
    for size in range(path.stat().st_size - 1, 4, -17):
        os.truncate(path, size)
        assert "truncated" in inspect(path).failures[0].cause


def test_a_streamed_file_has_as_many_records_as_fit(tmp_path, out):
    TestNetcdf3().write(path := tmp_path / "a.nc", [1, 2, 3])
    path.write_bytes(path.read_bytes()[:4] + b"\xff" * 4 + path.read_bytes()[8:])
    assert convert(path, out)["n"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("version", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize(("name", "codec"), [("a.nc.gz", gzip), ("a.nc.xz", lzma), ("download", gzip)])
def test_a_compressed_file_is_read_whatever_its_name(tmp_path, out, version, name, codec):
    xr.Dataset({"n": ("step", np.arange(5.0))}).to_netcdf(tmp_path / "plain", format=version)
    (folder := tmp_path / "in").mkdir()
    (folder / name).write_bytes(codec.compress((tmp_path / "plain").read_bytes()))
    assert convert(folder, out)["n"].tolist() == list(range(5))
    assert verify(out) == []


def test_a_compressed_file_may_not_expand_without_bound(tmp_path, out, monkeypatch):
    monkeypatch.setattr("shardmill.tasks.readers.settings.FREE_EXPANSION", 1 << 20)
    (tmp_path / "a.nc.gz").write_bytes(gzip.compress(b"CDF\x01" + bytes(8 << 20)))
    with pytest.raises(JobError, match="max_expansion"):
        convert(tmp_path / "a.nc.gz", out)


@pytest.mark.parametrize("records", [None, 3])
@pytest.mark.parametrize("axis", [1, 2])
def test_a_later_axis_of_long_rows_is_read_where_it_lies(tmp_path, out, records, axis):
    values = np.arange(3 * 70 * 50, dtype="i4").reshape(3, 70, 50)
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format="NETCDF3_CLASSIC") as file:
        for name, size in {"step": records, "a": 70, "b": 50}.items():
            file.createDimension(name, size)
        for name, sign in {"up": 1, "down": -1}.items():
            file.createVariable(name, "i4", ("step", "a", "b"))[:] = sign * values
    dataset = convert(tmp_path / "a.nc", out, axis=axis, shard_size=30_000)
    np.testing.assert_array_equal(dataset["down"], np.moveaxis(-values, axis, 0))
