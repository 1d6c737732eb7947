"""A store under a prefix of an S3, Google Cloud or Azure bucket."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardmill.storage.errors import ShardmillError, StorageError, TransientError, UsageError
from shardmill.storage.stores.base import Blob, Entry, R, Store, T, Writable
from shardmill.storage.stores.clients import (
    DroppedError,
    RangeIgnoredError,
    UnexplainedError,
    begin_upload,
    connect,
    explained,
)
from shardmill.storage.stores.derived import TemporaryBlob
from shardmill.storage.stores.ranges import BLOCK_BYTES, RemoteBlob, concurrently

_UPLOAD_BYTES = 8 << 20  # An object may have 10,000 of these.
_UPLOADS_AT_ONCE = 4
_LARGEST_COPY = 5 << 30  # S3 copies no more than this in one request.
_RESENDS = 4


class _Head(NamedTuple):
    """An object's metadata and its first bytes."""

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
    """A prefix in a bucket. It holds no connection itself, so it can be used on both sides of a fork."""

    def __init__(self, location: str, credentials: Mapping[str, str] = {}) -> None:
        self.location, self._credentials = location, tuple(credentials.items())
        scheme, _, bucket, *folders = location.split("/")
        self._bucket, self._prefix = f"{scheme}//{bucket}", "".join(f"{name}/" for name in folders)

    @contextlib.contextmanager
    def _request(self, key: str, *, is_creating: bool = False) -> Iterator[tuple[Any, str]]:
        """Give the client and the key's path in the bucket, and explain any error in the block."""
        client, path = connect(self._bucket, self._credentials), (self._prefix + key).rstrip("/")
        with explained(f"{self._bucket}/{path}", is_creating=is_creating):
            yield client, path

    def _send(self, key: str, request: Callable[[Any, str], object], *, is_creating: bool = False) -> None:
        """Make a request that is safe to repeat, and repeat it if its connection is dropped.

        MinIO drops a connection once it has refused a conditional write, which the next request finds out.
        """
        for _ in range(_RESENDS):
            with contextlib.suppress(DroppedError), self._request(key, is_creating=is_creating) as target:
                request(*target)
                return
        with self._request(key, is_creating=is_creating) as target:
            request(*target)

    @contextlib.contextmanager
    def _reading(self, key: str) -> Iterator[tuple[Any, str]]:
        """Make a request in which a denial counts as absence, if a listing shows that there is no such file.

        S3 denies access to a missing key, if the right to list is limited to a prefix.
        """
        try:
            with self._request(key) as request:
                yield request
        except PermissionError as error:
            if self._is_folder(key) or self._is_unlisted(key):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), error.filename) from None
            raise

    def _is_folder(self, key: str) -> bool:
        """Whether a listing shows keys below this one."""
        with contextlib.suppress(PermissionError), self._request(key) as (client, path):
            return any(client.list(path, chunk_size=1))
        return False

    def _is_unlisted(self, key: str) -> bool:
        """Whether the key's folder may be listed, and lacks it."""
        with contextlib.suppress(PermissionError), self._request(key) as (client, path):
            chunks = client.list(path.rpartition("/")[0] or None, offset=path[:-1].rstrip("./") or None)
            paths = (found["path"] for chunk in chunks for found in chunk)
            return next((listed for listed in paths if listed >= path), None) != path
        return False

    def _entry(self, found: Mapping[str, Any]) -> Entry:
        # Azure quotes an ETag in a header, but not in a listing.
        return Entry(found["path"].removeprefix(self._prefix), found["size"], found["e_tag"].strip('"'))

    def open(self, key: str) -> Blob:
        try:
            found, head = _ahead.get(f"{self.location}/{key}") or self._head(key)
        except EOFError:  # An empty object has no range.
            found, head = {"size": 0, "e_tag": None}, memoryview(b"")
        except RangeIgnoredError:
            return TemporaryBlob.of_blocks(self._stream(key))
        return RemoteBlob(found["size"], head, functools.partial(self._fetch, key, found["e_tag"]))

    def _stream(self, key: str) -> Iterator[memoryview]:
        with self._reading(key) as (client, path):
            yield from (memoryview(block) for block in client.get(path).stream())

    def _head(self, key: str, size: int = 0) -> _Head:
        with self._reading(key) as (client, path):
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
        with self._reading(key) as (client, path):
            return bytes(client.get(path).bytes())

    def stat(self, key: str) -> Entry | None:
        if head := _ahead.get(f"{self.location}/{key}"):  # Every read of it is of this very version.
            return self._entry(head.found)
        try:
            entry = self._entry(self._metadata(key))
        except FileNotFoundError:
            return None
        return entry if entry.size or not self._is_folder(key) else None  # See `_list` for folder markers.

    def _metadata(self, key: str) -> Mapping[str, Any]:
        with contextlib.suppress(UnexplainedError), self._request(key) as (client, path):
            return client.head(path)
        with self._reading(key) as (client, path):  # A refused GET says why. Its body is not fetched.
            return client.get(path).meta

    def walk(self, folder: str = "", enter: Callable[[str], bool] | None = None) -> Iterator[Entry]:
        folders = [folder]
        while folders:
            listings, folders = concurrently(self._list, folders), []
            for entries, below in listings:
                yield from entries
                folders += [name for name in below if not enter or enter(name)]
            if "" in folders:
                raise StorageError(
                    f"{self.location} holds keys that begin with '/', which cannot be read: "
                    "rename them, or give a folder or a glob that leaves them out"
                )

    def names(self, folder: str) -> list[str]:
        found = (entry.key.rpartition("/")[2] for entry in self._list(folder)[0])
        return sorted(name for name in found if not name.startswith("."))

    def for_each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return concurrently(function, items)

    def _list(self, folder: str) -> tuple[list[Entry], list[str]]:
        with self._request(folder) as (client, path):
            listing = client.list_with_delimiter(path or None)
        # Consoles and mounts mark a folder by an empty object of its name, with or without a suffix.
        folders = {path, *listing["common_prefixes"]}
        entries = [
            self._entry(found)
            for found in listing["objects"]
            if found["path"] != path
            and (found["size"] or found["path"].removesuffix("_$folder$") not in folders)
        ]
        return entries, [below.removeprefix(self._prefix) for below in listing["common_prefixes"]]

    @contextlib.contextmanager
    def create(self, key: str) -> Iterator[Writable]:
        with self._request(key) as (client, path):
            writer = begin_upload(client, path, buffer_size=_UPLOAD_BYTES, max_concurrency=_UPLOADS_AT_ONCE)
        try:
            yield _Upload(writer, f"{self.location}/{key}")
        except BaseException as error:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                writer.__exit__(type(error), error, error.__traceback__)
            raise
        with self._request(key):
            writer.close()

    def write_new(self, key: str, data: bytes) -> bool:
        if self._put_if_absent(key, data):
            return True
        try:
            # If the answer to a write is lost, the client's second try is refused by its own first.
            return self.read(key) == data
        except FileNotFoundError:
            raise TransientError(f"another write to {self.location}/{key} is under way: try again") from None

    def _put_if_absent(self, key: str, data: bytes) -> bool:
        try:
            self._send(
                key,
                lambda client, path: client.put(path, data, mode="create", use_multipart=False),
                is_creating=True,
            )
        except FileExistsError:
            return False
        except NotImplementedError:
            raise self._lacks_conditional_writes() from None
        return True

    def check_write_new(self) -> None:
        key = f".{os.urandom(6).hex()}.draft"
        self.write(key, b"first")
        try:
            if self._put_if_absent(key, b"second"):
                raise self._lacks_conditional_writes()
        finally:
            self.delete([key])

    def _lacks_conditional_writes(self) -> UsageError:
        return UsageError(
            f"the server of {self._bucket} ignores If-None-Match, so one commit could replace another: "
            "write to a disk and upload the dataset, or use a server with conditional writes"
        )

    def publish(self, folder: str, names: Mapping[str, str]) -> None:
        sizes = {entry.key: entry.size for entry in self._list(folder)[0]} if names else {}
        moves = [(key, f"{folder}/{name}") for key, name in names.items()]
        concurrently(lambda move: self._copy(*move, sizes.get(move[1])), moves)

    def move(self, key: str, target: str) -> None:
        self._copy(key, target, None)

    def _copy(self, key: str, target: str, size_there: int | None) -> None:
        """Make `target` a whole copy of `key`, unless its size shows that it is one."""
        try:
            size = self._metadata(key)["size"]
            if size_there != size and size <= _LARGEST_COPY:
                with self._request(key) as (client, path):
                    client.copy(path, self._prefix + target)
                # Azure may answer while the copy is pending and the target empty. Until that copy has ended
                # it refuses the upload below as busy, and the commit is tried again.
                size_there = self._metadata(target)["size"]
            if size_there != size:
                super().move(key, target)
        except FileNotFoundError:
            if not self.stat(target):  # Otherwise another call has published it and cleared up.
                raise

    def delete(self, keys: Iterable[str]) -> None:
        if paths := [self._prefix + key for key in keys]:
            try:
                self._send("", lambda client, _: client.delete(paths))
            except FileNotFoundError:  # Google and Azure stop at a missing key, which S3 passes over.
                concurrently(self._delete_one, [path.removeprefix(self._prefix) for path in paths])
            except PermissionError as error:
                raise PermissionError(
                    error.errno, "access is denied to delete there", self.location
                ) from None

    def _delete_one(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._request(key) as (client, path):
            client.delete(path)

    def delete_folder(self, folder: str) -> None:
        with self._request(folder) as (client, path):
            keys = [self._entry(found).key for found in client.list(path).collect()]
        self.delete(keys)
