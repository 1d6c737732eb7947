"""Notice the lock that HDF5 holds on a file while a program has it open for writing."""

from shardmill.storage.errors import InputError
from shardmill.storage.stores import Blob


def refuse_if_being_written(blob: Blob) -> None:
    """Raise `InputError` for a locked file, whose unwritten values would read as zeros."""
    if blob.is_locked():
        raise InputError("a program has the file open for writing; run again once it is closed")
