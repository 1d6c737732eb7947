"""The methods of a `Frame` that record a step. None of them reads anything."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, cast, get_args

import msgspec

from shardmill.frame.record import Recording, describe_query
from shardmill.storage.columns.types import SOURCE_COLUMN
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.expansions import Explode
from shardmill.tasks.jobs.query import Concat, Join, JoinKind, Query, Zip
from shardmill.tasks.jobs.steps import Drop, Map, Rename, Select, Set, Step, Where
from shardmill.tasks.query.arguments import column_names, whole_number
from shardmill.tasks.query.combining.overlap import checked_suffix
from shardmill.tasks.query.expansion.arguments import Pad, TimeStep, WindowLength, patches_of, windows_of
from shardmill.tasks.query.expressions.expr import Expr
from shardmill.tasks.query.expressions.origins import file_name, group_name
from shardmill.tasks.query.expressions.parse import parse
from shardmill.tasks.query.joining.arguments import key_pairs
from shardmill.tasks.query.reordering.steps import sample_step, shuffle_step, sort_step, unique_step
from shardmill.tasks.query.steps.functions import BatchFunction, name_of

_CHOOSING_ROWS = (
    "a frame's rows are chosen by a condition, such as df[df.row_index() < 10], and shown by df.head()"
)


class Recorder:
    """A `Frame` without the means to run."""

    __slots__ = ("_recording",)
    _recording: Recording

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def __getitem__(self, key: Any) -> Any:
        """Take a column by its name, or keep the listed columns or the rows where a mask is true."""
        if isinstance(key, str):
            return self._recording.column(key)
        if isinstance(key, Expr):
            return self.filter(key)
        return self._then(Select(column_names(key, _CHOOSING_ROWS)))

    def __getattr__(self, name: str) -> Any:
        if hasattr(type(self), name) or (name.startswith("_") and name != SOURCE_COLUMN):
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
        elif hasattr(type(self), name):
            raise UsageError(f"df.{name} cannot be assigned: write df[{name!r}] = ... or use df.rename")
        else:
            self[name] = value

    def __delitem__(self, name: str) -> None:
        self._recording = self.drop(name)._recording

    def __repr__(self) -> str:
        return "\n  ".join(["Frame", *describe_query(self._recording.tree())])

    def _then(self, step: Step) -> Self:
        return type(self)(self._recording.then(step))

    def copy(self) -> Self:
        """Return a frame that later assignments to this one do not change."""
        return type(self)(self._recording)

    def row_index(self) -> Expr:
        """Return each row's index within its source, counted before any filter, as an expression.

        It stays with its row through a shuffle or sort, but is refused if a combination or new rows follow
        that. After a join it counts the joined rows. To keep the first index, assign it to a column.
        """
        return self._recording.row_index()

    def file_name(self, *, extension: bool = True) -> Expr:
        """Return the name of each row's file as an expression: without folders, or even its extension."""
        return file_name(extension=extension)

    def group_name(self) -> Expr:
        """Return the last name of each row's group as an expression. It is null if the source is a file."""
        return group_name()

    def filter(self, condition: Expr | str) -> Self:
        """Keep the rows where the condition is true. Text is read as for `--where`."""
        if not isinstance(condition, Expr | str):
            raise UsageError("filter takes a condition on columns, such as df.snr > 0")
        condition = parse(condition) if isinstance(condition, str) else condition
        return self._then(Where(self._recording.node(condition)))

    def select(self, columns: str | Iterable[str]) -> Self:
        """Keep only these columns, in this order."""
        return self._then(Select(column_names(columns)))

    def assign(self, **columns: Any) -> Self:
        """Return a copy with these columns set in turn. As in pandas, a function gets the frame so far."""
        frame = self.copy()
        for name, value in columns.items():
            frame[name] = value(frame) if callable(value) and not isinstance(value, Expr) else value
        return frame

    def drop(self, columns: str | Iterable[str]) -> Self:
        """Leave out these columns."""
        return self._then(Drop(column_names(columns)))

    def rename(self, columns: Mapping[str, str]) -> Self:
        """Rename columns, given a dict from each old name to its new one."""
        if not isinstance(columns, Mapping):
            raise UsageError("rename takes a dict, as in df.rename({'old': 'new'})")
        names = dict(zip(column_names(columns), column_names(columns.values()), strict=True))
        return self._then(Rename(names))

    def map_batches(
        self,
        function: BatchFunction | str,
        /,
        columns: str | Iterable[str] | None = None,
        *,
        batch_size: int | None = None,
        **arguments: Any,
    ) -> Self:
        """Apply a batch function, which adds or replaces columns.

        Null numbers come masked, and the rows of a ragged column are read-only. In a worker, torch uses one
        thread. A column that is integers in one batch and floats in another is stored as float64, and fails
        if that would round a value.

        Args:
            function: A function decorated with `shardmill.batch_function`, or its name.
            columns: The columns that it is given. By default it gets all, and so all are read.
            batch_size: How many rows it is given at once, as a model needs. It gets fewer at the end of a
                file or shard, and after a filter, so for a folder of pictures, `load` them from a table.
                By default it gets a few megabytes.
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
        size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        names = None if columns is None else column_names(columns)
        return self._then(Map(name_of(function), "", names, stored, size))

    def shuffle(self, seed: int = 0) -> Self:
        """Put the rows in a random order, which depends only on the seed and the number of rows.

        Example:
            ds = sm.read("samples").shuffle(seed=0).convert("shuffled")
        """
        return self._then(shuffle_step(seed))

    def sort(self, by: str | Sequence[str], descending: bool | Sequence[bool] = False) -> Self:
        """Put the rows in the order of one column or several. Rows that tie keep their order.

        Args:
            by: Columns of numbers, text or times, or `_source`. Text and enums sort by their bytes. In
                either direction, NaN and then null come last.
            descending: Whether the greatest comes first: for all those columns, or for each.

        Example:
            df = sm.read("samples").sort(["label", "snr"], descending=[False, True])
        """
        return self._then(sort_step(by, descending))

    def unique(self, by: str | Sequence[str]) -> Self:
        """Keep the first row of each value of one column or several, in the order that they had.

        Here a null equals a null, and NaN equals NaN.

        Example:
            df = sm.read("samples").unique("label")
        """
        return self._then(unique_step(by))

    def sample(self, amount: float, seed: int = 0) -> Self:
        """Keep some rows, chosen at random, in the order that they had.

        Args:
            amount: A share of the rows as a float, or their number as an int. With fewer rows, all are kept.
            seed: The rows are those that `shuffle` with this seed would put first.

        Example:
            df = sm.read("samples").sample(0.1, seed=0)
        """
        return self._then(sample_step(amount, seed))

    def explode(self, columns: str | Iterable[str]) -> Self:
        """Make a row for each slice along the first axis of these columns. The other columns repeat.

        A row whose arrays are empty or null makes none. If they differ in length, its file fails.

        Example:
            df = sm.read("samples")[["peaks", "label"]].explode("peaks")
        """
        if not (names := tuple(dict.fromkeys(column_names(columns)))):
            raise UsageError("explode needs at least one column")
        return type(self)(self._recording.expanded(Explode(names)))

    def windows(
        self,
        length: WindowLength,
        stride: int = 1,
        *,
        by: str | Iterable[str] | None = SOURCE_COLUMN,
        on: str | None = None,
        step: TimeStep | None = None,
        pad: Pad = None,
    ) -> Self:
        """Make a row of each window, with the arguments of `Dataset.windows`.

        With `by=None`, the frame must have one input, or be sorted.

        Example:
            df = sm.read("samples")[["snr"]].windows(16, stride=8)
        """
        return type(self)(self._recording.expanded(windows_of(length, stride, by, on, step, pad)))

    def patches(
        self, column: str, shape: int | Iterable[int], stride: int | Iterable[int] | None = None
    ) -> Self:
        """Make a row of each tile of a column, with the arguments of `Dataset.patches`.

        Example:
            df = sm.read("samples")[["x", "label"]].patches("x", 64)
        """
        return type(self)(self._recording.expanded(patches_of(column, shape, stride)))

    def concat(self, *others: Self | Iterable[Self]) -> Self:
        """Put the rows of other frames after this one's. A column that some lack is null there."""
        listed = (
            frame for other in others for frame in (other if isinstance(other, list | tuple) else [other])
        )
        sides: list[Query] = []
        for tree in map(_tree_of, [self, *listed]):
            sides += tree.sides if isinstance(tree, Concat) else [tree]
        return type(self)(Recording(Concat(tuple(sides))))

    def zip(self, other: Self, *, suffix: str = "") -> Self:
        """Put each row beside the same row of a frame of equal length. `_source` stays this frame's.

        A column that both have must be equal and is kept once, unless a `suffix` renames the other's.
        """
        return type(self)(Recording(Zip((_tree_of(self), _tree_of(other)), checked_suffix(suffix))))

    def join(
        self,
        other: Self,
        on: str | Iterable[str] | Mapping[str, str],
        how: JoinKind = "left",
        *,
        many: bool = False,
        suffix: str = "",
    ) -> Self:
        """Give each row the columns of the row of `other` that has its key, keeping this frame's order.

        Args:
            other: The right side, which should be the smaller. Its sources keep only their constants.
            on: The key's column, several columns, or `{"ours": "theirs"}`. Ours may be `_source`, and
                theirs is not repeated in the result. A null matches nothing.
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
        if how not in get_args(JoinKind):
            raise UsageError(f"there is no {how!r} join: choose from {', '.join(get_args(JoinKind))}")
        sides = _tree_of(self), _tree_of(other)
        return type(self)(
            Recording(
                Join(sides, key_pairs(on), cast(JoinKind, str(how)), bool(many), checked_suffix(suffix))
            )
        )


def _tree_of(frame: Any) -> Query:
    if not isinstance(frame, Recorder):
        raise UsageError(
            f"frames combine only with frames, not with a {type(frame).__name__}: use shardmill.read"
        )
    return frame._recording.tree()
