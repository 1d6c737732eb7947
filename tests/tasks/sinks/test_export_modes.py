"""An append to an export knows its earlier inputs again."""

import contextlib
import shutil
import sqlite3

import numpy as np
import pytest

from shardmill import Job, JobError, UsageError
from shardmill.tasks.sinks.registry import sink_named
from support import convert, export, run, write_h5, write_numbered


def test_a_large_input_that_has_moved_is_not_exported_twice(tmp_path):
    def append(folder):
        export(tmp_path / folder, tmp_path / "out", to="hdf5", mode="append")
        return sorted((tmp_path / "out").glob("*.h5"))

    write_h5(tmp_path / "in/a.h5", {"n": np.arange(50_000)})
    written = append("in")
    assert written
    (tmp_path / "in").rename(tmp_path / "moved")
    assert append("moved") == written
    shutil.copytree(tmp_path / "moved", tmp_path / "copied", copy_function=shutil.copy)
    with pytest.raises(UsageError, match="seem to be copies"):
        append("copied")


def test_resume_refuses_at_once_an_export_that_a_later_one_has_overtaken(tmp_path):
    folder, out = write_numbered(tmp_path / "in", [2, 2]), tmp_path / "out"
    (folder / "bad.h5").write_bytes(b"bad")
    export(folder, out, "hdf5", on_error="skip")
    job = Job(out)
    assert job.next_run()
    export(folder, out, "hdf5", on_error="skip", mode="overwrite", where="n > 0")
    with pytest.raises(UsageError, match="the later job"):
        job.resume()


class Killed(BaseException):
    pass


class Target:
    """An output of one sink, and two folders of inputs: the first file, and it with a second."""

    def __init__(self, sink, folder):
        self.sink, self.folder = sink, folder
        self.location = f"sqlite:///{folder}/out.db" if sink == "sql" else folder / "out"
        self.both = write_numbered(folder / "in", [2, 2])
        self.first = self.both / "f0.h5"

    def export(self, inputs, state, mode="append", **options):
        options |= {"fps": 5} if self.sink == "lerobot" else {}
        place = str(self.folder / state)
        return export(inputs, self.location, self.sink, mode=mode, state=place, sink_options=options).state

    def numbers(self):
        options = {"table": "data"} if self.sink == "sql" else {}
        back = convert(self.location, self.folder / "back", mode="overwrite", reader_options=options)
        return sorted(back["n.npy" if self.sink == "webdataset" else "n"].tolist())

    def lose_record(self):
        if self.sink == "sql":
            with contextlib.closing(sqlite3.connect(self.folder / "out.db")) as database:
                database.execute("DROP TABLE shardmill_commits")
        else:
            (record,) = self.location.glob("**/__shardmill__")
            shutil.rmtree(record)


@pytest.fixture(
    params=[
        *("hdf5", "webdataset", "huggingface", "lerobot", "sql"),
        *(pytest.param(sink, marks=pytest.mark.services) for sink in ("lance", "delta", "iceberg")),
    ]
)
def target(request, tmp_path):
    return Target(request.param, tmp_path)


def test_the_output_tells_any_state_what_it_holds(target):
    assert target.export(target.first, "one") == target.export(target.both, "two") == "committed"
    assert target.export(target.both, "one") == target.export(target.both, "three") == "unchanged"
    assert target.numbers() == [0, 1, 2, 3]


def test_a_commit_that_was_cut_short_is_not_repeated_by_another_state(target, monkeypatch):
    target.export(target.first, "one")
    sink = sink_named(target.sink)

    def publish_and_die(*arguments, publish=sink.publish):
        publish(*arguments)
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(sink, "publish", publish_and_die)
        with pytest.raises(Killed):
            target.export(target.both, "one")
    target.export(target.both, "two")
    assert target.export(target.both, "one") == "unchanged"
    assert target.numbers() == [0, 1, 2, 3]


def test_an_append_is_refused_if_the_output_has_lost_its_record(target):
    # Only the column `_source` marks a database's rows.
    options = {} if target.sink in ("sql", "lerobot") else {"source": False}
    target.export(target.first, "one", **options)
    target.lose_record()
    for state in ("one", "two"):
        with pytest.raises(UsageError, match=r"cannot tell which inputs .*--mode overwrite"):
            target.export(target.both, state, **options)
    target.export(target.both, "two", "overwrite", **options)
    assert target.numbers() == [0, 1, 2, 3]


def test_an_overwrite_with_no_record_leaves_no_old_file_in_its_splits(tmp_path, out):
    folder = write_numbered(tmp_path / "in", [2, 2])
    export({"train": folder}, out, "hdf5", shard_size=1)
    shutil.rmtree(out / "__shardmill__")
    export({"train": folder}, out, "hdf5", mode="overwrite")
    assert [path.name for path in (out / "train").iterdir()] == ["part-00000.h5"]


def test_an_append_resumes_from_a_state_that_has_seen_no_commit(tmp_path):
    target = Target("hdf5", tmp_path)
    target.export(target.first, "one")
    (bad := target.both / "bad.h5").write_bytes(b"bad")
    with pytest.raises(JobError):
        target.export(target.both, "two")
    bad.unlink()
    assert run(Job(tmp_path / "two").next_run()).state == "committed"
    assert target.numbers() == [0, 1, 2, 3]


@pytest.mark.parametrize(("database", "table"), [("other", "data"), ("out", "other")])
def test_tables_that_share_a_state_keep_their_commits_apart(tmp_path, monkeypatch, database, table):
    target, location = Target("sql", tmp_path), f"sqlite:///{tmp_path}/{database}.db"
    options = {"state": str(tmp_path / "shared"), "sink_options": {"table": table}}

    def die(*_):
        raise Killed

    def numbers_in_other():
        with contextlib.closing(sqlite3.connect(tmp_path / f"{database}.db")) as connection:
            return [n for (n,) in connection.execute(f"SELECT n FROM {table}")]

    export(target.both / "f1.h5", location, "sql", **options)
    target.export(target.both, "elsewhere")
    with monkeypatch.context() as patch:
        patch.setattr(sink_named("sql"), "publish", die)
        with pytest.raises(Killed):
            target.export(target.first, "shared", "overwrite")
    assert export(target.both / "f1.h5", location, "sql", **options).state == "unchanged"
    assert (numbers_in_other(), target.numbers()) == ([2, 3], [0, 1, 2, 3])
    target.export(target.first, "shared", "overwrite")
    assert (numbers_in_other(), target.numbers()) == ([2, 3], [0, 1])
