"""Notice the lock that HDF5 holds on a file while a program has it open for writing."""

import contextlib
import fcntl

from shardmill.storage.errors import InputError
from shardmill.storage.stores import Blob


def refuse_if_being_written(blob: Blob) -> None:
    """Raise `InputError` for a locked file, whose unwritten values would read as zeros."""
    if blob.path is None:
        return
    # Any other error means that the mount has no locks.
    with contextlib.suppress(OSError), open(blob.path, "rb", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError("a program has the file open for writing; run again once it is closed") from None
