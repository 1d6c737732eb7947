"""Outputs and inputs as operators have them: linked, unmounted, forbidden, and used every hour."""

import gzip
import os
import re

import pytest

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.outcomes import JobError
from shardmill.storage.errors import TransientError
from shardmill.storage.stores import absolute, open_store
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.schedule import perform
from support import convert, run, write_h5
from support.datasets import advance_to, assert_tidy, write_rows


@pytest.mark.parametrize(
    "path", ["link/../x", "./link/..", "../x", "..", "deep/er/../../x", "/../x", "", "x/"]
)
def test_a_path_means_what_it_does_to_the_system(tmp_path, monkeypatch, path):
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "link").symlink_to("deep/er")
    monkeypatch.chdir(tmp_path)
    assert absolute(path) == os.path.realpath(path)


def test_a_walk_follows_links_but_not_round_in_a_circle(tmp_path):
    for path in ("in/a/b/file", "other/file"):
        open_store(str(tmp_path)).write(path, b"")
    (tmp_path / "in/a/b/up").symlink_to("..")
    (tmp_path / "in/aside").symlink_to("../other")
    assert sorted(entry.key for entry in open_store(f"{tmp_path}/in").walk()) == ["a/b/file", "aside/file"]


def test_inputs_that_are_reached_through_a_link_have_not_changed(folder, out, tmp_path):
    convert(folder, out)
    (tmp_path / "link").symlink_to(folder)
    assert run(make_spec("convert", tmp_path / "link", out)).state == "unchanged"


@pytest.mark.parametrize("stage", ["probe", "convert"])
@pytest.mark.parametrize("leaves_mount_point", [False, True])
def test_no_file_is_skipped_because_its_folder_is_unmounted(folder, out, stage, leaves_mount_point):
    job = RunState(make_spec("convert", folder, out, on_error="skip"))
    unit = advance_to(job, stage)
    away = folder.rename(folder.with_name("away"))
    if leaves_mount_point:
        folder.mkdir()
    with pytest.raises(TransientError, match=f"cannot see the input folder {folder}"):
        perform(job, unit, Watcher())
    away.rename(folder)
    run(job.spec)
    assert_tidy(out, range(9))


def test_a_refused_run_leaves_the_folder_that_the_user_made(folder, out):
    out.mkdir()
    job = RunState(make_spec("convert", folder, out, set={"y": "missing + 1"}))
    assert run(job.spec).exit_status == 2
    job.discard()
    assert os.listdir(out) == []


def test_an_output_that_may_not_be_written_is_named_with_its_owner(out):
    out.mkdir(0o555)
    user = os.geteuid()
    os.seteuid(user or 1)  # Root may write anywhere.
    try:
        with pytest.raises(PermissionError) as raised:
            open_store(str(out)).write("a/b", b"")
    finally:
        os.seteuid(user)
    assert raised.value.filename == str(out)
    assert re.fullmatch(r"user \d+ may not write in \S+, which belongs to user \d+", raised.value.strerror)


@pytest.fixture
def few_runs_kept(monkeypatch):
    monkeypatch.setattr("shardmill.tasks.jobs.state.RUNS_KEPT", 2)


@pytest.mark.parametrize("on_error", ["fail", "skip"])
def test_a_sync_that_meets_the_same_bad_file_again_and_again_does_not_grow(
    folder, out, on_error, few_runs_kept
):
    convert(folder, out)
    (folder / "d.h5").write_bytes(b"bad")
    counts = []
    for _ in range(6):
        outcome = run(make_spec("convert", folder, out, mode="sync", on_error=on_error))
        assert "HDF5" in outcome.failures[0].cause
        counts.append(len(list(out.rglob("*"))))
    assert counts[-3:] == counts[-1:] * 3


def test_a_failure_is_forgotten_with_its_run(folder, out, few_runs_kept, monkeypatch):
    write_rows(folder / "d.h5", [9])
    with monkeypatch.context() as patch:
        patch.setattr(
            "shardmill.tasks.formats.hdf5.reader.Hdf5Reader.probe", None
        )  # A fault outside the files.
        with pytest.raises(JobError):
            convert(folder, out)
    for _ in range(2):
        with pytest.raises(sm.UsageError):
            convert(folder, out, set={"y": "missing + 1"})
    convert(folder, out, on_error="skip")
    assert_tidy(out, range(10))


def test_a_run_that_waits_is_not_forgotten(folder, out, few_runs_kept):
    waiting = RunState(make_spec("convert", folder, out, mode="append"))
    waiting.save()
    for _ in range(3):
        convert(folder / "a.h5", out, mode="overwrite")
    assert len(list(out.glob("__shardmill__/jobs/*.spec.json"))) == 3
    assert run(RunState.load(str(out), waiting.spec.id).spec).state == "committed"


def test_a_temporary_folder_that_fails_stops_the_job_and_skips_no_input(tmp_path, out, monkeypatch):
    packed = tmp_path / "in/a.h5.gz"
    packed.parent.mkdir()
    packed.write_bytes(gzip.compress(write_h5(tmp_path / "a.h5", {"n": [1, 2]}).read_bytes()))
    write_h5(tmp_path / "in/b.h5", {"n": [3, 4]})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    with pytest.raises(sm.ShardmillError, match="set TMPDIR"):
        convert(packed.parent, out, on_error="skip")


@pytest.mark.parametrize("target", ["{name}", "a.h5/below"], ids=["a loop", "through a file"])
def test_a_link_that_leads_nowhere_is_passed_over_or_fails_by_name(tmp_path, out, target):
    folder = write_h5(tmp_path / "in/a.h5", {"n": [1, 2]}).parent
    for name in ("README.md", "b.h5"):
        (folder / name).symlink_to(target.format(name=name))
    with pytest.raises(JobError) as caught:
        convert(folder, out)
    assert [failure.file for failure in caught.value.failures] == ["b.h5"]
    assert len(convert(folder, out, on_error="skip")) == 2
