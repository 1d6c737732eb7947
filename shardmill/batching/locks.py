"""A lock on a file, between the threads and processes of one machine."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from typing import BinaryIO


@contextlib.contextmanager
def locked(path: str) -> Iterator[BinaryIO]:
    """Open or create a file, and hold it alone. The lock ends with the process, however that ends."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file
            file.flush()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not do, if a fork has inherited the file.
