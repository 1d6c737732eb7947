"""What the readers of a query share: each is wrapped around the readers of its inputs."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator

import msgspec

from shardmill.storage.columns.types import Record, Schema, Type
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import Failure, InputFile
from shardmill.tasks.jobs.faults import blame
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.query.columns import subset
from shardmill.tasks.query.errors import StepError
from shardmill.tasks.readers.base import Constant, Cut, Probe, Probed, Reader, Reading, Rows, Split

# Sizes to cut a file at: into one split, and into splits whose columns or first rows are to be looked at.
WHOLE_FILE, TRIAL_BYTES = 1 << 60, 64 << 20


class InnerSplit(msgspec.Struct, array_like=True):
    """The detail of a split that stands for one of the inner reader's, which has these columns."""

    split: Split
    schema: Record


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
    """Tell whether a file may have rows."""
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
    """Return an inner reader's columns with the types that the whole job gives them."""
    kinds = dict(reading.schema.fields)
    return Record(tuple((name, kinds.get(name, kind)) for name, kind in schema.fields))


def narrowed(reading: Reading, names: Collection[str] | None) -> Reading:
    """Ask for only these columns, or for the smallest if the schema has none of them. None asks for all."""
    if names is None:
        return reading
    schema = subset(reading.schema, names)
    return reading._replace(schema=schema, columns=frozenset([*names, *schema.names]))


def with_rows(items: Iterable[Rows | Constant]) -> Iterator[Rows]:
    """Pass over the constants and the empty batches among what a reader gives."""
    return (item for item in items if isinstance(item, Rows) and len(item.batch))


def read_rows(reader: Reader, file: InputFile, splits: Iterable[Split], reading: Reading) -> Iterator[Rows]:
    """Yield the rows of several splits of a file."""
    return with_rows(item for split in splits for item in reader.read(file, split, reading))


def trial_cuts(
    cut_file: Callable[[Probed, bytes, int], Cut], files: Iterable[Probed], decision: bytes
) -> Iterator[tuple[InputFile, Cut]]:
    """Yield the cuts of the files that have rows or, if none has, of the others, the fullest first.

    A file that cannot be cut is passed over, since the plan reports it.
    """
    empty: list[tuple[InputFile, Cut]] | None = []
    for probed in files:
        with contextlib.suppress(InputError):
            if has_rows(cut := cut_file(probed, decision, TRIAL_BYTES)):
                empty = None
                yield probed.file, cut
            elif empty is not None:
                empty.append((probed.file, cut))
    yield from sorted(empty or (), key=lambda entry: -len(entry[1].schema.fields))
