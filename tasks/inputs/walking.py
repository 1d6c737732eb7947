"""Expand a file, a folder, a glob, a URL or a zip archive into the files that it stands for."""

import itertools
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec.structs import replace

from shardmill.storage.dataset.manifest import DATA, MANIFESTS, generation_key, newest_generation
from shardmill.storage.errors import UsageError
from shardmill.storage.evidence import inode_of
from shardmill.storage.inputs import InputFile, natural_order
from shardmill.storage.records import BOOKKEEPING, EXPORTED_CONSTANTS, digest
from shardmill.storage.stores import Entry, is_url, open_store
from shardmill.tasks.formats import FORMATS, format_named
from shardmill.tasks.jobs.spec import check_name

_MAGIC = re.compile(r"[*?[]")
_MARKERS = {marker for known in FORMATS.values() for marker in known.markers}


class Found(NamedTuple):
    """The files that one of the user's locations stands for."""

    given: str
    files: list[InputFile]
    is_named: bool  # The location is this one file.
    hidden: Sequence[InputFile] = ()


def expand(location: str, output: str, reader: str | None) -> Found:
    """List the files at a location in natural order, but for those that a job wrote to `output`."""
    folder, _, name = location.rpartition("/")
    is_bucket = is_url(location) and not is_url(folder)
    if not is_bucket and (entry := open_store(folder or "/").stat(name)):
        return Found(location, [InputFile(folder or "/", *entry)], True)
    # Folders that exist are taken literally, though their names may look like globs.
    folders = itertools.accumulate(location.split("/"), "{}/{}".format)
    magic = _MAGIC.search(location, max(map(len, filter(os.path.isdir, folders)), default=0))
    place = (location, "") if is_bucket else (folder or "/", name)
    if not magic and location != output and reader in (None, "dataset") and (found := _dataset(*place)):
        return Found(location, [found], True)
    root = location[: magic.start()].rpartition("/")[0] or "/" if magic else location
    pattern = location[len(root) :].strip("/").split("/") if magic else []
    files, hidden = [], []
    for file in _walk(root, pattern, output, _markers(reader)):
        if not file.name:
            return Found(location, [replace(file, root=place[0], name=place[1])], True)
        path = file.name.split("/")
        if _matches(pattern, path):
            files.append(file)
        elif _matches(pattern, [*path[:-1], path[-1].lstrip(".")]) and file.name.isprintable():
            hidden.append(file)
    if not files and location == output:
        raise UsageError(f"{location} is both the input and the output: write to another folder")
    if not files:
        raise UsageError(f"{location} matches no file: check the path")
    return Found(location, files, False, hidden)


def members_of(archive: InputFile, reader: str | None) -> list[InputFile]:
    """List what a zip archive holds as a folder would be listed, in names that begin with the archive's."""
    entries = replace(archive, member="/").open_folder().walk("", lambda folder: folder != "__MACOSX")
    inside = _gather("", [], list(entries), _markers(reader))
    visible = (file for file in inside if _matches([], file.name.split("/")))
    members = [
        replace(
            file, root=archive.root, name=f"{archive.name}/{file.name}".rstrip("/"), member=f"/{file.name}"
        )
        for file in sorted(visible, key=lambda file: natural_order(file.name))
    ]
    for member in members:
        check_name(member.location)
    return members


def has_changed_within(file: InputFile) -> bool:
    """Tell whether an input has changed, looking at every file of a Zarr store and not only its marker."""
    own = file.own
    if not own.marker or own.marker.startswith(MANIFESTS):
        return own.has_changed()
    markers = _MARKERS | {own.marker}
    if own.member:
        entries = list(own.open_folder().walk()) if not own.has_changed() else []
        return [each.fingerprint for each in _gather("", [], entries, markers)] != [own.fingerprint]
    return [each.fingerprint for each in _walk(own.location, [], "", markers)] != [own.fingerprint]


def _markers(reader: str | None) -> set[str]:
    """Return the file names that make a folder one input. A plug-in's count only if it is named."""
    return _MARKERS.union(format_named(reader).markers if reader else ())


def _dataset(root: str, name: str) -> InputFile | None:
    """Describe a dataset as one input. Its newest manifest is its marker, since each commit replaces that."""
    store = open_store(f"{root.rstrip('/')}/{name}")
    generation = newest_generation(store)
    manifest = store.stat(generation_key(MANIFESTS, generation)) if generation else None
    return manifest and InputFile(root, name, manifest.size, f"{manifest.stamp}/{generation}", manifest.key)


def _walk(root: str, pattern: list[str], output: str, markers: set[str]) -> list[InputFile]:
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
    files = _gather(root, pattern, [entry for entry in entries if not entry.key.startswith(written)], markers)
    return sorted(files, key=lambda file: natural_order(file.name))


def _gather(root: str, pattern: list[str], entries: list[Entry], markers: set[str]) -> list[InputFile]:
    """Make an input of each entry, except that a marked folder, such as a Zarr store, is one input."""
    marked: dict[str, Entry] = {}
    for entry in entries:
        folder, _, name = entry.key.rpartition("/")
        if name in markers and _matches(pattern, folder.split("/") if folder else []):
            marked[folder] = max(entry, marked.get(folder, entry))
    if not marked:
        return [InputFile(root, *entry) for entry in entries]
    files = []
    contents: dict[str, list[Entry]] = {}
    for entry in entries:
        above = itertools.accumulate(entry.key.split("/")[:-1], "{}/{}".format)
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
