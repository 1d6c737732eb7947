"""Odd names lose nothing."""

import h5py
import numpy as np
import pytest

from support import convert, write_h5


@pytest.mark.parametrize("units", [["/"], ["run1", "run2"]])
def test_a_dataset_named_like_an_attribute_keeps_both(tmp_path, out, units):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for unit in map(file.require_group, units):
            unit["@gain"], unit["x"], unit["x@unit"] = np.arange(3), np.arange(9), 7
            unit.attrs["gain"], unit["x"].attrs["unit"] = "high", "V"
    ds = convert(tmp_path / "a.h5", out)
    assert (ds[0]["@gain"].tolist(), ds[0]["@@gain"], ds[0]["x@unit"]) == ([0, 1, 2], "high", 7)
    assert ds.constants(ds.sources[0]) == {"x@@unit": "V"}


def test_constants_with_one_name_are_both_kept(tmp_path, out):
    path = write_h5(tmp_path / "a.h5", {"x": np.ones((99, 9)), "@a": 1}, {"a": 2, "@a": 3})
    assert sorted(convert(path, out).constants("a.h5").values()) == [1, 2, 3]


@pytest.mark.parametrize("name", ["a::{}", "r[{}]", "größe {}", "*{}?", "t@{}"])
def test_siblings_with_odd_names_are_units(tmp_path, out, name):
    path = write_h5(tmp_path / "a.h5", {f"{name.format(n)}/x": np.arange(n) for n in (8, 9)})
    assert list(convert(path, out)["_source"]) == [f"a.h5::{name.format(n)}" for n in (8, 9)]
