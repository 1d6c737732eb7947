"""Expand files, folders, globs and URLs into the files of a job, each with a name that will not shift."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec.structs import replace

from shardmill.storage.dataset.manifest import DATA, MANIFESTS, generation_key, newest_generation
from shardmill.storage.errors import UsageError
from shardmill.storage.evidence import inode_of
from shardmill.storage.inputs import InputFile, natural_order, some_of
from shardmill.storage.naming import common_root, longer_names
from shardmill.storage.records import BOOKKEEPING, EXPORTED_CONSTANTS, digest
from shardmill.storage.stores import Entry, is_url, open_store
from shardmill.tasks.formats import FORMATS
from shardmill.tasks.inputs.addresses import reader_of_url
from shardmill.tasks.inputs.archives import check_expansion, find_unpacked, is_unlisted, open_archives
from shardmill.tasks.inputs.duplicates import (
    LINKS,
    find_unwanted,
    is_backup_name,
    refuse_compressed_twins,
    refuse_copies,
)
from shardmill.tasks.inputs.recognition import Recogniser, choose_reader, describe_other, files_of_format
from shardmill.tasks.inputs.tables import list_table, refuse_table_files, table_reader
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.jobs.spec import check_name

_MAGIC = re.compile(r"[*?[]")
_MARKERS = [marker for known in FORMATS.values() for marker in known.markers]


class Choice(NamedTuple):
    """The inputs of a job, and their reader."""

    reader: str
    files: list[InputFile]
    passed_over: list[InputFile]
    reasons: Mapping[str, str] = {}  # By location, for each file passed over for more than its format.


class _Match(NamedTuple):
    input: str
    files: list[InputFile]
    is_named: bool  # The input is this one file.
    hidden: Sequence[InputFile] = ()


def find_inputs(
    inputs: Sequence[str],
    output: str,
    options: ReadOptions,
    known: Iterable[InputFile] = (),
    mode: str = "create",
) -> Choice:
    """List a job's inputs in order, and choose their reader.

    `known` are the inputs of the dataset that the job extends in the save `mode`. An `output` that ends in a
    slash is that of an export, and none of its files is an input.
    """
    reader = table_reader(inputs[0], options.reader)
    # Asking a store about each of thousands of files would be slow. A table among files is refused later.
    readers = {at: table_reader(at, options.reader) if reader else reader_of_url(at) for at in inputs}
    if other := next((location for location in inputs if readers[location] != reader), None):
        raise UsageError(
            f"{inputs[0]} and {other} need different readers: convert them apart, or concat frames"
        )
    held = list(known)
    if reader:
        options = replace(options, reader=reader)
        choice = Choice(reader, [file for at in readers for file in list_table(at, options, mode, held)], [])
    else:
        choice = _find_files(inputs, output, options, held, mode)
    if held:  # Any other file that joins a dataset is named once it is known to be new.
        return choice._replace(files=_with_lengthened_names(choice.files, held))
    if len(inputs) == 1:
        return choice
    refuse_copies(choice.files)
    return choice._replace(files=named_apart(choice.files))


def _find_files(
    inputs: Sequence[str], output: str, options: ReadOptions, known: list[InputFile], mode: str
) -> Choice:
    """Expand files, folders and globs. Files named outright are inputs, so a damaged one fails by name."""
    matches = [_expand(location, output, options.reader) for location in inputs]
    namer = _Namer(known, [match.files[0].root for match in matches if match.is_named])
    matches = [
        match._replace(files=[namer.rename(file, match.is_named) for file in match.files])
        for match in matches
    ]
    found = {file.location: file for match in matches for file in match.files}
    # A dataset that holds such files already keeps them, until a sync.
    held = {file.location for file in known if mode != "sync"}
    asked_for = {
        file.location
        for match in matches
        if match.is_named or is_backup_name(match.input)
        for file in match.files
    }
    reasons = find_unwanted(list(found.values()), asked_for, held)
    usable = [file for location, file in found.items() if location not in reasons]
    named = {match.files[0].name for match in matches if match.is_named}
    members, voters = open_archives(usable, named, options, _members)
    if members:
        matches = [_with_members(match, members) for match in matches]
        found = {file.location: file for match in matches for file in match.files}
        reasons |= find_unwanted([file for file in found.values() if file.member], asked_for, held)
        reasons |= find_unpacked([file for file in found.values() if file.location not in reasons], held)
        usable = [file for location, file in found.items() if location not in reasons]
    formats = Recogniser(usable)
    # One file that the user singles out is read as what it is.
    if options.reader in (None, "parquet") and not (len(inputs) == 1 and matches[0].is_named):
        refuse_table_files(
            [file for file in usable if formats.of(file) == "parquet" or file.name.endswith(".lance")]
        )
    reader = options.reader or choose_reader(voters, named, formats)
    chosen: set[str] = set()
    for match in matches:
        files = [file for file in match.files if file.location not in reasons]
        if (
            not files
            and usable
            and (match.is_named or any(reasons[file.location] == LINKS for file in match.files))
        ):
            continue  # A shell's `*` names such things too.
        if not match.is_named:
            files = files_of_format(files, reader, formats, is_forced=bool(options.reader))
            files += filter(is_unlisted, match.files)
        if not files:
            is_known = options.reader or any(formats.of(file) == reader for file in usable)
            raise UsageError(
                f"{match.input} holds no {reader if is_known else 'data'} file, only others such as "
                f"{describe_other(match.files)}"
            )
        chosen.update(file.location for file in files)
    files = [_with_inode(file) for location, file in found.items() if location in chosen]
    if not files:
        raise UsageError(f"{some_of(inputs)} holds no {reader} file but links and backups: check the path")
    check_expansion(files, options)
    refuse_compressed_twins(files, {file.location for file in known})
    others = [file for location, file in found.items() if location not in chosen]
    return Choice(reader, files, [*others, *(file for match in matches for file in match.hidden)], reasons)


def _members(archive: InputFile) -> list[InputFile]:
    """List what a zip archive holds as a folder would be listed, in names that begin with the archive's."""
    entries = replace(archive, member="/").open_folder().walk("", lambda folder: folder != "__MACOSX")
    visible = (file for file in _gather("", [], list(entries)) if _matches([], file.name.split("/")))
    members = [
        replace(
            file, root=archive.root, name=f"{archive.name}/{file.name}".rstrip("/"), member=f"/{file.name}"
        )
        for file in sorted(visible, key=lambda file: natural_order(file.name))
    ]
    for member in members:
        check_name(member.location)
    return members


def _with_members(match: _Match, members: Mapping[str, list[InputFile]]) -> _Match:
    """Put each opened archive's members in its place. An archive that was named is then like a folder."""
    files = [each for file in match.files for each in members.get(file.location) or [file]]
    return match._replace(files=files, is_named=match.is_named and files == match.files)


def _with_inode(file: InputFile) -> InputFile:
    return file if file.marker else replace(file, inode=inode_of(file.location))


def has_changed_within(file: InputFile) -> bool:
    """Tell whether an input has changed, looking at every file of a Zarr store and not only its marker."""
    own = file.own
    if own.marker not in _MARKERS:
        return own.has_changed()
    if own.member:
        entries = list(own.open_folder().walk()) if not own.has_changed() else []
        return [each.fingerprint for each in _gather("", [], entries)] != [own.fingerprint]
    return [each.fingerprint for each in _walk(own.location, [], "")] != [own.fingerprint]


def _expand(location: str, output: str, reader: str | None) -> _Match:
    folder, _, name = location.rpartition("/")
    is_bucket = is_url(location) and not is_url(folder)
    if not is_bucket and (entry := open_store(folder or "/").stat(name)):
        return _Match(location, [InputFile(folder or "/", *entry)], True)
    # Folders that exist are taken literally, though their names may look like globs.
    folders = itertools.accumulate(location.split("/"), "{}/{}".format)
    magic = _MAGIC.search(location, max(map(len, filter(os.path.isdir, folders)), default=0))
    place = (location, "") if is_bucket else (folder or "/", name)
    if not magic and location != output and reader in (None, "dataset") and (found := _dataset(*place)):
        return _Match(location, [found], True)
    root = location[: magic.start()].rpartition("/")[0] or "/" if magic else location
    pattern = location[len(root) :].strip("/").split("/") if magic else []
    files, hidden = [], []
    for file in _walk(root, pattern, output):
        if not file.name:
            return _Match(location, [replace(file, root=place[0], name=place[1])], True)
        path = file.name.split("/")
        if _matches(pattern, path):
            files.append(file)
        elif _matches(pattern, [*path[:-1], path[-1].lstrip(".")]) and file.name.isprintable():
            hidden.append(file)
    if not files and location == output:
        raise UsageError(f"{location} is both the input and the output: write to another folder")
    if not files:
        raise UsageError(f"{location} matches no file: check the path")
    return _Match(location, files, False, hidden)


def _dataset(root: str, name: str) -> InputFile | None:
    """Describe a dataset as one input. Its newest manifest is its marker, since each commit replaces that."""
    store = open_store(f"{root.rstrip('/')}/{name}")
    generation = newest_generation(store)
    manifest = store.stat(generation_key(MANIFESTS, generation)) if generation else None
    return manifest and InputFile(root, name, manifest.size, f"{manifest.stamp}/{generation}", manifest.key)


def _walk(root: str, pattern: list[str], output: str) -> list[InputFile]:
    """List the files under a folder, but for hidden folders and the parts of any dataset there."""
    datasets = {os.path.relpath(os.path.realpath(output), os.path.realpath(root))} if output else set()
    exported = min(datasets) if output.endswith("/") else None

    def enter(folder: str) -> bool:
        if os.path.basename(folder) == BOOKKEEPING:
            datasets.add(os.path.dirname(folder))
            return False
        if os.path.basename(folder) == EXPORTED_CONSTANTS or folder == exported:
            return False
        return _matches(pattern, folder.split("/"), partly=True)

    entries = list(open_store(root).walk("", enter))
    written = tuple(os.path.normpath(f"{dataset or '.'}/{DATA}/part-") for dataset in datasets)
    files = _gather(root, pattern, [entry for entry in entries if not entry.key.startswith(written)])
    return sorted(files, key=lambda file: natural_order(file.name))


def _gather(root: str, pattern: list[str], entries: list[Entry]) -> list[InputFile]:
    """The entries as files, but with each outermost marked folder that the pattern matches as one."""
    marked: dict[str, Entry] = {}
    for entry in entries:
        folder, _, name = entry.key.rpartition("/")
        if name in _MARKERS and _matches(pattern, folder.split("/") if folder else []):
            marked[folder] = max(entry, marked.get(folder, entry))
    files = []
    contents: dict[str, list[Entry]] = {}
    for entry in entries:
        above = itertools.accumulate(entry.key.split("/")[:-1], "{}/{}".format) if marked else ()
        owner = next((folder for folder in ("", *above) if folder in marked), None)
        if owner is None:
            files.append(InputFile(root, *entry))
        else:
            contents.setdefault(owner, []).append(entry)
    return files + [_folder_input(root, name, marked[name], held) for name, held in contents.items()]


def _folder_input(root: str, name: str, marker: Entry, entries: list[Entry]) -> InputFile:
    inode = (
        ""
        if is_url(root) or not root
        else digest(sorted(inode_of(f"{root}/{entry.key}") for entry in entries))
    )
    return replace(InputFile.of_folder(root, name, marker, entries), inode=inode)


def _matches(pattern: list[str], path: list[str], *, partly: bool = False) -> bool:
    """Whether the pattern matches the path or a folder above it; with `partly`, or might further down."""
    if not path:
        return partly or not pattern
    is_visible = not path[0].startswith(".")
    if not pattern:
        return is_visible and _matches(pattern, path[1:], partly=partly)
    if pattern[0] == "**":
        return _matches(pattern[1:], path, partly=partly) or (
            is_visible and _matches(pattern, path[1:], partly=partly)
        )
    is_match = fnmatchcase(path[0], pattern[0]) and (is_visible or pattern[0].startswith("."))
    return is_match and _matches(pattern[1:], path[1:], partly=partly)


class _Namer:
    """Names files from the roots that a dataset knows, so that a name does not depend on the command."""

    def __init__(self, known: Iterable[InputFile], named_folders: list[str]) -> None:
        self._known = {file.location: file.root for file in known}
        self._roots = sorted(set(self._known.values()), key=len, reverse=True)
        # A shell expands `*/scan.h5` before we see it, so files named outright share one root.
        self._named_root = common_root(named_folders)

    def rename(self, file: InputFile, is_named: bool) -> InputFile:
        location = file.location
        check_name(location)
        above = (root for root in self._roots if location.startswith(f"{root.rstrip('/')}/"))
        root = self._known.get(location) or next(above, None) or (self._named_root if is_named else None)
        return file.under(root) if root else file


def _with_lengthened_names(files: list[InputFile], held: Iterable[InputFile]) -> list[InputFile]:
    """Give back the folders that were put before a held file's name when that was taken."""
    names = {(file.location, file.path): file.name for file in held if file.name.endswith(f"/{file.path}")}
    if not names:
        return files
    return [file.named(names.get((file.location, file.name), file.name)) for file in files]


def named_apart(files: Iterable[InputFile]) -> list[InputFile]:
    """Give each file a name that no earlier one has, as appending them in turn would."""
    taken: set[str] = set()
    return [take_name(file, taken) for file in files]


def take_name(file: InputFile, taken: set[str]) -> InputFile:
    """Give a file the shortest of its names that is free, and add that to `taken`."""
    if file.name in taken:
        file = file.named(next(name for name in longer_names(file.root, file.name) if name not in taken))
    taken.add(file.name)
    return file
