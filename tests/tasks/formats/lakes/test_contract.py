"""The contract of all listing readers, and a job that loses a worker while its table changes."""

import subprocess
import sys
from pathlib import Path

import pytest

import shardmill as sm
from support.lakes import Delta, Iceberg, Lance, numbered
from support.listing_contract import ListingContract

SABOTAGED_JOB = """
import os, pathlib, signal, subprocess, sys
import shardmill as sm
from support import lakes

kind, folder, out = sys.argv[1:]
getattr(lakes, kind)(pathlib.Path(folder)).read()  # The caller's own use of the client starts its threads.
change = f"from support.lakes import *; t = {kind}(Path({folder!r})); t.delete(5999)"

def copy(batch):
    if 2500 in batch["n"] and not os.path.exists(f"{out}.killed"):
        open(f"{out}.killed", "w").close()
        subprocess.run([sys.executable, "-c", change + "; t.append(numbered([-1])); t.compact()"], check=True)
        os.kill(os.getpid(), signal.SIGKILL)
    return {"copy": batch["n"]}

sm.read(folder).map_batches(sm.batch_function(copy)).convert(out, shard_size=20_000, workers=2)
"""


class Table:
    def __init__(self, lake):
        self.address, self.options = lake.append(numbered([])).folder, {}
        self.add, self.remove = lambda numbers: lake.append(numbered(numbers)), lake.delete


class LakeContract(ListingContract):
    @pytest.fixture
    def table(self, tmp_path):
        return Table(self.kind(tmp_path / "t"))


class TestDelta(LakeContract):
    reader, kind = "delta", Delta


class TestIceberg(LakeContract):
    reader, kind = "iceberg", Iceberg


class TestLance(LakeContract):
    reader, kind = "lance", Lance


@pytest.mark.parametrize("kind", [Delta, Lance])
def test_a_killed_worker_and_a_writer_leave_the_pinned_rows(kind, tmp_path, out, monkeypatch):
    table = kind(tmp_path / "t")
    for start in range(0, 6000, 1000):
        table.append(numbered(range(start, start + 1000)))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    subprocess.run([sys.executable, "-c", SABOTAGED_JOB, kind.__name__, table.folder, out], check=True)
    assert -1 in table.read()["n"].to_pylist()
    assert sm.open(out)["copy"].tolist() == list(range(6000))
