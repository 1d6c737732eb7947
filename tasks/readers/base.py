"""The interface between a file format and the job: probe, arrange, cut and read.

Each step may run in another process, so all that passes between them is a record. Fields of type
`bytes` belong to the reader, which alone encodes and decodes them.
"""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import msgspec
import pyarrow as pa

from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.types import Schema, Type
from shardmill.storage.dataset.gaps import NO_GAPS
from shardmill.storage.dataset.manifest import Bounds
from shardmill.storage.inputs import InputFile
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.jobs.units import Role as Role
from shardmill.tasks.readers.meanings import Meaning
from shardmill.tasks.readers.remarks import NO_REMARKS, Remarks
from shardmill.tasks.readers.settings import Settings, parse_settings

BATCH_BYTES = 2 << 20  # Small enough to stay in the processor's cache between reading and writing.


class Probe(msgspec.Struct, array_like=True):
    """What the metadata of a file, or of one section of it, says."""

    nbytes: int  # An estimate of the decoded size.
    detail: bytes = b""
    sections: list[bytes] = []  # More of the file to probe, in parallel. Only a first probe may ask.
    remarks: Remarks = NO_REMARKS
    checksum: str = ""  # The job fills it in.


class Probed(NamedTuple):
    """An input with its probes."""

    file: InputFile
    probes: list[Probe]  # The first probe, then one for each of its sections.


class Layout(msgspec.Struct, frozen=True):
    """What a row is, decided once for all files."""

    sentence: str  # For people: "A row is one slice along the first axis of a file's datasets."
    decision: bytes = b""  # All that `cut` and `read` need. Parts are redone when it changes.
    roles: tuple[Role, ...] = ()  # Columns need be listed only to say more than the schema does.
    notes: tuple[str, ...] = ()  # Conventions applied, links not followed, and the like.
    fills: dict[str, int] = {}  # The value that stands for a missing one, in integer columns that have one.
    meanings: dict[str, Meaning] = {}  # Of the columns whose units or labels are known.


class Split(msgspec.Struct, array_like=True):
    """A range of one file that can be read alone."""

    # Every `_source` name that reading it mentions, in order, even with no rows. It is empty for shuffled
    # rows, whose sources other splits list: then reading begins with `naming_sources`.
    sources: list[str]
    nbytes: int  # An estimate of the decoded size.
    rows: int | None = None  # None: known only after reading.
    start: int | None = 0  # The first row's index within its source, if known.
    detail: bytes = b""

    @property
    def is_reordered(self) -> bool:
        return not self.sources and self.rows != 0

    @classmethod
    def of(cls, nbytes: int, rows: int | None, detail: bytes) -> "Split":
        """Make a split for `StreamReader.divide`, whose caller fills in the source and the start."""
        return cls([], nbytes, rows, 0, detail)


class Cut(NamedTuple):
    """The schema and the splits of one input."""

    schema: Schema  # Provisional: `read` may find that a column needs a wider type.
    splits: list[Split]  # At least one. If they are known to hold no rows, the schema has no say.


class Rows(NamedTuple):
    """A batch of rows, with their sources.

    It holds about `BATCH_BYTES` at most. Its buffers are not written to again, and no fixed-size array in it
    is null.
    """

    batch: pa.RecordBatch
    runs: Sequence[tuple[str, int]]  # Which source each run of consecutive rows came from.
    # The places of the rows that follow any that a filter dropped. With some, there may be no rows.
    gaps: Integers = NO_GAPS


class Constant(NamedTuple):
    """A value that belongs to a whole source. Only one split of that source yields it."""

    source: str
    name: str
    value: pa.Array  # One row.


class Reading(NamedTuple):
    """What the job tells a reader about the rows that it wants."""

    decision: bytes  # From the layout.
    schema: Schema  # Of the whole job. Rows are converted to it, or widen it, so they need not match.
    columns: frozenset[str] | None = None  # If set, other columns need not be read.
    batch_bytes: int = BATCH_BYTES  # Larger batches are welcome, up to this.
    # If set, a filter will drop the split's other rows, which may then come in batches with no columns.
    rows: Sequence[range] | None = None

    def needs(self, start: int, stop: int) -> bool:
        """Whether any of these rows of the split must be read."""
        if self.rows is None:
            return True
        place = bisect.bisect_right(self.rows, start, key=lambda rows: rows.stop)
        return place < len(self.rows) and self.rows[place].start < stop


class Reader(ABC):
    """One file format.

    Raise `InputError` for a fault of one file, without the file's name, and `UsageError` for a wrong
    or ambiguous call. Any other exception also fails only the file at hand.
    """

    settings_type: ClassVar[type[Settings]] = Settings  # The reader's own options.
    skips_rows: ClassVar[bool] = False  # Whether `read` saves work when it is given `Reading.rows`.

    def __init__(self, options: ReadOptions, *, reference: bool = False) -> None:
        self.options = options
        self.settings = parse_settings(self.settings_type, options.reader_options, options.reader)
        self.reference = reference  # Read through the format's own library, with no fast path.

    @abstractmethod
    def probe(self, file: InputFile, section: bytes | None = None) -> Probe:
        """Read a file's metadata, keeping enough that `read` need not parse it again."""

    @abstractmethod
    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        """Decide what a row is, whatever the order of the files.

        When files join a dataset, `earlier` is its layout: what it decided must stay as it is.
        """

    @abstractmethod
    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        """Cut a file into splits of about `size` decoded bytes, the same way every time."""

    @abstractmethod
    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        """Yield the rows of a split in order, and the constants of the sources that begin in it."""

    def bounds(self, file: InputFile, split: Split, column: str) -> list[tuple[int, Bounds | None]]:
        """Return the number of rows in each block of a split, with the column's bounds if they are stored."""
        return []

    def settle(self, types: frozenset[Type]) -> Type | None:
        """Choose the type to read a column as when no type holds all of `types` exactly.

        Formats whose types are inferred from text have one. For the rest, that is an error.
        """
        return None

    def why_wider(self, file: InputFile, split: Split, batch: pa.RecordBatch, schema: Schema) -> list[str]:
        """Explain, in notes for the user, why a batch that `read` gave does not fit the job's `schema`."""
        return []

    def check_append(self, stored: Schema, wider: Schema) -> None:  # noqa: B027
        """Raise `UsageError` if rows already `stored` would differ from a fresh reading in a wider schema."""


def probe_whole(reader: Reader, file: InputFile) -> Probed:
    """Probe an input and each of its sections, in this process."""
    first = reader.probe(file)
    return Probed(file, [first, *(reader.probe(file, section) for section in first.sections)])
