"""What a dataset may need from outside its file: filter plugins, and other files that hold its bytes."""

import math
import os
from typing import Any, NamedTuple

from h5py import h5d, h5z

from shardmill.storage.errors import InputError, MissingExtraError
from shardmill.tasks.sources.hdf5.links import Files, Found, Unreachable, open_path


def check_stored(files: Files, found: Found, creation: Any) -> tuple[int, ...]:
    """Raise `InputError` unless all that a dataset needs is at hand. Return what must be decoded whole."""
    if creation.get_layout() == h5d.CHUNKED:
        _load_filters(found, creation)
        return creation.get_chunk() if creation.get_nfilters() else ()
    if creation.get_external_count():
        segments(files, found, creation)
    return ()


def _load_filters(found: Found, creation: Any) -> None:
    for place in range(creation.get_nfilters()):
        number, _, _, name = creation.get_filter(place)
        if _can_decode(number):
            continue
        label = f"the HDF5 filter {name.decode(errors='replace').partition(';')[0] or 'with id'} ({number})"
        try:
            import hdf5plugin  # noqa: F401
        except ImportError:
            raise MissingExtraError(label, "filters") from None
        if not _can_decode(number) and found.id.get_storage_size():
            raise InputError(f"{label} is not installed; set HDF5_PLUGIN_PATH to a folder that has it")


def _can_decode(number: int) -> bool:
    try:
        return h5z.filter_avail(number)
    except RuntimeError:  # The plugin folder does not exist.
        return False


class Segment(NamedTuple):
    path: str
    offset: int
    size: int


def segments(files: Files, found: Found, creation: Any) -> list[Segment]:
    """The ranges of other files that hold a dataset's bytes, if it has external storage."""
    left = math.prod(found.id.shape or ()) * found.id.get_type().get_size()
    result = []
    for place in range(creation.get_external_count()):
        stored_name, offset, size = creation.get_external(place)
        name, needed = os.fsdecode(stored_name), min(size, left)
        if not needed:
            continue
        try:
            if found.id.dtype.hasobject:
                raise Unreachable("they have variable lengths or are references")
            path = files.locate(found.file, name)
            if os.path.getsize(path) < offset + needed:
                raise Unreachable("the file is truncated")
        except Unreachable as reason:
            raise InputError(f"its values are stored in {name}, but {reason}") from None
        result.append(Segment(path, offset, needed))
        left -= needed
    return result


def read_segments(pieces: list[Segment], buffer: memoryview, start: int) -> None:
    """Fill a buffer from byte `start` of external storage."""
    for path, offset, size in pieces:
        if start < size and buffer.nbytes:
            with open_path(path) as blob:
                blob.read_into(buffer[: size - start], offset + start)
            buffer = buffer[size - start :]
        start = max(0, start - size)
    if buffer.nbytes:
        raise EOFError("its external storage is smaller than the dataset")
