"""Convert one small file that a test gives as text or bytes."""

import json
import tempfile

import pytest

from shardmill.outcomes import JobError
from support import convert, verify


def columns_of(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    out = tempfile.mkdtemp(dir=folder)
    dataset = convert(folder / name, out, **options)
    assert verify(out) == []
    return dataset.to_arrow().drop_columns("_source").to_pydict()


def failure_of(folder, name, content, message, **options):
    with pytest.raises(JobError, match=f"{name}: .*{message}"):
        columns_of(folder, name, content, **options)


def is_kept(stored, value):
    """Whether a JSON value was stored: as itself, with nulls for absent keys, or as its text."""
    if isinstance(stored, str) and not isinstance(value, str):
        return json.loads(stored) == value
    if isinstance(value, dict):
        return value.keys() <= stored.keys() and all(is_kept(stored[key], value.get(key)) for key in stored)
    if isinstance(value, list):
        return len(stored) == len(value) and all(map(is_kept, stored, value))
    return stored == value and isinstance(stored, bool) == isinstance(value, bool)
