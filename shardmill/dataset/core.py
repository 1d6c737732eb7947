"""The dataset that users hold."""

import html
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from shardmill.arguments import parse_size
from shardmill.batching.epoch import check_at_least
from shardmill.batching.formats import BatchFormat, Dtypes, FormatName, check_names
from shardmill.dataset import groups
from shardmill.dataset.cache import Cache
from shardmill.dataset.display import brief, html_table
from shardmill.dataset.fetching import RowFetcher
from shardmill.dataset.sidecars import Side, fetcher_for, zipped
from shardmill.dataset.snapshot import Snapshot
from shardmill.dataset.summary import Summary, summarise
from shardmill.dataset.table import Table, pick
from shardmill.dataset.view import View
from shardmill.dataset.windows import Windows
from shardmill.report.outcomes import count, printable, table_lines
from shardmill.storage.columns.decode import split_rows, to_numpy
from shardmill.storage.columns.types import SOURCE_COLUMN
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import some_of
from shardmill.storage.stores import absolute, is_url
from shardmill.tasks.query.expansion.arguments import Pad, TimeStep, WindowLength, patches_of, windows_of

if TYPE_CHECKING:
    from shardmill.dataset.patches import Patches
    from shardmill.tasks.query.expressions.expr import Expr

_CACHE_SIZE = "10GB"
_SHOWN_ROWS = 5
_SHOWN_COLUMNS = 50


class Dataset(View):
    """Stored rows, read on demand. Get one from `open`, `convert` or `concat`."""

    @property
    def schema(self) -> pa.Schema:
        return self._fetcher.table.arrow_schema(self._columns)

    @property
    def sources(self) -> list[str]:
        """The names in the `_source` column and, for a whole dataset, those of inputs that had no rows."""
        sources = self._fetcher.table.sources
        if self._has_all_rows:
            return list(sources.origins)
        return sources.names[np.unique(sources.codes_of(self._rows))].tolist()

    @property
    def _has_all_rows(self) -> bool:
        return isinstance(self._rows, range) and len(self) == self._fetcher.table.rows

    def __fspath__(self) -> str:
        """Let a whole dataset stand for its location, as in `merge([first, second], "both")`."""
        self._refuse_functions("a job")
        snapshot, *others = self._fetcher.table.snapshots
        if others or not self._has_all_rows or self._columns != (*snapshot.schema.names, SOURCE_COLUMN):
            raise UsageError("a selection or a concatenation has no location: give a whole dataset")
        return snapshot.location

    def constants(self, source: str) -> dict[str, Any]:
        """Read the values that belong to a whole source, such as its attributes.

        Raises:
            UsageError: If `source` is not among `sources`.

        Example:
            rate = ds.constants("capture0.h5")["@sample_rate"]
        """
        origins = self._fetcher.table.sources.origins
        check_names([source], origins, "source")
        snapshot, name = origins[source]
        return {key: split_rows(to_numpy(value), 1)[0] for key, value in snapshot.constants(name)}

    def windows(
        self,
        length: WindowLength,
        stride: int = 1,
        *,
        by: str | Iterable[str] | None = SOURCE_COLUMN,
        on: str | None = None,
        step: TimeStep | None = None,
        pad: Pad = None,
    ) -> Windows:
        """Make windows of neighbouring rows. None bridges rows that a filter or a subset left out.

        Args:
            length: A number of rows, or up to 100,000 offsets from the window's own row. A dict gives
                either for each of some columns. The others, like `_source`, have only the row at offset 0.
            stride: The rows from one window to the next, counting from the start of each source or group.
            by: Columns, such as an episode's number, that are constant in a window, as its source is.
                With None, windows cross from one source to the next.
            on, step: A column, and what it advances by from each row of a window to the next. Offsets still
                count rows. A column of numbers takes a number, which floats may miss by 1%. Times take a
                `timedelta`, or a count and one of Y, M, W, D, h, min, s, ms, us and ns, as in "6h". Months
                and years go by the calendar.
            pad: "edge" keeps the windows that reach past an end, and repeats the row there.
                `NAME.is_pad` marks the repeats.

        Raises:
            UsageError: If an argument is wrong, or no window fits.

        Example:
            chunks = ds.windows({"image": [-1, 0], "snr": range(8)}, pad="edge")
        """
        self._refuse_functions("windows")
        return Windows(self, windows_of(length, stride, by, on, step, pad))

    def patches(
        self, column: str, shape: int | Iterable[int], stride: int | Iterable[int] | None = None
    ) -> "Patches":
        """Cut each row of a column into tiles, in C order, with each one's corner in `COLUMN.start`.

        Args:
            column: A column of arrays. The other columns repeat.
            shape: A tile's size along a row's first axes. It has all of any later ones.
            stride: The distance between corners, along all axes or each. The default is `shape`.

        Raises:
            UsageError: If an argument is wrong, or no whole tile fits in any row.

        Example:
            tiles = ds.patches("image", (8, 8), stride=4)
        """
        from shardmill.dataset.patches import Patches

        self._refuse_functions("patches")
        return Patches(self, patches_of(column, shape, stride))

    def filter(self, condition: "Expr | str") -> Self:
        """Keep the rows where a condition is true. It is written as for a frame, and tested at once.

        Raises:
            UsageError: If a column does not exist, or the condition is not true or false for each row.

        Example:
            loud = ds.filter("snr > 10 and label != 3")
        """
        from shardmill.dataset.filtering import places_where

        self._refuse_functions("filter")
        return self._changed(_rows=pick(self._rows, places_where(self._fetcher.table, self._rows, condition)))

    def zip(self, other: "Dataset", *, suffix: str = "") -> Self:
        """Add the columns of a dataset of equal length, row by row. Nothing is copied.

        A column that both have must be equal and is kept once, unless a `suffix` renames the other's.
        `_source`, the constants and the format stay this dataset's.

        Raises:
            UsageError: If the lengths differ, or a shared column does.

        Example:
            both = ds.zip(sm.write({"score": ds["snr"] / 10}, "scores"))
        """
        if not isinstance(other, Dataset):
            raise UsageError(f"a dataset zips only with a dataset, not a {type(other).__name__}: use sm.open")
        self._refuse_functions("zip")
        other._refuse_functions("zip")
        ours, theirs = (Side(each._fetcher, each._rows, each._columns) for each in (self, other))
        fetcher, columns = zipped(ours, theirs, suffix)
        return self._changed(_fetcher=fetcher, _columns=columns)

    def groupby(self, column: str) -> Iterator[tuple[Any, "Dataset"]]:
        """Yield each value of a column, with the rows that have it. Values are sorted, and nulls come last.

        The key of the nulls is None. Sources keep their own order.

        Raises:
            UsageError: If the column does not exist, or has more than one plain value in a row.

        Example:
            sizes = {label: len(rows) for label, rows in ds.groupby("label")}
        """
        check_names([column], self._fetcher.table.kinds)
        keys, codes = groups.group_codes(self._fetcher, self._rows, column)
        return zip(keys, self._divided(codes, len(keys)), strict=True)

    def split(
        self,
        fractions: float | Sequence[float],
        *,
        seed: int = 0,
        by: str | None = None,
        stratify: str | None = None,
    ) -> list["Dataset"]:
        """Divide the rows at random into pieces that keep their order.

        Args:
            fractions: The share of each piece. One more piece gets whatever they leave.
            seed: Fixes the division.
            by: A column, such as `_source`. Rows that agree in it stay together. Each piece gets at least
                one of its values, and comes as near to its fraction as the shuffled groups allow.
            stratify: A column, such as a label, each of whose values is divided in the same fractions.
                With `by`, it is the groups that are divided.

        Raises:
            UsageError: If a piece would be empty, or rows that stay together differ in `stratify`.

        Example:
            train, test = ds.split(0.8, stratify="label")
        """
        check_at_least(0, seed=seed or 0)
        shares = groups.shares_of(fractions)
        check_names([name for name in (by, stratify) if name is not None], self._fetcher.table.kinds)
        sides = groups.sides_of(self._fetcher, self._rows, shares, seed, by, stratify)
        return self._divided(sides, len(shares))

    def _divided(self, codes: Any, pieces: int) -> list["Dataset"]:
        return [self._changed(_rows=pick(self._rows, at)) for at in groups.places_by_code(codes, pieces)]

    def summary(self, axis: int | tuple[int, ...] | None = None) -> Summary:
        """Compute statistics of every column, in one pass over all rows.

        Arrays count element by element, complex numbers by magnitude, and records field by field, as in
        `event.energy`. Each column has these figures, of which any that does not apply is None:

        - `rows`; `count`, of the values that are not null; and `nulls`, of null rows and elements.
        - `min`, `max`, `mean` and the population's `std`, of the finite values. Times have only
          the first two.
        - `nans`, `infinities` and `zeros`, which are counts.
        - `top`: the five commonest values with their exact counts, unless more than 10,000 values differ.
        - `shapes`: for a ragged column, the least and the greatest length of each axis.

        Args:
            axis: The axis or axes of a row that hold its channels, each of which gets its own figures.

        Example:
            means = ds.select("image").summary(axis=-1)["image"]["mean"]
        """
        self._refuse_functions("summary")
        return summarise(self._fetcher.table, self._rows, self._columns, axis)

    def to_arrow(self) -> pa.Table:
        """Read all rows as a table.

        Consecutive rows of local, uncompressed Arrow are not copied, if they are in at most 16,384 parts.
        """
        self._refuse_functions("to_arrow")
        fetcher = (
            self._fetcher
            if self._fetcher.table.is_mapped
            else fetcher_for(self._fetcher.table, is_one_pass=True)
        )
        return pa.Table.from_batches(fetcher.scan(self._rows, self._columns), self.schema)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        self._refuse_functions("an Arrow stream")
        stream = fetcher_for(self._fetcher.table, is_one_pass=True).scan(self._rows, self._columns)
        return pa.RecordBatchReader.from_batches(self.schema, stream).__arrow_c_stream__(requested_schema)

    def to_pandas(self) -> Any:
        """Read all rows as a `DataFrame`, in which each array is a NumPy array of its own shape and dtype.

        Records become dicts, and numbers with nulls get pandas' nullable dtypes.
        """
        return self.with_format("pandas")[:]

    def to_huggingface(self) -> Any:
        """Make a `datasets.Dataset`, with tensors as nested lists of fixed lengths, and enums as text.

        Complex and ragged columns stay the structs that they are stored as.
        """
        from shardmill.dataset.huggingface import to_huggingface

        return to_huggingface(self.to_arrow(), self.types)

    def to_ray(self) -> Any:
        """Make a lazy `ray.data.Dataset` with native tensors. Its workers need shardmill and the location."""
        import ray.data

        from shardmill.dataset.ray_source import RaySource

        self._refuse_functions("to_ray")
        return ray.data.read_datasource(RaySource(self, self._fetcher.row_bytes(self._columns)))

    def __repr__(self) -> str:
        lines = table_lines([(name, str(kind)) for name, kind in self._shown_types().items()])
        return printable("\n".join([self._heading(), *lines]))

    def _repr_html_(self) -> str:
        shown = self._shown_types()
        first = self._changed(_format=BatchFormat(), _functions=(), _columns=tuple(shown)).subset(
            slice(_SHOWN_ROWS)
        )
        rows = [
            list(shown),
            list(map(str, shown.values())),
            *(list(map(brief, row.values())) for row in first),
        ]
        return f"<p>{html.escape(self._heading())}</p>{html_table(rows)}"

    def _shown_types(self) -> dict[str, Any]:
        kinds = dict(itertools.islice(self.types.items(), _SHOWN_COLUMNS))
        return {name: "text" if name == SOURCE_COLUMN else kind for name, kind in kinds.items()}

    def _heading(self) -> str:
        locations = some_of([snapshot.location for snapshot in self._fetcher.table.snapshots])
        return (
            f"Dataset of {count(len(self), 'row')} and {count(len(self._columns), 'column')} in {locations}"
        )


def open(
    location: str | os.PathLike[str],
    *,
    format: FormatName = "numpy",
    dtype: Dtypes = None,
    cache: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Open the dataset in a folder or at a URL. This reads only its manifest.

    Args:
        location: A folder, or an `s3://`, `gs://` or `az://` URL.
        format, dtype: As for `Dataset.with_format`.
        cache: A local folder that keeps what is fetched from a URL. Processes and datasets may share it.
            What was used longest ago is dropped first. A local dataset ignores it.
        cache_size: The most that the cache holds, in bytes or as text. The default is "10GB".

    Raises:
        UsageError: If there is no dataset there, or the cache's folder cannot be made.
        StorageError: If its manifest is damaged.

    Example:
        ds = sm.open("s3://lab/out", cache="/scratch/cache", cache_size="100GB")
    """
    if cache is None and cache_size is not None:
        raise UsageError("cache_size needs a cache: give cache=FOLDER too")
    location = absolute(location)
    kept = _cache_in(cache, cache_size) if cache is not None and is_url(location) else None
    table = Table([Snapshot(location, kept)])
    dataset = Dataset(RowFetcher(table), range(table.rows), tuple(table.kinds), BatchFormat())
    return dataset.with_format(format, dtype=dtype)


def _cache_in(folder: str | os.PathLike[str], size: int | str | None) -> Cache:
    size = _CACHE_SIZE if size is None else size
    check_at_least(1, cache_size=(nbytes := parse_size(size) if isinstance(size, str) else int(size)))
    if is_url(folder := absolute(folder)):
        raise UsageError("cache must be a local folder, not a URL")
    own = f"{folder}/shardmill-{os.getuid()}"  # Other users may have no right to the rows.
    try:
        os.makedirs(own, 0o700, exist_ok=True)
    except OSError as error:
        raise UsageError(f"no cache can be kept in {folder} ({error.strerror}): choose another") from None
    if os.lstat(own).st_uid != os.getuid():
        raise UsageError(f"{own} belongs to another user: choose another folder for the cache")
    return Cache(own, nbytes)
