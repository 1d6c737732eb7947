"""The `Frame`: what is done to it is recorded, and runs when it is converted or read."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Unpack

import msgspec
import pyarrow as pa

from shardmill.arguments import Location, parse_options, spec_of
from shardmill.batching.options import Batched, BatchSource
from shardmill.frame.record import Combined, Recording
from shardmill.options import takes_options
from shardmill.storage.columns.decode import split_rows
from shardmill.storage.columns.types import SOURCE_COLUMN, part_schema
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.expansions import Explode
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.jobs.query import Concat, Join, JoinKind, Zip, exchanges_rows
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.jobs.steps import Drop, Map, Rename, Select, Set, Where
from shardmill.tasks.query.combining.overlap import checked_suffix
from shardmill.tasks.query.expansion.arguments import Pad, TimeStep, WindowLength, patches_of, windows_of
from shardmill.tasks.query.expressions.expr import Expr
from shardmill.tasks.query.expressions.origins import file_name, group_name
from shardmill.tasks.query.expressions.parse import parse
from shardmill.tasks.query.joining.arguments import join_options
from shardmill.tasks.query.reordering.steps import sample_step, shuffle_step, sort_step, unique_step
from shardmill.tasks.query.steps.functions import BatchFunction, name_of

if TYPE_CHECKING:
    from shardmill.batching.formats import FormatName, FormatOptions
    from shardmill.dataset import Dataset
    from shardmill.job import Job
    from shardmill.keywords import WriteKeywords
    from shardmill.tasks.planning.streaming import Stream

_ROWS_AT_ONCE = 256


class Frame(Batched):
    """A lazy table. What is done to it is recorded, and runs when it is converted or read.

    Make one with `shardmill.read`. Assignment and `del` change a frame; every method returns a new one.
    A step that cannot work raises `UsageError`, at the latest before the job converts anything.

    Example:
        df = sm.read("samples")
        df["peak"] = abs(df["x"]).max()
        print(df[["peak", "label"]].filter("label > 0").head())
    """

    __slots__ = ("_recording",)
    _recording: Recording

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def __getitem__(self, key: Any) -> Any:
        """A column by its name, or a frame of the listed columns or of the rows where a mask is true."""
        if isinstance(key, str):
            return self._recording.column(key)
        if isinstance(key, Expr):
            return self.filter(key)
        return self.select(key)

    def __getattr__(self, name: str) -> Any:
        if hasattr(Frame, name) or (name.startswith("_") and name != SOURCE_COLUMN):
            raise AttributeError(name)
        return self[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(name, str) or not name:
            raise UsageError("assign to one column by its name, and use np.where to change only some rows")
        node = self._recording.node(value)
        if not isinstance(value, Expr) and getattr(node, "shape", None):
            raise UsageError(
                f"an array assigned to {name!r} could hold a value for each row or one for all: "
                "save it and use zip for the first, or wrap it in shardmill.frame.constant for the second"
            )
        self._recording = self._recording.then(Set(name, node))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_recording":
            object.__setattr__(self, name, value)
        elif hasattr(Frame, name):
            raise UsageError(f"df.{name} cannot be assigned: write df[{name!r}] = ... or use df.rename")
        else:
            self[name] = value

    def __delitem__(self, name: str) -> None:
        self._recording = self.drop(name)._recording

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def __len__(self) -> NoReturn:
        raise TypeError("a frame's rows are counted only as it runs: take len(df.convert(...))")

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return "\n  ".join(["Frame", *self._recording.lines()])

    def copy(self) -> Frame:
        """Return a frame that later assignments to this one do not change."""
        return Frame(self._recording)

    def row_index(self) -> Expr:
        """Return each row's index within its source, counted before any filter, as an expression."""
        return self._recording.row_index()

    def file_name(self, *, extension: bool = True) -> Expr:
        """Return the name of each row's file as an expression: without folders, or even its extension."""
        return file_name(extension=extension)

    def group_name(self) -> Expr:
        """Return the last name of each row's group as an expression. It is null if the source is a file."""
        return group_name()

    def filter(self, condition: Expr | str) -> Frame:
        """Keep the rows where the condition is true. Text is read as for `--where`."""
        if not isinstance(condition, Expr | str):
            raise UsageError("filter takes a condition on columns, such as df.snr > 0")
        condition = parse(condition) if isinstance(condition, str) else condition
        return Frame(self._recording.then(Where(self._recording.node(condition))))

    def select(self, columns: str | Iterable[str]) -> Frame:
        """Keep only these columns, in this order."""
        return Frame(self._recording.then(Select(column_names(columns))))

    def assign(self, **columns: Any) -> Frame:
        """Return a copy with these columns set in turn. As in pandas, a function gets the frame so far."""
        frame = self.copy()
        for name, value in columns.items():
            frame[name] = value(frame) if callable(value) and not isinstance(value, Expr) else value
        return frame

    def drop(self, columns: str | Iterable[str]) -> Frame:
        """Leave out these columns."""
        return Frame(self._recording.then(Drop(column_names(columns))))

    def rename(self, columns: Mapping[str, str]) -> Frame:
        """Rename columns, given a dict from each old name to its new one."""
        if not isinstance(columns, Mapping):
            raise UsageError("rename takes a dict, as in df.rename({'old': 'new'})")
        names = dict(zip(column_names(columns), column_names(columns.values()), strict=True))
        return Frame(self._recording.then(Rename(names)))

    def map_batches(
        self,
        function: BatchFunction | str,
        /,
        columns: str | Iterable[str] | None = None,
        *,
        batch_size: int | None = None,
        **arguments: Any,
    ) -> Frame:
        """Apply a batch function, which adds or replaces columns.

        Args:
            function: A function decorated with `shardmill.batch_function`, or its name.
            columns: The columns that it is given. By default it gets all.
            batch_size: How many rows it is given at once, as a model needs. It gets fewer at the end of a
                file or shard, and after a filter. By default it gets a few megabytes.
            **arguments: More keywords for it. They are stored with the job, as JSON.

        Raises:
            UsageError: The function is not registered, or JSON cannot hold an argument.

        Example:
            df = sm.read("samples").map_batches(doubled, columns=["label"])
        """
        try:
            stored = msgspec.json.decode(msgspec.json.encode(arguments))
            if repr(msgspec.msgpack.decode(msgspec.msgpack.encode(arguments))) != repr(stored):
                raise TypeError("one of them would change")
        except (TypeError, OverflowError) as error:
            raise UsageError(
                f"the arguments are stored as JSON ({error}): use finite numbers, text and lists"
            ) from None
        if batch_size is not None and not (isinstance(batch_size, numbers.Integral) and batch_size > 0):
            raise UsageError(f"batch_size is a number of rows, at least 1, not {batch_size!r}")
        names = None if columns is None else column_names(columns)
        return Frame(
            self._recording.then(Map(name_of(function), "", names, stored, batch_size and int(batch_size)))
        )

    def shuffle(self, seed: int = 0) -> Frame:
        """Put the rows in a random order, which depends only on the seed and the number of rows.

        Example:
            ds = sm.read("samples").shuffle(seed=0).convert("shuffled")
        """
        return Frame(self._recording.then(shuffle_step(seed)))

    def sort(self, by: str | Sequence[str], descending: bool | Sequence[bool] = False) -> Frame:
        """Put the rows in the order of one column or several. Rows that tie keep their order.

        Args:
            by: Columns of numbers, text or times. In either direction, NaN and then null come last.
            descending: Whether the greatest comes first: for all those columns, or for each.

        Example:
            df = sm.read("samples").sort(["label", "snr"], descending=[False, True])
        """
        return Frame(self._recording.then(sort_step(by, descending)))

    def unique(self, by: str | Sequence[str]) -> Frame:
        """Keep the first row of each value of one column or several, in the order that they had.

        Here a null equals a null, and NaN equals NaN.

        Example:
            df = sm.read("samples").unique("label")
        """
        return Frame(self._recording.then(unique_step(by)))

    def sample(self, amount: float, seed: int = 0) -> Frame:
        """Keep some rows, chosen at random, in the order that they had.

        Args:
            amount: A share of the rows as a float, or their number as an int.
            seed: The rows are those that `shuffle` with this seed would put first.

        Example:
            df = sm.read("samples").sample(0.1, seed=0)
        """
        return Frame(self._recording.then(sample_step(amount, seed)))

    def explode(self, columns: str | Iterable[str]) -> Frame:
        """Make a row for each slice along the first axis of these columns. The other columns repeat.

        A row whose arrays are empty or null makes none. If they differ in length, its file fails.

        Example:
            df = sm.read("samples")[["peaks", "label"]].explode("peaks")
        """
        if not (names := tuple(dict.fromkeys(column_names(columns)))):
            raise UsageError("explode needs at least one column")
        return Frame(self._recording.expanded(Explode(names)))

    def windows(
        self,
        length: WindowLength,
        stride: int = 1,
        *,
        by: str | Iterable[str] | None = SOURCE_COLUMN,
        on: str | None = None,
        step: TimeStep | None = None,
        pad: Pad = None,
    ) -> Frame:
        """Make a row of each window, with the arguments of `Dataset.windows`.

        With `by=None`, the frame must have one input, or be sorted.

        Example:
            df = sm.read("samples")[["snr"]].windows(16, stride=8)
        """
        return Frame(self._recording.expanded(windows_of(length, stride, by, on, step, pad)))

    def patches(
        self, column: str, shape: int | Iterable[int], stride: int | Iterable[int] | None = None
    ) -> Frame:
        """Make a row of each tile of a column, with the arguments of `Dataset.patches`.

        Example:
            df = sm.read("samples")[["x", "label"]].patches("x", 64)
        """
        return Frame(self._recording.expanded(patches_of(column, shape, stride)))

    def concat(self, *others: Frame | Iterable[Frame]) -> Frame:
        """Put the rows of other frames after this one's. A column that some lack is null there."""
        frames = [
            self,
            *(frame for other in others for frame in (other if isinstance(other, list | tuple) else [other])),
        ]
        sides: list[Recording] = []
        for origin, steps in map(_recording_of, frames):
            is_plain_concat = isinstance(origin, Combined) and origin.kind is Concat and not steps
            sides += origin.sides if is_plain_concat else [Recording(origin, steps)]  # type: ignore[union-attr]
        return Frame(Recording(Combined(Concat, tuple(sides))))

    def zip(self, other: Frame, *, suffix: str = "") -> Frame:
        """Put each row beside the same row of a frame of equal length. `_source` stays this frame's.

        A column that both have must be equal and is kept once, unless a `suffix` renames the other's.
        """
        sides = self._recording, _recording_of(other)
        return Frame(Recording(Combined(Zip, sides, {"suffix": checked_suffix(suffix)})))

    def join(
        self,
        other: Frame,
        on: str | Iterable[str] | Mapping[str, str],
        how: JoinKind = "left",
        *,
        many: bool = False,
        suffix: str = "",
    ) -> Frame:
        """Give each row the columns of the row of `other` that has its key, keeping this frame's order.

        Args:
            other: The right side. It is read once, so make it the smaller frame.
            on: The key's column, several columns, or `{"ours": "theirs"}`. A null matches nothing.
            how: For a row with no match, `left` fills in nulls and `inner` drops it. `semi` keeps the rows
                that have a match and `anti` those that have none, and neither adds columns.
            many: Let a key repeat in `other`, and give a row for each match.
            suffix: Rename the columns of `other` that this frame has too. Otherwise they must be equal.

        Raises:
            UsageError: When the frame runs, if a key repeats, no row matches or a shared column differs.

        Example:
            names = sm.read("samples").filter("row_index() == 0")[["label", "snr"]]
            df = sm.read("samples").join(names, on="label", many=True, suffix="_first")
        """
        options = join_options(on, how, many, suffix)
        return Frame(Recording(Combined(Join, (self._recording, _recording_of(other)), options)))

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


def _recording_of(frame: Any) -> Recording:
    if not isinstance(frame, Frame):
        raise UsageError(
            f"frames combine only with frames, not with a {type(frame).__name__}: use shardmill.read"
        )
    return frame._recording


def column_names(given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) and name for name in names):
        raise UsageError(
            f"{given!r:.60} does not name columns. A frame's rows are chosen by a condition, "
            "such as df[df.row_index() < 10], and shown by df.head()"
        )
    return tuple(map(str, names))
