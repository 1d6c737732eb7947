"""The `Frame`: what is done to it is recorded, and runs when it is converted or read."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec
import pyarrow as pa

from shardmill.arguments import Location, parse_options, spec_of
from shardmill.frame.record import Combined, Recording
from shardmill.storage.columns.decode import split_rows
from shardmill.storage.columns.types import SOURCE_COLUMN, Schema, part_schema
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.jobs.query import Concat, Zip
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.jobs.steps import Drop, Map, Rename, Select, Set, Where
from shardmill.tasks.query.expression import Expr
from shardmill.tasks.query.functions import BatchFunction, name_of
from shardmill.tasks.query.parse import parse

if TYPE_CHECKING:
    from shardmill.batching.formats import Dtypes, FormatName
    from shardmill.dataset import Dataset
    from shardmill.job import Job
    from shardmill.tasks.planning.streaming import Stream

_ROWS_AT_ONCE = 256


class Frame:
    """Make one with `shardmill.read`. Assignment and `del` change a frame; all else returns a new one."""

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
        return Frame(self._recording)

    def row_index(self) -> Expr:
        """Each row's index within its source, counted before any filter."""
        return self._recording.row_index()

    def filter(self, condition: Expr | str) -> Frame:
        """Keep the rows where the condition is true. Text is read as for `--where`."""
        if not isinstance(condition, Expr | str):
            raise UsageError("filter takes a condition on columns, such as df.snr > 0")
        condition = parse(condition) if isinstance(condition, str) else condition
        return Frame(self._recording.then(Where(self._recording.node(condition))))

    def select(self, columns: str | Iterable[str]) -> Frame:
        return Frame(self._recording.then(Select(column_names(columns))))

    def assign(self, **columns: Any) -> Frame:
        """A copy with these columns set in turn. As in pandas, a function is given the frame so far."""
        frame = self.copy()
        for name, value in columns.items():
            frame[name] = value(frame) if callable(value) and not isinstance(value, Expr) else value
        return frame

    def drop(self, columns: str | Iterable[str]) -> Frame:
        return Frame(self._recording.then(Drop(column_names(columns))))

    def rename(self, columns: Mapping[str, str]) -> Frame:
        """From each old name to its new one."""
        if not isinstance(columns, Mapping):
            raise UsageError("rename takes a dict, as in df.rename({'old': 'new'})")
        names = dict(zip(column_names(columns), column_names(columns.values()), strict=True))
        return Frame(self._recording.then(Rename(names)))

    def map_batches(
        self, function: BatchFunction | str, /, columns: str | Iterable[str] | None = None, **arguments: Any
    ) -> Frame:
        """Apply a registered batch function to `columns`, or to all. It also gets `arguments`, as JSON."""
        try:
            stored = msgspec.json.decode(msgspec.json.encode(arguments))
            if repr(msgspec.msgpack.decode(msgspec.msgpack.encode(arguments))) != repr(stored):
                raise TypeError("one of them would change")
        except (TypeError, OverflowError) as error:
            raise UsageError(
                f"the arguments are stored as JSON ({error}): use finite numbers, text and lists"
            ) from None
        names = None if columns is None else column_names(columns)
        return Frame(self._recording.then(Map(name_of(function), "", names, stored)))

    def concat(self, *others: Frame | Iterable[Frame]) -> Frame:
        """This frame's rows, then those of the others. A column that some lack is null there."""
        frames = [
            self,
            *(frame for other in others for frame in (other if isinstance(other, list | tuple) else [other])),
        ]
        sides: list[Recording] = []
        for origin, steps in map(_recording_of, frames):
            is_plain_concat = isinstance(origin, Combined) and origin.kind is Concat and not steps
            sides += origin.sides if is_plain_concat else [Recording(origin, steps)]  # type: ignore[union-attr]
        return Frame(Recording(Combined(Concat, tuple(sides))))

    def zip(self, other: Frame) -> Frame:
        """Each row beside the same row of a frame of equal length. `_source` stays this frame's."""
        return Frame(Recording(Combined(Zip, (self._recording, _recording_of(other)))))

    @property
    def schema(self) -> pa.Schema:
        """From the files' metadata, and from the first rows where the steps need them."""
        return part_schema(self._stream().schema, "arrow")

    @property
    def columns(self) -> list[str]:
        return list(self._stream().schema.names)

    def head(self, count: int = 5, *, format: FormatName = "numpy") -> Any:
        """The first rows, as one batch."""
        from shardmill.batching.formats import BatchFormat
        from shardmill.frame import rows

        return rows.head(self._stream(), count, BatchFormat(format))

    def batches(
        self,
        size: int,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        buffer_size: int | str | None = None,
        drop_last: bool = False,
        columns: Iterable[str] | None = None,
        format: FormatName = "numpy",
        dtype: Dtypes = None,
        pad: bool | float = False,
    ) -> Iterator[Any]:
        """One pass over the inputs, in this process. `shuffle` mixes rows within `buffer_size` bytes."""
        from shardmill.batching.formats import BatchFormat
        from shardmill.frame import rows

        stream = (self if columns is None else self.select(columns))._stream()
        form = BatchFormat(format, dtype, pad)
        return rows.batches(stream, size, shuffle, seed, buffer_size, drop_last, form)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Each row, as a dict."""
        return (
            row
            for batch in self.batches(_ROWS_AT_ONCE)
            for row in split_rows(batch, len(batch[SOURCE_COLUMN]))
        )

    def convert(
        self, output: Location, *, progress: bool = True, redis: str | None = None, **options: Any
    ) -> Dataset:
        """Run here, on every core, with the write options of `shardmill.convert`."""
        from shardmill.api import run_and_open

        return run_and_open(self._spec(output, options), progress=progress, redis=redis)

    def submit(self, output: Location, *, redis: str | None = None, **options: Any) -> Job:
        """Run on the queue, with the write options of `shardmill.submit`."""
        from shardmill.job import submit_spec

        return submit_spec(self._spec(output, options), redis)

    def _spec(self, output: Location, options: dict[str, Any]) -> JobSpec:
        if early := options.keys() & set(ReadOptions.__struct_fields__):
            raise UsageError(f"{min(early)} is a read option: give it to shardmill.read")
        _, steps, write, run = parse_options(options)
        return spec_of(
            "convert", functools.reduce(Recording.then, steps, self._recording).query(), output, write, run
        )

    def _stream(self) -> Stream:
        from shardmill.tasks.planning.streaming import Stream

        return Stream(self._recording.query())


def typed_batches(frame: Frame) -> Iterable[tuple[Schema, pa.RecordBatch]]:
    """As they are read, each with its schema."""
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
