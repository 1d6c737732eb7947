"""What the readers of a query share: each is wrapped around the readers of its inputs."""

import contextlib
from collections.abc import Iterator

from shardmill.storage.columns.types import Record, Schema, Type
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import Failure, InputFile
from shardmill.tasks.jobs.faults import blame
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.query.errors import StepError
from shardmill.tasks.readers.base import Cut, Probe, Reader, Reading

WHOLE_FILE = 1 << 60  # As a split's size.


class WrappingReader(Reader):
    """Leaves to the inner reader all that depends on the files' format."""

    def __init__(self, inner: Reader) -> None:
        super().__init__(ReadOptions(), reference=inner.reference)
        self._inner = inner

    def probe(self, file: InputFile, section: bytes | None = None) -> Probe:
        return self._inner.probe(file, section)

    def settle(self, types: frozenset[Type]) -> Type | None:
        return self._inner.settle(types)

    def check_append(self, stored: Schema, wider: Schema) -> None:
        self._inner.check_append(stored, wider)


def has_rows(cut: Cut) -> bool:
    return any(split.rows != 0 for split in cut.splits)


@contextlib.contextmanager
def raising_faults_of(file: InputFile, *, named: bool = False) -> Iterator[None]:
    """Raise what a job would record as this file's failure, such as any error of a format's library."""
    failures: list[Failure] = []
    kind = InputError
    with blame(file, failures):
        try:
            yield
        except StepError:
            kind = StepError
            raise
    if failures:
        raise kind(f"{file.name}: " * named + failures[0].cause)


def in_types_of(reading: Reading, schema: Schema) -> Schema:
    """Return one side's columns with the types that the whole job gives them."""
    kinds = dict(reading.schema.fields)
    return Record(tuple((name, kinds.get(name, kind)) for name, kind in schema.fields))
