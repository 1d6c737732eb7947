"""Check the other files that hold a dataset's values. HDF5 reads zeros where one is missing."""

import itertools
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from h5py import h5d, h5s, h5z

from shardmill.storage.errors import InputError, MissingExtraError
from shardmill.tasks.sources.hdf5.links import File, Files, Found, Missing, Unreachable, open_path

_DEEPEST = 4


def prepare(dataset: Found) -> tuple[Found, Any]:
    """A dataset in a form that can be read, and the properties that it was created with."""
    creation = dataset.id.get_create_plist()
    if creation.get_layout() == h5d.VIRTUAL:
        return dataset._replace(id=dataset.file.reopen_by_name(dataset.id)), creation
    return dataset, creation


def check_readable(files: Files, found: Found, creation: Any, depth: int = 0) -> tuple[int, ...]:
    """Raise `InputError` unless all that a dataset needs is at hand.

    Returns the shape of the largest chunk that must be decoded whole, if there is one.
    """
    layout = creation.get_layout()
    if layout == h5d.CHUNKED:
        _load_filters(found, creation)
        return creation.get_chunk() if creation.get_nfilters() else ()
    if layout == h5d.VIRTUAL:
        if depth >= _DEEPEST:
            raise InputError(f"its virtual sources form a cycle, or are nested more than {_DEEPEST} deep")
        mappings = range(creation.get_virtual_count())
        chunks = (chunk for each in mappings for chunk in _sources(files, found.file, creation, each, depth))
        return max(chunks, key=math.prod, default=())
    if creation.get_external_count():
        if depth:  # HDF5 would look for them in the working folder.
            raise Unreachable("its own values are in external storage")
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


def _sources(files: Files, file: File, creation: Any, mapping: int, depth: int) -> Iterator[tuple[int, ...]]:
    """Check each source of one mapping, and yield its chunk."""
    names = creation.get_virtual_filename(mapping), creation.get_virtual_dsetname(mapping)
    for block, (name, path) in enumerate(_expand(*names)):
        try:
            holder = file if name == "." else files.open(file, name)
            source = files.walk(holder.root, path.encode(), [])
            if not isinstance(source.id, h5d.DatasetID):
                raise Unreachable("it is not a dataset")
            source, its_creation = prepare(source)
            yield check_readable(files, source, its_creation, depth + 1)
            if not _fits(creation, mapping, source.id.shape):
                raise Unreachable("it is smaller than the part that is mapped")
        except Unreachable as reason:
            if block and isinstance(reason, Missing):  # A numbered series ends at its first gap.
                return
            raise InputError(f"its virtual source {name}::{path} cannot be read: {reason}") from None


def _expand(*names: str) -> Iterator[list[str]]:
    """A mapping's file and dataset, for each block number if the names have a `%b`."""
    pieces = [name.split("%%") for name in names]
    is_series = any("%b" in piece for name in pieces for piece in name)
    for block in itertools.count() if is_series else [0]:
        yield ["%".join(piece.replace("%b", str(block)) for piece in name) for name in pieces]


def _fits(creation: Any, mapping: int, shape: tuple[int, ...] | None) -> bool:
    target = creation.get_virtual_vspace(mapping)
    if _is_unlimited(target) or target.get_select_type() == h5s.SEL_NONE:
        return True
    source = creation.get_virtual_srcspace(mapping)
    if source.get_select_type() == h5s.SEL_ALL:
        return shape is not None and math.prod(shape) >= target.get_select_npoints()
    last = source.get_select_bounds()[1]
    return shape is not None and len(shape) == len(last) and all(map(int.__lt__, last, shape))


def _is_unlimited(space: Any) -> bool:
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    _, _, count, block = space.get_regular_hyperslab()
    return h5s.UNLIMITED in (*count, *block)
