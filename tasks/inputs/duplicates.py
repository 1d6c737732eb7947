"""Pass over what would put the same data in a dataset twice, and what cannot be read as a file at all."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.evidence import checksum_of
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import is_url
from shardmill.tasks.readers.format import COMPRESSED_SUFFIX

LINKS = "they are links to other inputs"
BACKUPS = "they are backups or unfinished downloads"
SPECIAL = "they are pipes, sockets or devices"

_BACKUP = re.compile(r"(~|\.(bak|backup|part|partial|filepart|crdownload|download|tmp|temp))(/|$)", re.I)
_MAYBE_BACKUP = re.compile(rf"{_BACKUP.pattern}|\.(old|orig|bak\.?\d+|~\d+~)$", re.I)
_RECORDING = re.compile(r"(/[^/]+)\1*\.sigmf(-meta)?$")  # `a.sigmf` unpacks to `a/a.sigmf-meta`.
_MOST_HOPS = 40  # Linux's own limit.


def find_unwanted(
    files: Mapping[str, InputFile], asked_for: Collection[str], held: Collection[str]
) -> dict[str, str]:
    """Return the reason to pass over each file that has one. Files and reasons go by location.

    `asked_for` are the locations that the user named outright, and `held` those that a dataset is to keep.
    """
    reasons = dict.fromkeys(_find_special(files.values()), SPECIAL)
    reasons |= {location: BACKUPS for location in _find_backups(files, asked_for) if location not in held}
    links = _find_links(
        at for at, file in files.items() if at not in reasons and not file.member and not is_url(at)
    )
    return reasons | {link: LINKS for link, target in links.items() if not (link in held and target in held)}


def is_backup_name(path: str) -> bool:
    return _BACKUP.search(path.rpartition("/")[2]) is not None


def _find_special(files: Iterable[InputFile]) -> set[str]:
    """Return the locations of pipes, sockets and devices, which may never answer when they are opened."""
    empty = (file.location for file in files if not file.size and file.stamp and not file.marker)
    return {path for path in empty if not is_url(path) and os.path.exists(path) and not os.path.isfile(path)}


def _find_backups(files: Mapping[str, InputFile], asked_for: Collection[str]) -> set[str]:
    """Return the locations of backups and unfinished downloads.

    One that is `asked_for`, by its name or its suffix, counts only if its original is there too.
    """
    return {
        location
        for location, file in files.items()
        if _MAYBE_BACKUP.search(file.name)
        and (
            (_BACKUP.search(file.name) and location not in asked_for)
            or re.sub(r"(\.~\d+~|~|\.bak\.\d+|\.[^./]*)$", "", location, count=1) in files
        )
    }


def _find_links(paths: Iterable[str]) -> dict[str, str]:
    """Map each path that is only another way to one of the others to that other.

    Links that merely end at the same place, as in a content cache, are not among them.
    """
    real = functools.cache(os.path.realpath)
    ways: dict[str, list[str]] = {}
    for path in paths:
        ways.setdefault(_entry_of(path, real), []).append(path)
    kept = {entry: min(same, key=_folder_links) if same[1:] else same[0] for entry, same in ways.items()}
    links: dict[str, str] = {}
    for entry, same in ways.items():
        if (hops := _hops(entry, real)) or same[1:]:
            target = next((kept[hop] for hop in hops if hop in kept), kept[entry])
            links |= {path: target for path in same if path != target}
    return links


def _entry_of(path: str, real: Callable[[str], str]) -> str:
    """Return the real path of a folder's entry, which may itself be a link."""
    folder, _, name = path.rstrip("/").rpartition("/")
    return f"{real(folder or '/').rstrip('/')}/{name}"


def _hops(entry: str, real: Callable[[str], str]) -> list[str]:
    """List each entry that a link leads through. A loop of links has none, and so fails by name."""
    hops: list[str] = []
    while os.path.islink(entry) and len(hops) < _MOST_HOPS:
        hops.append(entry := _entry_of(os.path.join(os.path.dirname(entry), os.readlink(entry)), real))
    return hops if len(hops) < _MOST_HOPS else []


def _folder_links(path: str) -> int:
    """Count the links that are followed on the way to a file's folder."""
    folders = filter(None, itertools.accumulate(path.split("/")[:-1], "{}/{}".format))
    return sum(len(_hops(_entry_of(folder, os.path.realpath), os.path.realpath)) for folder in folders)


def however_packed(location: str) -> str:
    """Return a key that a file shares with its compressed copy, and a SigMF recording with its archive."""
    stem, dot, suffix = location.rpartition(".")
    plain = stem if COMPRESSED_SUFFIX.match(dot + suffix) else location
    return _RECORDING.sub(r"\1.sigmf", plain) if ".sigmf" in plain else plain


def compressed_twins(locations: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each pair such as `a.csv` and `a.csv.gz`."""
    seen: dict[str, str] = {}
    for location in locations:
        if (twin := seen.setdefault(however_packed(location), location)) != location:
            yield twin, location


def refuse_twins(twins: Iterable[tuple[str, str]], held: Collection[str]) -> None:
    """Refuse two locations that may be versions of one file, unless the dataset holds both already."""
    for first, second in twins:
        if not (first in held and second in held):
            raise UsageError(
                f"{first} and {second} may hold the same rows: choose one with a glob, "
                "or rename one if they differ"
            )


def refuse_copies(files: Iterable[InputFile]) -> None:
    """Refuse files of one name in several input folders, if their contents seem equal too."""
    seen: dict[tuple[str, int], InputFile] = {}
    for file in files:
        first = seen.setdefault((file.name, file.size), file)
        if first is not file and _seem_equal(first, file):
            raise UsageError(
                f"{first.location} and {file.location} seem to be copies, whose rows would repeat: "
                "leave one out, or to keep both, give a folder above them or a glob that starts there"
            )


def _seem_equal(first: InputFile, second: InputFile) -> bool:
    if first.address:
        return first.stamp == second.stamp
    try:
        if not first.marker:
            return checksum_of(first) == checksum_of(second)
        ours, theirs = first.open_folder(), second.open_folder()
        return all(ours.read(entry.key) == theirs.read(entry.key) for entry in ours.walk())
    except (PermissionError, FileNotFoundError, InputError):  # If it matters, reading it fails and says why.
        return False
