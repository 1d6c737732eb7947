"""The `Frame`, and the ways to run the steps that it has recorded."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Unpack

import pyarrow as pa

from shardmill.arguments import Location, parse_options, spec_of
from shardmill.batching.options import Batched, BatchSource
from shardmill.frame.record import Recording
from shardmill.frame.recorder import Recorder
from shardmill.options import takes_options
from shardmill.storage.columns.decode import split_rows
from shardmill.storage.columns.types import SOURCE_COLUMN, part_schema
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.jobs.query import exchanges_rows
from shardmill.tasks.jobs.spec import JobSpec

if TYPE_CHECKING:
    from shardmill.batching.formats import FormatName, FormatOptions
    from shardmill.dataset import Dataset
    from shardmill.job import Job
    from shardmill.keywords import WriteKeywords
    from shardmill.tasks.planning.streaming import Stream

_ROWS_AT_ONCE = 256


class Frame(Recorder, Batched):
    """A lazy table. What is done to it is recorded, and runs when it is converted or read.

    Make one with `shardmill.read`. `df["a"]` or `df.a` is a column, which keeps its values if that name is
    later assigned to. `df[["a", "b"]]` selects columns, `df[mask]` filters rows, and iterating gives a dict
    for each row. Assignment and `del` change a frame; every method returns a new one.

    A step that cannot work raises `UsageError`, at the latest before the job converts anything.

    Example:
        df = sm.read("samples")
        df["peak"] = abs(df["x"]).max()
        print(df[["peak", "label"]].filter("label > 0").head())
    """

    __slots__ = ()

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def __len__(self) -> NoReturn:
        raise TypeError("a frame's rows are counted only as it runs: take len(df.convert(...))")

    def __bool__(self) -> bool:
        return True

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema, found from the files' metadata and, if the steps need them, the first rows."""
        return part_schema(self._stream(trial=True, is_peek=True).schema, "arrow")

    @property
    def columns(self) -> list[str]:
        return list(self._stream(trial=True, is_peek=True).schema.names)

    def head(self, count: int = 5, *, format: FormatName = "numpy") -> Any:
        """Return the first `count` rows as one batch, reading no more than they need.

        After a shuffle, sort, unique or sample, that is some or all of every row.
        """
        from shardmill.batching.formats import BatchFormat
        from shardmill.frame import rows

        return rows.head(self._stream(is_peek=True), count, BatchFormat(format))

    def _batch_source(self, columns: Sequence[str] | None, formats: FormatOptions) -> BatchSource:
        from shardmill.frame.rows import FrameBatches

        return FrameBatches((self.copy() if columns is None else self.select(columns))._stream, formats)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yield each row as a dict."""
        return (
            row
            for batch in self.batches(_ROWS_AT_ONCE)
            for row in split_rows(batch, len(batch[SOURCE_COLUMN]))
        )

    @takes_options("write")
    def convert(
        self,
        output: Location,
        *,
        progress: bool = True,
        redis: str | None = None,
        **options: Unpack[WriteKeywords],
    ) -> Dataset:
        """Run the frame here, on every core, and open the dataset that it makes.

        Args:
            output: The dataset's folder or URL.
            progress: Whether to show the plan and the progress on standard error.
            redis: The URL of the queue's Redis, if a `queue` is named.

        Raises:
            UsageError: A step or an option is wrong. Nothing was converted.
            JobError: The work failed. Its `failures` name each file and the cause.

        Example:
            ds = sm.read("samples").drop("image").convert("signals", format="parquet")
        """
        from shardmill.api import run_and_open

        return run_and_open(self._spec(output, options), progress=progress, redis=redis)

    @takes_options("write")
    def submit(self, output: Location, *, redis: str | None = None, **options: Unpack[WriteKeywords]) -> Job:
        """Queue the frame for the workers, and return its `Job` at once.

        Workers must have imported the frame's batch functions, with `--import`.

        Args:
            output: The dataset's folder or URL.
            redis: The URL of the queue's Redis. The default is $SHARDMILL_REDIS, or else this machine's.

        Raises:
            UsageError: An option is wrong.
            ShardmillError: Redis does not answer.

        Example:
            job = sm.read("s3://lab/raw").filter("snr > 0").submit("s3://lab/out")
        """
        from shardmill.job import submit_spec

        return submit_spec(self._spec(output, options), redis)

    def _spec(self, output: Location, options: Mapping[str, Any]) -> JobSpec:
        if early := options.keys() & set(ReadOptions.__struct_fields__):
            raise UsageError(f"{min(early)} is a read option: give it to shardmill.read")
        _, steps, write, run = parse_options(options)
        return spec_of(
            "convert", functools.reduce(Recording.then, steps, self._recording).query(), output, write, run
        )

    def _stream(self, *, trial: bool = False, is_peek: bool = False) -> Stream:
        from shardmill.tasks.planning.streaming import Stream

        if not exchanges_rows(query := self._recording.query()):
            return Stream(query, is_peek=is_peek)
        from shardmill.tasks.exchange.running import private_workspace

        return Stream(query, private_workspace(), trial=trial)


def typed_batches(frame: Frame) -> Stream:
    """Yield a frame's batches as they are read, each with its schema."""
    return frame._stream()
