"""MATLAB v7.3 files give what a MATLAB reader gives."""

import h5py
import hdf5storage
import mat73
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardmill.storage.columns.decode import object_array
from support import convert, inspect


def write_mat(path, **variables):
    path.parent.mkdir(exist_ok=True)
    hdf5storage.savemat(str(path), variables, store_python_metadata=False)
    return path


def ramp(*shape):
    return np.arange(np.prod(shape), dtype="f8").reshape(shape)


@pytest.mark.parametrize("shard_size", [None, 500])
def test_rows_run_along_matlabs_first_axis(tmp_path, out, shard_size):
    variables = {
        "X": ramp(20, 3, 5),
        "Z": ramp(20, 2) * (1 + 2j),
        "column": ramp(20, 1).astype("i2"),
        "row": ramp(1, 20),
        "odd": ramp(20, 2) % 3 == 0,
        "names": object_array(f"n{n}é" for n in range(20)),
    }
    path = write_mat(tmp_path / "a.mat", **variables, rate=8000.0, title="größe")
    ds, expected = convert(path, out, shard_size=shard_size), mat73.loadmat(path)
    for name in variables.keys() - {"names"}:
        assert_array_equal(ds[name], expected[name], strict=True)
    assert ds["names"].tolist() == expected["names"]
    assert ds.constants("a.mat") == {"rate": expected["rate"], "title": expected["title"]}


def test_a_long_column_vector_is_read_in_ranges(tmp_path, out):
    path = write_mat(tmp_path / "a.mat", signal=ramp(200_000, 1))
    assert_array_equal(convert(path, out, shard_size=500_000)["signal"], ramp(200_000))


def test_empties_cells_and_structs_are_decoded(tmp_path, out):
    trials = np.array([(ramp(2), "a"), (ramp(3), "bc")], [("spikes", "O"), ("tag", "O")])
    mixed = object_array([1.5, "two", {"deep": ramp(2, 3)}])
    variables = {
        "none": np.zeros((0, 3)),
        "blank": "",
        "about": {"gain": 2.0},
        "trials": trials,
        "mixed": mixed,
    }
    path = write_mat(tmp_path / "a.mat", **variables)
    row, expected = convert(path, out, rows="whole")[0], mat73.loadmat(path)
    assert (row["none"].shape, row["blank"], row["about/gain"]) == ((0, 3), "", expected["about"]["gain"])
    assert row["trials/tag"].tolist() == expected["trials"]["tag"]
    assert [each.tolist() for each in row["trials/spikes"]] == [
        each.tolist() for each in expected["trials"]["spikes"]
    ]
    assert [row["mixed/1"], row["mixed/2"]] == expected["mixed"][:2]
    assert_array_equal(row["mixed/3/deep"], expected["mixed"][2]["deep"])
    assert not [name for name in row if "#refs#" in name]


def test_a_matrix_of_cells_keeps_its_axes(tmp_path, out):
    cells = object_array(ramp(2, 2) + n for n in range(6)).reshape(3, 2)
    found = convert(write_mat(tmp_path / "a.mat", cells=cells), out)["cells"]
    assert_array_equal(found, np.array(mat73.loadmat(tmp_path / "a.mat")["cells"]), strict=True)


def test_a_file_with_one_row_is_not_taken_for_a_vector(tmp_path, out):
    write_mat(tmp_path / "in/a.mat", X=ramp(6, 9), y=ramp(6, 1))
    write_mat(tmp_path / "in/b.mat", X=ramp(1, 9), y=ramp(1, 1))
    ds = convert(tmp_path / "in", out)
    assert_array_equal(ds["X"], np.concatenate([ramp(6, 9), ramp(1, 9)]), strict=True)
    assert ds["y"].shape == (7, 1)


def test_text_beyond_16_bits_and_matrices_of_characters_are_decoded(tmp_path, out):
    lines = ["a😀", "xyz"]
    with h5py.File(tmp_path / "a.mat", "w") as file:
        file["lines"] = np.array([np.frombuffer(line.encode("utf-16-le"), "u2") for line in lines]).T
        file["lines"].attrs["MATLAB_class"] = np.bytes_("char")
    assert convert(tmp_path / "a.mat", out)["lines"].tolist() == lines


def test_an_object_is_kept_as_stored_and_the_plan_says_so(tmp_path, out):
    with h5py.File(write_mat(tmp_path / "a.mat", X=ramp(50, 4)), "a") as file:
        file["when"], file["#refs#/z"] = np.uint32([[7, 2, 1]]), [[5.0]]
        file["when"].attrs.update(MATLAB_class=np.bytes_("datetime"), MATLAB_object_decode=3)
    assert any("when" in note and "kept as stored" in note for note in inspect(tmp_path / "a.mat").notes)
    constants = convert(tmp_path / "a.mat", out).constants("a.mat")
    assert (constants["when"].tolist(), constants["#refs#/z"].tolist()) == ([[7, 2, 1]], [[5]])


def test_a_cell_that_holds_itself_is_kept_as_a_reference(tmp_path, out):
    with h5py.File(tmp_path / "a.mat", "w") as file:
        cell = file.create_dataset("c", (1, 1), h5py.ref_dtype)
        cell[0, 0], cell.attrs["MATLAB_class"] = cell.ref, np.bytes_("cell")
    assert convert(tmp_path / "a.mat", out)["c/1"].tolist() == [["/c"]]
