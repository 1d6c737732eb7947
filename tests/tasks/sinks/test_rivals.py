"""What a writer reports agrees with the dataset, whatever other writers, old jobs and stale listings do."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.outcomes import raise_if_failed
from shardmill.storage.errors import TransientError
from shardmill.storage.stores.posix import PosixStore
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.schedule import perform
from support import convert, run
from support.datasets import advance_to, assert_tidy, numbers, write_rows

WRITES = ("write_new", "publish", "delete", "delete_folder", "walk")


class Killed(BaseException):
    pass


def append(out, number):
    """Whether the call said that its row is in. It is a stream, which `write` cannot try again by itself."""
    try:
        sm.write(iter([{"n": number}]), out, mode="append")
    except sm.ShardmillError as error:
        assert "run this one again" in str(error)  # noqa: PT017
        return False
    return True


def before_call(patch, number, act):
    """Act before the store's call of that number and, if the act raises, before all later ones."""
    calls, state = itertools.count(), {"reached": False, "is_dead": False}

    def trapped(plain):
        def method(*arguments):
            if state["is_dead"]:
                raise Killed
            if next(calls) == number:
                state["reached"] = True
                try:
                    act()
                except Killed:
                    state["is_dead"] = True
                    raise
            return plain(*arguments)

        return method

    for name in WRITES:
        patch.setattr(PosixStore, name, trapped(getattr(PosixStore, name)))
    return state


def die():
    raise Killed


def test_an_append_that_was_killed_anywhere_shows_its_rows_or_can_be_run_again(tmp_path):
    for number in itertools.count():
        append(out := tmp_path / str(number), 0)
        with pytest.MonkeyPatch.context() as patch:
            state = before_call(patch, number, die)
            try:
                append(out, 1)
            except Killed:
                patch.undo()
        if numbers(out) == [0]:
            assert append(out, 1)
        assert append(out, 2)
        assert numbers(out) == [0, 1, 2]
        if not state["reached"]:
            break
    assert number > 8


def test_an_append_that_was_paused_anywhere_says_whether_its_rows_are_in(tmp_path):
    said = set()
    for number in itertools.count():
        append(out := tmp_path / str(number), 0)
        rivals = []
        with pytest.MonkeyPatch.context() as patch:
            state = before_call(
                patch,
                number,
                lambda out=out, rivals=rivals: rivals.extend(n for n in (2, 3) if append(out, n)),
            )
            is_in = append(out, 1)
        if not state["reached"]:
            break
        said.add(is_in)
        assert sorted(numbers(out)) == [0, *[1] * is_in, 2, 3]
    assert said == {True, False}


@pytest.mark.parametrize("is_first", [True, False])
def test_eight_writers_that_retry_leave_each_row_once(out, is_first):
    def until_in(first):
        for number in range(first, first + 3):
            while not append(out, number):
                pass

    if not is_first:
        append(out, -1)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(until_in, range(0, 24, 3)))
    assert sorted(numbers(out)) == list(range(is_first - 1, 24))


def old_job(folder, out, **options):
    (folder / "d.h5").write_bytes(b"bad")
    run(make_spec("convert", folder, out, **options))
    job = sm.Job(out)
    write_rows(folder / "d.h5", [9])
    return job


@pytest.mark.parametrize("options", [{"mode": "overwrite"}, {"on_error": "skip"}])
def test_an_old_job_cannot_undo_a_later_one(folder, out, options):
    job = old_job(folder, out, **options)
    waiting = job.next_run()
    convert(folder / "a.h5", out, mode="overwrite")
    later = RunState.load(str(out)).spec.id
    with pytest.raises(sm.UsageError, match=f"later job {later}"):
        job.next_run()
    with pytest.raises(sm.UsageError, match=f"later job {later}"):
        raise_if_failed(run(waiting))
    assert numbers(out) == [0, 1, 2]


def test_leave_to_skip_files_holds_for_one_run(folder, out):
    job = old_job(folder, out, on_error="skip")
    (folder / "e.h5").write_bytes(b"bad")
    assert run(job.next_run()).state == "failed"
    assert numbers(out) == list(range(9))
    assert run(sm.Job(out).next_run(on_error="skip")).state == "committed"
    assert_tidy(out, range(10))


def test_a_failure_that_the_committing_machine_cannot_see_still_stops_the_commit(folder, out, monkeypatch):
    (folder / "d.h5").write_bytes(b"bad")
    job = RunState(make_spec("convert", folder, out))
    unit = advance_to(job, "commit")
    monkeypatch.setattr(RunState, "failures", lambda _: {})
    outcome = perform(job, unit, Watcher())
    assert (outcome.state, [failure.file for failure in outcome.failures]) == ("failed", ["d.h5"])


def test_a_plan_waits_for_the_record_of_a_failure(folder, out, monkeypatch):
    (folder / "d.h5").write_bytes(b"bad")
    job = RunState(make_spec("convert", folder, out))
    unit = advance_to(job, "plan")
    monkeypatch.setattr(RunState, "failures", lambda _: {})
    with pytest.raises(TransientError, match=r"d\.h5"):
        perform(job, unit, Watcher())


def test_a_commit_needs_each_kept_part_at_its_size(folder, out):
    convert(folder, out)
    write_rows(folder / "d.h5", [9])
    job = RunState(make_spec("convert", folder, out, mode="append"))
    unit = advance_to(job, "commit")
    (part,) = (out / "data").iterdir()
    part.write_bytes(part.read_bytes()[:-1])
    outcome = perform(job, unit, Watcher())
    assert (outcome.state, part.name in outcome.message) == ("failed", True)
    assert list((out / "data").iterdir()) == [part]
