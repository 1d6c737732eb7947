"""Read and write the small records that describe jobs and datasets."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
import xxhash

from shardmill.storage.errors import StorageError
from shardmill.storage.stores import Store

FORMAT_VERSION = 2
BOOKKEEPING = "__shardmill__"  # With two underscores, so that other tools' readers pass it over.
MANIFESTS = f"{BOOKKEEPING}/manifests"
EXPORTS = f"{BOOKKEEPING}/exports"
EXPORTED_CONSTANTS = "__constants__"  # Beside the rows of an export.

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format_version: int = FORMAT_VERSION


def staging_folder(generation: int) -> str:
    return f"{BOOKKEEPING}/staging/{generation:08}"


def digest(*values: Any) -> str:
    """Make an id that is the same for equal values in any process."""
    return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(values, order="deterministic"))[:20]


def encode(key: str, record: Any) -> bytes:
    """Encode a record as JSON if the key ends in `.json`, and otherwise as MessagePack, which is smaller."""
    return msgspec.json.encode(record) if key.endswith(".json") else msgspec.msgpack.encode(record)


def save(store: Store, key: str, record: Any) -> bool:
    """Store a record unless the key is taken, and say whether this call did."""
    return store.write_new(key, encode(key, record))


def load(store: Store, key: str, kind: type[T]) -> T:
    """Read a record. One of an earlier format goes through its type's `from_format_N`, if there is one."""
    decode = msgspec.json.decode if key.endswith(".json") else msgspec.msgpack.decode
    parse: Callable[..., Any] = functools.partial(decode, store.read(key))
    try:
        found = parse(type=_Versioned).format_version if hasattr(kind, "format_version") else FORMAT_VERSION
        if found > FORMAT_VERSION:
            raise StorageError(
                f"{store.location}/{key} has format version {found}, and this shardmill reads up to "
                f"{FORMAT_VERSION}: upgrade shardmill"
            )
        upgrade = getattr(kind, f"from_format_{found}", None)
        return upgrade(parse()) if upgrade else parse(type=kind)
    except msgspec.DecodeError as error:
        raise StorageError(f"{store.location}/{key} is damaged ({error}): restore it from a copy") from None


def load_all(store: Store, keys: Sequence[str], kind: type[T]) -> list[T]:
    return store.for_each(lambda key: load(store, key, kind), keys)


def find(store: Store, key: str, kind: type[T]) -> T | None:
    """Read a record, or return None if there is none."""
    try:
        return load(store, key, kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
