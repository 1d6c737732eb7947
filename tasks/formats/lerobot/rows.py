"""Read an episode's rows from a LeRobot data file, which may hold thousands of episodes."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.storage.columns import arrays
from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.foreign import adopt
from shardmill.storage.errors import InputError
from shardmill.storage.stores import Store
from shardmill.tasks.formats.lerobot.metadata import Episode


class DataFiles:
    """Keeps the latest file's index and row group, since the next episode is usually there too."""

    def __init__(self) -> None:
        self._file: tuple[str, str, list[str]] | None = None
        self._group: tuple[int, pa.Table] | None = None

    def episode_rows(
        self, store: Store, episode: Episode, columns: list[str], start: int, stop: int
    ) -> pa.Table:
        """Return the columns of an episode's frames from `start` until `stop`."""
        try:
            with store.open(episode.data_file) as blob, blob.arrow_file() as file:
                if self._file != (current := (store.location, episode.data_file, columns)):
                    self._file = self._group = None
                    self._index(pq.ParquetFile(file), [*columns, "episode_index"])
                    self._file = current
                places = np.flatnonzero(self._episodes == episode.number)
                if len(places) != episode.length or places[-1] - places[0] >= len(places):
                    raise InputError(
                        f"{episode.data_file} lacks its run of {episode.length:,} frames: copy it again"
                    )
                reader = pq.ParquetFile(file, metadata=self._metadata, page_checksum_verification=True)
                return self._read(reader, columns, places[0] + start, places[0] + stop)
        except pa.ArrowInvalid as error:
            raise InputError(
                f"{episode.data_file} is cut short or damaged ({error}): copy it again"
            ) from None

    def _index(self, reader: pq.ParquetFile, columns: list[str]) -> None:
        if absent := set(columns) - set(reader.schema_arrow.names):
            raise InputError(f"its data file lacks the feature {min(absent)!r}: --exclude it")
        self._metadata = metadata = reader.metadata
        episodes = reader.read(["episode_index"], use_threads=False)[0].combine_chunks()
        self._episodes = arrays.unwrap(episodes.cast(pa.int64()), np.int64)
        self._edges = np.cumsum(
            [0, *(metadata.row_group(at).num_rows for at in range(metadata.num_row_groups))]
        )

    def _read(self, reader: pq.ParquetFile, columns: list[str], start: int, stop: int) -> pa.Table:
        pieces = []
        for group in range(
            np.searchsorted(self._edges, start, "right") - 1, np.searchsorted(self._edges, stop)
        ):
            if not self._group or self._group[0] != group:
                self._group = group, reader.read_row_group(group, columns, use_threads=False)
            first = max(start, self._edges[group])
            pieces.append(self._group[1].slice(first - self._edges[group], stop - first))
        return pa.concat_tables(pieces)


def shaped(column: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    """Give a column of nested lists its feature's shape, if every row has it."""
    cells = getattr(column, "storage", column)
    for size in shape:
        is_fixed = pa.types.is_fixed_size_list(cells.type)
        if cells.null_count or not (is_fixed or arrays.is_list(cells.type)):
            break
        sizes = [cells.type.list_size] if is_fixed else cells.value_lengths().unique().to_pylist()
        if sizes != [size] or not size:
            break
        cells = cells.flatten()
    else:
        return cells if shape == (1,) else arrays.fixed_rows(cells, shape)
    return adopt(batch_of({"column": column}))[0]
