"""Zarr stores, versions 2 and 3, as trees. A store's folder is one input."""

import json
import math
import posixpath
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.conform import type_of
from shardmill.storage.columns.encode import from_numpy, shape_rows
from shardmill.storage.columns.types import BYTES
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile, natural_order
from shardmill.storage.stores import Store, is_url
from shardmill.storage.values import from_values
from shardmill.tasks.formats.arrays.slabs import SLAB_BYTES, ArrayReader, describe_array, in_steps, unreadable
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.readers.remarks import Remarks
from shardmill.tasks.readers.tree import Array, Group, Tree

with needs("reading Zarr", "zarr"):
    import zarr
    from zarr.abc import store as zarr_store

    from shardmill.tasks.formats.arrays.zarr_chunks import ZarrChunks, check_blosc_size

_LARGEST_CHUNK = 2 << 30


class _StoreAdapter(zarr_store.Store):
    """Lets Zarr read through our stores, and so from any URL that shardmill can open."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, store: Store, *, holds_blosc: bool) -> None:
        super().__init__(read_only=True)
        self._store, self._holds_blosc = store, holds_blosc

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            return prototype.buffer.from_bytes(self._read(key, byte_range))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _read(self, key: str, wanted: Any) -> bytes:
        if wanted is None:
            data = self._store.read(key)
            if self._holds_blosc:
                check_blosc_size(key, data)
            return data
        with self._store.open(key) as blob:
            if isinstance(wanted, zarr_store.RangeByteRequest):
                return blob.read(wanted.start, wanted.end - wanted.start)
            is_suffix = isinstance(wanted, zarr_store.SuffixByteRequest)
            start = max(0, blob.size - wanted.suffix) if is_suffix else wanted.offset
            return blob.read(start, blob.size - start)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> list[Any]:
        return [await self.get(key, prototype, wanted) for key, wanted in key_ranges]

    async def exists(self, key: str) -> bool:
        return self._store.stat(key) is not None

    def _refuse(self, *_: object) -> NoReturn:
        raise NotImplementedError("inputs are only read, and by name")

    set = delete = list = list_prefix = list_dir = _refuse  # type: ignore[assignment]


class ZarrTree(Tree):
    """A Zarr store. One that is a single array holds it as `data`, since the root of a tree is a group."""

    def __init__(self, file: InputFile, *, reference: bool = False) -> None:
        if not file.marker:
            file.open().close()  # A damaged archive says so.
            raise InputError("it is a file, and a Zarr store is a folder or a zip archive: name that")
        self._store, self._reference = file.open_folder(), reference
        self._markers = ("zarr.json",) if file.marker == "zarr.json" else (".zarray", ".zgroup")
        self._opened: dict[str, Any] = {}
        self._is_bare = not isinstance(self._open(""), dict)

    def _open(self, key: str) -> Any:
        """Return the array at a key, or a group's attributes, or the reason why it cannot be read."""
        if key not in self._opened:
            self._opened[key] = self._load(key)
        return self._opened[key]

    def _load(self, key: str) -> Any:
        """Parse a node's metadata.

        `zarr.open` goes through another thread, which costs more than a small store.
        """
        if "zarr.json" in self._markers:
            metadata = self._document(key, "zarr.json")
        else:
            metadata = self._document(key, ".zarray") | {"attributes": self._document(key, ".zattrs")}
        if metadata.get("node_type") == "group" or metadata.keys() == {"attributes"}:
            return metadata.get("attributes") or {}
        if "pickle" in str([metadata.get(name) for name in ("codecs", "filters", "compressor")]).lower():
            return "it holds pickled Python objects, which are never loaded"
        try:
            adapter = _StoreAdapter(self._store, holds_blosc=_ends_in_blosc(metadata))
            with warnings.catch_warnings(action="ignore"):  # That a type or a codec is not yet standard.
                return zarr.Array.from_dict(zarr.storage.StorePath(adapter, key), metadata)
        except (ValueError, TypeError, KeyError) as error:
            return f"Zarr cannot open it ({error})"

    def _document(self, key: str, name: str) -> dict[str, Any]:
        path = posixpath.join(key, name)
        try:
            return json.loads(self._store.read(path))
        except FileNotFoundError:
            return {}
        except ValueError:
            raise InputError(f"the metadata in {path} is damaged: copy it again") from None

    def _at(self, path: str) -> Any:
        return self._open("" if self._is_bare else path)

    def members(self, group: str) -> list[str]:
        if self._is_bare:
            return ["data"]
        folders: list[str] = []
        list(self._store.walk(group, lambda folder: bool(folders.append(folder))))  # type: ignore[func-returns-value]
        nodes = (at for at in folders if any(self._store.stat(f"{at}/{name}") for name in self._markers))
        return sorted((folder.rpartition("/")[2] for folder in nodes), key=natural_order)

    def node(self, path: str) -> Group | Array:
        node = self._at(path)
        if not path or isinstance(node, dict):
            return Group(path)
        if isinstance(node, str):
            return unreadable(path, node)
        if math.prod(node.chunks) * node.dtype.itemsize > _LARGEST_CHUNK:
            return unreadable(path, "its chunks are over the limit of 2 GiB", node.shape)
        array = describe_array(path, node.shape, node.dtype, node.chunks[0] if node.shape else 1)
        return msgspec.structs.replace(array, element=BYTES) if node.dtype.kind == "O" else array

    def _attributes(self, path: str) -> dict[str, Any]:
        node = self._at(path)
        if isinstance(node, str) or (self._is_bare and not path):
            return {}
        if isinstance(node, dict):
            return node
        # xarray keeps dimensions in version 3's own metadata, and the fill value in version 2's.
        found = dict(node.attrs)
        if dimensions := getattr(node.metadata, "dimension_names", None):
            found.setdefault("_ARRAY_DIMENSIONS", list(dimensions))
        is_xarray = "_ARRAY_DIMENSIONS" in found and node.metadata.zarr_format == 2
        if is_xarray and isinstance(fill := getattr(node, "fill_value", None), np.number):
            found.setdefault("_FillValue", fill)
        return found

    def attributes(self, path: str) -> list[Array]:
        found = []
        for name, value in self._attributes(path).items():
            cells, shape = _cells(name, value)
            found.append(Array(path, name, None if value is None else shape, type_of(cells), cells.nbytes))
        return found

    def slices(self, array: Array, start: int, stop: int, step: int) -> Iterator[pa.Array]:
        node = self._at(array.path)
        row_bytes, chunk_rows = max(1, array.nbytes // max(1, node.shape[0])), max(1, node.chunks[0])
        slab = math.ceil(step / chunk_rows) * chunk_rows  # Rows that are decoded at once.
        slab = min(slab, max(1, max(SLAB_BYTES, math.prod(node.chunks) * node.dtype.itemsize) // row_bytes))
        return in_steps(self._range_reader(node), start, stop, step, slab)

    def cells_along(self, array: Array, axis: int, start: int, stop: int) -> pa.Array:
        values = self._range_reader(self._at(array.path))(start, stop, axis)
        return from_numpy(np.moveaxis(values, axis, 0).reshape(-1))

    def _range_reader(self, node: Any) -> Callable[..., NDArray[Any]]:
        """Return a function that reads a range of one axis, as `ZarrChunks.read` does."""
        if not self._reference and (chunks := ZarrChunks.of(self._store, node)):
            return chunks.read
        return lambda start, stop, axis=0: node[(*[slice(None)] * axis, slice(start, stop))]

    def whole(self, array: Array) -> pa.Array:
        if array.attribute is None:
            node = self._at(array.path)
            values = self._range_reader(node)(0, node.shape[0]) if node.shape else node[...]
            return from_numpy(np.asarray(values, node.dtype)[None])
        cells, shape = _cells(array.attribute, self._attributes(array.path)[array.attribute])
        return shape_rows(cells, 1, shape)

    def remarks(self) -> Remarks:
        """Count the absent chunks, or shards, of each array. On an object store that would be too slow."""
        unwritten = {}
        for key, node in self._opened.items():
            if isinstance(node, zarr.Array) and not is_url(self._store.location):
                steps = zip(node.shape, node.shards or node.chunks, strict=True)
                total = math.prod(-(-length // max(1, step)) for length, step in steps)
                written = sum(
                    entry.key[-1].isdigit() or entry.key.endswith("c") for entry in self._store.walk(key)
                )
                if written < total < 1 << 63:
                    unwritten[key or "data"] = total - written, total
        return Remarks(unwritten=unwritten)

    def close(self) -> None:
        self._opened.clear()


def _ends_in_blosc(metadata: dict[str, Any]) -> bool:
    """Whether Blosc is the last codec that an array's chunks pass through as they are stored."""
    match metadata:
        case {"compressor": {"id": "blosc"}} | {"codecs": [*_, {"name": "blosc" | "numcodecs.blosc"}]}:
            return True
    return False


def _cells(name: str, value: Any) -> tuple[pa.Array, tuple[int, ...]]:
    """Return an attribute's cells and shape. Nested lists and objects are kept as JSON text."""
    if isinstance(value, list | tuple) and not any(isinstance(item, list | dict | None) for item in value):
        return from_values(value, name, lenient=True), (len(value),)
    if isinstance(value, list | tuple | dict):
        value = json.dumps(value, ensure_ascii=False)
    return from_values([value], name, lenient=True), ()


class ZarrReader(ArrayReader):
    """Reads Zarr stores."""

    tree = ZarrTree
