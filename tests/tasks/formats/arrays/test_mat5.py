"""MAT-files of version 5 give what SciPy wrote, and what the same variables give in version 7.3."""

import struct
import tracemalloc
from pathlib import Path

import hdf5storage
import numpy as np
import pytest
import scipy.io

from shardmill.outcomes import JobError
from support import convert, verify
from support.contract import ReaderContract

BY_MATLAB = Path(scipy.io.__file__).parent / "matlab/tests/data"


class TestMat5(ReaderContract):
    reader, suffix = "hdf5", ".mat"

    def write(self, path, numbers, dtype="u1"):
        n = np.array(numbers, dtype)[:, None]
        scipy.io.savemat(path, {"n": n, "x": n * np.ones(30)})

    def write_wider(self, path, numbers):
        self.write(path, numbers, "i4")

    def test_a_large_file_is_shared_out_if_the_format_allows(self, tmp_path, out):
        self.write(tmp_path / "a.mat", np.arange(250))
        assert len(convert(tmp_path / "a.mat", out, performed := [], shard_size=4000)) == 250
        assert sum(unit.kind == "convert" for unit in performed) == 1


def test_memory_holds_one_variable_at_a_time(tmp_path, out):
    values = np.arange(500_000.0).reshape(-1, 50)
    scipy.io.savemat(tmp_path / "a.mat", {f"v{letter}": values for letter in "abcdefghijklmnop"})
    convert(BY_MATLAB / "testminus_7.4_GLNX86.mat", tmp_path / "imports")
    tracemalloc.start()
    dataset = convert(tmp_path / "a.mat", out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * values.nbytes
    np.testing.assert_array_equal(dataset["vp"], values)


@pytest.mark.parametrize("seed", range(10))
def test_arrays_keep_their_class_and_axes(tmp_path, out, seed):
    rng = np.random.default_rng(seed)
    written = {}
    for dtype in map(
        str, rng.choice(["?", "i1", "u2", "i4", "u8", "f4", "f8", "c8", "c16"], 4, replace=False)
    ):
        values = rng.uniform(0, 100, (9, *rng.integers(2, 5, rng.integers(1, 4))))
        written[f"v{len(written)}"] = (values * (1 + 2j) if dtype[0] == "c" else values // 50).astype(dtype)
    scipy.io.savemat(tmp_path / "a.mat", written, do_compression=seed % 2)
    dataset = convert(tmp_path / "a.mat", out, rows="slices")
    for name, values in written.items():
        np.testing.assert_array_equal(dataset[name], values, strict=True)
    assert verify(out) == []


@pytest.mark.parametrize("options", [{"axis": 1}, {"axis": -1}, {"raw": True}, {"raw": True, "axis": 1}])
def test_rows_run_along_any_axis(tmp_path, out, options):
    values = np.arange(5 * 6 * 7.0).reshape(5, 6, 7)
    scipy.io.savemat(tmp_path / "a.mat", {"x": values})
    expected = np.moveaxis(values.T if "raw" in options else values, options.get("axis", 0), 0)
    np.testing.assert_array_equal(convert(tmp_path / "a.mat", out, **options)["x"], expected)


def test_text_cells_and_structs_read_as_in_version_7_3_and_mix_with_it(tmp_path, out):
    variables = {
        "name": "Zoë",
        "empty": np.zeros((0, 3)),
        "words": np.array([["a", "bcd"]], object),
        "traces": np.array([np.ones(2), np.arange(3.0)], object),
        "nested": np.array([1.0, np.array([2.0, "x"], object)], object),
        "trial": {"gain": 2.0, "signal": np.arange(6.0).reshape(2, 3) * 1j, "inner": {"on": True}},
    }
    (folder := tmp_path / "in").mkdir()
    scipy.io.savemat(folder / "old.mat", variables)
    hdf5storage.savemat(str(folder / "new.mat"), variables, store_python_metadata=False)
    new, old = convert(folder, out, rows="whole").to_arrow().drop_columns("_source").to_pylist()
    assert old == new
    assert (old["name"], old["words"], old["trial/inner/on"]) == ("Zoë", ["a", "bcd"], True)


@pytest.mark.parametrize("version", ["6.1_SOL2", "7.4_GLNX86"])  # Big-endian, and compressed.
@pytest.mark.parametrize("name", ["test3dmatrix", "testcomplex", "testminus", "teststring"])
def test_files_that_matlab_wrote(out, name, version):
    path = BY_MATLAB / f"{name}_{version}.mat"
    found = np.asarray(convert(path, out, rows="whole")[0][name])
    np.testing.assert_array_equal(found, scipy.io.loadmat(path, squeeze_me=True)[name])
    assert found.dtype.kind in "fcU"  # MATLAB stores small whole doubles as bytes.


@pytest.mark.parametrize(
    ("name", "cause"), [("corrupted_zlib_data", "damaged"), ("testdouble_4.2c_SOL2", "MAT-file of version 4")]
)
def test_what_cannot_be_read_is_named(out, name, cause):
    with pytest.raises(JobError, match=cause):
        convert(BY_MATLAB / f"{name}.mat", out)


def test_expansion_is_checked_before_loading(tmp_path, out, monkeypatch):
    monkeypatch.setattr("shardmill.tasks.readers.settings.FREE_EXPANSION", 1 << 20)
    scipy.io.savemat(tmp_path / "a.mat", {"x": np.zeros((1000, 1000))}, do_compression=True)
    with pytest.raises(JobError, match="max_expansion"):
        convert(tmp_path / "a.mat", out)


def test_an_object_is_refused_by_its_name_and_can_be_excluded(tmp_path, out):
    def element(kind, data):
        return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)

    scipy.io.savemat(path := tmp_path / "a.mat", {"x": np.uint32([[1], [2]])})
    matrix, names = path.read_bytes()[128:], (element(1, name) for name in (b"title", b"MCOS", b"string"))
    with path.open("ab") as file:  # SciPy cannot write objects, whose class is 17.
        file.write(element(14, element(6, struct.pack("<II", 17, 0)) + b"".join(names) + matrix))
    with pytest.raises(JobError, match=r"title: it is a MATLAB object.*--exclude"):
        convert(path, out)
    assert convert(path, out, exclude="title")["x"].tolist() == [1, 2]
