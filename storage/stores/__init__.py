"""Stores, chosen by location."""

import os

from shardmill.storage.stores.base import Blob, Entry, Sink, Store
from shardmill.storage.stores.posix import PosixStore

__all__ = ["Blob", "Entry", "Sink", "Store", "absolute", "is_url", "open_store"]


def is_url(location: str) -> bool:
    return "://" in location


def absolute(location: str | os.PathLike[str]) -> str:
    """The location as any process will understand it, whatever its working folder."""
    location = os.fspath(location)
    return location.rstrip("/") if is_url(location) else os.path.abspath(os.path.expanduser(location))


def open_store(location: str) -> Store:
    return PosixStore(location)
