"""A column means the same in every file: labels, units and epochs."""

import contextlib

import anndata
import cftime
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
from numpy.testing import assert_allclose, assert_array_equal

from shardmill.storage.errors import ShardmillError, UsageError
from shardmill.tasks.layout.alignment.units import same_units
from support import convert, inspect, merge, write_h5
from support.netcdf import write_nc

FORMS = {"dense": np.asarray, "csr": scipy.sparse.csr_matrix, "csc": scipy.sparse.csc_matrix}


def write_cells(path, genes, form="dense", seed=0):
    counts = np.random.default_rng(seed).integers(0, 3, (4, len(genes))).astype("f4")
    var = pd.DataFrame({"kind": pd.Categorical([f"kind of {gene}" for gene in genes])}, index=list(genes))
    obs = pd.DataFrame(index=[f"{path.stem}{n}" for n in range(4)])
    cells = anndata.AnnData(FORMS[form](counts), obs, var, layers={"twice": FORMS[form](2 * counts)})
    path.parent.mkdir(exist_ok=True)
    cells.write_h5ad(path)
    return cells


def dense(rows, width):
    if not isinstance(rows, dict):
        return rows
    matrix = np.zeros((len(rows["data"]), width))
    for row, indices, data in zip(matrix, rows["indices"], rows["data"], strict=True):
        assert (np.diff(indices) > 0).all()
        row[indices] = data
    return matrix


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("align", [None, "outer", "inner"])
def test_genes_are_aligned_as_anndata_concatenates_them(tmp_path, out, form, align):
    rng = np.random.default_rng(len(form))
    sets = [
        rng.permutation([*"abc", *(rng.choice([*"defgh"], 3, replace=False) if align else "")])
        for _ in range(3)
    ]
    files = [write_cells(tmp_path / f"in/{n}.h5ad", genes, form, n) for n, genes in enumerate(sets)]
    ds = convert(tmp_path / "in", out, align=align, shard_size=200)
    genes = ds.constants("0.h5ad")["var/_index"].tolist()
    joined = anndata.concat(files, join=align or "inner")
    assert sorted(genes) == sorted(joined.var_names)
    assert [gene for gene in genes if gene in sets[0]] == [gene for gene in sets[0] if gene in genes]
    expected = joined[:, genes].to_df().to_numpy()
    assert_array_equal(dense(ds["X"], len(genes)), expected)
    assert_array_equal(dense(ds["layers/twice"], len(genes)), 2 * expected)
    last = ds.constants("2.h5ad")
    assert last["var/_index"].tolist() == genes
    assert last["var/kind"].tolist() == [f"kind of {gene}" if gene in sets[2] else None for gene in genes]
    assert form == "dense" or last["X@shape"].tolist() == [4, len(genes)]


def test_other_genes_are_a_question_even_if_their_table_is_excluded(tmp_path, out):
    first, second = write_cells(tmp_path / "in/a.h5ad", "abc"), write_cells(tmp_path / "in/b.h5ad", "cbd")
    for options in ({}, {"exclude": "var"}, {"include": "X"}):
        with pytest.raises(UsageError, match=r"(?s)a\.h5ad and b\.h5ad: only one has a.*--align outer"):
            inspect(tmp_path / "in", **options)
    assert inspect(tmp_path / "in", include="var").rows == 6
    assert_array_equal(convert(tmp_path / "in", out, align="none")["X"], np.concatenate([first.X, second.X]))


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_labels_that_repeat_are_never_matched_by_guess(tmp_path):
    write_cells(tmp_path / "in/a.h5ad", "aab"), write_cells(tmp_path / "in/b.h5ad", "aab")
    assert inspect(tmp_path / "in").rows == 8
    write_cells(tmp_path / "in/c.h5ad", "aba")
    with pytest.raises(UsageError, match="repeats a label"):
        inspect(tmp_path / "in", align="outer")


@pytest.mark.parametrize(
    ("align", "fitting", "misfit", "cause"),
    [
        (None, "cab", "abd", "other labels"),
        ("outer", "ca", "abd", "has d"),
        ("inner", "dcab", "ab", "lacks c"),
    ],
)
def test_appended_files_are_aligned_with_the_stored_rows_or_fail(
    tmp_path, out, align, fitting, misfit, cause
):
    write_cells(tmp_path / "b.h5ad", "abc")
    convert(tmp_path / "b.h5ad", out, align=align)
    later = write_cells(tmp_path / "a.h5ad", fitting)
    ds = convert(tmp_path / "a.h5ad", out, align=align, mode="append")
    assert_array_equal(ds["X"][4:], later.to_df().reindex(columns=list("abc")))
    write_cells(tmp_path / "c.h5ad", misfit)
    with pytest.raises(ShardmillError, match=rf"c\.h5ad: .*{cause}"):
        convert(tmp_path / "c.h5ad", out, align=align, mode="append")


def test_10x_features_are_aligned(tmp_path, out):
    for name, genes in (("a", "xyz"), ("b", "zwx")):
        matrix = scipy.sparse.csc_matrix([[ord(gene)] * 2 for gene in genes])
        stored = {part: getattr(matrix, part) for part in ("data", "indices", "indptr", "shape")}
        stored |= {"barcodes": [b"1", b"2"], "features/id": np.array(list(genes), "S")}
        write_h5(tmp_path / f"in/{name}.h5", {f"matrix/{key}": value for key, value in stored.items()})
    ds = convert(tmp_path / "in", out, align="outer")
    assert dense(ds["matrix"], 4)[[0, 2]].tolist() == [[120, 121, 122, 0], [120, 0, 122, 119]]
    assert ds.constants("b.h5")["matrix/shape"].tolist() == [4, 2]


@pytest.mark.parametrize("seed", range(8))
def test_coordinates_are_aligned_as_xarray_selects_them(tmp_path, out, seed):
    rng, files = np.random.default_rng(seed), []
    is_series = seed % 2
    for n in range(3):
        coords = {
            "lat": [10.0, 20, 30][:: rng.choice([1, -1])],
            "lon": rng.permutation(4),
            "band": rng.permutation(["r", "g"]),
        }
        coords = {"time": [2 * n + 1, 2 * n]} | coords if is_series else coords
        values = rng.integers(0, 99, [len(each) for each in coords.values()]).astype("f4")
        data = xarray.Dataset(
            {"t": (list(coords), values), "area": (["lon", "lat"], rng.random((4, 3)))}, coords
        )
        packing = {"t": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}} if seed % 3 else {}
        data.to_netcdf(
            tmp_path / f"{n}.nc", format=rng.choice(["NETCDF4", "NETCDF3_64BIT"]), encoding=packing
        )
        files.append(data.sel({name: (files[0] if files else data)[name] for name in ("lat", "lon", "band")}))
    ds = convert(sorted(tmp_path.glob("*.nc")), out, shard_size=150)
    assert_array_equal(ds["t"], (np.concatenate if is_series else np.stack)([each["t"] for each in files]))
    last = ds.constants("2.nc") if is_series else ds[2]
    for name in ("area", "lat", "band"):
        assert_array_equal(last[name], files[2][name])


def write_map(path, name, labels, dtype="f8", **attributes):
    values = np.array([labels, labels], dtype)
    return write_nc(path, {name: (name, labels, {}), "t": (f"time {name}", values, attributes)})


def test_tiles_are_no_question_and_run_one_way(tmp_path, out):
    tiles = [[1.0, 2, 3], [6.0, 5, 4], [7.0, 8]]
    ds = convert([write_map(tmp_path / f"{n}.nc", "lat", lat) for n, lat in enumerate(tiles)], out)
    assert [row.tolist() for row in ds["t"][::2]] == [[1, 2, 3], [4, 5, 6], [7, 8]]
    assert ds.constants("1.nc")["lat"].tolist() == [4, 5, 6]


def test_other_pressure_levels_are_a_question_and_join_in_order(tmp_path, out):
    paths = [
        write_map(tmp_path / f"{n}.nc", "level", each, "i2")
        for n, each in enumerate([[850, 200], [500, 200]])
    ]
    with pytest.raises(UsageError, match="only one has 850"):
        inspect(paths)
    ds = convert(paths, out, align="outer")
    assert ds["t"][::2].tolist() == [[850, None, 200], [None, 500, 200]]
    assert ds.constants("0.nc")["level"].tolist() == [850, 500, 200]


@pytest.mark.parametrize("is_attribute", [False, True])
def test_a_list_of_channel_names_labels_plain_hdf5(tmp_path, out, is_attribute):
    for name, channels in (("a", "xyz"), ("b", "zxy")):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["eeg"] = [[ord(channel) for channel in channels]] * 40
            (file["eeg"].attrs if is_attribute else file)["channel_names"] = list(channels)
    ds = convert([tmp_path / "a.h5", tmp_path / "b.h5"], out)
    assert ds["eeg"].tolist() == [[120, 121, 122]] * 80
    assert ds.constants("b.h5")["eeg@" * is_attribute + "channel_names"].tolist() == list("xyz")


def test_other_units_are_a_question(tmp_path, out):
    paths = [
        write_map(tmp_path / f"{units}.nc", "x", [1.0], units=units) for units in ("K", "kelvin", "degC")
    ]
    with pytest.raises(UsageError, match=r"(?s)'t' is in 'K' in K\.nc, but in 'degC'.*--align none"):
        inspect(paths)
    assert inspect(paths, align="none").rows == 6
    convert(paths[:2], out)
    with pytest.raises(ShardmillError, match=r"degC\.nc: 't' is in 'degC'"):
        convert(paths[2], out, mode="append")


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("m s-1", "meters/second", True),
        ("kg m**-2 s**-1", "kg/m^2/s", True),
        ("degrees C", "Celsius", True),
        ("kg kg-1", "1", True),
        ("hPa", "millibars", True),
        ("hPa", "Pa", False),
        ("m s-1", "ms-1", False),
        ("mV", "MV", False),
        ("mOhm", "MOhm", False),
        ("Mbps", "MBps", False),
        ("Counts", "count", True),
        ("1e-3", "1", False),
        ("%", "1", False),
    ],
)
def test_spellings_of_units(first, second, is_same):
    assert same_units(first, second) == is_same


def write_times(path, counts, units, calendar):
    time = ("time", counts, {"units": units, "calendar": calendar, "bounds": "edges"})
    return write_nc(path, {"time": time, "edges": ("time side", np.stack([counts] * 2, 1), {"units": units})})


@pytest.mark.parametrize("calendar", ["noleap", "360_day", "all_leap", "julian", "standard"])
@pytest.mark.parametrize("dtype", ["i4", "i8", "f4"])
def test_times_that_stay_numbers_are_the_dates_that_cftime_gives(tmp_path, out, calendar, dtype):
    rng, dates, paths = np.random.default_rng([len(calendar), ord(dtype[1])]), [], []
    for n in range(3):
        year, month, day = rng.integers(1, [1500, 13, 29])
        units = f"{rng.choice(['days', 'hours'])} since {year:04}-{month}-{day} {rng.choice([0, 0, 12])}:00"
        counts = rng.integers(0, 9999, 3).astype(dtype)
        paths.append(write_times(tmp_path / f"{n}.nc", counts, units, calendar))
        dates += list(cftime.num2date(counts, units, calendar))
    ds = convert(paths, out)
    (units,) = {ds.constants(path.name)[f"{name}@units"] for path in paths for name in ("time", "edges")}
    assert_allclose(ds["time"], cftime.date2num(dates, units, calendar), rtol=1e-14)
    assert_array_equal(ds["edges"][:, 0], ds["time"])


def test_an_appended_file_counts_months_from_the_stored_epoch(tmp_path, out):
    convert(write_times(tmp_path / "b.nc", [0, 1], "months since 2000-01-01", "standard"), out)
    later = write_times(tmp_path / "a.nc", [0, 1], "years since 2001-03-01", "standard")
    assert convert(later, out, mode="append")["time"].tolist() == [0, 1, 14, 26]


def test_epochs_in_different_calendars_are_a_question(tmp_path):
    files = [("a.nc", "days since 1850-01-01", "noleap"), ("b.nc", "days since 2015-01-01", "360_day")]
    paths = [write_times(tmp_path / name, [0.0], *clock) for name, *clock in files]
    with pytest.raises(UsageError, match=r"\(noleap\).*\(360_day\)"):
        inspect(paths)
    assert inspect(paths, align="none").rows == 2


@pytest.mark.parametrize(
    ("lat", "attributes", "cause"),
    [
        ([3.0, 4], {"units": "kelvin"}, None),
        ([2.0, 1], {}, "labels along 'lat'"),
        ([4.0, 3], {}, "labels along 'lat'"),
        ([1.0, 2], {"units": "degC"}, "'degC' in the other"),
        ([1.0, 2], {"_FillValue": -2}, "fill value -1"),
    ],
)
def test_only_datasets_whose_columns_mean_the_same_are_merged(tmp_path, lat, attributes, cause):
    convert(write_map(tmp_path / "a.nc", "lat", [1.0, 2], "i2", units="K", _FillValue=-1), tmp_path / "a")
    convert(write_map(tmp_path / "b.nc", "lat", lat, "i2", **attributes), tmp_path / "b")
    with pytest.raises(UsageError, match=cause) if cause else contextlib.nullcontext():
        assert len(merge([tmp_path / "a", tmp_path / "b"], tmp_path / "both")) == 4


def test_levels_are_the_same_in_single_and_double_precision(tmp_path, out):
    levels = np.float64([0.1, 0.9925]), np.float32([0.9925, 0.1])
    ds = convert([write_map(tmp_path / f"{n}.nc", "lev", each) for n, each in enumerate(levels)], out)
    assert_allclose(ds["t"], [[0.1, 0.9925]] * 4, rtol=1e-7)


def test_rows_along_another_axis_are_masked_and_aligned(tmp_path, out):
    for n, lat in enumerate([[1.0, 2, 3], [3.0, 2, 1]]):
        values = "lat time", np.column_stack([lat, lat]), {"_FillValue": 3.0}
        write_nc(tmp_path / f"in/{n}.nc", {"lat": ("lat", lat, {}), "t": values})
    assert_array_equal(convert(tmp_path / "in", out, axis="time")["t"], [[1, 2, np.nan]] * 4)


def test_biom_observations_are_aligned(tmp_path, out):
    for name, taxa in (("a", "xyz"), ("b", "zwx")):
        matrix = scipy.sparse.csr_matrix([list(map(ord, taxa))] * 2)
        stored = {f"sample/matrix/{part}": getattr(matrix, part) for part in ("data", "indices", "indptr")}
        stored |= {"sample/ids": ["1", "2"], "observation/ids": list(taxa)}
        write_h5(tmp_path / f"in/{name}.biom", stored, {"nnz": 6, "shape": [3, 2]})
    ds = convert(tmp_path / "in", out, align="inner")
    assert dense(ds["sample/matrix"], 2).tolist() == [[120, 122]] * 4
    assert ds.constants("b.biom")["@shape"].tolist() == [2, 2]


def test_loom_genes_are_aligned(tmp_path, out):
    for name, genes in (("a", "xyz"), ("b", "zxy")):
        stored = {"matrix": [[ord(gene)] * 5 for gene in genes], "row_attrs/Gene": list(genes)}
        write_h5(tmp_path / f"in/{name}.loom", stored | {"col_attrs/CellID": list("12345")})
    assert convert(tmp_path / "in", out)["matrix"].tolist() == [[120, 121, 122]] * 10


def test_the_question_about_units_names_the_groups_of_one_file(tmp_path, out):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for run, units in enumerate(["K", "K", "degC"]):
            file.create_dataset(f"run{run}/t", data=np.ones(4)).attrs["units"] = units
    with pytest.raises(UsageError, match=r"'K' in 'run0' of a\.h5, but in 'degC' in 'run2' of a\.h5"):
        convert(tmp_path / "a.h5", out, groups="*", exclude=["*@units"])


def test_units_that_an_appended_file_names_first_hold_for_later_ones(tmp_path, out):
    def append(n, **attributes):
        write_nc(tmp_path / f"in/{n}.nc", {"t": ("time", [1.0, 2], attributes)})
        return convert(tmp_path / "in", out, mode="append")

    append(0), append(1, units="K")
    with pytest.raises(ShardmillError, match="'degC', but in 'K'"):
        append(2, units="degC")


def test_all_that_runs_along_the_channels_moves_with_their_names(tmp_path, out):
    for name, order in {"a": [0, 1, 2, 3, 4], "b": [4, 2, 0, 1, 3]}.items():
        codes = np.array(order, "f8")
        data = {
            "eeg": np.tile(codes, (300, 1)),
            "clean": np.tile(codes, (300, 1)).astype("f4"),
            "gains": codes,
        }
        data |= {"covariance": 10 * codes[:, None] + codes, "channels": [f"c{n}" for n in order]}
        write_h5(tmp_path / "in" / f"{name}.h5", data, {"impedance": codes})
    ds = convert(tmp_path / "in", out)
    assert ds[599]["eeg"].tolist() == ds[599]["clean"].tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_equal(ds.constants("b.h5"), ds.constants("a.h5"))


def test_a_short_axis_moves_only_in_arrays_that_are_plainly_of_the_channels(tmp_path, out):
    for name, order in {"a": [0, 1, 2], "b": [2, 0, 1]}.items():
        data = {"eeg": [order] * 300, "channel_gains": order, "origin": [7, 8, 9]}
        write_h5(tmp_path / "in" / f"{name}.h5", data | {"channels": [f"c{n}" for n in order]})
    constants = convert(tmp_path / "in", out).constants("b.h5")
    assert (constants["channel_gains"].tolist(), constants["origin"].tolist()) == ([0, 1, 2], [7, 8, 9])


def test_names_that_fit_two_axes_must_be_in_the_usual_order(tmp_path, out):
    def write(name, rows, channels):
        return write_h5(tmp_path / name, {"x": np.ones((rows, 2)), "channels": list(channels)})

    long = write("a.h5", 900, "pq")
    assert len(convert([long, write("b.h5", 2, "pq")], out, constant="channels")) == 902
    with pytest.raises(ShardmillError, match=r"c\.h5.*more than one axis of 'x'"):
        convert([long, write("c.h5", 2, "qp")], tmp_path / "other")


def test_a_file_with_as_many_steps_as_channels_does_not_stop_the_others_being_aligned(tmp_path, out):
    for name, steps, order in [("a", 900, range(6)), ("b", 6, range(6)), ("c", 900, range(5, -1, -1))]:
        data = {"eeg": [list(order)] * steps, "places": np.ones((6, 2)), "channels": [f"c{n}" for n in order]}
        write_h5(tmp_path / "in" / f"{name}.h5", data)
    assert convert(tmp_path / "in", out)["eeg"].tolist() == [list(range(6))] * 1806


def test_a_lone_channel_is_aligned_too(tmp_path, out):
    write_h5(tmp_path / "in/a.h5", {"x": [[1.0, 2.0]] * 90, "channels": ["p", "q"]})
    write_h5(tmp_path / "in/b.h5", {"x": [[5.0]] * 90, "channels": ["q"]})
    assert_array_equal(convert(tmp_path / "in", out, align="outer")[90]["x"], [np.nan, 5])


@pytest.mark.parametrize(
    "other",
    [{"calendar": "360_day"}, {"calendar": "360_day", "units": "days since 2001-01-01"}, {"units": "m"}],
)
@pytest.mark.parametrize("is_appended", [False, True])
def test_times_are_not_stacked_with_another_calendar_or_quantity(tmp_path, out, other, is_appended):
    paths = [write_h5(tmp_path / name, {"t": [1.0, 2.0]}) for name in ("a.h5", "b.h5")]
    for path, changes in zip(paths, [{}, other], strict=True):
        with h5py.File(path, "a") as file:
            file["t"].attrs.update({"units": "days since 2000-01-01", "calendar": "noleap"} | changes)
    if is_appended:
        convert(paths[0], out)
    with pytest.raises(ShardmillError, match="'t' is in"):
        convert(paths, out, mode="append" if is_appended else "create")


def test_two_names_of_one_calendar_agree(tmp_path, out):
    for calendar in ("noleap", "365_day"):
        time = ("t", [1.0, 2.0], {"units": "days since 2000-01-01", "calendar": calendar})
        write_nc(tmp_path / f"in/{calendar}.nc", {"t": time})
    assert convert(tmp_path / "in", out)["t"].tolist() == [1, 2, 1, 2]


def test_a_fill_value_in_text_is_exact(tmp_path, out):
    with h5py.File(write_h5(tmp_path / "in/a.h5", {"x": [2**62, 2**62 + 1]}), "a") as file:
        file["x"].attrs["_FillValue"] = str(2**62 + 1)
    write_h5(tmp_path / "in/b.h5", {"x": [1, 2]})
    assert convert(tmp_path / "in", out).to_arrow()["x"].to_pylist() == [2**62, None, 1, 2]
