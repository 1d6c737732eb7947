"""A folder of byte strings that is bounded in size, checked on every read, and shared between processes.

Each entry is a file: a checksum of its key and its bytes, and then the bytes. One that is damaged or half
written is simply made again, so a process may be killed at any point.
"""

import contextlib
import os
import re
from collections.abc import Callable
from typing import Any, BinaryIO

import pyarrow as pa
import xxhash

from shardmill.batching.locks import locked
from shardmill.storage import records

_CHECKSUM_BYTES = 16
_KEPT = 0.9  # Of the limit, after entries are dropped. Listing them all is too slow to do for each new one.
_ENTRY = re.compile(r"[0-9a-f]+\.entry")


class Cache:
    """Keeps up to `most_bytes` in a folder, and drops what was used longest ago."""

    def __init__(self, folder: str, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes

    def get(self, key: tuple[Any, ...], make: Callable[[], Any]) -> pa.Buffer:
        """Return the bytes kept under a key, or else call `make`. Others who want them wait for that call."""
        os.makedirs(self._folder, 0o700, exist_ok=True)
        name = records.digest(*key)
        with locked(path := f"{self._folder}/{name}.entry") as file:
            if (data := _read(file, name)) is not None:
                os.utime(file.fileno())
                return data
            is_kept = False
            try:
                data = pa.py_buffer(make())
                is_kept = self._write(file, name, data)
            finally:
                if not is_kept:
                    _remove(path)
            return data

    def _write(self, file: BinaryIO, name: str, data: pa.Buffer) -> bool:
        """Say whether there was room, within the limit and on the disk."""
        if (size := _CHECKSUM_BYTES + data.size) > self._most_bytes:
            return False
        try:
            with locked(f"{self._folder}/total") as counter:
                total = int.from_bytes(counter.read(8), "little")
                if not total or total + size > self._most_bytes:
                    total = self._drop_oldest(int(self._most_bytes * _KEPT) - size)
                os.pwrite(counter.fileno(), (total + size).to_bytes(8, "little"), 0)
                file.truncate(size)  # From now on, a listing counts it in full.
            return os.pwritev(file.fileno(), [_checksum(name, data), data], 0) == size
        except OSError:
            return False

    def _drop_oldest(self, most_bytes: int) -> int:
        """Delete the entries that were used longest ago, and return the bytes of those that are left."""
        entries = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                if _ENTRY.fullmatch(entry.name) and (found := entry.stat()).st_size:
                    entries.append((found.st_mtime_ns, found.st_size, entry.path))
        total = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if total <= most_bytes:
                break
            _remove(path)
            total -= size
        return total


def _checksum(name: str, data: pa.Buffer) -> bytes:
    digest = xxhash.xxh3_128(name.encode())
    digest.update(memoryview(data))
    return digest.digest()


def _read(file: BinaryIO, name: str) -> pa.Buffer | None:
    if (size := os.fstat(file.fileno()).st_size) < _CHECKSUM_BYTES:
        return None
    checksum, data = bytearray(_CHECKSUM_BYTES), pa.allocate_buffer(size - _CHECKSUM_BYTES)
    os.preadv(file.fileno(), [checksum, data], 0)
    return data if checksum == _checksum(name, data) else None


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
