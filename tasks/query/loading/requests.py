"""Turn the arguments of `sm.load` into a request for each row: which file, which array and which piece."""

import posixpath
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from shardmill.storage.columns.conform import type_of
from shardmill.storage.columns.types import NULL
from shardmill.storage.inputs import InputFile
from shardmill.tasks.jobs.steps import Call, Literal
from shardmill.tasks.query.errors import StepError
from shardmill.tasks.query.keys import family

_ARGUMENTS = {"file": "text", "path": "text", "index": "number"}
_NOT_GIVEN = Literal("none", ())
_ITEM = r" *(\d+|\d*:\d*(:[1-9]\d*)?) *"
_SUBSCRIPT = re.compile(rf"(.*)\$({_ITEM}(,{_ITEM})*)", re.S)  # SeisBench's `bucket0$3,:3,:6000`.


class LoadRequest(NamedTuple):
    row: int  # Of the table, for messages.
    file: str  # From the root.
    path: str | None
    first: int | None  # The index along the first axis, if one slice is wanted.
    rest: tuple[int | slice, ...]  # NumPy's index into that slice, or else into the whole array.


def root_of(call: Call, table: InputFile) -> str:
    return str(call.options.get("root") or table.own.folder)


def requests_of(
    call: Call, table: InputFile, operands: Sequence[pa.Array], rows: Sequence[int]
) -> list[LoadRequest | None]:
    """Return each row's request, or None where one of its arguments is null."""
    given: dict[str, list[Any]] = {}
    for (name, wanted), node, column in zip(_ARGUMENTS.items(), call.operands, operands, strict=True):
        if node != _NOT_GIVEN:
            if (kind := type_of(column)) != NULL and family(kind) != wanted:
                raise StepError(f"load needs {wanted} for its {name}, not {kind}: convert it with astype")
            given[name] = column.to_pylist()
    root = root_of(call, table)
    return [
        None if None in values else _request(row, root, **dict(zip(given, values, strict=True)))
        for row, *values in zip(rows, *given.values(), strict=True)
    ]


def _request(row: int, root: str, file: Any, path: Any = None, index: Any = None) -> LoadRequest:
    file, path = (text.decode(errors="replace") if isinstance(text, bytes) else text for text in (file, path))
    name = posixpath.normpath(file.removeprefix(root.rstrip("/") + "/"))
    if name.partition("/")[0] in ("", ".", "..") or "://" in file.removeprefix(root) or "\0" in name:
        raise StepError(
            f"row {row:,} names {file!r}, which is not under {root}: set root to a folder above it"
        )
    if index is not None and (index < 0 or index % 1):
        raise StepError(f"row {row:,} has the index {index}, which is not a place in an array: filter it out")
    key: list[int | slice] = [] if index is None else [int(index)]
    if path is not None and (match := _SUBSCRIPT.fullmatch(path)):
        path = match[1]
        for item in match[2].replace(" ", "").split(","):
            edges = [int(edge) if edge else None for edge in item.split(":")]
            key.append(slice(*edges) if ":" in item else int(item))
    first = key[0] if key and isinstance(key[0], int) else None
    return LoadRequest(row, name, path and path.strip("/"), first, tuple(key[first is not None :]))
