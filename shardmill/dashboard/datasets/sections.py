"""The sections of a dataset's page. Only a filter reads more than a bounded piece of the dataset."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.batching.formats import check_names
from shardmill.dashboard.datasets.lists import Lists, matches
from shardmill.dashboard.datasets.pictures import LARGE, SMALL
from shardmill.dashboard.datasets.previews import Preview, preview
from shardmill.dashboard.datasets.questions import Viewport
from shardmill.dashboard.datasets.sampling import sample
from shardmill.dashboard.datasets.spelling import LINES_PER_PAGE, spell
from shardmill.dataset.core import open
from shardmill.dataset.fetching import RowFetcher
from shardmill.dataset.summary import digits_of, summarise
from shardmill.dataset.table import Columns, Rows, as_array, cut
from shardmill.storage.columns.conform import type_of
from shardmill.storage.columns.types import LONG_DOUBLE, SOURCE_COLUMN, Record, Tensor, Type
from shardmill.storage.errors import UsageError
from shardmill.tasks.readers.base import Layout

COLUMNS_PER_PAGE = 40
_MOST_CHARACTERS = 200
_SAMPLE_BYTES = 128 << 20
_LARGEST_UNPACKED_ROW = 256 << 20
_TOO_LARGE = Preview("too large to preview")


class Field(NamedTuple):
    """A column or, if that holds records, one of their fields."""

    path: tuple[str, ...]
    kind: Type

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def within(self, batch: pa.RecordBatch) -> pa.Array:
        column = batch[self.path[0]]
        for name in self.path[1:]:
            column = column.flatten()[column.type.get_field_index(name)]
        return column


class Sections:
    """One commit of a dataset. It keeps no part open, so a replaced part's space is freed.

    Every section names that commit, so that a page can tell when its sections no longer agree.
    """

    def __init__(self, location: str) -> None:
        self._dataset = open(location)
        self._table = self._dataset._fetcher.table
        (self._snapshot,) = self._table.snapshots
        self._fields = list(_fields((), self._snapshot.schema))
        self._statistics = functools.lru_cache(maxsize=8)(self._measure)
        self._passing = functools.lru_cache(maxsize=1)(self._filter)

    def schema(self, viewport: Viewport) -> dict[str, Any]:
        """Give the dataset's size and a page of its columns, from the manifest alone."""
        snapshot = self._snapshot
        return {
            "commit": snapshot.identity,
            "rows": snapshot.rows,
            "parts": snapshot.part_count,
            "nbytes": snapshot.nbytes,
            "encoding": snapshot.encoding,
            "column_count": len(self._fields),
            "matching": len(self._found(viewport)),
            "columns_per_page": COLUMNS_PER_PAGE,
            "columns": [{"name": field.name, "type": str(field.kind)} for field in self._shown(viewport)],
        }

    def rows(self, viewport: Viewport) -> dict[str, Any]:
        """Give a page of the rows that pass the filter, and the rows at which its neighbours start."""
        table, fields = self._table, self._shown(viewport)
        passing, place = self._locate(viewport)
        numbers, side = passing[place : place + viewport.limit], SMALL if viewport.limit > 1 else LARGE
        # A block at a time, because each may be one huge row.
        cells = [row for run in cut(numbers, table.blocks.edges) for row in self._previews(run, fields, side)]
        sources = table.sources.names[table.sources.codes_of(numbers)]
        return {
            "commit": self._snapshot.identity,
            "total": table.rows,
            "matching": len(passing),
            "previous": int(passing[max(place - viewport.limit, 0)]) if place else None,
            "next": int(passing[place + viewport.limit]) if place + viewport.limit < len(passing) else None,
            "columns": [field.name for field in fields],
            "rows": [
                {"number": number, "source": source, "cells": row}
                for number, source, row in zip(as_array(numbers).tolist(), sources, cells, strict=True)
            ],
        }

    def statistics(self, viewport: Viewport) -> dict[str, Any]:
        """Measure the columns on show, in the rows that pass the filter or in a sample of them."""
        return self._statistics(Viewport(where=viewport.where, find=viewport.find, column=viewport.column))

    def constants(self, viewport: Viewport) -> dict[str, Any]:
        """Give a page of one source's constants, and of each list of what was read or left out."""
        catalog, sources, source = self._snapshot.catalog, self._table.sources.origins, self._source(viewport)
        layout = msgspec.convert(catalog.origin.layout, Layout) if catalog.origin else Layout("")
        excluded = [role for role in layout.roles if role.role == "excluded"]
        lists, stored = Lists(viewport), self._snapshot.constants(source) if source else ()
        constants = lists.page("constants", stored, lambda constant: constant[0])
        skipped = lists.page("skipped", catalog.skipped, lambda entry: f"{entry.file.name} {entry.cause}")
        return {
            "commit": self._snapshot.identity,
            "source": source,
            "source_count": len(sources),
            "sources": lists.page("sources", sources, str),
            "constants": [
                {"name": name, "type": str(kind := type_of(value)), "value": preview(value, kind, SMALL)}
                for name, value in constants
            ],
            "notes": lists.page("notes", filter(None, [layout.sentence, *layout.notes]), str),
            "excluded_count": len(excluded),
            "excluded": lists.page("excluded", excluded, lambda role: f"{role.name} {role.note}"),
            "skipped_count": len(catalog.skipped),
            "skipped": [{"file": entry.file.name, "cause": entry.cause} for entry in skipped],
            "pages": lists.pages,
        }

    def value(self, viewport: Viewport) -> dict[str, Any]:
        """Give one constant or cell in full, a page of lines at a time."""
        if viewport.constant is not None:
            name, owner, fill = viewport.constant, self._source(viewport), None
            cell = self._constant(owner, name)
            kind = type_of(cell)
        else:
            name, owner = viewport.cell or "", f"row {viewport.row:,}"
            (cell, kind), fill = self._cell(viewport.row, name), self._snapshot.fills.get(name)
        lines, line_count = spell(cell, kind, viewport.line)
        return {
            "commit": self._snapshot.identity,
            "name": name,
            "of": owner,
            "type": str(kind),
            "preview": preview(cell, kind, LARGE, fill),
            "lines": lines,
            "line_count": line_count,
            "lines_per_page": LINES_PER_PAGE,
        }

    def _found(self, viewport: Viewport) -> list[Field]:
        """Return the fields that the column search finds."""
        return [field for field in self._fields if matches(field.name, viewport.find)]

    def _shown(self, viewport: Viewport) -> list[Field]:
        """Return the page of those fields that is on show."""
        return self._found(viewport)[viewport.column : viewport.column + COLUMNS_PER_PAGE]

    def _filter(self, where: str) -> Rows:
        return self._dataset.filter(where)._rows if where.strip() else range(self._table.rows)

    def _locate(self, viewport: Viewport) -> tuple[Rows, int]:
        """Return the rows that pass the filter, and the place among them of the first on show."""
        passing = self._passing(viewport.where)
        place = (
            viewport.start if isinstance(passing, range) else int(np.searchsorted(passing, viewport.start))
        )
        return passing, max(min(place, len(passing) - 1), 0)

    def _source(self, viewport: Viewport) -> str | None:
        """Return the source that was chosen, or else that of the first row on show."""
        sources = self._table.sources
        if viewport.source:
            check_names([viewport.source], sources.origins, "source")
            return viewport.source
        with contextlib.suppress(UsageError):  # The rows say what is wrong with the filter.
            passing, place = self._locate(viewport)
            if len(passing):
                return str(sources.names[sources.codes_of(passing[place : place + 1])[0]])
        return next(iter(sources.origins), None)

    def _constant(self, source: str | None, wanted: str) -> pa.Array:
        for name, value in self._snapshot.constants(source) if source else ():
            if name == wanted:
                return value
        raise UsageError(f"{source or 'this dataset'} has no constant {wanted!r}")

    def _cell(self, row: int, name: str) -> tuple[pa.Array, Type]:
        fields = {field.name: field for field in self._fields}
        check_names([name], fields)
        if row >= self._table.rows:
            raise UsageError(f"there is no row {row:,}: the dataset has {self._table.rows:,}")
        batch = RowFetcher(self._table, is_one_pass=True).arrow(range(row, row + 1), fields[name].path[:1])
        return fields[name].within(batch), fields[name].kind

    def _readable(self, fields: list[Field]) -> Columns:
        """Return the fields' columns, less those that are known to be too large to unpack."""
        table, reader = self._table, RowFetcher(self._table)
        return tuple(
            name
            for name in dict.fromkeys(field.path[0] for field in fields)
            if table.is_mapped
            or not _is_tensors(table.kinds[name])
            or reader.row_bytes((name,)) <= _LARGEST_UNPACKED_ROW
        )

    def _previews(self, rows: Rows, fields: list[Field], side: int) -> Iterator[list[Preview]]:
        """Yield the previews of each of these rows."""
        columns, fills = self._readable(fields), self._snapshot.fills
        batch = RowFetcher(self._table, is_one_pass=True).arrow(rows, columns or (SOURCE_COLUMN,))
        for row in (batch.slice(place, 1) for place in range(len(batch))):
            yield [
                preview(f.within(row), f.kind, side, fills.get(f.name))
                if f.path[0] in columns
                else _TOO_LARGE
                for f in fields
            ]

    def _measure(self, viewport: Viewport) -> dict[str, Any]:
        table, fields, passing = self._table, self._shown(viewport), self._passing(viewport.where)
        widths = self._row_bytes(self._readable(fields))
        columns = tuple(name for name, width in widths.items() if width <= _SAMPLE_BYTES)
        fitting = _SAMPLE_BYTES / (sum(widths[name] for name in columns) + 1)
        rows = sample(table, passing, fitting) if columns else range(0)
        summary = summarise(table, rows, columns, None) if columns else {}
        prefixes = tuple(f"{field.name}." for field in fields)
        return {
            "commit": self._snapshot.identity,
            "total": len(passing),
            "measured": len(rows),
            "columns": {
                name: _for_display(of) for name, of in summary.items() if f"{name}.".startswith(prefixes)
            },
            "too_large": [field.name for field in fields if field.path[0] not in columns],
        }

    def _row_bytes(self, columns: Columns) -> dict[str, float]:
        """Measure each column's bytes in a row, from the first block."""
        if not self._table.rows or not columns:
            return dict.fromkeys(columns, 0)
        (block,) = RowFetcher(self._table, is_one_pass=True).scan(
            range(self._table.blocks.edges.item(1)), columns
        )
        return {name: block[name].nbytes / len(block) for name in columns}


def _fields(path: tuple[str, ...], record: Record) -> Iterator[Field]:
    """Yield the columns, with each record replaced by its fields."""
    for name, kind in record.fields:
        if isinstance(kind, Record) and kind.fields and not kind.is_complex and kind != LONG_DOUBLE:
            yield from _fields((*path, name), kind)
        else:
            yield Field((*path, name), kind)


def _is_tensors(kind: Type) -> bool:
    return isinstance(kind, Tensor) or (
        isinstance(kind, Record) and all(_is_tensors(f) for _, f in kind.fields)
    )


def _for_display(figures: dict[str, Any]) -> dict[str, Any]:
    """Add the precision that the figures need, and clip the commonest values, which may be documents."""
    top = [(v[:_MOST_CHARACTERS] if isinstance(v, str) else v, times) for v, times in figures["top"] or []]
    return figures | {"top": top, "digits": digits_of(figures)}
