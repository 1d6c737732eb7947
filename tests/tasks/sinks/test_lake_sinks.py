"""Exports to Lance, Delta and Iceberg, as their own libraries see them."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from shardmill.outcomes import JobError
from shardmill.plugin import SinkContract
from shardmill.plugin.contracts.read_back import comparable
from shardmill.plugin.contracts.sinks import sample_columns
from shardmill.storage.errors import UsageError
from shardmill.tasks.sinks.registry import sink_named
from support import convert, export, write_h5

# Each test loads a table's library in two fresh interpreters.
pytestmark = pytest.mark.services


class TableContract(SinkContract):
    creation: str  # A program that makes a table at `path`, whose column `n` is -1.
    rollback: str  # A program that takes the table at `path` back to its first version.

    def test_an_append_after_a_rollback_is_refused(self, folder, out, tmp_path):
        self.export(folder / "a.h5", out)
        self.export(folder / "b.h5", out, mode="append")
        subprocess.run([sys.executable, "-c", f"path = {str(out)!r}\n{self.rollback}"], check=True)
        for options in ({}, {"state": str(tmp_path / "elsewhere")}):
            with pytest.raises(UsageError, match="rolled back"):
                self.export(folder, out, mode="append", **options)
        assert self.numbers(out) == [[0, 1]]

    def test_a_twin_that_read_the_log_too_early_cannot_commit(self, folder, out, monkeypatch):
        sink, answers = sink_named(self.sink), []
        commit = sink.commit_after

        def commit_twice(self, version, change):
            answers.append((commit(self, version, change), commit(self, version, change)))
            return True

        monkeypatch.setattr(sink, "commit_after", commit_twice)
        self.export(folder / "b.h5", out)
        self.export(folder / "a.h5", out, mode="overwrite")
        self.export(folder / "b.h5", out, mode="append")
        assert answers == [(True, False)] * 3
        assert self.numbers(out) == [[0, 1, 2, 3]]

    def test_overwrite_changes_the_columns_and_append_cannot(self, folder, out, tmp_path):
        self.export(folder, out)
        times = pa.table({"t": pa.array([5], pa.timestamp("us")), "n": [0.5]})
        with pa.ipc.new_file(path := tmp_path / "t.arrow", times.schema) as writer:
            writer.write_table(times)
        with pytest.raises(JobError, match="float64 here but int64"):
            self.export(path, out, mode="append", state=str(tmp_path / "elsewhere"))
        self.export(path, out, mode="overwrite")
        assert self.rows(out) == [[{"t": "5000 ns", "n": (0.5).hex(), "_source": "t.arrow"}]]

    def test_another_programs_table_takes_an_append_of_its_own_columns(self, folder, out, tmp_path):
        subprocess.run([sys.executable, "-c", f"path = {str(out)!r}\n{self.creation}"], check=True)
        with pytest.raises(UsageError, match=r"other columns .*source=false"):
            self.export(folder, out, mode="append")
        for state in ("committed", "unchanged"):
            options = {"sink_options": {"source": False}, "state": str(tmp_path / state)}
            assert export(folder, out, self.sink, mode="append", **options).state == state
        assert self.numbers(out) == [[-1, 0, 1, 2, 3]]

    def test_our_reader_reads_back_every_kind_of_column(self, out, tmp_path):
        columns = {
            name: column for name, column in sample_columns().items() if name not in self.refuses.split()
        }
        with pa.ipc.new_file(path := tmp_path / "all.arrow", pa.table(columns).schema) as writer:
            writer.write_table(pa.table(columns))
        self.export(path, out)
        back = convert(out, tmp_path / "back").to_arrow()
        found = {name: comparable(back[name].combine_chunks()) for name in columns}
        assert found == {name: comparable(column) for name, column in columns.items()}

    def test_our_reader_reads_it_back_from_each_store(self, place, tmp_path):
        pixels = np.arange(256, dtype="u1").reshape(4, 8, 8)
        self.export(write_h5(tmp_path / "a.h5", {"n": range(4), "x": pixels}), place, where="n < 0")
        assert len(convert(place, tmp_path / "empty")) == 0
        self.export(tmp_path / "a.h5", place, mode="overwrite")
        self.export(write_h5(tmp_path / "b.h5", {"n": range(4, 8), "x": pixels}), place, mode="append")
        back = convert(place, tmp_path / "back").to_arrow().sort_by("n")
        assert np.array_equal(np.reshape(back["x"].to_pylist(), (2, 4, 8, 8)), [pixels, pixels])
        assert back["__source"].to_pylist() == ["a.h5"] * 4 + ["b.h5"] * 4


class TestLance(TableContract):
    sink = "lance"
    creation = "import lance, pyarrow; lance.write_dataset(pyarrow.table({'n': [-1]}), path)"
    rollback = "import lance; lance.dataset(path, 1).restore()"

    @staticmethod
    def read(output):
        import lance

        (table := lance.dataset(output)).validate()
        return table.to_table()


class TestDelta(TableContract):
    sink = "delta"
    creation = "import deltalake, pyarrow; deltalake.write_deltalake(path, pyarrow.table({'n': [-1]}))"
    rollback = "import deltalake; deltalake.DeltaTable(path).restore(0)"
    refuses = "nanoseconds duration"
    keeps_order = False

    @staticmethod
    def read(output):
        from deltalake import DeltaTable

        return DeltaTable(output).to_pyarrow_table()


class TestIceberg(TableContract):
    sink = "iceberg"
    creation = """
from pathlib import Path
import pyarrow
from pyiceberg.catalog.memory import InMemoryCatalog

(catalog := InMemoryCatalog("lab")).create_namespace("lab")
rows = pyarrow.table({"n": [-1]})
catalog.create_table("lab.t", rows.schema, path).append(rows)
for number, file in enumerate(sorted(Path(path).glob("metadata/*.json")), 1):
    file.rename(file.with_name(f"v{number}.metadata.json"))
"""
    # The snapshot that was undone expires too, so the table's log no longer shows the rollback.
    rollback = """
from pathlib import Path
from pyiceberg.table import StaticTable
from pyiceberg.table.update import RemoveSnapshotsUpdate, SetSnapshotRefUpdate, update_table_metadata

metadata = StaticTable.from_metadata(path).metadata
first, second = (snapshot.snapshot_id for snapshot in metadata.snapshots)
back = SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=first)
metadata = update_table_metadata(metadata, (back, RemoveSnapshotsUpdate(snapshot_ids=[second])))
Path(path, "metadata/v3.metadata.json").write_text(metadata.model_dump_json())
Path(path, "metadata/version-hint.text").write_text("3")
"""
    refuses = "nanoseconds duration"
    keeps_order = False

    @staticmethod
    def read(output):
        from pyiceberg.table import StaticTable

        return StaticTable.from_metadata(output).scan().to_arrow()

    def test_a_catalog_gets_the_table(self, folder, tmp_path, monkeypatch):
        from pyiceberg.catalog import load_catalog

        settings = {"uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": f"file://{tmp_path}/warehouse"}
        for name, value in settings.items():
            monkeypatch.setenv(f"PYICEBERG_CATALOG__LAB__{name.upper()}", value)
        with load_catalog("lab", **settings) as catalog:
            catalog.create_namespace("runs")
            self.export(folder / "a.h5", "iceberg://lab/runs.first")
            for machine, state in enumerate(("committed", "unchanged")):
                monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / f"machine{machine}"))
                assert self.export(folder, "iceberg://lab/runs.first", mode="append").state == state
            assert sorted(catalog.load_table("runs.first").scan().to_arrow()["n"].to_pylist()) == [0, 1, 2, 3]
