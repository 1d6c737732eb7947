"""Choose the inputs of a job and their reader, and give each input a name that later runs will keep."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shardmill.storage.errors import UsageError
from shardmill.storage.evidence import inode_of
from shardmill.storage.inputs import InputFile, some_of
from shardmill.storage.naming import common_root, longer_names
from shardmill.tasks.inputs.addresses import reader_of_url
from shardmill.tasks.inputs.archives import check_declared_sizes, find_unpacked, is_unlisted, open_archives
from shardmill.tasks.inputs.duplicates import (
    LINKS,
    compressed_twins,
    find_unwanted,
    is_backup_name,
    refuse_copies,
    refuse_twins,
)
from shardmill.tasks.inputs.recognition import Recogniser, choose_reader, describe_other, files_of_format
from shardmill.tasks.inputs.tables import list_table, refuse_table_files, table_reader
from shardmill.tasks.inputs.walking import Found, expand
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.jobs.spec import check_name


class Choice(NamedTuple):
    """The inputs of a job, and their reader."""

    reader: str
    files: list[InputFile]
    passed_over: list[InputFile]
    reasons: Mapping[str, str] = {}  # By location, for each file passed over for more than its format.

    def why_not(self, file: InputFile) -> str:
        """Say why a file, and those like it, were passed over."""
        return self.reasons.get(file.location, f"they are not {self.reader} files")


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
    found = _named_from_known_roots([expand(location, output, options.reader) for location in inputs], known)
    # A dataset that holds links or backups already keeps them, until a sync.
    held = {file.location for file in known if mode != "sync"}
    asked_for = {
        file.location for each in found if each.is_named or is_backup_name(each.given) for file in each.files
    }
    named = {each.files[0].name for each in found if each.is_named}
    every = _by_location(found)
    reasons = find_unwanted(every, asked_for, held)
    members, voters = open_archives(_without(every, reasons), named, options)
    edited: list[tuple[str, str]] = []
    if members:
        found = [_with_members(each, members) for each in found]
        every = _by_location(found)
        reasons |= find_unwanted({at: file for at, file in every.items() if file.member}, asked_for, held)
        unpacked, edited = find_unpacked(_without(every, reasons), held)
        reasons |= unpacked
    usable = _without(every, reasons)
    formats = Recogniser(usable)
    # One file that the user singles out is read as what it is.
    if options.reader in (None, "parquet") and not (len(inputs) == 1 and found[0].is_named):
        refuse_table_files([file for file in usable if formats.may_be_of_table(file)])
    reader = options.reader or choose_reader(voters, named, formats)

    chosen: set[str] = set()
    for each in found:
        files = [file for file in each.files if file.location not in reasons]
        if not files and usable and (each.is_named or any(reasons[f.location] == LINKS for f in each.files)):
            continue  # A shell's `*` names such things too.
        if not each.is_named:
            files = files_of_format(files, reader, formats, is_forced=bool(options.reader))
            files += filter(is_unlisted, each.files)
        if not files:
            is_known = options.reader or any(formats.of(file) == reader for file in usable)
            raise UsageError(
                f"{each.given} holds no {reader if is_known else 'data'} file, only others such as "
                f"{describe_other(each.files)}"
            )
        chosen.update(file.location for file in files)
    if not chosen:
        raise UsageError(f"{some_of(inputs)} holds no {reader} file but links and backups: check the path")
    taken = {location: _with_inode(file) for location, file in every.items() if location in chosen}
    check_declared_sizes(taken.values(), options)
    twins = [*compressed_twins(taken), *(pair for pair in edited if chosen.issuperset(pair))]
    refuse_twins(twins, {file.location for file in known})
    passed_over = [*_without(every, chosen), *(file for each in found for file in each.hidden)]
    return Choice(reader, list(taken.values()), passed_over, reasons)


def _by_location(found: Sequence[Found]) -> dict[str, InputFile]:
    return {file.location: file for each in found for file in each.files}


def _without(files: Mapping[str, InputFile], locations: Container[str]) -> list[InputFile]:
    return [file for location, file in files.items() if location not in locations]


def _with_members(found: Found, members: Mapping[str, list[InputFile]]) -> Found:
    """Put each opened archive's members in its place. An archive that was named is then like a folder."""
    files = [each for file in found.files for each in members.get(file.location) or [file]]
    return found._replace(files=files, is_named=found.is_named and files == found.files)


def _with_inode(file: InputFile) -> InputFile:
    return file if file.marker else replace(file, inode=inode_of(file.location))


def _named_from_known_roots(found: list[Found], known: Iterable[InputFile]) -> list[Found]:
    """Name files from the roots that a dataset has, so that a name does not depend on the command."""
    root_of = {file.location: file.root for file in known}
    roots = sorted(set(root_of.values()), key=len, reverse=True)
    # A shell expands `*/scan.h5` before we see it, so files named outright share one root.
    shared = common_root([each.files[0].root for each in found if each.is_named])

    def renamed(file: InputFile, root: str | None) -> InputFile:
        check_name(location := file.location)
        if roots:
            above = (root for root in roots if location.startswith(f"{root.rstrip('/')}/"))
            root = root_of.get(location) or next(above, root)
        return file.under(root) if root else file

    return [
        each._replace(files=[renamed(file, shared if each.is_named else None) for file in each.files])
        for each in found
    ]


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
