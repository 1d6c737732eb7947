import subprocess
import sys

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill as sm
from support import cli, convert, inspect, verify, write_h5, write_numbered


@given(st.lists(st.integers(0, 300), min_size=1, max_size=12), st.integers(2_000, 200_000), st.booleans())
def test_rows_keep_their_order_and_source_for_any_shard_size(tmp_path_factory, counts, shard_size, parquet):
    folder = tmp_path_factory.mktemp("job")
    inputs = write_numbered(folder / "in", counts)
    ds = convert(
        inputs, folder / "out", shard_size=shard_size, format="parquet" if parquet else "arrow", rows="slices"
    )
    names = [f"f{index}.h5" for index in range(len(counts))]
    assert ds["n"].tolist() == list(range(sum(counts)))
    assert ds["_source"].tolist() == np.repeat(names, counts).tolist()
    assert ds.sources == names
    assert ds.constants(names[-1]) == {"@index": len(counts) - 1}
    assert verify(folder / "out") == []


@pytest.mark.parametrize("order", ["abc", "cba", "bca"])
def test_one_schema_covers_all_files_in_any_order(tmp_path, out, order):
    contents = {
        "a": {"x": np.ones((2, 3, 2), "f4"), "n": np.array([1, 2], "u1")},
        "b": {"x": np.ones((3, 4, 2), "f4"), "n": np.array([-1, -2, -3], "i1"), "extra": np.ones((3, 2))},
        "c": {"x": np.ones((1, 3, 2), "f8"), "n": np.array([200], "u1")},
    }
    ds = convert([write_h5(tmp_path / f"{name}.h5", contents[name]) for name in order], out)
    assert ds["n"].dtype == np.int16
    assert ds["n"].tolist() == [n for name in order for n in contents[name]["n"].tolist()]
    assert [row.shape for row in ds["x"]] == [row.shape for name in order for row in contents[name]["x"]]
    assert [row is not None for row in ds["extra"]] == [source == "b.h5" for source in ds["_source"]]
    assert verify(out) == []


def test_a_type_conflict_names_both_files(tmp_path):
    for name, dtype in (("a", "i8"), ("b", "f4"), ("c", "i8")):
        write_h5(tmp_path / f"{name}.h5", {"x": np.zeros((3, 2), dtype)})
    (failure,) = inspect(tmp_path).failures
    assert failure.file == "b.h5"
    assert "'x' is float32[2] here but int64[2] in a.h5" in failure.cause


def test_text_that_proves_not_to_be_utf8_makes_every_part_binary(tmp_path, out):
    write_h5(tmp_path / "in/a.h5", {"s": np.array([b"fine"] * 9)})
    write_h5(tmp_path / "in/b.h5", {"s": np.array([b"fine"] * 8 + [b"\xff"])})
    assert convert(tmp_path / "in", out, shard_size=10)["s"].tolist() == [b"fine"] * 17 + [b"\xff"]
    assert verify(out) == []


def test_output_larger_than_the_disk_is_refused_before_it_is_written(tmp_path, out):
    with h5py.File(tmp_path / "sparse.h5", "w") as file:
        file.create_dataset("x", (10**13, 128), "f8", chunks=(1024, 128))
    with pytest.raises(sm.ShardmillError, match="free"):
        convert(tmp_path / "sparse.h5", out)
    with pytest.raises(sm.UsageError, match="limit of 2,000,000 shards"):
        convert(tmp_path / "sparse.h5", out, compression="zstd")


def test_python_calls_need_no_main_guard(tmp_path, out):
    inputs = write_numbered(tmp_path / "in", [5, 6])
    script = tmp_path / "script.py"
    script.write_text(
        f"import shardmill as sm\nprint('once')\nds = sm.convert({str(inputs)!r}, {str(out)!r})\n"
        f"print(ds[10]['n'], sm.verify({str(out)!r}, sources=True).files, sm.inspect({str(inputs)!r}).rows)"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "once\n10 2 11\n"


def test_python_calls_raise_with_the_failures(tmp_path, out):
    (write_numbered(tmp_path / "in", [5]) / "bad.h5").write_bytes(b"")
    with pytest.raises(sm.JobError, match=r"bad\.h5") as caught:
        sm.convert(tmp_path / "in", out)
    assert [failure.file for failure in caught.value.failures] == ["bad.h5"]
    with pytest.raises(sm.UsageError, match="no dataset yet"):
        sm.verify(out)
    with pytest.raises(sm.UsageError, match="no option 'colour'"):
        sm.convert(tmp_path / "in", out, colour="red")


@pytest.mark.corpus
def test_telescope_visibilities_are_exact(corpus, out):
    paths = sorted(corpus.glob("hdf5/hera__zen.2457698.403*.uvh5"))
    assert cli("convert", *paths, "--include", "Data/*", "-o", out).returncode == 0
    expected = np.concatenate([h5py.File(path)["Data/visdata"][:] for path in paths])
    assert sm.open(out)["Data/visdata"].tobytes() == expected.tobytes()
    column = pa.dataset.dataset(out / "data", format="arrow").to_table()["Data/visdata"].combine_chunks()
    for part in ("real", "imag"):
        assert column.field(part).to_numpy_ndarray().tobytes() == getattr(expected, part).tobytes()


def test_stored_numbers_are_never_respelled_as_text(tmp_path, out):
    (tmp_path / "a.csv").write_text("price,n\n1.50,1\n")
    convert(tmp_path / "a.csv", out)
    (tmp_path / "b.csv").write_text("price,n\nunknown price,2\n")
    with pytest.raises(sm.ShardmillError, match="spelling is not stored"):
        convert(tmp_path / "b.csv", out, mode="append")
    assert convert(tmp_path / "*.csv", out, mode="overwrite")["price"].tolist() == ["1.50", "unknown price"]


def test_the_shards_of_one_file_have_labels_that_tell_them_apart(tmp_path, out):
    convert(write_numbered(tmp_path / "in", [3000, 700]), out, performed := [], shard_size=40_000)
    *big, small = [unit.label for unit in performed if unit.kind == "convert"]
    assert len(big) > 1
    assert (big, small) == ([f"f0.h5 ({n + 1} of {len(big)})" for n in range(len(big))], "f1.h5")
