"""Rows along an axis other than the first."""

import h5py
import netCDF4
import numpy as np
import pytest
import scipy.io
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

from shardmill.storage.errors import ShardmillError, UsageError
from shardmill.tasks.layout import axes
from support import cli, convert, inspect, verify, write_h5


def ramp(*shape, dtype="f4"):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def write_chunked(path, values):
    write_h5(
        path, {"x": values}, chunks=tuple(max(1, size // 2) for size in values.shape), compression="gzip"
    )


WRITERS = {
    "plain.h5": lambda path, values: write_h5(path, {"x": values}),
    "chunked.h5": write_chunked,
    "a.npz": lambda path, values: np.savez(path, x=values),
    "fortran.npz": lambda path, values: np.savez(path, x=np.asfortranarray(values)),
    "a.zarr": lambda path, values: zarr.open_group(path).create_array("x", data=values),
    "a.mat": lambda path, values: scipy.io.savemat(path, {"x": values}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_rows_equal_numpy_s_slices_along_any_axis(tmp_path, monkeypatch, name):
    monkeypatch.setattr(axes, "_BAND_STEPS", 2)
    rng = np.random.default_rng(len(name))
    for case, dtype in enumerate(["u1", "f8", "c8"]):
        shape = rng.integers(2, 9, rng.integers(2, 5))
        values, axis = rng.integers(0, 200, shape).astype(dtype), int(rng.integers(1, len(shape)))
        WRITERS[name](path := tmp_path / f"{case}{name}", values)
        out, size = tmp_path / f"out{case}", max(1, values.nbytes // (case + 1))
        ds = convert(path, out, axis=axis - len(shape) * (case % 2), shard_size=size)
        assert_array_equal(ds["x"], np.moveaxis(values, axis, 0), strict=True)
        assert verify(out) == []


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_64BIT_OFFSET"])
def test_a_named_dimension_is_cut_wherever_each_variable_has_it(tmp_path, out, kind):
    rng, sizes = np.random.default_rng(0), {"time": 4, "station": 4, "level": 3}
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=kind) as file:
        for name, size in sizes.items():
            file.createDimension(name, size)
        for number, dimensions in enumerate(["time level station", "level station time", "station", "time"]):
            variable = file.createVariable(f"v{number}", "i2", dimensions.split(), fill_value=-1)
            variable.scale_factor = 0.5
            variable[:] = np.ma.masked_less(rng.integers(0, 9, variable.shape), 2)
    ds = convert(tmp_path / "a.nc", out, axis="station")
    with xr.open_dataset(tmp_path / "a.nc") as expected:
        for name in ("v0", "v1", "v2"):
            assert_array_equal(ds[name], expected[name].transpose("station", ...))
        assert_array_equal(ds.constants("a.nc")["v3"], expected["v3"])


def test_constants_keep_their_stored_order(tmp_path, out):
    data = {"frames": ramp(4, 5, 7), "label": ramp(7), "mask": ramp(4, 5), "pose": ramp(2, 7)}
    ds = convert(write_h5(tmp_path / "a.h5", data), out, axis=-1, constant=["pose"], attach=["mask"])
    assert_array_equal(ds["label"], data["label"])
    assert_array_equal(ds[3]["mask"], data["mask"])
    assert_array_equal(ds.constants("a.h5")["pose"], data["pose"])


def test_groups_and_appended_files_are_cut_along_the_same_axis(tmp_path, out):
    write_h5(tmp_path / "in/a.h5", {"run_1/x": ramp(2, 5), "run_2/x": ramp(2, 6)})
    assert len(convert(tmp_path / "in", out, axis=1)) == 11
    write_h5(tmp_path / "in/b.h5", {"run_1/x": ramp(2, 7), "run_1/y": ramp(3, 7)})
    ds = convert(tmp_path / "in", out, axis=1, mode="append")
    assert (ds[17]["x"].tolist(), ds[17]["y"].tolist()) == ([6, 13], [6, 13, 20])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": 2}, "from -2 to 1"),
        ({"axis": "time"}, "give a number"),
        ({"axis": 1, "rows": "whole"}, "one"),
    ],
)
def test_an_axis_that_cannot_be_cut_is_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        inspect(write_h5(tmp_path / "a.h5", {"x": ramp(3, 4)}), **options)


def test_a_file_without_the_axis_fails_by_name(tmp_path, out):
    for name, shape in {"a": (2, 3, 4), "b": (2, 3, 4), "c": (4, 3)}.items():
        write_h5(tmp_path / f"in/{name}.h5", {"x": ramp(*shape)})
    with pytest.raises(ShardmillError, match=r"c\.h5.*no axis 2"):
        convert(tmp_path / "in", out, axis=2)


@pytest.mark.parametrize(
    "shapes",
    [
        {"images": (8, 9, 3, 20), "depths": (8, 9, 20)},
        {"X": (8, 8, 3, 20), "y": (20,)},
        {"X": (30, 50), "Y": (10, 50)},
        {"frames": (4, 5, 7), "label": (7,)},
    ],
)
def test_a_shared_last_axis_is_asked_about(tmp_path, shapes):
    path = write_h5(tmp_path / "a.h5", {name: ramp(*shape) for name, shape in shapes.items()})
    with pytest.raises(UsageError, match=r"(?s)--axis -1.*--rows slices.*--rows whole"):
        inspect(path)
    assert inspect(path, axis=-1).rows == next(iter(shapes.values()))[-1]


@pytest.mark.parametrize(
    "shapes",
    [
        {"images": (20, 3, 8, 9), "masks": (20, 8, 9)},
        {"points": (20, 8, 3, 9), "masks": (20, 8, 9), "label": (20,)},
        {"u": (20, 6, 50), "y": (50,)},
        {"spectra": (20, 500), "mean": (1, 500)},
    ],
)
def test_a_shared_last_axis_is_no_question_where_the_first_is_likelier(tmp_path, shapes):
    assert (
        inspect(write_h5(tmp_path / "a.h5", {name: ramp(*shape) for name, shape in shapes.items()})).rows
        == 20
    )


def test_hdf5_that_is_stored_reversed_or_in_another_file(tmp_path):
    values = ramp(3, 4, 5)
    with h5py.File(tmp_path / "a.mat", "w") as file:
        file.create_dataset("x", data=values.T).attrs["MATLAB_class"] = np.bytes_("single")
    values.tofile(tmp_path / "x.bin")
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_dataset("x", values.shape, "f4", external="x.bin")
    for name in ("a.mat", "b.h5"):
        ds = convert(tmp_path / name, tmp_path / f"{name}.out", axis=1, shard_size=100)
        assert_array_equal(ds["x"], np.moveaxis(values, 1, 0))


def test_convert_takes_the_axis_and_prints_the_other_likely_reading(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"cat/x": ramp(9, 90), "dog/x": ramp(9, 2)})
    said = cli("convert", path, "-o", tmp_path / "rows", "--axis", "-1").stderr
    assert "along axis -1 of cat/x" in said
    assert "Several groups hold 'x': --groups '*'" in said


def test_a_loom_row_is_a_cell_unless_the_user_says_otherwise(tmp_path, out):
    counts, path = ramp(6, 6), tmp_path / "a.loom"
    with h5py.File(path, "w") as file:
        file["matrix"], file["layers/spliced"] = counts, counts + 1
        file["row_attrs/Gene"], file["col_attrs/umap"] = list("abcdef"), ramp(6, 2)
    ds = convert(path, out)
    assert_array_equal(ds["layers/spliced"], counts.T + 1)
    assert_array_equal(ds["col_attrs/umap"], ramp(6, 2))
    assert list(ds.constants("a.loom")) == ["row_attrs/Gene"]
    genes = convert(path, tmp_path / "genes", axis="gene")
    assert_array_equal(genes["matrix"], counts)
    assert genes.columns == ["layers/spliced", "matrix", "row_attrs/Gene", "_source"]
    assert_array_equal(convert(path, tmp_path / "whole", rows="whole")[0]["matrix"], counts)


def test_loom_genes_in_another_order_are_aligned(tmp_path, out):
    for name, genes in {"a": [1, 2, 3], "b": [3, 1, 2]}.items():
        data = {"matrix": np.repeat(genes, 5).reshape(3, 5), "col_attrs/n": ramp(5)}
        write_h5(tmp_path / f"in/{name}.loom", {**data, "row_attrs/Gene": [f"g{n}" for n in genes]})
    assert convert(tmp_path / "in", out)["matrix"].tolist() == [[1, 2, 3]] * 10
