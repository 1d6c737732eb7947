"""Act on what the probes have learnt about the other files that each input draws on."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shardmill.storage import records
from shardmill.storage.evidence import checksum_of, current_state
from shardmill.storage.inputs import Dependency, Failure, InputFile, some_of
from shardmill.storage.stores import is_url
from shardmill.tasks.inputs.walking import has_changed_within
from shardmill.tasks.jobs.options import RunOptions
from shardmill.tasks.planning.identity import Place
from shardmill.tasks.planning.listing import Listing, passed_over_note
from shardmill.tasks.readers.base import Probe, Probed

ABSORBED = "other inputs draw on them, and give their rows"


class Absorbed(NamedTuple):
    """A file whose rows another input gives."""

    owner: InputFile
    record: InputFile  # The owner's, of this file.


class Settled(NamedTuple):
    listing: Listing
    probed: list[Probed]
    failures: list[Failure]


def real_place(file: InputFile, need: InputFile | None = None) -> Place:
    """Return where a file, or one that it needs, is once links are resolved."""
    location = (need or file.own).location
    return file.sides, location if is_url(location) else os.path.realpath(location)


def absorbed_by(files: Iterable[InputFile]) -> dict[Place, Absorbed]:
    """Find the files whose rows these inputs give through links, keyed by their real places."""
    return {
        real_place(file, needed): Absorbed(file, needed)
        for file in files
        if file.own.needs
        for need, needed in zip(file.own.needs, file.own.needed_files(), strict=True)
        if need.is_absorbed and needed.stamp
    }


def with_checksums(file: InputFile, probe: Probe) -> Probe:
    """Add to a first probe the checksums by which its file, and each that it needs, will be known again."""

    def checksum(file: InputFile) -> str:
        return checksum_of(file) if file.inode and not file.marker else ""  # A store's ETag does as well.

    if needs := probe.remarks.needs:
        needed = replace(file.own, needs=needs).needed_files()
        needs = tuple(
            replace(need, file=replace(need.file, checksum=checksum(each)))
            for need, each in zip(needs, needed, strict=True)
        )
        probe = replace(probe, remarks=replace(probe.remarks, needs=needs))
    return replace(probe, checksum=checksum(file.own))


def has_stale_needs(probed: Probed) -> bool:
    """Whether a file that a probe needed is no longer as the probe found it."""
    needed = with_findings(probed).own.needed_files()
    return any(current_state(need) != replace(need, checksum="") for need in needed)


def with_findings(probed: Probed) -> InputFile:
    """Complete the record of a file with the checksum and the needs that its probes found."""
    needs = {
        (need.file.root, need.file.name): need for probe in probed.probes for need in probe.remarks.needs
    }
    own = replace(probed.file.own, checksum=probed.probes[0].checksum, needs=tuple(needs.values()))
    return probed.file.with_own(own)


def settle_inputs(
    listing: Listing, probed: Sequence[Probed], failed: Collection[str], options: RunOptions
) -> Settled:
    """Complete the records of the fresh files, and leave out each file whose rows another gives.

    If the dataset already holds such a file, `sync` drops it, and in any other mode the newcomer fails.
    """
    completed = {each.file.name: with_findings(each) for each in probed}
    fresh = [completed.get(file.name, file) for file in listing.fresh]
    if not any(file.own.needs for file in fresh):
        return Settled(replace(listing, fresh=fresh), list(probed), [])
    held = {file.name: file for dataset in listing.carried for file in dataset.catalog.files}
    held |= {file.name: file for file in listing.moved}
    held = {name: file for name, file in held.items() if name not in listing.gone}
    by_name = held | {file.name: file for file in fresh}
    owners = dict(_owners(list(by_name.values()), absorbed_by(fresh)))
    stored = {name: owner for name, owner in owners.items() if name in held and owner not in failed}
    failures = [] if options.delete else list(_lost_needs(fresh, held))
    if options.mode != "sync":
        cause = "it draws on {}, whose rows the dataset holds: use --mode sync, which replaces them"
        failures += [Failure(owner, cause.format(name)) for name, owner in stored.items()]
        stored = {}
    listing = replace(
        listing,
        fresh=[file for file in fresh if file.name not in owners],
        gone=[*listing.gone, *stored, *(name for name in owners if name not in held)],  # Some were skipped.
        notes=[*listing.notes, *passed_over_note(ABSORBED, list(owners))],
    )
    kept = [_tied_to_needs(each, completed[each.file.name]) for each in _without(probed, fresh, owners)]
    return Settled(listing, kept, failures)


def _lost_needs(fresh: Sequence[InputFile], held: Mapping[str, InputFile]) -> Iterator[Failure]:
    """Fail each changed file that lacks a file which its stored rows came from, as if on an absent disk."""
    for file in (file for file in fresh if file.name in held):
        had = {need.file.name for need in held[file.name].own.needs if need.file.stamp}
        if lost := [
            need.file.name for need in file.own.needs if not need.file.stamp and need.file.name in had
        ]:
            yield Failure(
                file.name, f"{some_of(lost)} is gone: restore it, or add --delete to drop its values"
            )


def without_absorbed(probed: Sequence[Probed]) -> list[Probed]:
    """Leave out each file whose rows another of them gives."""
    files = [with_findings(each) for each in probed]
    return _without(probed, files, dict(_owners(files, absorbed_by(files))))


def with_loaded_files(listing: Listing, loaded: Mapping[str, Iterable[Dependency]]) -> Listing:
    """Add to the needs of each table the files that its rows load, which are given by its location."""
    fresh = [
        file.with_own(replace(file.own, needs=(*file.own.needs, *loaded[file.own.location])))
        if file.own.location in loaded
        else file
        for file in listing.fresh
    ]
    return replace(listing, fresh=fresh)


def _owners(files: Sequence[InputFile], absorbed: Mapping[Place, Absorbed]) -> Iterator[tuple[str, str]]:
    """Yield the name of each absorbed file and of its owner. Of files that draw on each other, both stay."""
    for file in files if absorbed else ():
        found = absorbed.get(real_place(file))
        if found and real_place(found.owner) not in absorbed_by([file]):
            yield file.name, found.owner.name


def _without(probed: Sequence[Probed], files: Iterable[InputFile], names: Collection[str]) -> list[Probed]:
    """Leave out the named ones of `files`. A side that loses some must not seem to have had failures."""
    lost = Counter(
        file.sides[:depth] for file in files if file.name in names for depth in range(len(file.sides) + 1)
    )

    def recounted(file: InputFile, above: tuple[int, ...] = ()) -> InputFile:
        if not (via := file.via):
            return file
        side = (*above, via.side)
        return replace(file, via=replace(via, file=recounted(via.file, side), peers=via.peers - lost[side]))

    return [each._replace(file=recounted(each.file)) for each in probed if each.file.name not in names]


def _tied_to_needs(probed: Probed, completed: InputFile) -> Probed:
    """Put a digest of a file's needs in its record, so that work done with other versions is not reused."""
    if not completed.own.needs:
        return probed
    own = replace(probed.file.own, checksum=records.digest(completed.own.needs))
    return probed._replace(file=probed.file.with_own(own))


def changed_since_probed(files: Iterable[InputFile], failed: Collection[str]) -> list[Failure]:
    """Fail the inputs whose chunks or needed files have changed, which is too costly to ask per split."""
    compound = (file for file in files if (file.own.needs or file.own.marker) and file.name not in failed)
    cause = "a file that it is read from changed meanwhile: run again once that is complete"
    return [Failure(file.name, cause) for file in compound if has_changed_within(file)]
