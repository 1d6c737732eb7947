"""One bad file costs no other file's work, and is left out only when the user says so."""

import h5py
import numpy as np
import pytest

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.outcomes import JobError
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import Due
from shardmill.tasks.schedule import advance, perform
from support import cli, convert, verify
from support.datasets import assert_tidy, catalog, converted, numbers, write_rows

A_FILE = 40_000


def write_chunked(path, first, *, damaged):
    """1,000 rows that take several shards. Damage to a late chunk shows only once it is read."""
    with h5py.File(path, "w") as file:
        file["n"] = np.arange(first, first + 1000)
        x = file.create_dataset("x", data=np.ones((1000, 64), "f4"), chunks=(100, 64), compression="gzip")
        if damaged:
            x.id.write_direct_chunk((800, 0), b"not deflate")


def skipped(output):
    return [entry.file.name for entry in catalog(output).skipped]


def test_the_command_lists_failures_and_then_skips_them(folder, out):
    (folder / "b.h5").write_bytes(b"not HDF5")
    (folder / "empty.h5").touch()
    result = cli("convert", folder, "-o", out)
    assert result.returncode == 1
    assert all(words in result.stderr for words in ("2 of 4 files failed", "b.h5", "empty.h5"))
    assert not (out / "data").exists()
    convert(folder, out, performed := [], on_error="skip")
    assert converted(performed) == []
    assert_tidy(out, [0, 1, 2, 6, 7, 8])
    assert skipped(out) == ["b.h5", "empty.h5"]
    assert "empty.h5" in cli("show", out).stdout


@pytest.mark.parametrize("remedy", ["repair", "delete"])
def test_only_the_repaired_file_is_converted_by_the_rerun(folder, place, remedy):
    (folder / "b.h5").write_bytes(b"not HDF5")
    with pytest.raises(JobError) as caught:
        convert(folder, place)
    assert [failure.file for failure in caught.value.failures] == ["b.h5"]
    with pytest.raises(UsageError, match="unfinished job"):
        sm.open(place)
    write_rows(folder / "b.h5", [3]) if remedy == "repair" else (folder / "b.h5").unlink()
    convert(folder, place, performed := [])
    assert [unit.rows for unit in converted(performed)] == [1] * (remedy == "repair")
    assert_tidy(place, [0, 1, 2, *[3] * (remedy == "repair"), 6, 7, 8])


def test_a_skipped_file_is_wholly_out_though_some_of_its_shards_were_good(folder, out):
    write_chunked(folder / "b.h5", 100, damaged=True)
    dataset = convert(folder, out, performed := [], on_error="skip", shard_size=70_000)
    assert sum("b.h5" in unit.label for unit in converted(performed)) > 2
    assert_tidy(out, [0, 1, 2, 6, 7, 8])
    assert (dataset.sources, skipped(out)) == (["a.h5", "c.h5"], ["b.h5"])

    convert(folder, out)  # It is finished, so this does nothing.
    with pytest.raises(JobError, match=r"b\.h5"):
        convert(folder, out, mode="append")
    write_chunked(folder / "b.h5", 100, damaged=False)
    convert(folder, out, mode="append")
    assert_tidy(out, [0, 1, 2, 6, 7, 8, *range(100, 1100)])
    assert skipped(out) == verify(out) == []


@pytest.mark.parametrize("is_found_late", [False, True])
def test_a_changed_file_that_now_fails_keeps_its_old_rows(folder, out, is_found_late):
    convert(folder, out)
    good = (folder / "b.h5").rename(folder.parent / "b.h5")
    write_chunked(folder / "b.h5", 0, damaged=True) if is_found_late else (folder / "b.h5").touch()
    write_rows(folder / "c.h5", [60])
    with pytest.raises(JobError, match=r"b\.h5"):
        convert(folder, out, mode="sync")
    assert numbers(out) == list(range(9))
    assert convert(folder, out, mode="sync", on_error="skip").constants("b.h5") == {"@first": 3}
    assert_tidy(out, [0, 1, 2, 3, 4, 5, 60])
    assert skipped(out) == ["b.h5"]
    good.rename(folder / "b.h5")
    convert(folder, out, mode="sync")
    assert skipped(out) == verify(out) == []


def test_skipping_every_file_replaces_nothing(folder, out):
    convert(folder, out)
    for path in folder.iterdir():
        path.write_bytes(b"not HDF5")
    with pytest.raises(JobError, match="3 of 3 files failed"):
        convert(folder, out, mode="overwrite", on_error="skip")
    assert numbers(out) == list(range(9))


@pytest.mark.parametrize("moment", [1, 2, 4])
def test_a_source_that_changes_while_it_is_read_never_mixes_versions(tmp_path, out, moment):
    path = write_rows(tmp_path / "a.h5", range(1000))

    class Meddler(Watcher):
        reads = 0

        def reading(self, file):
            self.reads += 1
            if self.reads == moment:
                write_rows(path, range(5000, 6000))

    job, meddler = RunState(make_spec("convert", path, out, shard_size=A_FILE)), Meddler()
    while isinstance(due := advance(job), Due):
        for unit in due.units:
            perform(job, unit, meddler)
    assert [failure.cause[:10] for failure in due.failures] == ["it changed"]
    convert(path, out, shard_size=A_FILE)
    assert_tidy(out, range(5000, 6000))


def test_staged_parts_that_were_lost_are_made_again(folder, out):
    (folder / "d.h5").touch()
    with pytest.raises(JobError):
        convert(folder, out, shard_size=A_FILE)
    gone, cut, _ = out.glob("__shardmill__/staging/*/parts/*")
    gone.unlink()
    cut.write_bytes(b"ARROW1")
    convert(folder, out, performed := [], on_error="skip", shard_size=A_FILE)
    assert len(converted(performed)) == 2
    assert_tidy(out, range(9))
