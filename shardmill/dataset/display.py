"""Values in few words, for terminals and notebooks."""

import html
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

_MOST_CHARACTERS = 40
_MOST_ITEMS = 3


def brief(value: Any) -> str:
    """Describe a value in one short line, however large it is."""
    text = _words(value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[: _MOST_CHARACTERS - 1]}…"


def _words(value: Any) -> str:
    if value is None or value is np.ma.masked:
        return "null"
    if isinstance(value, dict):
        fields = itertools.islice(value.items(), _MOST_CHARACTERS)
        return "{" + ", ".join(f"{name}: {_words(field)}" for name, field in fields) + "}"
    if isinstance(value, np.ndarray | list):
        items = list(value.flat[: _MOST_ITEMS + 1] if isinstance(value, np.ndarray) else value)
        return f"[{', '.join([*map(_words, items[:_MOST_ITEMS]), *('…' for _ in items[_MOST_ITEMS:][:1])])}]"
    if isinstance(value, str | bytes):
        return repr(value[:_MOST_CHARACTERS])
    if isinstance(value, float | np.floating):
        return f"{value:.6g}"
    if isinstance(value, np.complexfloating):
        return f"{value:.3g}"
    return str(value)


def html_table(rows: Sequence[Sequence[str]]) -> str:
    """Make an HTML table of text, whose first row is the heading."""
    lines = (
        "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
        for tag, row in zip(itertools.chain(["th"], itertools.repeat("td")), rows, strict=False)
    )
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
