"""The sections of a dataset's page. Each reads a bounded piece, whatever the dataset's size."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.batching.formats import check_names
from shardmill.dashboard.datasets.examiner import Window
from shardmill.dashboard.datasets.pictures import LARGE, SMALL
from shardmill.dashboard.datasets.previews import Preview, preview
from shardmill.dataset.fetching import RowFetcher
from shardmill.dataset.snapshot import Snapshot
from shardmill.dataset.summary import summarise
from shardmill.dataset.table import Columns, Rows, Table, cut
from shardmill.storage.columns.conform import type_of
from shardmill.storage.columns.types import LONG_DOUBLE, SOURCE_COLUMN, Record, Tensor, Type
from shardmill.tasks.readers.base import Layout

COLUMNS_PER_PAGE = 40
_MOST_NAMES = 200
_SAMPLE_BYTES = 128 << 20
_SAMPLE_ROWS = 2_000_000
_SAMPLE_BLOCKS = 64
_MOST_BLOCKS = 256  # Each may be a file to open, however few its rows.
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
    """One commit of a dataset. It keeps no part open, so a replaced part's space is freed."""

    def __init__(self, location: str) -> None:
        self._snapshot = Snapshot(location)
        self._table = Table([self._snapshot])
        self._fields = list(_fields((), self._snapshot.schema))
        self._statistics = functools.lru_cache(maxsize=8)(self._measure)

    def schema(self, window: Window) -> dict[str, Any]:
        """From the manifest alone."""
        snapshot = self._snapshot
        return {
            "rows": snapshot.rows,
            "parts": snapshot.part_count,
            "nbytes": snapshot.nbytes,
            "encoding": snapshot.encoding,
            "column_count": len(self._fields),
            "columns_per_page": COLUMNS_PER_PAGE,
            "columns": [
                {"name": field.name, "type": str(field.kind)} for field in self._shown(window.column)
            ],
        }

    def rows(self, window: Window) -> dict[str, Any]:
        table, fields = self._table, self._shown(window.column)
        numbers = range(table.rows)[min(window.start, table.rows - 1) :][: window.limit]
        side = SMALL if window.limit > 1 else LARGE
        # A block at a time, because each may be one huge row.
        cells = [row for run in cut(numbers, table.blocks.edges) for row in self._previews(run, fields, side)]
        sources = table.sources.names[table.sources.codes_of(numbers)]
        return {
            "total": table.rows,
            "columns": [field.name for field in fields],
            "rows": [
                {"number": number, "source": source, "cells": row}
                for number, source, row in zip(numbers, sources, cells, strict=True)
            ],
        }

    def statistics(self, window: Window) -> dict[str, Any]:
        return self._statistics(window.column)

    def constants(self, window: Window) -> dict[str, Any]:
        """Those of one source, and what the catalog says of all."""
        catalog, sources = self._snapshot.catalog, self._table.sources.origins
        source = window.source or next(iter(sources), None)
        check_names([source] if source else [], sources, "source")
        constants = list(itertools.islice(self._constants(source), _MOST_NAMES + 1)) if source else []
        layout = msgspec.convert(catalog.origin.layout, Layout) if catalog.origin else Layout("")
        excluded = [role for role in layout.roles if role.role == "excluded"]
        return {
            "source": source,
            "source_count": len(sources),
            "sources": list(itertools.islice(sources, _MOST_NAMES)),
            "constants": constants[:_MOST_NAMES],
            "has_more": len(constants) > _MOST_NAMES,
            "notes": [*filter(None, [layout.sentence]), *layout.notes[:_MOST_NAMES]],
            "excluded_count": len(excluded),
            "excluded": excluded[:_MOST_NAMES],
            "skipped_count": len(catalog.skipped),
            "skipped": [{"file": s.file.name, "cause": s.cause} for s in catalog.skipped[:_MOST_NAMES]],
        }

    def _shown(self, first: int) -> list[Field]:
        return self._fields[first : first + COLUMNS_PER_PAGE]

    def _readable(self, fields: list[Field]) -> Columns:
        """Their columns, less those that are known to be too large to unpack."""
        table, reader = self._table, RowFetcher(self._table)
        return tuple(
            name
            for name in dict.fromkeys(field.path[0] for field in fields)
            if table.is_mapped
            or not _is_tensors(table.kinds[name])
            or reader.row_bytes((name,)) <= _LARGEST_UNPACKED_ROW
        )

    def _previews(self, rows: Rows, fields: list[Field], side: int) -> Iterator[list[Preview]]:
        columns = self._readable(fields)
        batch = RowFetcher(self._table, is_one_pass=True).arrow(rows, columns or (SOURCE_COLUMN,))
        for row in (batch.slice(place, 1) for place in range(len(batch))):
            yield [
                preview(f.within(row), f.kind, side) if f.path[0] in columns else _TOO_LARGE for f in fields
            ]

    def _constants(self, source: str) -> Iterator[dict[str, Any]]:
        for name, value in self._snapshot.constants(source):
            kind = type_of(value)
            yield {"name": name, "type": str(kind), "value": preview(value, kind, SMALL)}

    def _measure(self, first: int) -> dict[str, Any]:
        table, fields = self._table, self._shown(first)
        widths = self._row_bytes(self._readable(fields))
        columns = tuple(name for name, width in widths.items() if width <= _SAMPLE_BYTES)
        rows = self._sample(sum(widths[name] for name in columns)) if columns else range(0)
        summary = summarise(table, rows, columns, None) if columns else {}
        prefixes = tuple(f"{field.name}." for field in fields)
        return {
            "total": table.rows,
            "measured": len(rows),
            "columns": {
                name: _clipped(of) for name, of in summary.items() if f"{name}.".startswith(prefixes)
            },
            "too_large": [field.name for field in fields if field.path[0] not in columns],
        }

    def _row_bytes(self, columns: Columns) -> dict[str, float]:
        """As measured in the first block."""
        if not self._table.rows or not columns:
            return dict.fromkeys(columns, 0)
        (block,) = RowFetcher(self._table, is_one_pass=True).scan(
            range(self._table.blocks.edges.item(1)), columns
        )
        return {name: block[name].nbytes / len(block) for name in columns}

    def _sample(self, row_bytes: float) -> Rows:
        """Every row, or else the first rows of evenly spread blocks: always the same ones."""
        total, edges = self._table.rows, self._table.blocks.edges.tolist()
        fitting, blocks = _SAMPLE_BYTES / (row_bytes + 1), len(edges) - 1
        wanted = max(int(min(fitting, _SAMPLE_ROWS)), 1)
        if total <= wanted and blocks <= _MOST_BLOCKS:
            return range(total)
        count = min(blocks, wanted, _SAMPLE_BLOCKS)
        if not self._table.is_mapped:  # To read any of a block is to unpack all of it.
            count = min(count, math.ceil(blocks * fitting / total))
        chosen = [(blocks - 1) * place // max(count - 1, 1) for place in range(count)]
        runs = (np.arange(edges[b], min(edges[b] + wanted // count, edges[b + 1])) for b in chosen)
        return np.concatenate(list(runs))


def _fields(path: tuple[str, ...], record: Record) -> Iterator[Field]:
    for name, kind in record.fields:
        if isinstance(kind, Record) and kind.fields and not kind.is_complex and kind != LONG_DOUBLE:
            yield from _fields((*path, name), kind)
        else:
            yield Field((*path, name), kind)


def _is_tensors(kind: Type) -> bool:
    return isinstance(kind, Tensor) or (
        isinstance(kind, Record) and all(_is_tensors(f) for _, f in kind.fields)
    )


def _clipped(figures: dict[str, Any]) -> dict[str, Any]:
    """The commonest values may each be a whole document."""
    top = [(value[:_MOST_NAMES] if isinstance(value, str) else value, n) for value, n in figures["top"] or []]
    return figures | {"top": top}
