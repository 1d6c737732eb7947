"""External storage: other files that hold a dataset's bytes."""

import math
import os
from typing import Any, NamedTuple

from shardmill.storage.errors import InputError
from shardmill.tasks.formats.hdf5.library.links import Files, Found, Unreachable, open_path


class Segment(NamedTuple):
    path: str
    offset: int
    size: int


def segments(files: Files, found: Found, creation: Any) -> list[Segment]:
    """List the ranges of other files that hold a dataset's bytes, if it has external storage."""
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
