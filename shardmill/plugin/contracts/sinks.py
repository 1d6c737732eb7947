# mypy: allow-untyped-defs, disable-error-code=var-annotated
"""The tests that every sink must pass."""

import decimal
import inspect
import itertools
import json
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pyarrow as pa
import pytest

from shardmill.exporting import export_spec
from shardmill.outcomes import JobError
from shardmill.plugin.contracts import read_back
from shardmill.plugin.contracts.in_process import export, run
from shardmill.storage.columns.encode import from_numpy, from_rows
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.schedule import advance, perform
from shardmill.tasks.sinks.registry import sink_named


def sample_columns():
    """Return three rows of every kind of column, with the values that a careless widening would change."""
    integers = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    cube = np.arange(18).reshape(3, 2, 3)
    return {
        **{name: pa.array([np.iinfo(name).min, 1, np.iinfo(name).max], name) for name in integers},
        **{f"float{bits}": pa.array(np.array([0.1, -np.inf, 3], f"f{bits // 8}")) for bits in (16, 32, 64)},
        "not_a_number": pa.array([np.nan, -0.0, None]),
        "flag": pa.array([True, False, True]),
        "optional": pa.array([1, None, 0]),
        "text": pa.array(["'a\"; --\\", "", "né\n"]),
        "optional_text": pa.array(["a", None, ""]),
        "bytes": pa.array([b"\0\xff", b"", b"a"]),
        "enum": pa.array(["on", "off", "on"]).dictionary_encode(),
        "date": pa.array([0, -1, 20_000], pa.date32()),
        "seconds": pa.array([0, -1, 2**31], pa.timestamp("s")),
        "zoned": pa.array([0, 1, 2**50], pa.timestamp("us", "Europe/Paris")),
        "nanoseconds": pa.array([0, 1, 2**60 + 1], pa.timestamp("ns")),
        "duration": pa.array([0, -1, 2**40], pa.duration("us")),
        "decimal": pa.array([decimal.Decimal(text) for text in ("0.01", "-1.50", "99999999999999999.99")]),
        "vector": from_numpy(cube[:, 0].astype("f4") / 3),
        "picture": from_numpy((255 - cube).astype("u1")),
        "complex": from_numpy((cube[:, 0] / 3 + 1j).astype("c8")),
        "list": pa.array([[1, 2], [], None], pa.list_(pa.uint16())),
        "words": pa.array([["a", "b"], [], ["c"]]),
        "ragged": from_rows([np.ones((1, 2), "f4"), np.zeros((2, 1), "f4"), np.ones((2, 2), "f4")]),
        "record": pa.array([{"a": 1, "b": "x"}, {"a": 2, "b": "y"}, {"a": 3, "b": ""}]),
    }


class _Killed(BaseException):
    """Raised by every write from some point on, so that not even a `finally` can change what is stored."""


class SinkContract:
    """Checks a sink through whole jobs: exact values, save modes, splits, kills and doubled commits.

    Subclass it under a name that begins with `Test`, set `sink` and `refuses`, and implement `read`.
    """

    sink: str  #: The name that `--to` takes.
    sink_options = {}  # noqa: RUF012 (never changed)
    refuses = ""  #: The names of the `sample_columns` that the format has no exact form for.
    keeps_order = True  #: Whether `read` gives the rows in the order of writing.

    @staticmethod
    def read(output):
        """Return the rows at an output, as an Arrow table or a list of dicts, each with `_split` if any.

        Its source is run in another process, without shardmill, so it must import all that it needs.
        """
        raise NotImplementedError

    def constants(self, output):
        """Return the constants at an output, as dicts with a `source`, a `name` and a `value`."""
        files = sorted(output.glob("__constants__/*.jsonl"))
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]

    def output(self, folder, name):
        """Return a new place to export to."""
        return folder / name

    def export(self, data, output, performed=None, **options):
        return export(data, output, self.sink, performed, sink_options=self.sink_options, **options)

    def spec(self, data, output, **options):
        return export_spec(data, output, self.sink, sink_options=self.sink_options, **options)

    def rows(self, *outputs):
        source = textwrap.dedent(inspect.getsource(self.read))
        request = json.dumps({"source": source, "outputs": list(map(str, outputs))})
        command = [sys.executable, "-P", read_back.__file__]
        done = subprocess.run(command, input=request, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        found = json.loads(done.stdout)
        return found if self.keeps_order else [sorted(rows, key=lambda row: row["n"]) for rows in found]

    def numbers(self, *outputs):
        return [[row["n"] for row in rows] for rows in self.rows(*outputs)]

    @pytest.fixture(autouse=True)
    def state_home(self, tmp_path, monkeypatch):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    @pytest.fixture
    def folder(self, tmp_path):
        _write_numbers(tmp_path / "in/a.h5", [0, 1])
        _write_numbers(tmp_path / "in/b.h5", [2, 3])
        return tmp_path / "in"

    def test_its_library_reads_back_every_kind_of_column_that_is_not_refused(self, tmp_path):
        columns, output = {"n": pa.array([0, 1, 2]), **sample_columns()}, self.output(tmp_path, "out")
        with pa.ipc.new_file(path := tmp_path / "all.arrow", pa.table(columns).schema) as writer:
            writer.write_table(pa.table(columns))
        for name in self.refuses.split():
            with pytest.raises(UsageError, match=name):
                self.export(path, output, performed := [], include=["n", name])
            assert "convert" not in {unit.kind for unit in performed}
            del columns[name]
        self.export(path, output, include=list(columns))
        (rows,) = self.rows(output)
        for name, column in (columns | {"_source": pa.array(["all.arrow"] * 3)}).items():
            assert [row.get(name) for row in rows] == read_back.comparable(column), name

    def test_a_rerun_does_nothing_and_the_modes_keep_each_row_once(self, folder, tmp_path):
        created, appended, replaced = outputs = [self.output(tmp_path, name) for name in "abc"]
        for output in outputs:
            assert self.export(folder, output, shard_size=1).rows == 4
        assert self.export(folder, created, performed := []).state == "unchanged"
        assert [unit.kind for unit in performed] == ["list"]
        _write_numbers(folder / "c.h5", [4])
        with pytest.raises(UsageError, match="already holds"):
            self.export(folder, created)
        assert self.export(folder, created, mode="ignore").state == "unchanged"
        appends = "append" in sink_named(self.sink).modes
        for state in ("committed", "unchanged") * appends:
            assert self.export(folder, appended, mode="append").state == state
        self.export(folder / "c.h5", replaced, mode="overwrite")
        assert self.numbers(*outputs) == [[0, 1, 2, 3], [0, 1, 2, 3, *[4] * appends], [4]]
        kept = [(each["source"], each["value"]) for each in self.constants(created)]
        assert sorted(kept) == [("a.h5", 0), ("b.h5", 2)]
        assert [(each["source"], each["value"]) for each in self.constants(replaced)] == [("c.h5", 4)]

    def test_it_replaces_what_it_did_not_write_only_when_told_to(self, folder, tmp_path):
        output = self.output(tmp_path, "out")
        self.export(folder / "a.h5", output, state=str(tmp_path / "another's"))
        with pytest.raises(UsageError, match=r"did not export|already holds"):
            self.export(folder / "b.h5", output)
        self.export(folder / "b.h5", output, mode="overwrite")
        assert self.numbers(output) == [[2, 3]]

    def test_splits_stay_apart_and_a_bad_file_publishes_nothing(self, folder, tmp_path):
        output, splits = self.output(tmp_path, "out"), {"train": folder / "a*", "test": folder / "b*"}
        (folder / "a2.h5").write_bytes(b"damaged")
        with pytest.raises(JobError, match=r"a2\.h5"):
            self.export(splits, output)
        assert not sink_named(self.sink)(RunState(self.spec(splits, output))).exists()
        assert len(self.export(splits, output, on_error="skip").failures) == 1
        found = sorted((row["n"], row["_split"]) for row in self.rows(output)[0])
        assert found == [(0, "train"), (1, "train"), (2, "test"), (3, "test")]

    @pytest.mark.parametrize("mode", ["append", "overwrite"])
    def test_a_kill_at_each_write_leaves_each_row_once(self, folder, tmp_path, monkeypatch, mode):
        monkeypatch.setattr(os, "fsync", lambda _: None)  # Only a loss of power would show the difference.
        mode, outputs = mode if mode in sink_named(self.sink).modes else "create", []
        for number in itertools.count():
            outputs.append(output := self.output(tmp_path, f"out{number}"))
            if mode != "create":
                self.export(folder / "a.h5", output)
            was_killed = _is_killed(self.spec(folder, output, mode=mode), number)
            self.export(folder, output, mode=mode)
            if not was_killed:
                break
        assert len(outputs) > 8
        assert self.numbers(*outputs) == [[0, 1, 2, 3]] * len(outputs)

    def test_a_doubled_commit_leaves_each_row_once(self, folder, tmp_path, monkeypatch):
        output, sink = self.output(tmp_path, "out"), sink_named(self.sink)
        publish = sink.publish

        def publish_thrice(self, publication):
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(publish, [self, self], [publication] * 2))
            publish(self, publication)

        monkeypatch.setattr(sink, "publish", publish_thrice)
        self.export(folder / "a.h5", output)
        job = RunState(self.spec(folder, output, mode="append" if "append" in sink.modes else "overwrite"))
        while units := getattr(advance(job), "units", None):
            for unit in units * 2:
                perform(job, unit, Watcher())
        assert advance(job).state == "committed"  # type: ignore[union-attr]
        assert self.numbers(output) == [[0, 1, 2, 3]]


def _write_numbers(path, numbers):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["n"], file.attrs["first"] = numbers, numbers[0]


def _is_killed(spec, number):
    """Run a job that dies at the write of this number, and say whether it had so many."""
    count, is_dead = itertools.count(), False

    def dying(function, is_counted):
        def call(*arguments, **keywords):
            nonlocal is_dead
            if is_dead := is_dead or (is_counted and next(count) == number):
                raise _Killed
            return function(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "link", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, dying(getattr(os, name), name not in ("unlink", "rmdir")))
        try:
            run(spec)
        except _Killed:
            return True
    return False
