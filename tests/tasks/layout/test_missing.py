"""Fill values, scales and encodings are read as netCDF4 and xarray read them."""

import h5py
import msgspec
import netCDF4
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.preprocessors import LabelEncoder, MinMaxScaler, StandardScaler
from shardmill.storage.errors import ShardmillError
from shardmill.tasks.jobs.query import with_options
from support import convert, inspect, merge, run, write_h5
from support.netcdf import write_nc


def by_netcdf4(path, name):
    with netCDF4.Dataset(path) as file:
        return np.ma.asarray(file[name][...])


def write_random(path, rng, dtype, is_packed):
    """A variable with random fill values, of which only some cells are ever written."""
    kind = rng.choice(["NETCDF4", "NETCDF4_CLASSIC", "NETCDF3_64BIT_OFFSET"])
    fills = {name: np.array(rng.integers(-99, 0), dtype) for name in ("_FillValue", "missing_value")}
    fills = {name: fill for name, fill in fills.items() if rng.random() < 0.6}
    with netCDF4.Dataset(path, "w", format=kind) as file:
        file.createDimension("time", None), file.createDimension("x", 5)
        file.createVariable("time", "f8", ("time",))[:] = np.arange(6.0)
        variable = file.createVariable("v", dtype, ("time", "x"), fill_value=fills.get("_FillValue"))
        variable.set_auto_maskandscale(False)
        if "missing_value" in fills:
            variable.missing_value = fills["missing_value"]
        if is_packed:
            variable.setncatts({"scale_factor": rng.uniform(0.1, 2), "add_offset": rng.uniform(-9, 9)})
        for row in {0, *rng.integers(0, 6, 3)}:
            variable[row, :4] = rng.choice([*fills.values(), *range(1, 5)], 4)
    return path


@pytest.mark.parametrize("seed", range(24))
def test_values_and_statistics_equal_those_of_netcdf4(tmp_path, out, seed):
    rng = np.random.default_rng(seed)
    dtype, is_packed = [("f4", False), ("f8", False), ("i4", False), ("i2", True), ("f4", True)][seed % 5]
    paths = [write_random(tmp_path / f"{n}.nc", rng, dtype, is_packed) for n in range(rng.integers(1, 4))]
    expected = np.ma.concatenate([by_netcdf4(path, "v") for path in paths])
    ds = convert(paths, out, shard_size=int(rng.choice([60, 10**6])))
    if expected.dtype.kind == "f":
        assert_allclose(ds["v"], expected.filled(np.nan), rtol=1e-6, atol=1e-6)
    else:
        assert ds["v"].dtype == dtype
        assert_array_equal(np.asarray(ds["v"])[~expected.mask], expected.compressed())
    figures = ds.summary()["v"]
    assert_allclose([figures["min"], figures["mean"]], [expected.min(), expected.mean()], atol=1e-5)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "encoding", [{"dtype": "f4"}, {"dtype": "i2", "scale_factor": 0.5}, {"scale_factor": 2.0}]
)
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_fill_values_in_zarr_equal_those_of_xarray(tmp_path, out, version, encoding):
    data = xarray.Dataset({"q": (("time", "k"), [[1.0, np.nan], [2, 3]])})
    data.to_zarr(tmp_path / "a.zarr", zarr_format=version, encoding={"q": encoding | {"_FillValue": -999}})
    assert_array_equal(convert(tmp_path / "a.zarr", out)["q"], xarray.open_zarr(tmp_path / "a.zarr")["q"])


def test_a_fill_value_of_another_precision_or_as_text_counts_in_plain_hdf5(tmp_path, out):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = np.float32([1, 1e20])
        file["c"] = np.float32([1, -9999.9])
        file["a"].attrs["missing_value"], file["c"].attrs["_FillValue"] = 1e20, "-9999.9"
    ds = convert(tmp_path / "a.h5", out)
    assert_array_equal([ds["a"], ds["c"]], np.float32([[1, np.nan]] * 2), strict=True)
    assert convert(tmp_path / "a.h5", tmp_path / "raw", raw=True)["a"][1] == np.float32(1e20)


def test_variables_are_as_long_as_their_unlimited_dimensions(tmp_path, out):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None), file.createDimension("k", None)
        file.createVariable("long", "f4", ("time", "k"))[:4, :3] = np.ones((4, 3))
        file.createVariable("short", "i2", ("time", "k"))[:2, :2] = np.ones((2, 2))
        file.createVariable("unwritten", "f8", ("time",))
        when = file.createVariable("when", "i4", ("time",))
        when.units, when[0] = "days since 2000-01-01", 1
    ds = convert(tmp_path / "a.nc", out, shard_size=30)
    assert_array_equal(ds["short"], np.pad(np.ones((2, 2), "i2"), [(0, 2), (0, 1)], constant_values=-32767))
    assert ds.summary()["short"]["min"] == 1
    assert np.isnan(ds["unwritten"]).tolist() == [True] * 4
    assert np.isnat(ds["when"]).tolist() == [False, True, True, True]


@pytest.fixture
def counts(tmp_path, out):
    stored = np.int16([[1, -100], [3, 5], [-100, 7]])
    variables = {
        "n": ("time k", stored, {"_FillValue": -100}),
        "kind": ("time", np.int8([4, 9, 2]), {"_FillValue": 9}),
    }
    return convert(write_nc(tmp_path / "in/a.nc", variables), out)


def test_integers_keep_their_fill_value_and_statistics_pass_over_it(counts):
    assert_array_equal(counts["n"], np.int16([[1, -100], [3, 5], [-100, 7]]), strict=True)
    figures = counts.summary()["n"]
    assert (figures["count"], figures["nulls"], figures["min"], figures["mean"]) == (4, 2, 1, 4)
    assert counts.select("n").summary(axis=0)["n"]["mean"] == [2, 6]


def test_preprocessors_pass_over_fill_values(counts, tmp_path):
    assert StandardScaler("n", axis=0).fit(counts).mean == {"n": [2, 6]}
    MinMaxScaler("n").fit(counts).save(tmp_path / "scaler.json")
    scaled = sm.preprocessors.load(tmp_path / "scaler.json").transform(counts).head()["n"]
    assert_allclose(scaled, np.array([[0, np.nan], [2, 4], [np.nan, 6]]) / 6, rtol=1e-6)
    assert LabelEncoder("kind").fit_transform(counts).head()["kind"].tolist() == [1, None, 0]


def test_fill_values_follow_a_column_through_frames_and_merges(counts, tmp_path, out):
    frame = sm.read(out).rename({"n": "m"})
    frame["copy"], frame["first"], frame["kind"] = frame["m"], frame["m"][0], frame["kind"] + 5
    derived = frame.convert(tmp_path / "derived", progress=False).summary()
    assert [derived[name]["mean"] for name in ("m", "copy", "first", "kind")] == [4, 4, 2, 10]
    assert StandardScaler("n").fit(sm.read(out).concat(sm.read(tmp_path / "in"))).mean == {"n": 4}
    assert merge([out], tmp_path / "merged").summary()["n"]["mean"] == 4
    assert convert(tmp_path / "in", tmp_path / "nested", nest=True).summary()["n"]["mean"] == 4


def test_one_files_fill_value_is_data_in_another(tmp_path, out):
    for name, fill in (("a", 0), ("b", 255)):
        write_nc(tmp_path / f"in/{name}.nc", {"n": ("time", np.uint8([0, 10, 255]), {"_FillValue": fill})})
    assert convert(tmp_path / "in", out)["n"].tolist() == [None, 10, 255, 0, 10, None]


def test_the_other_fill_value_of_an_appended_file_becomes_null(counts, tmp_path, out):
    path = write_nc(tmp_path / "in/b.nc", {"n": ("time k", np.int16([[4, -1]]), {"_FillValue": -1})})
    ds = convert(path.parent, out, mode="append")
    assert (ds["n"][2:].tolist(), ds.summary()["n"]["mean"]) == ([[-100, 7], [4, None]], 4)


def write_events(path, depths):
    write_h5(path, {f"data/event{n}": np.zeros((30, 3)) for n in range(len(depths))})
    with h5py.File(path, "a") as file:
        for n, depth in enumerate(depths):
            file[f"data/event{n}"].attrs["depth"] = depth
    return path


def test_a_word_for_a_missing_number_is_null(tmp_path, out):
    write_events(tmp_path / "in/a.h5", [1.5, "None", 3.0] * 22)
    write_events(tmp_path / "in/b.h5", ["n/a"] * 64)
    assert convert(tmp_path / "in", out)["@depth"].tolist() == [1.5, None, 3.0] * 22 + [None] * 64
    write_events(tmp_path / "c.h5", ["deep"] * 64)
    with pytest.raises(ShardmillError, match=r"c\.h5: .*@depth' is text"):
        convert(tmp_path / "c.h5", out, mode="append")


def test_any_other_word_keeps_an_attribute_a_constant(tmp_path):
    roles = inspect(write_events(tmp_path / "a.h5", [1.5, "None", "shallow"] * 22)).roles
    assert [role.role for role in roles if role.name == "@depth"] == ["constant"]


def test_hdf4_calibration_subtracts_the_offset_first(tmp_path, out):
    attributes = {"scale_factor": 0.01, "add_offset": -15000.0, "calibrated_nt": 22, "_FillValue": -1}
    path = write_nc(tmp_path / "a.nc", {"t": ("n", np.int16([10000, 0, -1]), attributes)})
    assert_allclose(convert(path, out)["t"], [250, 150, np.nan])


def write_radar(path, group, quantity="DBZH"):
    write_h5(path, {"dataset1/data1/data": np.uint8([[0, 100, 255]] * 9)})
    with h5py.File(path, "a") as file:
        what = file.create_group(group).attrs
        what.update(gain=0.5, offset=-32.0, nodata=255.0, undetect=0.0, quantity=np.bytes_(quantity))
    return path


@pytest.mark.parametrize("group", ["dataset1/data1/what", "dataset1/what"])
def test_a_radar_map_is_one_row_of_physical_values(tmp_path, out, group):
    ds = convert(write_radar(tmp_path / "a.h5", group), out)
    assert_array_equal(ds["dataset1/data1/data"], [[[-32, 18, np.nan]] * 9])


def test_radar_files_of_other_quantities_are_a_question(tmp_path):
    paths = [write_radar(tmp_path / f"{name}.h5", "dataset1/what", name) for name in ("DBZH", "VRAD")]
    with pytest.raises(ShardmillError, match=r"'DBZH' in DBZH\.h5, but in 'VRAD'"):
        inspect(paths)


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "utf-8"])
def test_text_is_decoded_as_its_encoding_says(tmp_path, out, encoding):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 2), file.createDimension("width", 8)
        characters, strings = (
            file.createVariable("a", "S1", ("n", "width")),
            file.createVariable("b", str, ("n",)),
        )
        characters._Encoding = strings._Encoding = encoding
        characters[:] = np.array(["Tromsø", "Oslo"], "U8")
        strings[0], strings[1] = "Tromsø", "Oslo"
    ds = convert(tmp_path / "a.nc", out)
    assert (
        ds["a"].tolist()
        == by_netcdf4(tmp_path / "a.nc", "a").tolist()
        == ds["b"].tolist()
        == ["Tromsø", "Oslo"]
    )


def test_a_dataset_that_release_0_1_began_keeps_its_way_of_reading(tmp_path, out):
    def write(name, lat):
        time = ("time", [0.0], {"units": f"days since {name}-01-01", "calendar": "noleap"})
        values = ("time lat", [[*lat[:2], -9.0]], {"_FillValue": -9.0, "units": name})
        return write_nc(
            tmp_path / f"in/{name}.nc", {"time": time, "lat": ("lat", lat, {}), "t": values}
        ).parent

    spec = make_spec("convert", write("1850", [1.0, 2, 3]), out)
    run(msgspec.structs.replace(spec, query=with_options(spec.query, revision=1)))
    ds = convert(write("2015", [3.0, 2, 1]), out, mode="append")
    assert (ds["t"].tolist(), ds["time"].tolist()) == ([[1, 2, -9], [3, 2, -9]], [0, 0])


def test_the_fill_value_of_integers_is_nan_in_a_column_that_other_files_make_floats(tmp_path, out):
    write_nc(tmp_path / "in/a.nc", {"t": ("time", np.int16([1, -9]), {"_FillValue": -9})})
    write_nc(tmp_path / "in/b.nc", {"t": ("time", np.float32([-9, 0.5]), {})})
    assert_array_equal(convert(tmp_path / "in", out)["t"].tolist(), [1, np.nan, -9, 0.5])
