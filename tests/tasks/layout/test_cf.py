"""CF and netCDF-4 files decode as xarray decodes them."""

import h5py
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

from shardmill.storage.errors import ShardmillError
from shardmill.tasks.layout.conventions import cf
from support import convert, inspect, verify, write_h5
from support.netcdf import write_nc


def oracle(path, name, unit="ns"):
    coder = xarray.coders.CFDatetimeCoder(time_unit=unit)
    with xarray.open_dataset(path, decode_times=coder) as dataset:
        return dataset[name].values


def era5(path, scale, offset, start, calendar="gregorian"):
    stored = np.random.default_rng(start).integers(-32767, 32767, (3, 4, 6)).astype("i2")
    stored[1, 2, 3] = -32767
    hours = np.arange(start, start + 3, dtype="i4")
    packing = {"scale_factor": scale, "add_offset": offset, "_FillValue": -32767}
    variables = {
        "time": ("time", hours, {"units": "hours since 1900-01-01 00:00:00.0", "calendar": calendar}),
        "latitude": ("latitude", np.arange(4.0), {"units": "degrees_north"}),
        "t2m": ("time latitude longitude", stored, packing),
    }
    return write_nc(path, variables)


def test_era5_gives_time_steps_each_decoded_with_its_own_scale(tmp_path, out):
    paths = [era5(tmp_path / "in/a.nc", 0.1, 270.0, 10**6), era5(tmp_path / "in/b.nc", 2.0, -5.0, 10**6 + 3)]
    ds = convert(tmp_path / "in", out)
    assert ds.schema.names == ["t2m", "time", "_source"]
    assert_array_equal(ds["t2m"], np.concatenate([oracle(path, "t2m") for path in paths]), strict=True)
    assert_array_equal(ds["time"], np.concatenate([oracle(path, "time") for path in paths]))
    assert ds.constants("b.nc")["t2m@scale_factor"] == 2
    assert "longitude" not in ds.constants("b.nc")


def test_the_plan_lists_the_convention_and_raw_turns_it_off(tmp_path, out):
    path = era5(tmp_path / "a.nc", 0.1, 270.0, 0)
    assert any("CF/netCDF" in note for note in inspect(path).notes)
    assert inspect(path, raw=True, rows="slices").notes == []
    ds = convert(path, out, raw=True, rows="slices")
    assert (ds["t2m"].dtype, ds["time"].dtype) == ("i2", "i4")
    assert "longitude" in ds.constants("a.nc")


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        (
            "i2",
            {
                "scale_factor": np.float32(0.3),
                "add_offset": np.float32(2),
                "_FillValue": -1,
                "_Unsigned": "true",
            },
        ),
        ("i1", {"_Unsigned": "true"}),
        ("u1", {"_Unsigned": "false"}),
        ("i4", {"scale_factor": np.float32(0.01), "add_offset": np.float32(0)}),
        ("i2", {"scale_factor": np.float32(0.01)}),
        ("i2", {"add_offset": 5.0, "missing_value": np.int16(3)}),
        ("i8", {"scale_factor": 0.5}),
        ("f8", {"scale_factor": 0.5, "_FillValue": 3.0}),
    ],
)
def test_packed_values_equal_those_of_xarray(tmp_path, out, dtype, attributes):
    path = write_nc(
        tmp_path / "a.nc", {"v": ("n", np.array([-100, -1, 0, 3, 100]).astype(dtype), attributes)}
    )
    assert_array_equal(convert(path, out)["v"], oracle(path, "v"), strict=True)


def test_unpacked_values_are_wide_enough_to_recover_the_integers(tmp_path, out):
    stored, scale, offset = np.arange(-32766, 2**15).astype("i2"), np.float32(1e-3), np.float32(1e5)
    path = write_nc(tmp_path / "a.nc", {"v": ("n", stored, {"scale_factor": scale, "add_offset": offset})})
    assert_array_equal(np.rint((convert(path, out)["v"] - float(offset)) / float(scale)), stored)


def test_verify_finds_unpacked_values_that_do_not_recover_the_integers(tmp_path, monkeypatch):
    monkeypatch.setattr(cf, "can_recover", lambda *_: True)
    packing = {"scale_factor": np.float32(1e-3), "add_offset": np.float32(1e5)}
    convert(write_nc(tmp_path / "a.nc", {"v": ("n", np.arange(9, dtype="i2"), packing)}), tmp_path / "lossy")
    assert "do not recover" in verify(tmp_path / "lossy")[0]


@pytest.mark.parametrize(
    ("values", "attributes", "reason"),
    [
        (np.int64([2**60 + 1]), {"scale_factor": 0.5}, "no float could recover"),
        (np.int16([1]), {"scale_factor": "big"}, "scale_factor"),
        (np.int16([1]), {"scale_factor": 0.0}, "scale_factor"),
        ([1.0], {"units": "days since 2000-01-01", "calendar": "360_day"}, "360_day"),
        ([1.0], {"units": "months since 2000-01-01"}, "no fixed length"),
        ([1.0], {"units": "days since the start"}, "not a date"),
        ([9e36], {"units": "days since 2000-01-01"}, "out of range"),
        ([1.0], {"units": "days since 1000-01-01"}, "Gregorian"),
    ],
)
def test_what_cannot_be_decoded_is_kept_as_stored_and_the_plan_says_so(
    tmp_path, out, values, attributes, reason
):
    path = write_nc(tmp_path / "a.nc", {"v": ("n", values, attributes)})
    assert any("kept as stored" in note and reason in note for note in inspect(path).notes)
    assert_array_equal(convert(path, out)["v"], np.asarray(values), strict=True)


@pytest.mark.parametrize(
    ("values", "attributes"),
    [
        ([0.0, 0.25, 1.5, np.nan], {"units": "days since 2000-1-1"}),
        (np.int32([5, -9, 7]), {"units": "minutes since 2000-01-01T12:00:00Z", "_FillValue": -9}),
        (np.int64([5, -(2**63)]), {"units": "days since 2020-01-01"}),
        (np.int64([2**60 + 1]), {"units": "nanoseconds since 1970-01-01"}),
        ([1.5], {"units": "seconds since 1992-10-8 15:15:42.5 -6:00"}),
        ([17_533_056.0], {"units": "hours since 1-1-1 00:00:0.0"}),
        ([730_000.0], {"units": "days since 0001-01-01", "calendar": "proleptic_gregorian"}),
        (np.int16([1, 2]), {"units": "Hours since 2020-02-29", "scale_factor": 0.5}),
    ],
)
@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
def test_times_equal_those_of_xarray(tmp_path, out, values, attributes):
    path = write_nc(tmp_path / "a.nc", {"t": ("n", values, attributes)})
    assert_array_equal(convert(path, out)["t"], oracle(path, "t"))


def test_times_keep_all_the_precision_of_their_floats(tmp_path, out):
    seconds = np.random.default_rng(0).uniform(5e8, 6e8, 100)
    path = write_nc(tmp_path / "a.nc", {"t": ("n", seconds, {"units": "seconds since 2000-01-01"})})
    elapsed = (convert(path, out)["t"] - np.datetime64("2000-01-01", "ns")).astype("i8")
    assert_allclose(elapsed / 1e9, seconds, rtol=3e-16)


def test_bounds_take_the_units_of_their_time(tmp_path, out):
    time = ("time", [0.5, 1.5], {"units": "days since 2000-01-01", "bounds": "edges"})
    path = write_nc(tmp_path / "a.nc", {"time": time, "edges": ("time side", [[0.0, 1], [1, 2]], {})})
    assert_array_equal(convert(path, out)["edges"], oracle(path, "edges"))


def test_decoded_and_undecoded_values_never_share_a_column(tmp_path, out):
    era5(tmp_path / "in/a.nc", 0.1, 0.0, 0)
    era5(tmp_path / "in/b.nc", 0.1, 0.0, 3, calendar="noleap")
    ds = convert(tmp_path / "in", out, align="none")
    assert_array_equal(ds["time"], np.arange(6, dtype="i4"), strict=True)
    assert ds["t2m"].dtype == "f8"


def test_an_appended_file_that_cannot_be_decoded_like_the_rest_fails(tmp_path, out):
    convert(era5(tmp_path / "in/a.nc", 0.1, 0.0, 0).parent, out)
    with pytest.raises(ShardmillError, match=r"b\.nc: 'time' cannot be decoded as it was"):
        convert(era5(tmp_path / "in/b.nc", 0.1, 0.0, 3, calendar="noleap").parent, out, mode="append")


def test_arrays_of_characters_become_text(tmp_path, out):
    names = np.array([b"oslo", "tromsø".encode(), b""], "S8").view("S1").reshape(3, 8)
    variables = {
        "name": ("station width", names, {}),
        "title": ("width", names[0], {}),
        "flag": ("station", np.array(list("abc"), "S1"), {}),
        "level": ("station depth", np.ones((3, 9)), {}),
    }
    path = write_nc(tmp_path / "a.nc", variables)
    ds = convert(path, out)
    assert [name.encode() for name in ds["name"]] == oracle(path, "name").tolist()
    assert (ds["flag"].tolist(), ds.constants("a.nc")["title"]) == (["a", "b", "c"], "oslo")


def test_declared_dimensions_tell_a_coordinate_from_a_label(tmp_path, out):
    variables = {name: (name, np.arange(8.0), {}) for name in ("run", "x")}
    ds = convert(write_nc(tmp_path / "a.nc", variables | {"u": ("run x", np.ones((8, 8)), {})}), out)
    assert ds.schema.names == ["run", "u", "_source"]


def test_a_map_is_one_row(tmp_path, out):
    variables = {
        "lat": ("lat", np.arange(5.0), {"units": "degrees_north"}),
        "q": ("lat lon", np.ones((5, 8)), {}),
    }
    assert convert(write_nc(tmp_path / "a.nc", variables), out)["q"].shape == (1, 5, 8)


def test_packing_applies_in_plain_hdf5_too(tmp_path, out):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=np.arange(3000, dtype=">i2"), chunks=(100,)).attrs["scale_factor"] = 0.5
    assert_array_equal(convert(tmp_path / "a.h5", out, shard_size=5000)["v"], np.arange(3000) / 2)


@pytest.mark.parametrize("order", ["time x y", "x time y"])
def test_a_file_with_its_dimensions_in_another_order_fails_by_name(tmp_path, out, order):
    values = np.arange(27.0).reshape(3, 3, 3)
    for name, dimensions in (("a", order), ("b", "time y x"), ("c", "time y x")):
        write_nc(tmp_path / f"in/{name}.nc", {"t": (dimensions, values, {})})
    with pytest.raises(ShardmillError, match=r"a\.nc: 't' has the dimensions .* but \(time, y, x\)"):
        convert(tmp_path / "in", out)
    assert len(convert(tmp_path / "in", out, on_error="skip")) == 6
    write_nc(tmp_path / "d.nc", {"t": (order, values, {})})
    with pytest.raises(ShardmillError, match=r"d\.nc: 't' has the dimensions"):
        convert(tmp_path / "d.nc", out, mode="append")


def test_a_map_whose_dimensions_are_only_named_is_one_row(tmp_path, out):
    path = write_nc(tmp_path / "a.nc", {"height": ("lat lon", np.ones((6, 8)), {})})
    assert convert(path, out)["height"].shape == (1, 6, 8)


def test_a_dimension_list_is_a_constant_that_names_the_scales(tmp_path, out):
    path = write_h5(tmp_path / "a.h5", {"u": np.ones((9, 2)), "t": np.arange(9), "x": [0, 5]})
    with h5py.File(path, "a") as file:
        for axis, name in enumerate("tx"):
            file[name].make_scale()
            file["u"].dims[axis].attach_scale(file[name])
    listed = convert(path, out).constants("a.h5")["u@DIMENSION_LIST"]
    assert [list(scales) for scales in listed] == [["/t"], ["/x"]]
