"""NumPy's `.npy` and `.npz` files, as trees. A `.npy` file holds the one array `data`."""

import ast
import contextlib
import functools
import io
import math
import struct
import warnings
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import deflate
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.encode import from_numpy
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.formats.arrays.slabs import SLAB_BYTES, ArrayReader, describe, in_steps, unreadable
from shardmill.tasks.readers.base import Probe
from shardmill.tasks.readers.tree import Array, Group, Tree

_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 1 << 20
_SMALL_BYTES = 4 << 20  # Of an archive's member that is inflated in one go, which is far quicker.
_CHEAP_GAP_BYTES = 16 << 10  # Reading through this much costs no more than another read.


class _Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    size: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class NumpyTree(Tree):
    def __init__(self, file: InputFile, *, reference: bool = False) -> None:
        self._reference = reference
        with contextlib.ExitStack() as stack:
            self._blob = stack.enter_context(file.open())
            self._zip: zipfile.ZipFile | None = None
            self._entries: dict[str, zipfile.ZipInfo] = {}
            if not self._blob.size:
                raise InputError("the file is empty (0 bytes): copy it again or leave it out")
            if self._blob.read(0, min(2, self._blob.size)) == b"PK":
                try:
                    self._zip = zipfile.ZipFile(stack.enter_context(self._blob.stream()))
                except zipfile.BadZipFile:
                    raise InputError("the archive is cut short or damaged: copy it again") from None
                entries = (entry for entry in self._zip.infolist() if not entry.is_dir())
                self._entries = {entry.filename.removesuffix(".npy").strip("/"): entry for entry in entries}
            self._stack = stack.pop_all()

    @functools.cached_property
    def _groups(self) -> dict[str, dict[str, None]]:
        groups: dict[str, dict[str, None]] = {"": {}}
        for path in self._entries if self._zip else ["data"]:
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
        with self._zip.open(entry) if self._zip and entry else self._blob.stream() as stream:
            header = _read_header(stream)
        if header is None:
            if not entry:
                raise InputError("it is no NumPy file, or is a pickle, which is never loaded: leave it out")
            return unreadable(path, "it is no NumPy array")
        if header.dtype.hasobject:
            return unreadable(path, "it holds pickled Python objects, which are never loaded", header.shape)
        if spare := (entry.file_size if entry else self._blob.size) - header.size - header.nbytes:
            raise InputError(
                f"{path!r} is cut short by {-spare:,} bytes: copy the file again"
                if spare < 0
                else f"{spare:,} bytes follow {path!r}, perhaps more arrays: save those with numpy.savez"
            )
        is_deflated = entry and entry.compress_type != zipfile.ZIP_STORED and header.shape
        return describe(path, header.shape, header.dtype, max(1, header.shape[0]) if is_deflated else 1)

    def attributes(self, path: str) -> list[Array]:
        return []

    def slices(self, array: Array, start: int, stop: int, step: int) -> Iterator[pa.Array]:
        with self._open(array.path, is_part=(stop - start,) != (array.shape or ())[:1]) as stream:
            header = _read_header(stream)
            assert header
            read = _row_reader(stream, header)
            if header.is_fortran:
                slab = max(step, SLAB_BYTES * header.shape[0] // max(1, header.nbytes))
                yield from in_steps(read, start, stop, step, slab)
            else:
                yield from (from_numpy(read(at, min(at + step, stop))) for at in range(start, stop, step))

    def cells_along(self, array: Array, axis: int, start: int, stop: int) -> pa.Array:
        with self._open(array.path, is_part=stop - start < (array.shape or ())[axis]) as stream:
            header = _read_header(stream)
            assert header
            return from_numpy(_row_reader(stream, header, axis)(start, stop).reshape(-1))

    def whole(self, array: Array) -> pa.Array:
        with self._open(array.path) as stream:
            if self._reference:
                return from_numpy(np.lib.format.read_array(stream, max_header_size=_LONGEST_HEADER)[None])
            header = _read_header(stream)
            assert header
            values = _read(stream, header.dtype, math.prod(header.shape))
            return from_numpy(values.reshape(header.shape, order="F" if header.is_fortran else "C")[None])

    def _open(self, path: str, *, is_part: bool = False) -> IO[bytes]:
        """Open a stream at an array's header. Its CRC is checked unless only a part of it is wanted."""
        if not self._zip:
            return self._blob.stream()
        entry = self._entries[path]
        is_stored, is_small = entry.compress_type == zipfile.ZIP_STORED, entry.file_size <= _SMALL_BYTES
        is_known = (
            entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) and not entry.flag_bits & 1
        )
        if self._reference or not is_known or not (is_small or (is_stored and is_part)):
            return self._zip.open(entry)
        start = (
            entry.header_offset + 30 + sum(struct.unpack("<HH", self._blob.read(entry.header_offset + 26, 4)))
        )
        if is_stored and is_part:
            stream = self._blob.stream()
            stream.seek(start)
            return stream
        data = self._blob.read(start, entry.compress_size)
        content = data if is_stored else deflate.deflate_decompress(data, entry.file_size)
        if deflate.crc32(content) != entry.CRC:
            raise InputError(f"{path!r} does not match its CRC: copy the file again")
        return io.BytesIO(content)

    def close(self) -> None:
        self._stack.close()


def _read_header(stream: IO[bytes]) -> _Header | None:
    start = stream.read(10)
    if not start.startswith(_MAGIC) or len(start) < 10:
        return None
    start += stream.read(2 if start[6] > 1 else 0)
    if (length := int.from_bytes(start[8:], "little")) > _LONGEST_HEADER:
        raise InputError("an array's header is over the limit of 1 MiB: check that the file is whole")
    return _parse_header(start + stream.read(length))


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


def _read(stream: IO[bytes], dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    size = count * dtype.itemsize
    return np.frombuffer(stream.read(size), dtype, count) if size else np.empty(count, dtype)


def _row_reader(stream: IO[bytes], header: _Header, axis: int = 0) -> Callable[[int, int], NDArray[Any]]:
    """Make a function that reads a range of an axis, and gives it with that axis first."""
    dtype, base = header.dtype, stream.tell()
    shape, axis = (
        (header.shape[::-1], len(header.shape) - 1 - axis) if header.is_fortran else (header.shape, axis)
    )
    # The file is `width` lines, each with a run of cells for every place along the axis.
    width, length, run = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])

    def read_at(place: int, count: int) -> NDArray[Any]:
        stream.seek(base + place * run * dtype.itemsize)
        return _read(stream, dtype, count * run)

    def read_lines(start: int, stop: int) -> NDArray[Any]:
        if width == 1:
            return read_at(start, stop - start)
        lines = np.empty((width, (stop - start) * run), dtype)
        if (length - (stop - start)) * run * dtype.itemsize > _CHEAP_GAP_BYTES:
            for line in range(width):
                lines[line] = read_at(line * length + start, stop - start)
        else:
            step = max(1, (4 << 20) // max(1, length * run * dtype.itemsize))
            for line in range(0, width, step):
                count = min(step, width - line)
                whole = read_at(line * length, count * length).reshape(count, length * run)
                lines[line : line + count] = whole[:, start * run : stop * run]
        return lines

    def read(start: int, stop: int) -> NDArray[Any]:
        values = read_lines(start, stop).reshape(*shape[:axis], stop - start, *shape[axis + 1 :])
        return np.moveaxis(values, axis, -1).T if header.is_fortran else np.moveaxis(values, axis, 0)

    return read


class NumpyReader(ArrayReader):
    tree = NumpyTree

    def probe(self, file: InputFile, section: bytes | None = None) -> Probe:
        probe = super().probe(file, section)
        self.settings.check_expansion(probe.nbytes, file.size, "the archive")
        return probe
