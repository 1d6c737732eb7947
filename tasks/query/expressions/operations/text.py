"""Operations on text, such as the name of a row's source."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from shardmill.tasks.query.expressions.nodes import TEXT_DTYPE
from shardmill.tasks.query.expressions.operations.base import (
    Array,
    Value,
    cellwise,
    null_where,
    on_values,
    operation,
)


def _on_text(function: Callable[..., Array], text: Value, /, **options: Any) -> Value:
    return cellwise(function, _as_text(text), **options)


def _as_text(text: Value) -> Value:
    if text.array.dtype.kind != "T" and not text.absent:
        raise TypeError(f"it needs text, not {text.array.dtype}: convert it with astype(str)")
    return text._replace(data=text.array.astype(TEXT_DTYPE, copy=False))


operation(_on_text, name="lower")(lambda text: np.strings.lower(text))
operation(_on_text, name="upper")(lambda text: np.strings.upper(text))
operation(_on_text, name="strip")(lambda text: np.strings.strip(text))
operation(_on_text, name="str_len")(lambda text: np.strings.str_len(text))
operation(_on_text, name="startswith")(lambda text, prefix: np.strings.startswith(text, prefix))
operation(_on_text, name="endswith")(lambda text, suffix: np.strings.endswith(text, suffix))


@operation(on_values)
def contains(text: Value, pattern: str, *, regex: bool = True) -> Value:
    if not regex or re.escape(pattern) == pattern:
        return _on_text(lambda cells: np.strings.find(cells, pattern) >= 0, text)
    text = _as_text(text)
    matches, counts = _search(text, pattern)
    found = np.array([match is not None for match in matches], bool).repeat(counts)
    return text._replace(data=found.reshape(text.data.shape) & ~text.nulls)


@operation(on_values)
def extract(text: Value, pattern: str) -> Value:
    """Return a regular expression's first group, or else its whole match. Null if there is none."""
    text = _as_text(text)
    matches, counts = _search(text, pattern)
    found = [match and match[min(1, match.re.groups)] for match in matches]
    data = np.array([part or "" for part in found], TEXT_DTYPE).repeat(counts)
    unmatched = np.array([part is None for part in found], bool).repeat(counts)
    return null_where(data.reshape(text.data.shape), unmatched.reshape(text.data.shape) | text.nulls)


@operation(on_values)
def file_name(source: Value, *, extension: bool = True) -> Value:
    """Return the file's name in a source, which is `folder/file` or `folder/file::group`."""
    name = extract(source, r"(?s)([^/]*?)(?:::.*)?\Z")
    return name if extension else extract(name, r"(?s)(.+?)(?:\.[^.]*)?\Z")


@operation(on_values)
def group_name(source: Value) -> Value:
    """Return the last name in the path of a source's group. Null if it has no group."""
    return extract(source, r"(?s)::(?:.*/)?(.*)")


def _search(text: Value, pattern: str) -> tuple[list[re.Match[str] | None], Array]:
    """Search each run of equal text, such as a source's name, once. Return the matches and lengths."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression ({error})") from None
    cells = text.data.reshape(-1)
    starts = np.flatnonzero(np.concatenate([[True], cells[1:] != cells[:-1]])[: len(cells)])
    return list(map(compiled.search, cells[starts].tolist())), np.diff(starts, append=len(cells))
