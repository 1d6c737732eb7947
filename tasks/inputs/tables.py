"""Recognise tables and services, whose readers list their inputs, and keep other readers off their files."""

import contextlib
import functools
import itertools
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import is_url, open_store
from shardmill.tasks.formats import FORMATS, format_named, open_reader
from shardmill.tasks.inputs.addresses import reader_of_url
from shardmill.tasks.jobs.options import ReadOptions

# The data files of these also hold rows that were deleted, replaced or never committed.
_TABLE_MARKS = {
    name: known.table_marks for name, known in FORMATS.items() if known.table_marks and name != "lerobot"
}


def table_reader(location: str, chosen: str | None) -> str | None:
    """Name the reader that lists this location's inputs, or return None for plain files.

    `chosen` is the reader that the user named, if any.
    """
    if reader := reader_of_url(location):
        if chosen not in (None, reader):
            raise UsageError(f"{location} is read by the {reader} reader, not {chosen}: leave out --reader")
        return reader
    formats = {chosen: format_named(chosen)} if chosen else FORMATS
    return _marked(location, {name: known.table_marks for name, known in formats.items()})


def list_table(address: str, options: ReadOptions, mode: str, known: Sequence[InputFile]) -> list[InputFile]:
    """Ask the `ListingReader` that the options name for the inputs at an address."""
    from shardmill.tasks.readers.listing import ListingReader  # It loads Arrow.

    reader = open_reader(options)
    if not isinstance(reader, ListingReader):
        raise UsageError(f"the {options.reader} reader claims {address} but is no ListingReader: repair it")
    return reader.find(address, mode, known)


def refuse_table_files(files: Sequence[InputFile]) -> None:
    """Refuse data files that lie anywhere under the folder of a Delta, Iceberg, Lance or Hudi table."""
    for folder, kind in itertools.chain(_tables_above(files), _tables_in_archives(files)):
        raise UsageError(
            f"{folder} is {'an' if kind == 'iceberg' else 'a'} {kind.title()} table, whose files may hold "
            f"deleted rows: give that folder itself as the input, unpacked, with --reader {kind}"
        )


def _tables_above(files: Sequence[InputFile]) -> Iterator[tuple[str, str]]:
    """Yield the folder and kind of each table that one of the files lies under."""
    parents = {file.archive.rpartition("/")[0] for file in files}
    above = {
        folder for parent in parents for folder in itertools.accumulate(parent.split("/"), "{}/{}".format)
    }
    # A partition's folder is no table's own, and there may be thousands to ask a store about.
    folders = sorted(
        at for at in above if (at.startswith("/") or is_url(at)) and "=" not in posixpath.basename(at)
    )
    if folders:
        kinds = open_store(folders[-1]).for_each(functools.partial(_marked, marks=_TABLE_MARKS), folders)
        yield from ((folder, kind) for folder, kind in zip(folders, kinds, strict=True) if kind)


def _tables_in_archives(files: Sequence[InputFile]) -> Iterator[tuple[str, str]]:
    """Yield the location and kind of each table that is packed in an archive with one of the files."""
    for archive in {file.archive for file in files if file.member}:
        for entry in InputFile(*posixpath.split(archive), 0, "", member="/").open_folder().walk():
            for kind, globs in _TABLE_MARKS.items():
                if any(fnmatchcase(f"/{entry.key}", f"*/{glob}") for glob in globs):
                    yield f"{archive}/{entry.key}".rsplit("/", 2)[0], kind


def _marked(folder: str, marks: Mapping[str, Sequence[str]]) -> str | None:
    """Name the first kind of table whose marks the folder holds."""
    store = open_store(folder)

    def holds(mark: tuple[str, str]) -> bool:
        below, glob = posixpath.split(mark[1])
        with contextlib.suppress(OSError):  # A folder above the input may be closed to us.
            return any(fnmatchcase(name, glob) for name in store.names(below))
        return False

    every = [(kind, glob) for kind, globs in marks.items() for glob in globs]
    return next((kind for kind, _ in itertools.compress(every, store.for_each(holds, every))), None)
