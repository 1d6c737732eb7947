"""What a dataset holds, how it was read, and what was left out."""

import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from shardmill.dataset.core import open
from shardmill.dataset.display import brief
from shardmill.dataset.summary import Summary
from shardmill.report.outcomes import count, size, skipped_lines, table_lines
from shardmill.storage.columns.decode import map_values
from shardmill.storage.columns.types import Record, Type
from shardmill.storage.dataset.manifest import Encoding
from shardmill.storage.inputs import Failure, some_of
from shardmill.tasks.jobs.units import Role
from shardmill.tasks.readers.base import Layout

_FIRST_ROWS = 2
_MOST_LINES = 100


class Overview(msgspec.Struct):
    rows: int
    parts: int
    nbytes: int
    encoding: Encoding
    columns: dict[str, str]  # Their types.
    fields: dict[str, str]  # The same, with each record's fields in its place.
    first_rows: list[dict[str, str]]  # Each field's value in brief.
    sources: int
    first_source: str | None
    constants: dict[str, str]  # Of the first source, in brief.
    sentence: str | None  # None if the rows were not all read from files in one way.
    notes: list[str]
    roles: list[Role]
    skipped: list[Failure]
    summary: Summary | None

    def lines(self) -> Iterator[str]:
        packing = "" if self.encoding.compression == "none" else f", {self.encoding.compression}"
        yield (
            f"{count(self.rows, 'row')} in {count(self.parts, 'part')} ({size(self.nbytes)}, "
            f"{self.encoding.format}{packing}) from {count(self.sources, 'source')}."
        )
        yield from filter(None, [self.sentence, *self.notes])
        noted = {role.name: role.note for role in self.roles if role.role == "column"}
        columns = [
            (name, kind, *(row[name] for row in self.first_rows), noted.get(name, ""))
            for name, kind in self.fields.items()
        ]
        yield from _section("Columns and first rows:", columns)
        yield from _section(f"Constants of {self.first_source}:", list(self.constants.items()))
        others = [r.name for r in self.roles if r.role == "constant" and r.name not in self.constants]
        if others:
            yield from ("", f"Other constants: {some_of(others, 20)}")
        yield from _section("Excluded:", [(r.name, r.note) for r in self.roles if r.role == "excluded"])
        if self.skipped:
            yield from ("", *skipped_lines(self.skipped))
        if self.summary:
            yield from ("", "Statistics:", *table_lines(self.summary.cells()))


def _section(heading: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        yield from ("", heading, *table_lines(rows[:_MOST_LINES]))
    if len(rows) > _MOST_LINES:
        yield f"  and {len(rows) - _MOST_LINES:,} more; --json lists them all"


def _fields(prefix: str, record: Record, values: dict[str, Any]) -> Iterator[tuple[str, Type, Any]]:
    for name, kind in record.fields:
        if isinstance(kind, Record) and isinstance(values[name], dict):
            yield from _fields(f"{prefix}{name}.", kind, values[name])
        else:
            yield prefix + name, kind, values[name]


def describe(location: str | os.PathLike[str], *, with_summary: bool = False) -> Overview:
    """Gather what `shardmill show` prints. Only `with_summary` reads more than the first rows."""
    dataset = open(location)
    (snapshot,) = dataset._fetcher.table.snapshots
    catalog, sources = snapshot.catalog, dataset.sources
    layout = msgspec.convert(catalog.origin.layout, Layout) if catalog.origin else None
    first = dataset.subset(slice(_FIRST_ROWS))
    fields = list(_fields("", snapshot.schema, first[:]))
    source = next(iter(first.sources or sources), None)
    constants = {} if source is None else dataset.constants(source)
    return Overview(
        rows=len(dataset),
        parts=snapshot.part_count,
        nbytes=snapshot.nbytes,
        encoding=snapshot.encoding,
        columns={name: str(kind) for name, kind in snapshot.schema.fields},
        fields={name: str(kind) for name, kind, _ in fields},
        first_rows=[
            {name: brief(map_values(rows, operator.itemgetter(row))) for name, _, rows in fields}
            for row in range(len(first))
        ],
        sources=len(sources),
        first_source=source,
        constants={name: brief(value) for name, value in constants.items()},
        sentence=layout.sentence if layout else None,
        notes=list(layout.notes) if layout else [],
        roles=list(layout.roles) if layout else [],
        skipped=[Failure(entry.file.name, entry.cause) for entry in catalog.skipped],
        summary=dataset.summary() if with_summary else None,
    )
