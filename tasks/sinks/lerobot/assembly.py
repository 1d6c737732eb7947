"""The commit's share of the export: number the episodes and frames, and write the data and metadata files."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.storage.columns import arrays
from shardmill.storage.columns.encode import texts
from shardmill.storage.dataset.parquet import write_row_group
from shardmill.storage.dataset.parts import read_batches
from shardmill.storage.errors import UsageError
from shardmill.storage.stores import Store
from shardmill.tasks.formats.lerobot.metadata import (
    EPISODES_FOLDER,
    INFO,
    STATISTICS,
    TASKS,
    Info,
    load_tasks,
)
from shardmill.tasks.sinks.export.hub import parquet_file
from shardmill.tasks.sinks.export.shard import Staging
from shardmill.tasks.sinks.lerobot.features import INDEX_COLUMNS, TASK, Feature, LeRobotSettings
from shardmill.tasks.sinks.lerobot.pieces import EpisodePiece, data_fields, scattered_error
from shardmill.tasks.sinks.lerobot.statistics import Statistics, combine, summarise

DEFAULT_SPLIT = "train"
MARK = b"shardmill_export"  # A key in the metadata of each file of meta/episodes that an export wrote.
_NUMBERED_FILE = re.compile(r"(data|meta/episodes|videos/[^/]+)/chunk-(?P<chunk>\d+)/file-(?P<file>\d+)\.\w+")
_MOST_EPISODES = 1000  # In a data file. Their metadata is held until it is closed.
# LeRobot reads the tasks with pandas, and expects their text as the index.
_PANDAS_INDEX = {
    "index_columns": [TASK],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in (("task_index", "int64", "int64"), (TASK, "unicode", "object"))
    ],
}


def episodes_of(pieces: Iterable[EpisodePiece]) -> Iterator[list[EpisodePiece]]:
    """Group the pieces of all shards, which come in row order, by episode."""
    seen = set()
    for (split, source), episode in itertools.groupby(pieces, lambda piece: (piece.split, piece.source)):
        if (split, source) in seen:
            raise scattered_error(source)
        seen.add((split, source))
        yield list(episode)


def episode_schemas(store: Store) -> Iterator[pa.Schema]:
    """Yield the schema of each file in a dataset's meta/episodes, the oldest first."""
    for key in sorted(
        entry.key for entry in store.walk(EPISODES_FOLDER) if _NUMBERED_FILE.fullmatch(entry.key)
    ):
        with store.open(key) as blob, blob.arrow_file() as file:
            schema = pq.read_schema(file)
        yield schema


class Assembly:
    """Adds episodes to a dataset, which may have none yet.

    Attributes:
        info: The dataset's description, which is brought up to date with each episode.
        moves: The name in the output of each staged key so far.
    """

    def __init__(
        self, staging: Staging, features: list[Feature], settings: LeRobotSettings, info: Info
    ) -> None:
        self._staging, self._features, self._settings = staging, features, settings
        self.info = info
        self._tasks: dict[str, int] = {}
        self._statistics: dict[str, Statistics] = {}
        self._file_number = 0  # The first that no data, episodes or video file has.
        self._record_schema: pa.Schema | None = None
        self.moves: dict[str, str] = {}
        self._schema = pa.schema([*data_fields(features), *INDEX_COLUMNS])
        self._nbytes = 0  # In the data file that is open.

    def continue_from(self, names: Iterable[str]) -> None:
        """Take up the tasks, statistics and numbering of the dataset in the output, which has these files."""
        store, files = self._staging.store, list(filter(None, map(_NUMBERED_FILE.fullmatch, names)))
        self._tasks = {task: index for index, task in enumerate(load_tasks(store, self.info))}
        self._statistics = json.loads(store.read(STATISTICS))
        taken = (int(file["chunk"]) * self.info.chunks_size + int(file["file"]) for file in files)
        self._file_number = max(taken, default=-1) + 1
        self._record_schema = next(episode_schemas(store), None)  # LeRobot loads them all as one table.

    def write(self, episodes: Iterator[list[EpisodePiece]]) -> None:
        """Stage the episodes' files, and then the metadata of the whole dataset."""
        video_numbers = itertools.count(self._file_number)
        pictures = {feature.name: "Image" for feature in self._features if feature.form == "image"}
        for number, first in enumerate(episodes, self._file_number):
            place, records, self._nbytes = self._place(number), [], 0
            with parquet_file(
                self._staging, self._staged(self.info.data_file(place)), self._schema, pictures
            ) as writer:
                for episode in itertools.chain([first], episodes):
                    record = self._add_episode(episode, writer)
                    record |= self._add_videos(episode, self._place(next(video_numbers)))
                    records.append(record | _prefixed("data", place) | _prefixed(EPISODES_FOLDER, place))
                    if (
                        self._nbytes >= self.info.data_files_size_in_mb * 2**20
                        or len(records) == _MOST_EPISODES
                    ):
                        break
            name = "{}/chunk-{chunk_index:03}/file-{file_index:03}.parquet".format(EPISODES_FOLDER, **place)
            table = pa.Table.from_pylist(records, self._record_schema)
            self._write_table(
                name, table.replace_schema_metadata((table.schema.metadata or {}) | {MARK: b"1"})
            )
        tasks = {"task_index": arrays.wrap(np.arange(len(self._tasks))), TASK: texts(list(self._tasks))}
        self._write_table(TASKS, pa.table(tasks, metadata={"pandas": json.dumps(_PANDAS_INDEX)}))
        self.info.total_tasks = len(self._tasks)
        self.write_file(STATISTICS, json.dumps(self._statistics, indent=4))
        self.write_file(INFO, self.info.text())

    def write_file(self, name: str, text: str) -> None:
        with self._staging.create(self._staged(name)) as file:
            file.write(text.encode())

    def _write_table(self, name: str, table: pa.Table) -> None:
        with parquet_file(self._staging, self._staged(name), table.schema, {}) as writer:
            writer.write_table(table)

    def _staged(self, name: str) -> str:
        """Return the name under which to stage a file of the output."""
        staged = f"file-{len(self.moves)}"
        self.moves[self._staging.key(staged)] = name
        return staged

    def _place(self, number: int) -> dict[str, int]:
        return dict(zip(("chunk_index", "file_index"), divmod(number, self.info.chunks_size), strict=True))

    def _add_episode(self, pieces: list[EpisodePiece], writer: Any) -> dict[str, Any]:
        """Write an episode's rows with their indices, and return its record for meta/episodes."""
        info, length = self.info, 0
        tasks: dict[str, None] = {}
        groups = [piece.statistics for piece in pieces]
        for piece in pieces:
            self._check_shapes(piece)
            for batch in read_batches(self._staging.store, piece.rows_key, piece.batches):
                own = [task or "" for task in batch[TASK].to_pylist()]
                tasks |= dict.fromkeys(own)
                frames = np.arange(length, length := length + len(batch))
                indices: dict[str, Any] = {
                    "timestamp": (frames / info.fps).astype(np.float32),
                    "frame_index": frames,
                    "episode_index": np.full_like(frames, info.total_episodes),
                    "index": frames + info.total_frames,
                    "task_index": np.array([self._tasks.setdefault(task, len(self._tasks)) for task in own]),
                }
                groups.append({name: summarise(values) for name, values in indices.items()})
                columns = [*batch.columns[:-1], *map(arrays.wrap, indices.values())]
                write_row_group(writer, pa.RecordBatch.from_arrays(columns, schema=self._schema))
                self._nbytes += batch.nbytes
        statistics = combine(groups)
        self._statistics = combine([self._statistics, statistics])
        record = {
            "episode_index": info.total_episodes,
            "tasks": list(tasks),
            "length": length,
            "source": pieces[0].source,
            "dataset_from_index": info.total_frames,
            "dataset_to_index": info.total_frames + length,
        }
        split = pieces[0].split or DEFAULT_SPLIT
        start = info.splits.get(split, f"{info.total_episodes}:").partition(":")[0]
        info.total_episodes, info.total_frames = info.total_episodes + 1, info.total_frames + length
        info.splits[split] = f"{start}:{info.total_episodes}"
        for name in sorted(statistics):
            record |= _prefixed(f"stats/{name}", statistics[name])
        return record

    def _check_shapes(self, piece: EpisodePiece) -> None:
        for name, shape in piece.shapes.items():
            if shape != (expected := self.info.features[name].shape):
                raise UsageError(
                    f"{name!r} has frames of {shape} in {piece.source}, and of {expected} in other episodes: "
                    "resize them, or export these episodes apart"
                )

    def _add_videos(self, pieces: list[EpisodePiece], place: dict[str, int]) -> dict[str, Any]:
        """Give an episode one video for each camera, and return their entries for meta/episodes."""
        times = {"from_timestamp": 0.0, "to_timestamp": sum(piece.frames for piece in pieces) / self.info.fps}
        record: dict[str, Any] = {}
        for camera, key in pieces[0].videos.items():
            name = self.info.video_file(camera, place)
            record |= _prefixed(f"videos/{camera}", place | times)
            if len(pieces) == 1:
                self.moves[key] = name
                continue
            from shardmill.tasks.sinks.lerobot.video import join_videos

            with self._staging.path(self._staged(name)) as path:
                join_videos(
                    self._staging.store, [piece.videos[camera] for piece in pieces], path, self._settings
                )
        return record


def _prefixed(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in values.items()}
