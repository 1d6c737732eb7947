"""Check what a dataset needs from elsewhere. HDF5 reads fill values for a virtual source that it lacks."""

import itertools
import math
import os
import resource
from collections.abc import Iterator
from typing import Any

from h5py import h5d, h5s

from shardmill.storage.errors import InputError
from shardmill.tasks.formats.hdf5.library.external import segments
from shardmill.tasks.formats.hdf5.library.links import File, Files, Found, Missing, Unreachable
from shardmill.tasks.formats.hdf5.library.plugins import load_filters
from shardmill.tasks.formats.hdf5.limits import DEEPEST_VIRTUAL

_SPARE_DESCRIPTORS = 64


def prepare(dataset: Found) -> tuple[Found, Any]:
    """Return a dataset in a form that can be read, and the properties that it was created with."""
    creation = dataset.id.get_create_plist()
    if creation.get_layout() == h5d.VIRTUAL:
        return dataset._replace(id=dataset.file.reopen_by_name(dataset.id)), creation
    return dataset, creation


class NeedsChecker:
    """Checks that the filters, external storage and virtual sources of datasets are at hand."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._checked: dict[tuple[str | None, int, int], tuple[int, ...]] = {}
        self._source_files: set[str | None] = set()

    def check(self, found: Found, creation: Any, depth: int = 0) -> tuple[int, ...]:
        """Raise `InputError` unless all that a dataset needs is at hand. Return what must be decoded whole.

        For a virtual dataset, that is the largest chunk of its sources.
        """
        layout = creation.get_layout()
        if layout == h5d.CHUNKED:
            load_filters(found, creation)
            return creation.get_chunk() if creation.get_nfilters() else ()
        if layout != h5d.VIRTUAL:
            if creation.get_external_count():
                segments(self._files, found, creation)
            return ()
        if depth >= DEEPEST_VIRTUAL:
            raise InputError(
                f"its virtual sources form a cycle, or are nested more than {DEEPEST_VIRTUAL} deep"
            )
        key = found.file.path, found.address, depth
        if key not in self._checked:
            mappings = range(creation.get_virtual_count())
            chunks = (
                chunk for each in mappings for chunk in self._sources(found.file, creation, each, depth)
            )
            self._checked[key] = max(chunks, key=math.prod, default=())
            _allow_open_files(len(self._source_files))
        return self._checked[key]

    def _sources(self, file: File, creation: Any, mapping: int, depth: int) -> Iterator[tuple[int, ...]]:
        """Check each source of one mapping, and yield its chunk."""
        names = creation.get_virtual_filename(mapping), creation.get_virtual_dsetname(mapping)
        for block, (name, path) in enumerate(_expand(*names)):
            try:
                with self._files.closing_new():
                    holder = file if name == "." else self._files.open(file, name)
                    chunk = self._source(
                        self._files.walk(holder.root, path.encode(), []), creation, mapping, depth
                    )
            except Unreachable as reason:
                if block and isinstance(reason, Missing):  # A numbered series ends at its first gap.
                    _refuse_strays(file, name)
                    return
                raise InputError(f"its virtual source {name}::{path} cannot be read: {reason}") from None
            yield chunk

    def _source(self, source: Found, creation: Any, mapping: int, depth: int) -> tuple[int, ...]:
        if not isinstance(source.id, h5d.DatasetID):
            raise Unreachable("it is not a dataset")
        self._source_files.add(source.file.path)
        source, its_creation = prepare(source)
        if its_creation.get_external_count():  # HDF5 would look for them in the working folder.
            raise Unreachable("its own values are in external storage")
        chunk = self.check(source, its_creation, depth + 1)
        if not _fits(creation, mapping, source.id.shape):
            raise Unreachable("it is smaller than the part that is mapped")
        return chunk


def _refuse_strays(referrer: File, name: str) -> None:
    """Refuse a missing source that HDF5 would find in the working folder, or beside the real file."""
    if name == "." or referrer.path is None or (os.path.isabs(name) and os.path.exists(name)):
        return
    name = os.path.basename(name) if os.path.isabs(name) else name
    if os.path.exists(os.path.join(os.path.dirname(referrer.path), name)):
        return
    for folder in (os.getcwd(), os.path.dirname(os.path.realpath(referrer.path))):
        if os.path.exists(os.path.join(folder, name)):
            raise InputError(
                f"its virtual source {name} is missing, and HDF5 would read the one in {folder} instead: "
                "move that file, or run from another folder"
            )


def _allow_open_files(count: int) -> None:
    """Raise the limit on open files, since HDF5 keeps each source open once it has read from it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = len(os.listdir("/dev/fd")) + count + _SPARE_DESCRIPTORS
    if 0 <= soft < needed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        except (ValueError, OSError):
            raise InputError(
                f"its {count:,} virtual source files cannot all be open; raise ulimit -n"
            ) from None


def _expand(*names: str) -> Iterator[list[str]]:
    """Yield a mapping's file and dataset, for each block number if the names have a `%b`."""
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
