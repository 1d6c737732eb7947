"""Tell which format a set of files has, and which of them are its data."""

import contextlib
import itertools
import os
import pkgutil
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.inputs import InputFile, some_of
from shardmill.tasks.formats import FORMATS, all_formats, format_named
from shardmill.tasks.readers.format import COMPRESSED_SUFFIX, Format
from shardmill.tasks.readers.lookalikes import lookalike

_SHARD_NUMBER = re.compile(r"-\d+-of-\d+$")
_PAPERWORK = re.compile(
    r"(readme([._-][^.]*)?|licen[cs]e(-[^.]*)?|copying|notice|change(s|log)|citation|authors"
    r"|(check|md5|sha\d*|b2)[_-]?sums?|md5|sha\d+)(\.(txt|md|rst|cff|html|pdf))?|.*\.(md5|sha\d+|crc)"
    r"|_success|_(common_)?metadata|thumbs\.db|desktop\.ini"  # Left by Spark and Windows.
    r"|dataset_(infos?|dict)\.json",  # Left by Hugging Face and TensorFlow.
    re.IGNORECASE,
)
_ARCHIVE, _UNREADABLE = "zip archive", "unreadable"  # In the place of a reader's name.
# The first member of an office file.
_DOCUMENT = re.compile(rb"\[Content_Types|_rels/|xl/|docProps/|mimetype")
_HEAD_BYTES = 512
_SHORT_NOTE_BYTES = 4 << 10
_GUESS_ENTRIES = 4  # Of each folder, so that a guess soon reaches the files at the bottom.
_MOST_LOOKS = 16  # At files of one unknown extension. A million annotations need not all be opened.


def choose_reader(files: Sequence[InputFile], named: set[str], formats: "Recogniser") -> str:
    """Name the one data format among the files. `named` are those given outright, which always count."""
    held: dict[str, list[str]] = {}
    sizes = Counter[str]()
    for file in files:
        if (file.name in named or not _is_paperwork(file)) and (reader := formats.of(file)):
            held.setdefault(reader, []).append(file.name)
            sizes[reader] += file.size
    if len(held) > 1 and sizes["text"] <= max(_SHORT_NOTE_BYTES, sizes.total() / 2):
        held.pop("text", None)  # Text beside more data is taken for notes about it.
    if "arrow" in held and all(_base_name(name) == "state.json" for name in held.get("json", ())):
        held.pop("json", None)  # Hugging Face saves that beside its Arrow files.
    if len(held) > 1:
        listed = "; ".join(f"{reader}: {some_of(names, 2)}" for reader, names in held.items())
        choices = " or ".join(f"--reader {reader}" for reader in held)
        raise UsageError(f"the inputs hold {len(held)} data formats ({listed}): choose with {choices}")
    # The HDF5 reader can say what an unknown file is instead.
    return next(iter(held), "hdf5")


def files_of_format(
    files: Sequence[InputFile], reader: str, formats: "Recogniser", *, is_forced: bool
) -> list[InputFile]:
    """Choose the files of a folder to convert. With `is_forced`, the user has named the reader."""
    chosen = format_named(reader)
    candidates = [file for file in files if not _is_paperwork(file)]
    found = [file for file in candidates if formats.is_of(file, reader, chosen)]
    if found or not is_forced or chosen.markers or (chosen.signature and not chosen.compressed):
        return found
    return [file for file in candidates if not file.marker]  # Nothing tells such a format but the user.


def likely_reader(location: str) -> str | None:
    """Guess a location's reader from a few names on the local disk. Only speed may depend on the guess."""
    paths = [location]
    for path in itertools.islice(paths, _MOST_LOOKS):
        if reader := _claiming(InputFile("", path, 0, ""), FORMATS):
            return reader
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            paths += (entry.path for entry in itertools.islice(entries, _GUESS_ENTRIES))
    return None


class Recogniser:
    """Names a file's format by its extension, or else by what it or others of its extension begin with."""

    def __init__(self, files: Iterable[InputFile]) -> None:
        self._files = files
        self._named: dict[tuple[str, str], str | None] = {}
        self._signed: dict[str, str] | None = None

    def of(self, file: InputFile) -> str | None:
        found = self._find(file)
        return None if found in (_ARCHIVE, _UNREADABLE) else found

    def is_archive(self, file: InputFile) -> bool:
        """Whether a file is a zip archive, and not a format or a document that is stored as one."""
        if _is_paperwork(file) or self._by_name(file):
            return False
        return _base_name(file.name).endswith(".zip") or self._by_content(file) == _ARCHIVE

    def may_be_of_table(self, file: InputFile) -> bool:
        """Whether a file is of a kind in which Delta, Iceberg, Lance or Hudi keep their rows."""
        return not _is_paperwork(file) and (self.of(file) == "parquet" or file.name.endswith(".lance"))

    def is_of(self, file: InputFile, reader: str, chosen: Format) -> bool:
        """Whether a file is in this format. One that cannot be read may be, and so must fail by name."""
        if self._by_name(file) == reader or _claiming(file, {reader: chosen}):
            return True
        return bool(chosen.signature) and self._find(file) in (reader, _UNREADABLE)

    def _find(self, file: InputFile) -> str | None:
        return self._by_name(file) or self._by_content(file)

    def _by_name(self, file: InputFile) -> str | None:
        key = file.marker, _base_name(file.name).partition(".")[2]
        if key not in self._named:  # Looking for plug-ins takes as long as a tenth of a small job.
            self._named[key] = _claiming(file, FORMATS) or _claiming(file, all_formats())
        return self._named[key]

    def _by_content(self, file: InputFile) -> str | None:
        if self._signed is None:
            self._signed, looks = {}, Counter[str]()
            for other in self._files:
                kind = _kind(other)
                is_open = self._signed.get(kind) in (None, _UNREADABLE)
                if is_open and looks[kind] < _MOST_LOOKS and not self._by_name(other):
                    looks[kind] += 1
                    if reader := _by_signature(other):
                        self._signed[kind] = reader
        found = self._signed.get(_kind(file))
        # Those of its extension that can be read are no data, so they must not fail with it.
        return _by_signature(file) if found == _UNREADABLE else found


def _base_name(name: str) -> str:
    return name.rpartition("/")[2].lower()


def _kind(file: InputFile) -> str:
    """Return a file's extension, or else its location. Files of one kind are taken to share a format."""
    _, dot, extension = _base_name(file.name).rpartition(".")
    return dot + extension if dot else file.location


def _is_paperwork(file: InputFile) -> bool:
    is_uncommitted = "/_temporary/" in f"/{file.name}"  # Spark's failed attempts repeat other files' rows.
    return is_uncommitted or _PAPERWORK.fullmatch(_base_name(file.name)) is not None


def _claiming(file: InputFile, formats: Mapping[str, Format]) -> str | None:
    """Name the first of the formats that claims a file's marker or extension."""
    if file.marker:
        marker = file.marker.partition("/")[0]
        return next((reader for reader, known in formats.items() if marker in known.markers), None)
    name = _base_name(file.name)
    plain = _SHARD_NUMBER.sub("", COMPRESSED_SUFFIX.sub("", name))
    for reader, known in formats.items():
        if (plain if known.compressed else name).endswith(known.extensions):
            return reader
    return None


def _by_signature(file: InputFile) -> str | None:
    head = None
    with contextlib.suppress(OSError, InputError), file.open() as blob:
        head = blob.read(0, min(_HEAD_BYTES, blob.size)) if blob.size else b""
        if head.startswith(b"PK\x03\x04"):
            first = head[30 : 30 + int.from_bytes(head[26:28], "little")]  # The name of its first member.
            return None if _DOCUMENT.match(first) else "numpy" if first.endswith(b".npy") else _ARCHIVE
        for reader, known in all_formats().items():
            if isinstance(known.signature, str):
                if pkgutil.resolve_name(known.signature)(blob):
                    return reader
            elif known.signature and re.match(known.signature, head, re.DOTALL):
                return reader
    return _UNREADABLE if head is None else None


def describe_other(files: Sequence[InputFile]) -> str:
    """Name one of some files that no reader takes, and say what it is and what to do if that is known."""
    from shardmill.tasks.readers.compression import first_bytes  # It loads Arrow.

    for file in [file for file in files if not _is_paperwork(file) and file.size][:_MOST_LOOKS]:
        with contextlib.suppress(OSError, InputError), file.open() as blob:
            if found := lookalike(first_bytes(blob, _HEAD_BYTES)):
                return f"{file.name}, which is {found}"
    return f"{files[0].name}: check the path, or name the format with --reader"
