"""A store under a prefix of an S3, Google Cloud or Azure bucket."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardmill.storage.errors import ShardmillError, TransientError
from shardmill.storage.stores.base import Blob, Entry, R, Store, T, Writable
from shardmill.storage.stores.clients import connect, explained
from shardmill.storage.stores.ranges import BLOCK_BYTES, RemoteBlob, concurrently

_UPLOAD_BYTES = 8 << 20  # An object may have 10,000 of these.
_UPLOADS_AT_ONCE = 4
_LARGEST_COPY = 5 << 30  # S3 copies no more than this in one request.


class _Head(NamedTuple):
    found: Mapping[str, Any]
    data: memoryview


_ahead: dict[str, _Head] = {}  # By URL, as readers open stores of their own.


class _Upload:
    def __init__(self, writer: Any, url: str) -> None:
        self._writer, self._url = writer, url

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data).cast("B") if len(data) else b""
        with explained(self._url):
            for at in range(0, len(view), _UPLOAD_BYTES):
                # The writer may keep what it is given, while the caller reuses its buffer.
                self._writer.write(bytes(view[at : at + _UPLOAD_BYTES]))


class ObjectStore(Store):
    """It holds no connection itself, so it can be used on both sides of a fork."""

    def __init__(self, location: str) -> None:
        self.location = location
        scheme, _, bucket, *folders = location.split("/")
        self._bucket, self._prefix = f"{scheme}//{bucket}", "".join(f"{name}/" for name in folders)

    @contextlib.contextmanager
    def _request(self, key: str) -> Iterator[tuple[Any, str]]:
        """The client, and the key's path in the bucket."""
        client, path = connect(self._bucket), (self._prefix + key).rstrip("/")
        with explained(f"{self._bucket}/{path}"):
            yield client, path

    def _entry(self, found: Mapping[str, Any]) -> Entry:
        # Azure quotes an ETag in a header, but not in a listing.
        return Entry(found["path"].removeprefix(self._prefix), found["size"], found["e_tag"].strip('"'))

    def open(self, key: str) -> Blob:
        try:
            found, head = _ahead.get(f"{self.location}/{key}") or self._head(key)
        except EOFError:  # An empty object has no range.
            found, head = {"size": 0, "e_tag": None}, memoryview(b"")
        return RemoteBlob(found["size"], head, functools.partial(self._fetch, key, found["e_tag"]))

    def _head(self, key: str, size: int = 0) -> _Head:
        with self._request(key) as (client, path):
            response = client.get(path, options={"range": (0, max(size, BLOCK_BYTES))})
            return _Head(response.meta, memoryview(response.bytes()))

    @contextlib.contextmanager
    def opened_ahead(self, heads: Mapping[str, int]) -> Iterator[None]:
        def fetch(key: str) -> None:
            with contextlib.suppress(OSError, EOFError, ShardmillError):  # The read itself will report it.
                _ahead[f"{self.location}/{key}"] = self._head(key, heads[key])

        try:
            concurrently(fetch, list(heads))
            yield
        finally:
            for key in heads:
                _ahead.pop(f"{self.location}/{key}", None)

    def _fetch(self, key: str, version: str, start: int, stop: int) -> memoryview:
        with self._request(key) as (client, path):
            return memoryview(client.get(path, options={"range": (start, stop), "if_match": version}).bytes())

    def read(self, key: str) -> bytes:
        with self._request(key) as (client, path):
            return bytes(client.get(path).bytes())

    def stat(self, key: str) -> Entry | None:
        if head := _ahead.get(f"{self.location}/{key}"):  # Every read of it is of this very version.
            return self._entry(head.found)
        with contextlib.suppress(FileNotFoundError), self._request(key) as (client, path):
            return self._entry(client.head(path))
        return None

    def walk(self, folder: str = "", enter: Callable[[str], bool] | None = None) -> Iterator[Entry]:
        folders = [folder]
        while folders:
            listings, folders = concurrently(self._list, folders), []
            for entries, below in listings:
                yield from entries
                folders += filter(enter, below)

    def names(self, folder: str) -> list[str]:
        found = (entry.key.rpartition("/")[2] for entry in self._list(folder)[0])
        return sorted(name for name in found if not name.startswith("."))

    def for_each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return concurrently(function, items)

    def _list(self, folder: str) -> tuple[list[Entry], list[str]]:
        with self._request(folder) as (client, path):
            listing = client.list_with_delimiter(path or None)
        # A console's "create folder" makes an empty object that is named as the folder is.
        entries = [self._entry(found) for found in listing["objects"] if found["path"] != path]
        return entries, [below.removeprefix(self._prefix) for below in listing["common_prefixes"]]

    @contextlib.contextmanager
    def create(self, key: str) -> Iterator[Writable]:
        with self._request(key) as (client, path):
            writer = sys.modules["obstore"].open_writer(
                client, path, buffer_size=_UPLOAD_BYTES, max_concurrency=_UPLOADS_AT_ONCE
            )
        try:
            yield _Upload(writer, f"{self.location}/{key}")
        except BaseException as error:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                writer.__exit__(type(error), error, error.__traceback__)
            raise
        with self._request(key):
            writer.close()

    def write_new(self, key: str, data: bytes) -> bool:
        with contextlib.suppress(FileExistsError), self._request(key) as (client, path):
            client.put(path, data, mode="create", use_multipart=False)
            return True
        try:
            # If the answer to a write is lost, the client's second try is refused by its own first.
            return self.read(key) == data
        except FileNotFoundError:
            raise TransientError(f"another write to {self.location}/{key} is under way: try again") from None

    def publish(self, folder: str, names: Mapping[str, str]) -> None:
        published = set(self.names(folder)) if names else set()
        moves = [(key, f"{folder}/{name}") for key, name in names.items() if name not in published]
        concurrently(lambda move: self._copy(*move), moves)

    def _copy(self, key: str, target: str) -> None:
        try:
            if (entry := self.stat(key)) and entry.size > _LARGEST_COPY:
                with self.open(key) as blob, self.create(target) as sink:
                    for block in blob.blocks():
                        sink.write(block)
            else:
                with self._request(key) as (client, path):
                    client.copy(path, self._prefix + target)
        except FileNotFoundError:
            if not self.stat(target):  # Otherwise a racing call has published it and cleared up.
                raise

    def delete(self, keys: Iterable[str]) -> None:
        if paths := [self._prefix + key for key in keys]:
            try:
                with self._request("") as (client, _):
                    client.delete(paths)
            except FileNotFoundError:  # Google and Azure stop at a missing key, which S3 passes over.
                concurrently(self._delete_one, [path.removeprefix(self._prefix) for path in paths])

    def _delete_one(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._request(key) as (client, path):
            client.delete(path)

    def delete_folder(self, folder: str) -> None:
        with self._request(folder) as (client, path):
            keys = [self._entry(found).key for found in client.list(path).collect()]
        self.delete(keys)
