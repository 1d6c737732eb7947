"""Importing this arms `support.traps`. Run as a module, it is the command line with the traps armed."""

import os
from pathlib import Path

from shardmill.cli import main
from shardmill.storage.stores.posix import PosixStore
from shardmill.tasks.formats.hdf5.reader import Hdf5Reader
from shardmill.worker import retry
from shardmill.worker.local import run_locally  # noqa: F401  (for a helper process to start)
from support.traps import spring


def _arm_reader(stage):
    plain = getattr(Hdf5Reader, stage)

    def trapped(self, file, *arguments):
        spring(file.root, file.name, stage)
        return plain(self, file, *arguments)

    setattr(Hdf5Reader, stage, trapped)


def _publish(store, folder, names, plain=PosixStore.publish):
    """Springs with the parts in place and no manifest yet, if the inputs are `in`, beside the output."""
    plain(store, folder, names)
    if folder == "data":
        spring(Path(store.location).with_name("in"), "commit", "publish")


_arm_reader("probe")
_arm_reader("read")
PosixStore.publish = _publish
retry.BACKOFF_SECONDS = float(os.environ.get("TRAPPED_BACKOFF", retry.BACKOFF_SECONDS))

if __name__ == "__main__":
    main()
