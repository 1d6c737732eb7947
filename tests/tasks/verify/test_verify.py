import os

import h5py
import numpy as np
import pytest

from shardmill.plugin.contracts.in_process import run
from shardmill.storage.errors import StorageError
from shardmill.verification import verification_spec
from support import cli, convert, verify, write_h5, write_numbered


@pytest.fixture
def inputs(tmp_path, out):
    folder = write_numbered(tmp_path / "in", [3000, 10, 500])
    convert(folder, out, shard_size=50_000)
    return folder


def edit_unseen(path, change):
    """Change a file without changing its size or time, so that only its values can tell."""
    before = path.stat()
    with h5py.File(path, "r+") as file:
        change(file)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.mark.parametrize("folder", ["data", "__shardmill__/constants"])
def test_a_flipped_bit_is_found(inputs, out, folder):
    path = min((out / folder).iterdir())
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    result = cli("verify", out)
    assert result.returncode == 1
    assert f"{path.name} does not match its checksum" in result.stderr


def test_missing_and_foreign_parts_are_found(inputs, out):
    part = min((out / "data").iterdir())
    part.rename(part.with_name("mine.arrow"))
    foreign, missing = verify(out, sources=False)
    assert "mine.arrow is no part" in foreign
    assert f"{part.name} is missing" in missing


@pytest.mark.parametrize(("name", "row"), [("f0.h5", 0), ("f0.h5", 2999), ("f1.h5", 4)])
def test_one_differing_value_is_found_by_row(inputs, out, name, row):
    edit_unseen(inputs / name, lambda file: file["x"].write_direct(np.float32([-0.0]), None, np.s_[row, 7:]))
    assert verify(out, sources=False) == []
    assert verify(out) == [f"{name}: row {row:,} of 'x' differs from the stored value"]


def test_a_differing_constant_is_found(inputs, out):
    edit_unseen(inputs / "f2.h5", lambda file: file.attrs.modify("index", 9))
    assert verify(out) == ["f2.h5: the constant '@index' differs from the stored one"]


def test_a_vanished_input_is_reported(inputs, out):
    (inputs / "f1.h5").unlink()
    (problem,) = verify(out)
    assert "f1.h5 has changed or gone" in problem


def test_every_share_of_a_large_file_is_compared(tmp_path, out, monkeypatch):
    monkeypatch.setattr("shardmill.tasks.planning.comparison._SPLIT_BYTES", 1 << 20)
    path = write_h5(tmp_path / "big.h5", {"x": np.zeros((1200, 1024))})
    convert(path, out)
    assert verify(out) == []
    edit_unseen(path, lambda file: file["x"].write_direct(np.ones((2, 1024)), None, np.s_[3::1000]))
    assert [problem.split()[2] for problem in verify(out)] == ["3", "1,003"]


def units_of(out, sources):
    with verification_spec(out, sources, workers=2) as spec:
        outcome = run(spec, performed := [])
    return [unit for unit in performed if unit.kind == "check"], outcome


def test_small_parts_share_units_and_each_damaged_one_is_named(tmp_path, out):
    convert(write_h5(tmp_path / "a.h5", {"n": np.arange(40)}), out, shard_size=8)
    damaged = sorted((out / "data").iterdir())[2:4]
    for path in damaged:
        path.unlink()
    units, outcome = units_of(out, sources=False)
    assert (len(units), sum(unit.rows for unit in units)) == (8, 40)
    assert [failure.file for failure in outcome.failures] == [f"data/{path.name}" for path in damaged]


def test_comparisons_are_sized_and_timed_by_the_rows_however_well_they_compress(tmp_path, out):
    for name in "abcd":
        write_h5(tmp_path / f"in/{name}.h5", {"x": np.zeros((600, 1024))})
    convert(tmp_path / "in", out, format="parquet")
    units, outcome = units_of(out, sources=True)
    assert outcome.state == "verified"
    whole = 600 * 1024 * 8  # Both workers have a share of each file, and the first has time for all of it.
    assert [unit.nbytes for unit in units if unit.label.endswith(".h5")] == [whole, whole // 2] * 4


def test_refused_credentials_are_not_taken_for_damage(inputs, out, monkeypatch):
    def refuse(*_):
        raise StorageError("cannot sign in")

    monkeypatch.setattr("shardmill.storage.dataset.parts.check_file", refuse)
    assert {problem.partition(": ")[2] for problem in verify(out, sources=False)} == {"cannot sign in"}


def test_a_shuffles_inputs_are_probed_by_several_units(tmp_path, out, monkeypatch):
    monkeypatch.setattr("shardmill.tasks.verify.stages._FILES_IN_A_PROBE", 1)
    folder = write_numbered(tmp_path / "in", [5] * 12)
    convert(folder, out, shuffle=1)
    units, outcome = units_of(out, sources=True)
    assert (outcome.state, sum(unit.id.startswith("probe") for unit in units)) == ("verified", 12)
    (folder / "f10.h5").unlink()
    (problem,) = verify(out)
    assert "f10.h5 has changed or gone" in problem
