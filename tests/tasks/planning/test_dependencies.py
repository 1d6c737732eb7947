"""All that an input depends on is part of it."""

import os

import h5py
import numpy as np
import pytest
import zarr

import shardmill as sm
from shardmill import JobError
from shardmill.arguments import make_spec
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.state import RunState
from support import convert, inspect, run, verify, write_h5
from support.datasets import advance_to, numbers, write_rows


def virtual(path, *sources):
    layout = h5py.VirtualLayout((2 * len(sources),), "i8")
    for place, source in enumerate(sources):
        layout[2 * place : 2 * place + 2] = h5py.VirtualSource(source, "n", (2,))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("n", layout)


def link(path, target, name="n", **own):
    write_h5(path, own)
    with h5py.File(path, "a") as file:
        file[name] = h5py.ExternalLink(target, name)


def write_source(path, values):
    write_h5(path, {"n": np.array(values)})


def write_chunk(folder, values):
    (folder / "m.zarr/n/c/0").write_bytes(np.array(values).tobytes())


@pytest.fixture(params=["link", "virtual", "external storage", "zarr"])
def rewrite(request, tmp_path):
    """Make an input in `in` that holds 0 and 1, and return a function that changes what it depends on."""
    (folder := tmp_path / "in").mkdir()
    if request.param == "zarr":
        zarr.open_group(folder / "m.zarr").create_array("n", data=np.array([0, 1]), compressors=None)
        return lambda values: write_chunk(folder, values)
    if request.param == "external storage":
        np.array([0, 1]).tofile(folder / "d.raw")
        with h5py.File(folder / "m.h5", "w") as file:
            file.create_dataset("n", (2,), "i8", external=[("d.raw", 0, 16)])
        return lambda values: np.array(values).tofile(folder / "d.raw")
    write_source(folder / "raw/d.h5", [0, 1])
    (link if request.param == "link" else virtual)(folder / "m.h5", "raw/d.h5")
    return lambda values: write_source(folder / "raw/d.h5", values)


def test_a_change_to_what_an_input_needs_is_a_change(rewrite, tmp_path, out):
    folder = tmp_path / "in"
    assert convert(folder, out)["n"].tolist() == [0, 1]
    for path in folder.rglob("*"):
        path.chmod(0o700)
    for old, new in ((folder, tmp_path / "moved"), (tmp_path / "moved", folder)):
        assert run(make_spec("convert", old.rename(new), out)).state == "unchanged"
    times = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    rewrite([8, 9])
    for path, time in times.items():
        os.utime(path, ns=(time, time))
    with pytest.raises(UsageError, match=r"changed: m\."):
        convert(folder, out)
    assert convert(folder, out, mode="sync")["n"].tolist() == [8, 9]
    assert verify(out) == []


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_change_during_a_job_never_commits_stale_rows(rewrite, tmp_path, out, is_restarted):
    spec = make_spec("convert", tmp_path / "in", out)
    advance_to(RunState(spec), "commit")
    rewrite([8, 9])
    if not is_restarted:
        assert "changed meanwhile" in run(spec).failures[0].cause
    assert convert(tmp_path / "in", out)["n"].tolist() == [8, 9]


def test_a_master_that_joins_its_sources_takes_their_place(tmp_path, out):
    folder = tmp_path / "in"
    write_source(folder / "a.h5", [0, 1])
    write_source(folder / "b.h5", [2, 3])
    convert(folder, out)
    virtual(folder / "m.h5", "a.h5", "b.h5", "late.h5")
    assert convert(folder, out, mode="sync", on_error="skip").sources == ["a.h5", "b.h5"]
    write_source(folder / "late.h5", [4, 5])
    with pytest.raises(JobError, match=r"m\.h5: it draws on .*--mode sync"):
        convert(folder, out, mode="append")
    assert convert(folder, out, mode="sync").sources == ["m.h5"]
    assert numbers(out) == list(range(6))
    assert "draw on them, and give their rows: a.h5, b.h5, late.h5" in inspect(folder).notes[-1]
    (folder / "m.h5").unlink()
    assert run(make_spec("convert", folder, out, mode="append")).state == "unchanged"


def test_a_run_that_lends_its_geometry_keeps_its_own_rows(tmp_path, out):
    write_h5(tmp_path / "in/a.h5", {"n": [0, 1], "geometry": np.ones(9)})
    link(tmp_path / "in/b.h5", "a.h5", "geometry", n=[2, 3])
    assert convert(tmp_path / "in", out, constant="geometry")["n"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("linked", "dataset"), [("n", "n"), ("entry", "entry/n")])
def test_a_missing_target_fails_its_file_when_others_have_the_column(tmp_path, out, linked, dataset):
    for number in range(3):
        link(tmp_path / f"in/m{number}.h5", f"d{number}.h5", linked)
    for number in (0, 2, 1):
        if number == 1:
            with pytest.raises(JobError, match=r"m1\.h5: .* a link to d1\.h5.*missing"):
                convert(tmp_path / "in", out)
        write_h5(tmp_path / f"in/d{number}.h5", {dataset: np.full((2, 50), number)})
    assert convert(tmp_path / "in", out).sources == ["m0.h5", "m1.h5", "m2.h5"]


def test_sync_does_not_take_a_target_on_an_absent_disk_for_a_deletion(tmp_path, out):
    link(tmp_path / "in/m.h5", "disk/d.h5", "entry")
    write_h5(tmp_path / "in/disk/d.h5", {"entry/n": [0, 1]})
    convert(tmp_path / "in", out)
    (tmp_path / "in/disk/d.h5").unlink()
    with pytest.raises(JobError, match=r"m\.h5: disk/d\.h5 is gone.*--delete"):
        convert(tmp_path / "in", out, mode="sync")
    assert sm.open(out)["entry/n"].tolist() == [0, 1]


def test_a_missing_target_that_no_file_has_is_a_change_when_it_comes(tmp_path, out):
    link(tmp_path / "in/m.h5", "d.h5", "more", n=[0, 1])
    assert convert(tmp_path / "in", out).schema.names == ["n", "_source"]
    write_h5(tmp_path / "in/d.h5", {"more": [5, 6]})
    with pytest.raises(UsageError, match=r"changed: m\.h5"):
        convert(tmp_path / "in", out)


@pytest.mark.parametrize(("libver", "is_swmr"), [("earliest", False), ("latest", False), ("latest", True)])
@pytest.mark.parametrize("opened", ["m.h5", "d.h5"])
def test_a_file_that_is_open_for_writing_fails_by_name(tmp_path, out, libver, is_swmr, opened):
    write_rows(tmp_path / "in/d.h5", [0, 1])
    link(tmp_path / "in/m.h5", "d.h5")
    with h5py.File(tmp_path / "in" / opened, "w", libver=libver) as file:
        file.create_dataset("n", (8,), "i8", chunks=(1,))[:4] = 1
        if is_swmr:
            file.swmr_mode = True
        file.flush()
        with pytest.raises(JobError, match=f"{opened}: .*open for writing"):
            convert(tmp_path / "in/m.h5", out)


@pytest.mark.parametrize("storage", [{}, {"shuffle": True}])
@pytest.mark.parametrize(("libver", "chunks"), [("earliest", 8), ("earliest", 400), ("latest", 400)])
def test_the_plan_counts_the_chunks_that_were_never_written(tmp_path, libver, chunks, storage):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        file.create_dataset("x", (chunks, 3), "f4", chunks=(2, 2), **storage)[:-2] = 1
        file.create_dataset("left_out", (chunks,), "f4", chunks=(2,))
        file.create_dataset("whole", data=np.ones(chunks), chunks=(2,))
    (note,) = inspect(tmp_path / "a.h5", exclude="left_out").notes
    assert note == f"2 of {chunks} chunks were never written, and read as fill: a.h5::x."


def test_frames_give_a_masters_rows_once(tmp_path, out):
    write_source(tmp_path / "in/a.h5", [0, 1])
    virtual(tmp_path / "in/m.h5", "a.h5")
    write_h5(tmp_path / "labels.h5", {"label": [5, 6]})
    pairs = sm.read(tmp_path / "in").zip(sm.read(tmp_path / "labels.h5"))
    assert pairs.head(9)["n"].tolist() == pairs.convert(out, progress=False)["n"].tolist() == [0, 1]


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {}, {"shards": (4,)}])
def test_the_plan_counts_a_zarr_stores_absent_chunks(tmp_path, layout):
    array = zarr.create_array(tmp_path / "a.zarr", shape=(8,), chunks=(2,), dtype="i4", **layout)
    array[:4] = 1
    counts = "1 of 2" if "shards" in layout else "2 of 4"
    assert inspect(tmp_path / "a.zarr").notes[-1].startswith(f"{counts} chunks were never written")
    array[4:] = 1
    assert not any("never written" in note for note in inspect(tmp_path / "a.zarr").notes)
