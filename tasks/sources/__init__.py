"""File formats: which one a set of files has, and the source that reads it."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from shardmill.storage.errors import UsageError
from shardmill.storage.files import InputFile
from shardmill.tasks.options import ReadOptions

if TYPE_CHECKING:
    from shardmill.tasks.sources.base import Source


class Format(NamedTuple):
    """Code is named, not imported, so that a job loads only the library of its own format."""

    source: str
    extensions: tuple[str, ...]
    has_signature: str


FORMATS = {
    "hdf5": Format(
        "shardmill.tasks.sources.hdf5.source:Hdf5Source",
        (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nc", ".nc4", ".mat", ".nwb", ".nxs", ".uvh5", ".fast5"),
        "shardmill.tasks.sources.hdf5.signature:has_signature",
    ),
}


class Choice(NamedTuple):
    reader: str
    files: list[InputFile]
    passed_over: list[InputFile]


def _format(reader: str) -> Format:
    if reader not in FORMATS:
        raise UsageError(f"there is no reader {reader!r}: choose from {', '.join(FORMATS)}")
    return FORMATS[reader]


def open_source(options: ReadOptions, *, reference: bool = False) -> Source:
    return pkgutil.resolve_name(_format(options.reader or "").source)(options, reference=reference)


def choose_format(found: Sequence[InputFile], named: set[str], options: ReadOptions) -> Choice:
    """Pick the files to convert. Those `named` outright always are, so that a damaged one fails by name."""
    reader = options.reader or "hdf5"
    chosen = _format(reader)
    extensions, signed = set(chosen.extensions), set()
    for file in found:
        if _extension(file) not in extensions and _has_signature(file, chosen):
            signed.add(file.name)
            extensions |= {_extension(file)} - {""}
    files: list[InputFile] = []
    others: list[InputFile] = []
    for file in found:
        is_input = file.name in named or file.name in signed or _extension(file) in extensions
        (files if is_input else others).append(file)
    return Choice(reader, files, others)


def _extension(file: InputFile) -> str:
    return PurePosixPath(file.name).suffix.lower()


def _has_signature(file: InputFile, chosen: Format) -> bool:
    if not file.size:
        return False
    with file.open() as blob:
        return pkgutil.resolve_name(chosen.has_signature)(blob)
