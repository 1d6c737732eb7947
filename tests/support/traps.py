"""Make the HDF5 reader misbehave on chosen files, in any process that imports `support.trapped`."""

import ctypes
import errno
import os
import resource
import signal
import time
from collections import Counter
from pathlib import Path

import pyarrow.dataset

import shardmill as sm
from support import write_numbered

ONE_FILE = 32 << 10  # As a shard size, it gives each small file a shard of its own.


class Inputs:
    """Files of numbered rows, with a record of who has read them."""

    def __init__(self, folder, files=6, rows=5):
        self.folder, self._files, self._rows = write_numbered(folder, [rows] * files), files, rows
        self._traps = Path(f"{folder}.traps")
        self._traps.mkdir()
        (self._traps / "reads").touch()

    def __fspath__(self):
        return str(self.folder)

    __str__ = __fspath__

    def trap(self, file, action, stage="read"):
        """`action` is a function of this module. `stage` is read or probe, or publish for any file."""
        draft = self._traps / "draft"
        draft.write_text(action.__name__)
        draft.rename(self._traps / f"{file}.{stage}")

    def release(self, file, stage="read"):
        (self._traps / f"{file}.{stage}").unlink()

    def readers(self, file):
        """The process of each attempt at a file."""
        return [pid for name, pid in self._reads() if name == file]

    def read_counts(self):
        return Counter(name for name, _ in self._reads())

    def _reads(self):
        lines = (self._traps / "reads").read_text().splitlines()
        return [(name, int(pid)) for name, pid in map(str.split, lines)]

    def assert_converted(self, output, without=()):
        files = [index for index in range(self._files) if f"f{index}.h5" not in without]
        numbers = [index * self._rows + row for index in files for row in range(self._rows)]
        dataset = sm.open(output)
        assert dataset["n"].tolist() == numbers
        assert dataset["x"].tolist() == [[number] * 8 for number in numbers]
        assert list(dataset.sources) == [f"f{index}.h5" for index in files]
        # Other tools read the folder, and not the manifest.
        assert (
            pyarrow.dataset.dataset(Path(output, "data"), format="arrow").to_table()["n"].to_pylist()
            == numbers
        )


def spring(folder, file, stage):
    traps = Path(f"{folder}.traps")
    if stage != "probe" and traps.exists():
        with open(traps / "reads", "a") as reads:
            reads.write(f"{file} {os.getpid()}\n")
    trap = traps / f"{file}.{stage}"
    try:
        action = trap.read_text()
    except FileNotFoundError:
        return
    globals()[action](trap)


def hold(trap):
    while trap.exists():
        time.sleep(0.02)


def dawdle(_):
    time.sleep(0.25)


def hang(_):
    ctypes.PyDLL(None).sleep(3600)  # In C, and holding the GIL.


def crash(_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def run_out_of_memory(_):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_slot(_):
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(60)


def lose_the_mount(_):
    raise OSError(errno.ESTALE, "Stale file handle")


def hit_a_bad_sector(_):
    raise OSError(errno.EIO, "Input/output error")


def ask_for_too_much(_):
    raise MemoryError


def fail_once(trap):
    trap.unlink()
    lose_the_mount(trap)
