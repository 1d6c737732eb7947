# mypy: allow-untyped-defs, disable-error-code=var-annotated
"""The tests that every reader must pass."""

import os

import pytest

import shardmill as sm
from shardmill.outcomes import JobError, raise_if_failed
from shardmill.plugin.contracts.in_process import convert, inspect, run, verify


class ReaderContract:
    """Checks a reader through whole jobs: order, shards, appends, damaged files and `verify`.

    Subclass it under a name that begins with `Test`, set `reader` and `suffix`, and implement `write`.
    """

    reader: str  #: The name that `--reader` takes.
    suffix: str  #: The suffix of the files that `write` makes, with the dot.
    rows_in_a_file = 40  #: Set it to 1 if a file is one row.
    has_one_schema = False  #: Whether all files have the same columns and types. If not, write `write_wider`.
    splits_files = False  #: Whether the reader divides a large file among shards.
    rows_in_a_large_file = 4000

    def write(self, path, numbers):
        """Write a file with one row for each of the numbers, which are from 0 to 250."""
        raise NotImplementedError

    def write_wider(self, path, numbers):
        """Write a file as `write` does, but with a wider type, another shape or one more column."""
        self.write(path, numbers)

    def numbers(self, dataset):
        """Return the number that each row stands for."""
        return dataset.to_arrow()["n"].to_pylist()

    def truncate(self, path):
        """Cut off the last third of a file. Override it if that may leave a valid one."""
        os.truncate(path, path.stat().st_size * 2 // 3 | 1)

    def numbers_of(self, index):
        return list(range(index * self.rows_in_a_file, (index + 1) * self.rows_in_a_file))

    def path(self, folder, index):
        return folder / f"f{index * 5}{self.suffix}"  # f5 sorts before f10 only in natural order.

    @pytest.fixture
    def folder(self, tmp_path):
        folder = tmp_path / "in"
        folder.mkdir()
        for index in range(3):
            self.write(self.path(folder, index), self.numbers_of(index))
        return folder

    @pytest.fixture
    def out(self, tmp_path):
        return tmp_path / "out"

    def expect(self, dataset, indices):
        assert self.numbers(dataset) == [n for index in indices for n in self.numbers_of(index)]

    def test_rows_keep_their_order_and_name_their_file(self, folder, out):
        dataset = convert(folder, out, reader=self.reader)
        self.expect(dataset, range(3))
        names = [self.path(folder, index).name for index in range(3) for _ in self.numbers_of(index)]
        assert dataset.to_arrow()["_source"].to_pylist() == names

    def test_the_reader_is_chosen_and_paperwork_is_passed_over(self, folder):
        for name in ("README.txt", "LICENSE", "SHA256SUMS", ".DS_Store"):
            (folder / name).write_text("about the data\n")
        plan = inspect(folder)
        assert (plan.reader, plan.files, plan.failures) == (self.reader, 3, [])
        assert any("README.txt" in note for note in plan.notes)

    def test_small_shards_give_the_same_rows(self, folder, out, tmp_path):
        performed = []
        sharded = convert(folder, out, performed, reader=self.reader, shard_size=1000)
        assert sum(unit.kind == "convert" for unit in performed) >= 3
        assert sharded.to_arrow().to_pylist() == (
            convert(folder, tmp_path / "whole", reader=self.reader).to_arrow().to_pylist()
        )

    def test_a_large_file_is_shared_out_if_the_format_allows(self, tmp_path, out):
        numbers = [n % 251 for n in range(self.rows_in_a_large_file if self.splits_files else 1)]
        path, performed = tmp_path / f"large{self.suffix}", []
        self.write(path, numbers)
        dataset = convert(path, out, performed, reader=self.reader, shard_size=4000)
        assert self.numbers(dataset) == numbers
        assert (sum(unit.kind == "convert" for unit in performed) > 1) == self.splits_files
        assert verify(out) == []

    @pytest.mark.parametrize("format", ["arrow", "parquet"])
    def test_files_that_differ_are_unified_and_verified(self, folder, out, tmp_path, format):
        narrow = convert(folder, tmp_path / "narrow", reader=self.reader, format=format)
        self.write_wider(self.path(folder, 3), self.numbers_of(3))
        dataset = convert(folder, out, reader=self.reader, shard_size=1000, format=format)
        self.expect(dataset, range(4))
        assert (dataset.schema == narrow.schema) == self.has_one_schema
        assert verify(out) == []

    def test_new_files_are_appended(self, folder, out):
        convert(folder, out, reader=self.reader)
        self.write_wider(self.path(folder, 3), self.numbers_of(3))
        self.expect(convert(folder, out, mode="append"), range(4))
        assert verify(out) == []

    def test_a_frame_filters_and_adds_columns(self, folder, out):
        frame = sm.read(folder, reader=self.reader)
        frame["place"] = frame.row_index()
        frame = frame[frame["place"] == 0]
        raise_if_failed(run(frame._spec(out, {})))  # `Frame.convert` would start processes.
        assert self.numbers(sm.open(out)) == [self.numbers_of(index)[0] for index in range(3)]
        assert verify(out) == []

    def test_verify_notices_a_changed_input(self, folder, out):
        convert(folder, out, reader=self.reader)
        self.write(self.path(folder, 1), self.numbers_of(4))
        assert [problem.partition(":")[0] for problem in verify(out)] == [self.path(folder, 1).name]

    def test_a_truncated_file_fails_by_name_and_a_repair_redoes_only_that(self, folder, out):
        damaged = self.path(folder, 1)
        self.truncate(damaged)
        options = {"reader": self.reader, "shard_size": 32_000}
        with pytest.raises(JobError) as caught:
            convert(folder, out, **options)
        assert [failure.file for failure in caught.value.failures] == [damaged.name]
        self.write(damaged, self.numbers_of(1))
        performed = []
        self.expect(convert(folder, out, performed, **options), range(3))
        assert {unit.label.partition(" (")[0] for unit in performed if unit.kind == "convert"} == {
            damaged.name
        }

    def test_a_truncated_file_can_be_skipped_whole(self, folder, out):
        self.truncate(self.path(folder, 1))
        self.expect(convert(folder, out, reader=self.reader, on_error="skip"), [0, 2])

    def test_a_file_of_no_bytes_fails_by_name(self, folder, out):
        empty = self.path(folder, 3)
        empty.touch()
        with pytest.raises(JobError, match=empty.name):
            convert([self.path(folder, 0), empty], out, reader=self.reader)

    def test_an_unknown_option_is_refused(self, folder, out):
        with pytest.raises(ValueError, match=f"the {self.reader} reader has no option 'colour'"):
            convert(folder, out, reader=self.reader, reader_options={"colour": "red"})
