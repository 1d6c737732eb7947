"""Decide which zip archives among a job's files to open, and which of their members are inputs."""

import functools
import itertools
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import open_store
from shardmill.tasks.inputs.recognition import Recogniser
from shardmill.tasks.inputs.walking import members_of
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.readers.settings import common_settings

UNPACKED = "they are both in an archive and unpacked"


class Archives(NamedTuple):
    members: dict[str, list[InputFile]]  # By the archive's location.
    voters: list[InputFile]  # The files and members that have a say in the choice of a reader.


def open_archives(files: Sequence[InputFile], named: Collection[str], options: ReadOptions) -> Archives:
    """List the members of the archives among `files`. `named` are the names that the user gave outright.

    Archives that are outweighed by the loose data beside them may be code or a saved model. They have no
    say in the reader, and are opened only if their names end in `.zip`.
    """
    formats = Recogniser(files)
    zips = [file for file in files if formats.is_archive(file)]
    if not zips or options.revision < 2 or options.reader == "binary":
        return Archives({}, list(files))
    are_main = sum(file.size for file in zips) > sum(file.size for file in files if formats.of(file))
    members: dict[str, list[InputFile]] = {}
    voters: list[InputFile] = []
    for archive in zips:
        has_say = are_main or archive.name in named
        if has_say or archive.name.lower().endswith(".zip"):
            try:
                members[archive.location] = members_of(archive, options.reader)
            except InputError:  # Opening this stand-in raises the same error, so the archive fails by name.
                members[archive.location] = [replace(archive, member="/")]
            voters += members[archive.location] * has_say
    return Archives(members, [file for file in files if file.location not in members] + voters)


def is_unlisted(file: InputFile) -> bool:
    """Whether this is a damaged or nested archive. Its members may be of any format, so it must fail."""
    return (file.member == "/" or file.is_nested_archive) and not file.marker


def find_unpacked(
    files: Sequence[InputFile], held: Collection[str]
) -> tuple[dict[str, str], list[tuple[str, str]]]:
    """Find the members of archives that have also been unpacked.

    Return the reason to pass over one of each equal pair, by location: the member goes, unless a dataset has
    it among the locations that are `held`. Return also the locations of each pair that differs.
    """
    loose = {file.location: file for file in files if not file.member}
    namesakes: dict[str, list[str]] = {}
    for location in loose:
        namesakes.setdefault(location.rpartition("/")[2], []).append(location)
    archives: dict[str, list[InputFile]] = {}
    for member in (file for file in files if file.member and not is_unlisted(file)):
        archives.setdefault(member.archive, []).append(member)
    stamp_of = functools.cache(_stamp_of)

    def copy_in(folder: str, member: InputFile) -> InputFile | None:
        return loose.get(f"{folder}{member.member}".rstrip("/"))

    def is_equal(copy: InputFile | None, member: InputFile) -> bool:
        return bool(copy and copy.size == member.size and (member.marker or stamp_of(copy) == member.stamp))

    reasons, explained, unequal = {}, set(), []
    for archive, members in archives.items():
        folders = [archive.rpartition("/")[0], archive.rpartition(".")[0]]
        if not any(member.marker for member in members):  # Those are compared by size alone.
            # Away from the archive, equal files may be chance, unless the folder has all of its names too.
            first = members[0].member
            for folder in (at.removesuffix(first) for at in namesakes.get(first.rpartition("/")[2], ())):
                if all(copy_in(folder, member) for member in members):
                    equal = sum(is_equal(copy_in(folder, member), member) for member in members)
                    folders += [folder] * (2 * equal >= len(members))
        for member, folder in itertools.product(members, folders):
            if not (copy := copy_in(folder, member)):
                continue
            if is_equal(copy, member):
                reasons[copy.location if member.location in held else member.location] = UNPACKED
                explained.add(copy.location)
            else:
                unequal.append((member.location, copy.location))
    # A file that came out of one archive is no edited copy of its namesake in another.
    return reasons, [pair for pair in unequal if pair[1] not in explained]


def _stamp_of(file: InputFile) -> str:
    from shardmill.storage.stores.archives import crc_stamp  # Most jobs need not load zipfile.

    crc = 0
    with file.open() as blob:
        for block in blob.blocks():
            crc = zlib.crc32(block, crc)
    return crc_stamp(crc)


def check_declared_sizes(files: Iterable[InputFile], options: ReadOptions) -> None:
    """Refuse an archive whose chosen members declare too many bytes. No member is read past its own."""
    declared = Counter[str]()
    for file in files:
        if file.member:
            declared[file.archive] += file.size
    for location, size in declared.items():
        folder, _, name = location.rpartition("/")
        if entry := open_store(folder or "/").stat(name):
            try:
                common_settings(options).check_expansion(size, entry.size, location)
            except InputError as error:
                raise UsageError(str(error)) from None
