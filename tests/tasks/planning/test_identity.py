"""Which file is which, and what `sync` may drop."""

import gzip
import os
import shutil
from unittest import mock

import h5py
import numpy as np
import pytest

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.report.outcomes import success_line
from shardmill.storage.errors import UsageError
from shardmill.storage.stores import open_store
from shardmill.tasks.planning import differences
from support import convert, run, verify, write_h5
from support.datasets import numbers, write_rows
from support.s3 import upload

SIZES = pytest.mark.parametrize("rows", [4, 40_000], ids=["checksummed whole", "sampled"])


def state(inputs, out, **options):
    return run(make_spec("convert", inputs, out, **options)).state


def edit_unnoticeably(path, row):
    """Change one value, but neither the size nor the times."""
    before = path.stat()
    with h5py.File(path, "r+") as file:
        file["n"][row] = -1
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@SIZES
def test_each_days_scan_is_another_file(tmp_path, out, rows):
    for day in range(3):
        scan = write_h5(tmp_path / f"day{day}/scan.h5", {"n": np.arange(rows) + day * rows})
        os.utime(scan, (0, 0))
        convert(scan.parent, out, mode="append")
        assert state(scan.parent, out, mode="append") == "unchanged"
        shutil.rmtree(scan.parent)
    assert numbers(out) == list(range(3 * rows))
    assert convert(tmp_path, out, mode="ignore").sources == ["scan.h5", "day1/scan.h5", "day2/scan.h5"]


@SIZES
@pytest.mark.parametrize("mode", ["create", "append", "sync"])
def test_the_contents_decide(tmp_path, out, rows, mode):
    path = write_h5(tmp_path / "in/a.h5", {"n": np.arange(rows)})
    convert(path.parent, out)
    path.chmod(0o600)
    assert state(path.parent, out, mode=mode) == "unchanged"
    with mock.patch.object(differences, "Comparison", side_effect=AssertionError("compared again")):
        assert state(path.parent, out, mode=mode) == "unchanged"
    os.replace(shutil.copy(path, tmp_path / "copy"), path)
    convert(path.parent, out, performed := [], mode=mode)
    assert "probe" not in {unit.kind for unit in performed}

    edit_unnoticeably(path, rows // 2)
    if mode != "sync":
        with pytest.raises(UsageError, match=f"changed.*sync, which replaces the {rows:,} rows of 1 file"):
            convert(path.parent, out, mode=mode)
    assert convert(path.parent, out, mode="sync")["n"][rows // 2] == -1


def test_a_file_that_is_moved_aside_for_a_new_one_is_followed(folder, out):
    convert(folder, out)
    os.renames(folder / "a.h5", folder / "done/a.h5")
    write_rows(folder / "a.h5", [9])
    assert convert(folder, out, mode="append").sources == ["a.h5", "b.h5", "c.h5", "in/a.h5"]
    assert numbers(out) == list(range(10))
    assert verify(out) == []
    assert convert(folder, out, mode="sync").sources == ["b.h5", "c.h5", "in/a.h5", "done/a.h5"]


def test_objects_are_known_by_their_contents_too(folder, bucket, out):
    convert(folder, out)
    store = open_store(upload(folder, f"{bucket}/day1"))
    convert(store.location, out, mode="sync")
    store.write("done/a.h5", store.read("a.h5"))
    store.delete(["a.h5"])
    assert state(store.location, out, mode="append") == "unchanged"
    write_rows(folder / "a.h5", [9, 10, 11])
    store.delete_folder("done")
    convert(upload(folder, f"{bucket}/day2"), out, mode="append")
    assert numbers(out) == list(range(12))


def test_a_moved_file_that_is_then_edited_is_a_change(folder, out):
    convert(folder, out)
    (folder / "a.h5").rename(folder / "z.h5")
    assert state(folder, out, mode="append") == "unchanged"
    write_rows(folder / "z.h5", [9])
    with pytest.raises(UsageError, match=r"changed \(a.h5\)"):
        convert(folder, out, mode="append")


def test_a_file_that_is_compressed_later_is_not_appended_again(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.csv").write_text("n\n1\n")
    convert(folder, out)
    (folder / "a.csv.gz").write_bytes(gzip.compress(b"n\n1\n"))
    with pytest.raises(UsageError, match=r"a\.csv and .*a\.csv\.gz may hold the same rows"):
        convert(folder, out, mode="append")
    (folder / "a.csv").unlink()
    with pytest.raises(UsageError, match=r"a\.csv seems to have been compressed"):
        convert(folder, out, mode="append")


def test_sync_reports_what_it_added_redid_and_dropped(folder, out):
    convert(folder, out)
    write_rows(folder / "d.h5", [9])
    write_rows(folder / "b.h5", [7, 7])
    (folder / "a.h5").unlink()
    with pytest.raises(UsageError, match="replaces the 3 rows of 1 file and drops the 3 rows of 1 file"):
        convert(folder, out)
    outcome = run(make_spec("convert", folder, out, mode="sync"))
    assert "Dropping the 3 rows of 1 file: a.h5." in outcome.plan.notes
    assert success_line(outcome, "out").splitlines()[1:] == [
        "  Added 1 file, 1 row: d.h5",
        "  Redid 1 file, 2 rows in place of 3: b.h5",
        "  Dropped 1 file, 3 rows: a.h5",
    ]


@pytest.mark.parametrize(
    ("lost", "refusal"),
    [
        ("disk/*", "the 2 rows of 2 files .* out of the 47 rows of 8 files, which is every file of .*/disk:"),
        ("[0-4].h5", "the 5 rows of 5 files .* most of .*/in:"),
        ("large.h5", "the 40 rows of 1 file .* most of .*/in:"),
    ],
)
def test_sync_drops_a_folder_or_most_of_an_input_only_when_told(tmp_path, out, lost, refusal):
    for number, name in enumerate([*"01234", "disk/a", "disk/b", "large"]):
        write_rows(tmp_path / f"in/{name}.h5", [number] * (40 if name == "large" else 1))
    convert(folder := tmp_path / "in", out)
    for path in folder.glob(lost):
        path.unlink()
    with pytest.raises(UsageError, match=f"{refusal}.*--delete"):
        convert(folder, out, mode="sync")
    assert len(numbers(out)) == 47
    assert len(convert(folder, out, mode="sync", delete=True).sources) == len(list(folder.rglob("*.h5")))


def test_the_files_of_combined_frames_are_known_in_the_same_way(folder, tmp_path, out, capfd):
    def extend(other):
        return sm.read(folder).concat(sm.read(other)).convert(out, mode="append")

    other = write_rows(tmp_path / "other/a.h5", [9]).parent
    extend(other)
    os.renames(other / "a.h5", other / "done/a.h5")
    write_rows(other / "a.h5", [10])
    assert extend(other)["n"].tolist() == list(range(11))
    assert "Added 1 file, 1 row" in capfd.readouterr().err
    assert verify(out) == []
