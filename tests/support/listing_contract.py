"""The tests that every reader of a table, a database or a stream must pass."""

import pytest

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.schedule import advance, perform
from support import convert, inspect, run, verify
from support.frames import convert_frame

ROWS = 600
SMALL = 2000  # A shard size, in bytes.


class ListingContract:
    """Subclass it with a `table` fixture: a new table that has no rows yet, as an object with these members.

    `address` and `options` are the input and its reader options. `add(numbers)` commits a row for each
    number, in the column `n`. `remove(number)` deletes one, if the reader `syncs`.
    """

    reader: str
    appends = True  # Whether `append` takes the rows that were added.
    syncs = True
    shards = True  # Whether rows that were added in three commits are shared among shards.
    keeps_versions = True  # Whether a job can finish though rows change under it.
    key = "n"  # An integer column whose values are those of `numbers`.

    def numbers(self, dataset):
        return dataset[self.key].tolist()

    @pytest.fixture
    def filled(self, table):
        for start in range(0, ROWS, ROWS // 3):
            table.add(range(start, start + ROWS // 3))
        return table

    def convert(self, table, out, performed=None, **options):
        dataset = convert(table.address, out, performed, reader_options=table.options, **options)
        return self.numbers(dataset) if len(dataset) else []

    def spec(self, table, out, **options):
        return make_spec("convert", table.address, out, reader_options=table.options, **options)

    def start(self, table, out):
        """Begin a job, and convert its first shard."""
        job = RunState(self.spec(table, out, shard_size=SMALL, on_error="skip"))
        while True:
            unit = advance(job).units[0]
            assert perform(job, unit, Watcher()) is None
            if unit.kind == "convert":
                return job.spec

    def test_rows_and_their_order_do_not_depend_on_the_shard_size(self, filled, tmp_path):
        performed = []
        whole = self.convert(filled, tmp_path / "whole")
        assert sorted(whole) == list(range(ROWS))
        assert self.convert(filled, tmp_path / "cut", performed, shard_size=SMALL) == whole
        assert (sum(unit.kind == "convert" for unit in performed) > 1) == self.shards
        assert verify(tmp_path / "cut") == []
        assert run(self.spec(filled, tmp_path / "whole")).state == "unchanged"
        assert inspect(filled.address, reader_options=filled.options).reader == self.reader

    def test_a_table_may_begin_empty(self, table, out):
        assert self.convert(table, out) == []
        table.add([1, 2])
        assert self.convert(table, out, mode="append" if self.appends else "sync") == [1, 2]

    def test_append_adds_the_new_rows_once_or_refuses(self, table, out):
        table.add([0, 1])
        self.convert(table, out)
        table.add([2, 3])
        with pytest.raises(sm.UsageError, match="the inputs differ"):
            self.convert(table, out)
        if not self.appends:
            with pytest.raises(sm.UsageError, match="use --mode sync"):
                self.convert(table, out, mode="append")
            return
        assert self.convert(table, out, mode="append") == [0, 1, 2, 3]
        assert run(self.spec(table, out, mode="append")).state == "unchanged"
        table.add([4])
        assert self.convert(table, out, mode="append") == [0, 1, 2, 3, 4]
        assert verify(out) == []

    def test_sync_follows_the_table_or_refuses(self, table, out):
        table.add([0, 1, 2])
        self.convert(table, out)
        if not self.syncs:
            with pytest.raises(sm.UsageError, match="use --mode append"):
                self.convert(table, out, mode="sync")
            return
        assert run(self.spec(table, out, mode="sync")).state == "unchanged"
        table.remove(1)
        table.add([3])
        assert sorted(self.convert(table, out, mode="sync")) == [0, 2, 3]
        assert verify(out) == []

    def test_rows_of_two_versions_never_mix(self, filled, out):
        spec = self.start(filled, out)
        removed = {0, ROWS - 2} if self.syncs else set()
        for number in removed:
            filled.remove(number)
        filled.add([ROWS])
        outcome = run(spec)
        if self.keeps_versions or not self.shards:
            assert sorted(self.numbers(sm.open(out))) == list(range(ROWS))
        else:
            assert "is gone: run again" in outcome.message
            assert sorted(self.convert(filled, out)) == sorted(set(range(ROWS + 1)) - removed)

    def test_a_job_that_stopped_goes_on(self, filled, out):
        self.start(filled, out)
        assert sorted(self.convert(filled, out, shard_size=SMALL)) == list(range(ROWS))

    def test_a_frames_head_has_the_first_rows_and_the_columns_of_a_job(self, filled, out):
        frame = sm.read(filled.address, reader_options=filled.options)
        assert frame.head(250)[self.key].tolist() == self.convert(filled, out)[:250]
        assert frame.columns == sm.open(out).to_arrow().column_names[: len(frame.columns)]

    def test_frames_filter_it_and_join_to_it(self, filled, tmp_path):
        frame = sm.read(filled.address, reader_options=filled.options)
        assert sorted(self.numbers(convert_frame(frame.filter(f"{self.key} < 2"), tmp_path / "few"))) == [
            0,
            1,
        ]
        (tmp_path / "left.csv").write_text(f"{self.key},label\n7,a\n{ROWS},b\n5,c\n")
        joined = sm.read(tmp_path / "left.csv").join(frame, on=self.key, how="inner")
        assert list(convert_frame(joined, tmp_path / "joined")["label"]) == ["a", "c"]
