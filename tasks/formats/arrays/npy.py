"""NumPy's `.npy` and `.npz` files, as trees. A `.npy` file holds the one array `data`."""

import ast
import functools
import io
import math
import struct
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import deflate
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.encode import from_numpy
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import Blob
from shardmill.storage.stores.derived import BlobRange, MemoryBlob, TemporaryBlob
from shardmill.tasks.formats.arrays.flat import FlatArray
from shardmill.tasks.formats.arrays.slabs import ArrayReader, describe_array, unreadable
from shardmill.tasks.readers.base import Probe
from shardmill.tasks.readers.tree import Array, Group, Tree

_MAGIC = b"\x93NUMPY"
_USUAL_HEADER, _LONGEST_HEADER = 128, 1 << 20
_SMALL_BYTES = (
    4 << 20
)  # A member of an archive up to this size is inflated in one call, which is far quicker.
_LOCAL_HEADER = struct.Struct("<26xHH")  # Of a zip member. It ends in the lengths of two fields that follow.
_ENCRYPTED = 0x01


class _Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    size: int


class NumpyTree(Tree):
    """An `.npy` file, or an `.npz` archive of them whose folders are groups."""

    def __init__(self, file: InputFile, *, reference: bool = False) -> None:
        self._blob, self._reference = file.open(), reference
        self._stream: IO[bytes] | None = None  # Of an archive.
        self._entries: dict[str, zipfile.ZipInfo] = {}
        self._unpacked: dict[str, Blob] = {}
        try:
            if not self._blob.size:
                raise InputError("the file is empty (0 bytes): copy it again or leave it out")
            self._head = _first_bytes(self._blob, _USUAL_HEADER)
            if self._head.startswith(b"PK"):
                self._open_archive()
        except BaseException:
            self.close()
            raise

    def _open_archive(self) -> None:
        self._stream = self._blob.stream()
        try:
            self._zip = zipfile.ZipFile(self._stream)
        except zipfile.BadZipFile:
            raise InputError("the archive is cut short or damaged: copy it again") from None
        entries = (entry for entry in self._zip.infolist() if not entry.is_dir())
        self._entries = {entry.filename.removesuffix(".npy").strip("/"): entry for entry in entries}

    @functools.cached_property
    def _groups(self) -> dict[str, dict[str, None]]:
        """The names in each folder of the archive."""
        groups: dict[str, dict[str, None]] = {"": {}}
        for path in self._entries if self._stream else ["data"]:
            while path:
                path, _, name = path.rpartition("/")
                groups.setdefault(path, {})[name] = None
        if clash := groups.keys() & self._entries.keys():
            raise InputError(f"{min(clash)!r} is both an array and a folder of arrays: rename one")
        return groups

    def members(self, group: str) -> list[str]:
        return list(self._groups[group])

    def node(self, path: str) -> Group | Array:
        if path in self._groups:
            return Group(path)
        entry = self._entries.get(path)
        if not (header := self._header(path)):
            if not entry:
                raise InputError("it is no NumPy file, or is a pickle, which is never loaded: leave it out")
            return unreadable(path, "it is no NumPy array")
        if header.dtype.hasobject:
            return unreadable(path, "it holds pickled Python objects, which are never loaded", header.shape)
        expected = header.size + math.prod(header.shape) * header.dtype.itemsize
        if spare := (entry.file_size if entry else self._blob.size) - expected:
            raise InputError(
                f"{path!r} is cut short by {-spare:,} bytes: copy the file again"
                if spare < 0
                else f"{spare:,} bytes follow {path!r}, perhaps more arrays: save those with numpy.savez"
            )
        is_deflated = entry and entry.compress_type != zipfile.ZIP_STORED and header.shape
        return describe_array(path, header.shape, header.dtype, max(1, header.shape[0]) if is_deflated else 1)

    def _header(self, path: str) -> _Header | None:
        if not self._stream:
            return _read_header(self._head, self._blob)
        with self._zip.open(self._entries[path]) as stream:
            return _read_header(stream.read(_USUAL_HEADER), stream)

    def attributes(self, path: str) -> list[Array]:
        return []

    def slices(self, array: Array, start: int, stop: int, step: int) -> Iterator[pa.Array]:
        steps = ((at, min(at + step, stop)) for at in range(start, stop, step))
        is_part = (stop - start,) != (array.shape or ())[:1]
        if self._reference and self._blob.path and array.nbytes and not self._stream:
            yield from (from_numpy(self._mapped()[low:high].copy()) for low, high in steps)
        elif header := self._streamed_header(array.path, is_part=is_part):
            row_shape = header.shape[1:]
            row_bytes = math.prod(row_shape) * header.dtype.itemsize
            with self._zip.open(self._entries[array.path]) as stream:
                stream.seek(header.size + start * row_bytes)
                for low, high in steps:
                    data = stream.read((high - low) * row_bytes)
                    yield from_numpy(np.ndarray((high - low, *row_shape), header.dtype, data))
        else:
            yield from self._flat(array.path, is_part=is_part).slices(start, stop, step)

    def _mapped(self) -> NDArray[Any]:
        return np.asarray(np.load(self._blob.path or "", "r", max_header_size=_LONGEST_HEADER))

    def _streamed_header(self, path: str, *, is_part: bool) -> _Header | None:
        """Return the header of a large member of an archive, if its rows are best read as a stream."""
        entry = self._entries.get(path)
        if not entry or entry.file_size <= _SMALL_BYTES or (is_part and _is_stored(entry)):
            return None
        header = self._header(path)
        return None if header and header.is_fortran else header

    def cells_along(self, array: Array, axis: int, start: int, stop: int) -> pa.Array:
        flat = self._flat(array.path, is_part=stop - start < (array.shape or ())[axis])
        return from_numpy(flat.read(start, stop, axis).reshape(-1))

    def whole(self, array: Array) -> pa.Array:
        entry = self._entries.get(array.path)
        if self._reference or (entry and entry.file_size > _SMALL_BYTES):
            with self._zip.open(entry) if entry else self._blob.stream() as stream:
                return from_numpy(np.lib.format.read_array(stream, max_header_size=_LONGEST_HEADER)[None])
        return from_numpy(self._flat(array.path).whole()[None])

    def _flat(self, path: str, *, is_part: bool = False) -> FlatArray:
        blob = self._member(path, is_part=is_part) if self._stream else self._blob
        header = _read_header(_first_bytes(blob, _USUAL_HEADER) if self._stream else self._head, blob)
        if not header:
            raise InputError("it changed while it was being read: run again once it is complete")
        return FlatArray(blob, header.size, header.shape, header.dtype, header.is_fortran)

    def _member(self, path: str, *, is_part: bool) -> Blob:
        """Open a member of the archive. Its CRC is checked, unless part of it is read where it lies."""
        entry = self._entries[path]
        if is_part and _is_stored(entry):
            return BlobRange(self._blob, self._start_of(entry), entry.file_size)
        if entry.file_size > _SMALL_BYTES:
            if path not in self._unpacked:
                with self._zip.open(entry) as stream:
                    self._unpacked[path] = TemporaryBlob.of(stream)
            return self._unpacked[path]
        is_deflated = entry.compress_type == zipfile.ZIP_DEFLATED and not entry.flag_bits & _ENCRYPTED
        if self._reference or not (is_deflated or _is_stored(entry)):
            return MemoryBlob(self._zip.read(entry))
        data = self._blob.read(self._start_of(entry), entry.compress_size)
        content = deflate.deflate_decompress(data, entry.file_size) if is_deflated else data
        if deflate.crc32(content) != entry.CRC:
            raise InputError(f"{path!r} does not match its CRC: copy the file again")
        return MemoryBlob(bytes(content))

    def _start_of(self, entry: zipfile.ZipInfo) -> int:
        lengths = _LOCAL_HEADER.unpack(self._blob.read(entry.header_offset, _LOCAL_HEADER.size))
        return entry.header_offset + _LOCAL_HEADER.size + sum(lengths)

    def close(self) -> None:
        for opened in (self._stream, self._blob, *self._unpacked.values()):
            if opened:
                opened.close()


def _is_stored(entry: zipfile.ZipInfo) -> bool:
    return entry.compress_type == zipfile.ZIP_STORED and not entry.flag_bits & _ENCRYPTED


def _first_bytes(blob: Blob, count: int) -> bytes:
    return blob.read(0, min(count, blob.size))


def _read_header(head: bytes, source: Blob | IO[bytes]) -> _Header | None:
    """Parse an array's header, if it has one, from the first bytes of `source` and any more that it needs."""
    if not head.startswith(_MAGIC) or len(head) < 10:
        return None
    prefix = 12 if head[6] > 1 else 10
    if (size := prefix + int.from_bytes(head[8:prefix], "little")) > _LONGEST_HEADER:
        raise InputError("an array's header is over the limit of 1 MiB: check that the file is whole")
    if size > len(head):
        head = (
            _first_bytes(source, size) if isinstance(source, Blob) else head + source.read(size - len(head))
        )
    return _parse_header(head[:size])


@functools.lru_cache(maxsize=256)
def _parse_header(header: bytes) -> _Header:
    try:
        if header[6] == 3:  # NumPy has no public reader for this version, which differs only in being UTF-8.
            fields = ast.literal_eval(header[12:].decode())
            dtype = np.lib.format.descr_to_dtype(fields["descr"])
            return _Header(fields["shape"], fields["fortran_order"], dtype, len(header))
        read = np.lib.format.read_array_header_1_0 if header[6] == 1 else np.lib.format.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):  # That Python 2 wrote it.
            return _Header(*read(io.BytesIO(header[8:]), _LONGEST_HEADER), len(header))
    except (ValueError, SyntaxError, KeyError):
        raise InputError("an array's header is cut short or damaged: copy the file again") from None


class NumpyReader(ArrayReader):
    """Reads `.npy` and `.npz` files."""

    tree = NumpyTree

    def probe(self, file: InputFile, section: bytes | None = None) -> Probe:
        probe = super().probe(file, section)
        self.settings.check_expansion(probe.nbytes, file.size, "the archive")
        return probe
