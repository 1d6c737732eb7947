"""Expand files, folders, globs and URLs into the files of a job, each with a name that will not shift."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import msgspec

from shardmill.storage.dataset.manifest import DATA, MANIFESTS, generation_key, newest_generation
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import InputFile, natural_order
from shardmill.storage.records import BOOKKEEPING
from shardmill.storage.stores import Entry, is_url, open_store
from shardmill.tasks.formats import FORMATS
from shardmill.tasks.inputs.recognition import Recogniser, choose_reader, files_of_format
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.jobs.spec import check_name

_MAGIC = re.compile(r"[*?[]")
_MARKERS = [marker for known in FORMATS.values() for marker in known.markers]


class Choice(NamedTuple):
    reader: str
    files: list[InputFile]
    passed_over: list[InputFile]


class _Match(NamedTuple):
    input: str
    files: list[InputFile]
    is_named: bool  # The input is this one file.
    hidden: Sequence[InputFile] = ()


def find_inputs(
    inputs: Sequence[str], output: str, options: ReadOptions, known: Iterable[InputFile] = ()
) -> Choice:
    """The files in input order. `known` are a dataset's own, whose roots go on naming what is under them.

    Files named outright are always inputs, so that a damaged one fails by name.
    """
    matches = [_expand(location, output, options.reader) for location in inputs]
    namer = _Namer(known, [match.files[0].root for match in matches if match.is_named])
    matches = [
        match._replace(files=[namer.rename(file, match.is_named) for file in match.files])
        for match in matches
    ]
    found = {file.location: file for match in matches for file in match.files}
    formats = Recogniser(found.values())
    named = {match.files[0].name for match in matches if match.is_named}
    reader = options.reader or choose_reader(list(found.values()), named, formats)
    chosen: set[str] = set()
    for match in matches:
        files = match.files
        if not match.is_named:
            files = files_of_format(files, reader, formats, is_forced=bool(options.reader))
        if not files:
            is_known = options.reader or any(formats.of(file) == reader for file in found.values())
            raise UsageError(
                f"{match.input} holds no {reader if is_known else 'data'} file, only others such as "
                f"{match.files[0].name}: check the path, or name the format with --reader"
            )
        chosen.update(file.location for file in files)
    files = [file for location, file in found.items() if location in chosen]
    _refuse_collisions(files)
    others = [file for location, file in found.items() if location not in chosen]
    return Choice(reader, files, [*others, *(file for match in matches for file in match.hidden)])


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
            return _Match(location, [msgspec.structs.replace(file, root=place[0], name=place[1])], True)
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
    """A dataset as one input. Each commit removes the manifest before it, so that marks its state."""
    store = open_store(f"{root.rstrip('/')}/{name}")
    generation = newest_generation(store)
    manifest = store.stat(generation_key(MANIFESTS, generation)) if generation else None
    return manifest and InputFile(root, name, manifest.size, f"{manifest.stamp}/{generation}", manifest.key)


def _walk(root: str, pattern: list[str], output: str) -> list[InputFile]:
    """Leave out hidden folders, and the datasets that this or an earlier job wrote among the inputs."""
    datasets = {os.path.relpath(os.path.realpath(output), os.path.realpath(root))}

    def enter(folder: str) -> bool:
        if os.path.basename(folder) == BOOKKEEPING:
            datasets.add(os.path.dirname(folder))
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
    return files + [InputFile.of_folder(root, name, marked[name], held) for name, held in contents.items()]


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


def common_root(folders: Sequence[str]) -> str | None:
    """The deepest folder that holds all of these, if they are on one file system or in one bucket."""
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    shared = "/".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
    if any(map(is_url, folders)):
        return shared if is_url(shared) else None
    return shared or "/"


def _refuse_collisions(files: Iterable[InputFile]) -> None:
    seen: dict[str, InputFile] = {}
    for file in files:
        if (other := seen.setdefault(file.name, file)) is not file:
            raise name_collision(other, file)


def name_collision(first: InputFile, second: InputFile) -> UsageError:
    return UsageError(
        f"{first.location} and {second.location} would both be the source {first.name!r}: "
        "give a folder above both as the input, or a glob that starts there"
    )
