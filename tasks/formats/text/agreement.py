"""Check that the CSV files of one job agree: in having headers, and in their units."""

from collections.abc import Callable, Sequence

import msgspec

from shardmill.storage.columns.types import NULL, TEXT, Record
from shardmill.storage.errors import UsageError
from shardmill.tasks.formats.text.dialect import dialect_of
from shardmill.tasks.readers.base import Layout, Probed, Role
from shardmill.tasks.readers.meanings import Meaning
from shardmill.tasks.readers.stream import Outline

_IN = "in "  # Begins the plan's note of a column's units, from which an append reads them back.


def _outlines(files: Sequence[Probed]) -> list[tuple[str, Outline]]:
    """List each different outline with the name of a file that has it, in the order of those names."""
    names = {file.probes[0].detail: file.file.name for file in files}
    return [
        (names[detail], msgspec.msgpack.decode(detail, type=Outline))
        for detail in sorted(names, key=names.__getitem__)
    ]


def check_headers(files: Sequence[Probed]) -> None:
    """Ask whether files that share no column names have headers, unless numbers under the names show it."""
    schemas = {outline.schema: name for name, outline in _outlines(files)}

    def has_sure_header(schema: Record) -> bool:
        return schema.names[:1] != ("column_1",) and any(
            kind not in (TEXT, NULL) for _, kind in schema.fields
        )

    first, *others = sorted(schemas, key=schemas.__getitem__)
    for other in others:
        if set(first.names).isdisjoint(other.names) and not (
            has_sure_header(first) and has_sure_header(other)
        ):
            raise UsageError(
                f"{schemas[first]} and {schemas[other]} share no column names, so a first line may be a row "
                "and no header: give --reader-option header=true or header=false if all files are alike, "
                "or else convert them apart"
            )


def with_units(layout: Layout, files: Sequence[Probed], keeps: Callable[[str], bool]) -> Layout:
    """Note each column's units in the layout, and ask if a file's differ from those noted before."""
    noted = {role.name: role.note.removeprefix(_IN) for role in layout.roles if role.note.startswith(_IN)}
    known = {name: (unit, "the dataset") for name, unit in noted.items()}
    for file, outline in _outlines(files):
        for name, unit in dialect_of(outline.detail).units.items():
            first, where = known.setdefault(name, (unit, file)) if keeps(name) else (unit, file)
            if first != unit and not _same_units(first, unit):
                raise UsageError(
                    f"{name!r} is in {first!r} in {where}, but in {unit!r} in {file}: convert them apart, "
                    "or give --align none to store the numbers as they are"
                )
    roles = (Role(name, "column", "", _IN + unit) for name, (unit, _) in known.items() if name not in noted)
    meanings = {name: Meaning(unit.strip("[]()")) for name, (unit, _) in known.items()}
    return msgspec.structs.replace(layout, roles=(*layout.roles, *roles), meanings=meanings)


def _same_units(first: str, second: str) -> bool:
    from shardmill.tasks.layout.alignment.units import same_units

    return same_units(first.strip("[]()"), second.strip("[]()"))
