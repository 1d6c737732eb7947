"""A commit is whole and durable through kills, full disks and racing writers."""

import errno
import itertools
import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.outcomes import JobError
from shardmill.storage.errors import TransientError, UsageError
from shardmill.storage.stores import open_store
from shardmill.storage.stores.objects import ObjectStore
from shardmill.storage.stores.posix import PosixStore
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import Unit
from shardmill.tasks.schedule import perform
from support import cli, convert, merge, run, verify
from support.datasets import advance_to, assert_tidy, converted, numbers, part_names, write_rows
from support.s3 import upload

A_FILE = 40_000
# Every way in which the POSIX store changes what a later process can see.
POSIX_WRITES = [(os, name) for name in ("mkdir", "replace", "link", "rename", "unlink", "rmdir")]


@pytest.fixture(params=["create", "append", "sync", "overwrite", "merge"])
def change(request, tmp_path):
    """A folder as it was before, a function that changes a copy of it, and the old and the new numbers."""
    mode, folder, before = request.param, tmp_path / "in", tmp_path / "before"
    before.mkdir()
    write_rows(folder / "a.h5", [0])
    write_rows(folder / "b.h5", [1])
    if mode != "create":
        convert(folder, before, shard_size=A_FILE if mode != "merge" else 1)
    if mode == "merge":
        return before, lambda out: merge(out, out, mode="overwrite", format="parquet"), [0, 1], [0, 1]
    if mode != "create":
        write_rows(folder / ("c.h5" if mode == "append" else "a.h5"), [2])
    old, new = {"create": (None, [0, 1]), "append": ([0, 1], [0, 1, 2])}.get(mode, ([0, 1], [2, 1]))
    return before, lambda out: convert(folder, out, mode=mode, shard_size=A_FILE), old, new


def before_write(patch, writes, number, strike):
    """Call `strike` before the numbered write, and before every later one."""
    count = itertools.count()

    def wrap(function):
        def wrapped(*arguments, **keywords):
            if next(count) >= number:
                strike(function)
            return function(*arguments, **keywords)

        return wrapped

    for owner, name in writes:
        patch.setattr(owner, name, wrap(getattr(owner, name)))


def is_killed(action, out, writes, number):
    if not (child := os.fork()):
        try:
            before_write(pytest.MonkeyPatch(), writes, number, lambda _: os.kill(os.getpid(), signal.SIGKILL))
            action(out)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def seen(out):
    try:
        return numbers(out)
    except UsageError:
        return None


def test_a_kill_at_any_write_leaves_the_old_or_the_new_and_a_rerun_finishes(change, out):
    before, action, old, new = change
    states = []
    while is_killed(action, shutil.copytree(before, out), POSIX_WRITES, len(states)):
        states.append(seen(out))
        for name in os.listdir(out / "data") if (out / "data").exists() else ():
            assert (out / "data" / name).read_bytes().endswith((b"ARROW1", b"PAR1"))
        if old is None:
            assert len(part_names(out)) in (0, 2)
        action(out)
        assert_tidy(out, new)
        shutil.rmtree(out)
    assert len(states) > 40
    assert [state for state, _ in itertools.groupby(states)] == ([old, new] if old != new else [new])


@pytest.mark.parametrize("change", ["sync"], indirect=True)
def test_a_kill_during_a_commit_on_s3_is_rolled_forward(change, bucket):
    before, action, old, new = change
    writes, states = [(ObjectStore, "_copy"), (ObjectStore, "delete")], []
    while is_killed(action, out := upload(before, f"{bucket}/{len(states)}"), writes, len(states)):
        states.append(seen(out))
        action(out)
        assert_tidy(out, new)
    assert [state for state, _ in itertools.groupby(states)] == [old, new]


@pytest.mark.parametrize("change", ["create", "sync"], indirect=True)
def test_a_disk_that_fills_at_any_write_gives_a_clear_error_and_resumes(change, out):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before, action, old, new = change
    for number in itertools.count():
        shutil.copytree(before, out)
        with pytest.MonkeyPatch.context() as patch:
            before_write(patch, [(os, "fsync")], number, no_space)
            try:
                action(out)
                break
            except JobError as error:
                message = str(error)
        assert f"{out} (No space left on device)" in message
        assert seen(out) in (old, new)
        action(out)
        assert_tidy(out, new)
        shutil.rmtree(out)
    assert number > 30


def test_a_write_that_the_system_cuts_short_blames_no_input(folder, out):
    write_rows(folder / "d.h5", range(9, 5000))
    arguments = ("convert", folder, "-o", out, "--shard-size", "2MB", "--on-error", "skip")
    result = cli(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000)))
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert f"{out} (File too large)" in result.stderr
    convert(folder, out)
    assert_tidy(out, range(5000))


def test_files_and_their_names_are_flushed_before_a_record_names_them(folder, out, monkeypatch):
    flushed, unflushed_folders, records = set(), set(), []

    def spy(name):
        real = getattr(os, name)

        def naming(source, target):
            assert os.path.isdir(source) or os.stat(source).st_ino in flushed
            if any(f"/{kind}/" in str(target) for kind in ("receipts", "intents", "manifests")):
                records.append(target)
                assert not unflushed_folders
            real(source, target)
            unflushed_folders.add(os.stat(os.path.dirname(target)).st_ino)

        monkeypatch.setattr(os, name, naming)

    def fsync(descriptor):
        flushed.add(os.fstat(descriptor).st_ino)
        unflushed_folders.discard(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    for name in ("link", "replace", "rename"):
        spy(name)
    for mode in ("create", "overwrite"):
        convert(folder, out, mode=mode)
    assert (len(records), unflushed_folders) == (6, set())


def test_a_mount_with_no_hard_links_still_commits(folder, out, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links")

    monkeypatch.setattr(os, "link", refuse)
    assert convert(folder, out)["n"].tolist() == list(range(9))
    assert [open_store(str(out)).write_new("key", data) for data in (b"1", b"2")] == [True, False]


@pytest.mark.parametrize("kind", ["probe", "plan", "convert", "commit"])
def test_a_writer_that_is_overtaken_is_told(folder, out, kind):
    slow = RunState(make_spec("convert", folder, out))
    unit = advance_to(slow, kind)
    write_rows(folder / "d.h5", [9])  # The same command, but no longer the same work.
    convert(folder, out)
    outcome = perform(slow, unit, Watcher()) or run(slow.spec)
    assert (outcome.state, outcome.exit_status) == ("failed", 1)
    assert "another job committed" in outcome.message
    assert_tidy(out, range(10))


def test_twin_runs_share_their_work_and_both_succeed(folder, out):
    slow = RunState(make_spec("convert", folder, out))
    unit = advance_to(slow, "commit")
    convert(folder, out, performed := [])
    assert converted(performed) == []
    assert perform(slow, unit, Watcher()).state == "committed"
    assert_tidy(out, range(9))


def perform_patiently(job, unit):
    """A runner tries again too: the winner's intent may be gone before the loser can read it."""
    try:
        return perform(job, unit, Watcher())
    except TransientError:
        return perform(job, unit, Watcher())


def test_of_writers_that_commit_at_once_exactly_one_wins(folder, place):
    for attempt in range(1 if "://" in place else 10):
        out = f"{place}/{attempt}"
        convert(folder / "a.h5", out)
        jobs = [
            RunState(make_spec("convert", folder / name, out, mode="append")) for name in ("b.h5", "c.h5")
        ]
        units = [advance_to(job, "commit") for job in jobs]
        with ThreadPoolExecutor() as pool:
            outcomes = list(pool.map(perform_patiently, jobs, units))
        winner = [outcome.state for outcome in outcomes].index("committed")
        assert "another job committed" in outcomes[1 - winner].message
        assert_tidy(out, [0, 1, 2, *([3, 4, 5], [6, 7, 8])[winner]])
    assert verify(out) == []


def test_a_reader_finds_a_dataset_at_every_moment(folder, out):
    convert(folder, out)
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(lambda: [convert(folder, out, mode="overwrite") for _ in range(5)])
        while not writer.done():
            assert len(sm.open(out)) == 9
        writer.result()


@pytest.mark.parametrize("change", ["overwrite"], indirect=True)
def test_an_overwrite_that_was_killed_in_its_commit_converts_nothing_again(change, tmp_path):
    out, action, _, new = change
    assert is_killed(action, out, [(PosixStore, "publish")], 0)
    convert(tmp_path / "in", out, performed := [], mode="overwrite", shard_size=A_FILE)
    assert performed == [Unit("list", "0")]
    assert_tidy(out, new)


def test_parts_reach_a_data_folder_on_another_disk(folder, out, tmp_path, monkeypatch):
    def replace(source, target, real=os.replace):
        if ("/data/" in str(source)) != ("/data/" in str(target)):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    for path in (out, tmp_path / "disk"):
        path.mkdir()
    (out / "data").symlink_to(tmp_path / "disk")
    for mode in ("create", "overwrite"):
        convert(folder, out, mode=mode, shard_size=A_FILE)
        assert_tidy(out, range(9))
    assert len(os.listdir(tmp_path / "disk")) == 3
