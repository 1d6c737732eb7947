"""A file with very many groups is probed and converted in parallel, and gives the same rows."""

import h5py
import numpy as np
import pytest

from shardmill.tasks.layout import survey, walk
from support import convert, inspect, write_h5


@pytest.fixture(autouse=True)
def _small_crowds(monkeypatch):
    monkeypatch.setattr(walk, "WIDE_GROUP", 100)
    monkeypatch.setattr(walk, "_LONG_WALK", 100)
    monkeypatch.setattr(survey, "_BLOCK_ITEMS", 5)


def traces(names):
    return {f"{name}/x": np.full(3 + n % 5, n, "f8") for n, name in enumerate(names)}


WORDS = [first + second for first in "abcdefghijklm" for second in "abcdefghijk"]


@pytest.mark.parametrize(
    "names",
    [
        [f"data/t{n}" for n in range(145)],
        WORDS,
        [f"s{n // 70}/t{n % 70}" for n in range(350)],
        [f"s{n // 120}/t{n % 120}" for n in range(250)],
        [f"s{n // 20}/t{n}" for n in range(2100)],
    ],
)
def test_sections_give_every_item_in_order(tmp_path, out, names):
    performed = []
    path = write_h5(tmp_path / "a.h5", traces(names) | {"about/rate": 5, "zones/n": [1, 2]})
    ds = convert(path, out, performed, shard_size=2000)
    assert sum(unit.kind == "probe" for unit in performed) > 8
    assert sum(unit.kind == "convert" for unit in performed) > 1
    assert ds["_source"].tolist() == [f"a.h5::{name}" for name in names]
    assert [row.tolist() for row in ds["x"]] == [values.tolist() for values in traces(names).values()]
    assert list(ds.constants("a.h5")) == ["about/rate", "zones/n"]


def test_an_item_that_sections_share_is_put_together_again(tmp_path, out):
    data = {f"run{run}/c{n}": [run, n] for run in (1, 2) for n in range(120)}
    ds = convert(write_h5(tmp_path / "a.h5", data), out, groups="run*", rows="whole")
    assert ds["c119"].tolist() == [[1, 119], [2, 119]]


def test_a_crowd_that_holds_few_of_the_bytes_is_constants_with_one_role(tmp_path, out):
    path = write_h5(tmp_path / "a.h5", traces(f"log/t{n}" for n in range(300)) | {"x": np.ones((50, 900))})
    assert [(role.name, role.role) for role in inspect(path).roles] == [
        ("x", "column"),
        ("log/t*/x", "constant"),
    ]
    assert len(convert(path, out).constants("a.h5")) == 300


def test_a_crowd_of_series_of_one_length_is_columns(tmp_path, out):
    ds = convert(write_h5(tmp_path / "a.h5", {name: [n, 0, 1] for n, name in enumerate(WORDS)}), out)
    assert (ds.schema.names[:-1], ds["ak"].tolist()) == (WORDS, [10, 0, 1])


def test_text_that_is_not_utf8_in_one_constant_leaves_the_others_text(tmp_path, out):
    with h5py.File(write_h5(tmp_path / "a.h5", traces(["t1", "t2"])), "a") as file:
        file["t1/x"].attrs["unit"], file["t2/x"].attrs["unit"] = np.bytes_(b"\xb5V"), np.bytes_(b"mV")
    ds = convert(tmp_path / "a.h5", out, align="none")
    assert [ds.constants(source)["x@unit"] for source in ds.sources] == [b"\xb5V", "mV"]


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_a_crowd_of_netcdf_variables_is_still_aligned_by_its_coordinates(tmp_path, out, kind):
    import netCDF4

    for name, levels in {"a": [500, 850], "b": [850, 500]}.items():
        with netCDF4.Dataset(tmp_path / f"{name}.nc", "w", format=kind) as file:
            file.createDimension("time", 3)
            file.createDimension("level", 2)
            file.createVariable("level", "i4", ["level"])[:] = levels
            for word in WORDS:
                file.createVariable(word, "f4", ["time", "level"])[:] = [levels] * 3
    assert convert(tmp_path / "*.nc", out)["aa"].tolist() == [[500, 850]] * 6


def test_a_crowd_of_exported_columns_keeps_its_nulls(tmp_path, out):
    masked = {"zz": [1, 0], "zz.is_null": [False, True]}
    path = write_h5(tmp_path / "a.h5", dict.fromkeys(WORDS, (1, 2)) | masked, {"shardmill_export": 1})
    assert convert(path, out).to_arrow()["zz"].to_pylist() == [1, None]
