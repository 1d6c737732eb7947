"""The dataset card, README.md. Its front matter tells `datasets` which files make each split."""

import json
import re
from collections.abc import Mapping

from shardmill.storage.records import EXPORTED_CONSTANTS

CARD = "README.md"
_COUNTS = re.compile(r"<!-- shardmill: splits -->.*?<!-- end -->", re.DOTALL)
_DATA_FILES = re.compile(r"^ +data_files:\r?\n", re.MULTILINE)


def new_card(title: str, license: str | None, columns: Mapping[str, str]) -> str:
    """Return a card that has no splits yet. `columns` gives the type of each column."""
    lines = ["---", f"pretty_name: {_quoted(title)}"]
    lines += [f"license: {_quoted(license)}"] if license else []
    lines += ["configs:", "- config_name: default", "  data_files:", "---", "", f"# {_escaped(title)}", ""]
    lines += ["<!-- shardmill: splits --><!-- end -->", "", "| Column | Type |", "|---|---|"]
    lines += [f"| {_escaped(name)} | {_escaped(kind)} |" for name, kind in columns.items()]
    lines += [
        "",
        f"Exported by shardmill. Any values that belong to a whole source are in `{EXPORTED_CONSTANTS}/`.",
    ]
    return "\n".join(lines) + "\n"


def can_update(card: str) -> bool:
    """Whether a card still has the two places that `with_splits` writes to."""
    return bool(_COUNTS.search(card) and _DATA_FILES.search(card))


def with_splits(card: str, rows: Mapping[str, int]) -> str:
    """List the splits and their numbers of rows in a card, and keep all else that its owner wrote there."""
    new = [split for split in rows if f"data/{split}-*" not in card]
    entries = "".join(f"  - split: {_quoted(split)}\n    path: data/{split}-*\n" for split in new)
    card = _DATA_FILES.sub(lambda found: found[0] + entries, card, count=1)
    table = "".join(f"| {_escaped(split)} | {count:,} |\n" for split, count in rows.items())
    counts = f"<!-- shardmill: splits -->\n| Split | Rows |\n|---|---|\n{table}<!-- end -->"
    return _COUNTS.sub(lambda _: counts, card, count=1)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def _escaped(text: str) -> str:
    """Keep Markdown from giving any of the text a meaning."""
    return re.sub(r"[\\`*_\[<>|&#]", r"\\\g<0>", " ".join(text.split()))
