"""Frames and datasets are put end to end only if their columns mean the same."""

import numpy as np
import pytest

import shardmill as sm
from support import convert, merge, verify
from support.frames import convert_frame
from support.netcdf import write_nc


def write_map(path, lat=(1.0, 2, 3), units="K"):
    """Two maps whose cells equal their latitudes."""
    values = "time lat", np.array([lat, lat]), {"units": units}
    write_nc(path, {"time": ("time", [0.0, 1], {}), "lat": ("lat", list(lat), {}), "t": values})
    return path


@pytest.mark.parametrize(
    ("other", "cause"), [({"units": "degC"}, "'K' in one"), ({"lat": (3.0, 2, 1)}, "labels along 'lat'")]
)
def test_every_way_to_stack_rows_compares_units_and_labels(tmp_path, other, cause):
    files = [write_map(tmp_path / "a.nc"), write_map(tmp_path / "b.nc", **other)]
    stored = [tmp_path / "a", tmp_path / "b"]
    datasets = list(map(convert, files, stored))
    for stack in (
        lambda: sm.read(files[0]).concat(sm.read(files[1])).schema,
        lambda: sm.read(stored[0]).rename({"t": "u"}).concat(sm.read(stored[1]).rename({"t": "u"})).schema,
        lambda: sm.read(stored).schema,
        lambda: sm.concat(datasets),
        lambda: merge(stored, tmp_path / "merged"),
    ):
        with pytest.raises(sm.UsageError, match=cause):
            stack()
    assert sm.read(stored[0]).concat(sm.read(stored[1], align="none")).schema
    assert sm.read(files[0]).concat(sm.read(files[1]).drop("t")).schema
    assert len(sm.concat([dataset.select(["time"]) for dataset in datasets])) == 4


def test_arithmetic_may_change_units_but_not_the_order_of_labels(tmp_path):
    kelvin = sm.read(write_map(tmp_path / "a.nc"))
    warm = sm.read(write_map(tmp_path / "b.nc", units="degC"))
    flipped = sm.read(write_map(tmp_path / "c.nc", (3.0, 2, 1), "degC"))
    warm["t"] += 273.15
    flipped["t"] += 273.15
    assert kelvin.concat(warm).schema
    with pytest.raises(sm.UsageError, match="labels along 'lat'"):
        kelvin.concat(flipped).schema  # noqa: B018
    flipped["t"] = np.flip(flipped["t"], -1)
    assert kelvin.concat(flipped).schema


def test_a_file_appended_to_one_side_is_held_to_that_sides_layout(tmp_path, out):
    write_map(tmp_path / "a/1.nc"), write_map(tmp_path / "b/1.nc")
    both = sm.read(tmp_path / "a").concat(sm.read(tmp_path / "b"))
    convert_frame(both, out)
    write_map(tmp_path / "a/2.nc", (3.0, 2, 1))
    assert convert_frame(both, out, mode="append")["t"].tolist() == [[1, 2, 3]] * 6
    verify(out, sources=True)


def test_the_units_of_csv_files_are_compared(tmp_path):
    for name, unit in [("a", "K"), ("b", "degC")]:
        (tmp_path / f"{name}.csv").write_text(f"t,p\n{unit},hPa\n1.5,2\n2.5,3\n")
    with pytest.raises(sm.UsageError, match="'K' in one"):
        sm.read(tmp_path / "a.csv").concat(sm.read(tmp_path / "b.csv")).schema  # noqa: B018


@sm.batch_function
def with_mean(batch):
    return batch | {"mean": batch["t"].mean(axis=1)}


@sm.batch_function
def in_kelvin(batch):
    return {"t": batch["t"] + 273.15}


def test_units_outlast_an_index_and_a_function_that_leaves_their_column_alone(tmp_path):
    kelvin = sm.read(write_map(tmp_path / "a.nc"))
    warm = sm.read(write_map(tmp_path / "b.nc", units="degC"))
    for step in (lambda df: df.map_batches(with_mean), lambda df: df.assign(t=df["t"][1:].max())):
        with pytest.raises(sm.UsageError, match="'K' in one"):
            step(kelvin).concat(step(warm)).schema  # noqa: B018
    assert kelvin.concat(warm.map_batches(in_kelvin)).columns == kelvin.columns
