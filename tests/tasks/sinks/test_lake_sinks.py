"""Exports to Lance, Delta and Iceberg, as their own libraries see them."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from shardmill.plugin import SinkContract
from shardmill.plugin.contracts.read_back import comparable
from shardmill.plugin.contracts.sinks import sample_columns
from shardmill.storage.errors import UsageError
from shardmill.tasks.sinks.registry import sink_named
from support import convert, write_h5

# Each test loads a table's library in two fresh interpreters.
pytestmark = pytest.mark.services


class TableContract(SinkContract):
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
        with pytest.raises(UsageError, match="other columns"):
            self.export(path, out, mode="append", state=str(tmp_path / "elsewhere"))
        self.export(path, out, mode="overwrite")
        assert self.rows(out) == [[{"t": "5000 ns", "n": (0.5).hex(), "_source": "t.arrow"}]]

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

    @staticmethod
    def read(output):
        import lance

        (table := lance.dataset(output)).validate()
        return table.to_table()


class TestDelta(TableContract):
    sink = "delta"
    refuses = "nanoseconds duration"
    keeps_order = False

    @staticmethod
    def read(output):
        from deltalake import DeltaTable

        return DeltaTable(output).to_pyarrow_table()

    def test_an_append_after_a_rollback_is_refused(self, folder, out):
        self.export(folder / "a.h5", out)
        self.export(folder / "b.h5", out, mode="append")
        restore = "import sys, deltalake; deltalake.DeltaTable(sys.argv[1]).restore(0)"
        subprocess.run([sys.executable, "-c", restore, out], check=True)
        before = self.rows(out)
        with pytest.raises(UsageError, match="rolled back"):
            self.export(folder, out, mode="append")
        assert self.rows(out) == before


class TestIceberg(TableContract):
    sink = "iceberg"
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
