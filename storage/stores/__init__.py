"""Stores, chosen by location."""

import os

from shardmill.storage.errors import UsageError
from shardmill.storage.stores.base import Blob, Entry, Store, Writable
from shardmill.storage.stores.posix import PosixStore

__all__ = ["Blob", "Entry", "Store", "Writable", "absolute", "is_url", "open_store"]

_SCHEMES = ("s3", "gs", "az")


def is_url(location: str) -> bool:
    return "://" in location


def absolute(location: str | os.PathLike[str]) -> str:
    """Return a path or URL in the form that any process understands, whatever its working folder."""
    location = os.fspath(location)
    if not is_url(location):
        # `link/..` is the folder above the link's target, as it is for any other program.
        above, up, rest = f"{os.path.expanduser(location) or '.'}/".rpartition("/../")
        return os.path.abspath(f"{os.path.realpath(above + up).rstrip('/')}/{rest}" if up else rest)
    # The messages leave out the rest of the URL, which may hold a password or a signature.
    scheme, _, rest = location.partition("://")
    if scheme.lower() not in _SCHEMES:
        raise UsageError(f"{scheme}:// is not a kind of store: use a path, or an s3://, gs:// or az:// URL")
    bucket = rest.partition("/")[0]
    if not bucket or ":" in bucket or "@" in bucket:
        raise UsageError(
            f"a URL must read {scheme}://BUCKET/PATH: give any endpoint, key or password in the environment"
        )
    return f"{scheme.lower()}://{'/'.join(filter(None, rest.split('/')))}"


def open_store(location: str) -> Store:
    """Return the store at a path, or at an `s3://`, `gs://` or `az://` URL. It need not exist yet."""
    if not is_url(location):
        return PosixStore(location)
    from shardmill.storage.stores.objects import ObjectStore

    return ObjectStore(absolute(location))
