"""Convert one small file that a test gives as text or bytes."""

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
