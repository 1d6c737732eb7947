"""LeRobot datasets: an input for each episode, and a row for each frame, with its cameras decoded."""

import contextlib
import functools
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.encode import from_numpy, texts
from shardmill.storage.columns.types import TEXT, Record, Type, array_of, scalar
from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.storage.records import digest
from shardmill.storage.stores import Store, open_store
from shardmill.tasks.formats.lakes.base import table_name
from shardmill.tasks.formats.lerobot.metadata import (
    INFO,
    Episode,
    FeatureInfo,
    Info,
    load_episodes,
    load_info,
    load_tasks,
)
from shardmill.tasks.formats.lerobot.rows import DataFiles, shaped
from shardmill.tasks.formats.media.array_columns import array_column
from shardmill.tasks.readers.base import BATCH_BYTES, Constant, Reading, Split
from shardmill.tasks.readers.listing import ListedInput, ListingReader, ListingRequest
from shardmill.tasks.readers.stream import Outline

_EPISODE = msgspec.msgpack.Decoder(Episode)
_CAMERAS = ("image", "video")


class LeRobotReader(ListingReader):
    sentence = "A row is one frame of an episode."

    @functools.cached_property
    def _metadata(self) -> dict[str, tuple[Info, list[str]]]:
        """The description and the tasks of each dataset that has been opened, by address."""
        return {}

    def _described(self, address: str) -> tuple[Info, list[str]]:
        if address not in self._metadata:
            info = load_info(store := open_store(address))
            self._metadata[address] = info, load_tasks(store, info)
        return self._metadata[address]

    def list_inputs(self, request: ListingRequest) -> Sequence[ListedInput]:
        store, name = open_store(request.address), table_name(request.address)
        # A dataset with no episodes is an input with no rows.
        episodes = load_episodes(store, load_info(store)) or [Episode(0, 0, INFO, {}, None, None)]
        keys = list({key: None for episode in episodes for key in _files(episode)})
        stamps = dict(zip(keys, store.for_each(functools.partial(_stamp, store), keys), strict=True))
        return [
            ListedInput(
                f"{name}/episode_{episode.number:06}",
                digest(episode, [stamps[key] for key in _files(episode)]),
                msgspec.msgpack.encode(episode),
            )
            for episode in episodes
        ]

    def has_changed(self, file: InputFile) -> bool:
        store, episode = open_store(file.address), _EPISODE.decode(file.pin)
        return file.stamp != digest(episode, [_stamp(store, key) for key in _files(episode)])

    def outline(self, file: InputFile) -> Outline:
        info, episode = self._described(file.address)[0], _EPISODE.decode(file.pin)
        span = msgspec.msgpack.encode((0, episode.length))
        if not episode.length:
            return Outline(Record(()), 0, 0, span)
        cameras = list(filter(self.keeps, episode.videos))
        if depths := [name for name in cameras if info.features[name].is_depth]:
            raise UsageError(
                f"{depths[0]!r} is a video of quantised depths, which cannot be read: --exclude it"
            )
        notes = ("Cameras that are stored as video, which is lossy, are decoded to RGB.",) if cameras else ()
        fields = {name: kind for name, feature in info.features.items() if (kind := _expected_type(feature))}
        schema = Record.of(fields | {"task": TEXT})
        return Outline(schema, episode.length * _row_bytes(info), episode.length, span, notes)

    def divide(self, file: InputFile, outline: Outline, size: int) -> list[Split]:
        if not (length := outline.rows):
            return super().divide(file, outline, size)
        step = math.ceil(length / math.ceil(outline.nbytes / size))
        spans = itertools.pairwise([*range(0, length, step), length])
        return [
            Split.of(
                outline.nbytes * (stop - start) // length, stop - start, msgspec.msgpack.encode((start, stop))
            )
            for start, stop in spans
        ]

    def batches(
        self, file: InputFile, detail: bytes, reading: Reading
    ) -> Iterator[pa.RecordBatch | Constant]:
        (info, tasks), episode = self._described(file.address), _EPISODE.decode(file.pin)
        store, (start, stop) = open_store(file.address), msgspec.msgpack.decode(detail)
        if not start:
            constants = _constants(info, episode)
            yield from (
                Constant(file.name, name, value) for name, value in constants.items() if self.keeps(name)
            )
        if start == stop:
            return
        is_wanted = self.keeps if reading.columns is None else reading.columns.__contains__
        features = {name: feature for name, feature in info.features.items() if is_wanted(name)}
        cameras = {name: video for name, video in episode.videos.items() if name in features}
        for key in (episode.data_file, *(key for key, _ in cameras.values())):
            if not store.stat(key):
                raise InputError(f"its file {key} is missing: copy it again")
        stored = sorted(features.keys() - cameras.keys() | {"timestamp", "task_index"})
        rows = self._data.episode_rows(store, episode, stored, start, stop)
        times = arrays.unwrap(rows["timestamp"].combine_chunks().cast(pa.float64()), np.float64)
        with contextlib.ExitStack() as stack:
            videos = {}
            for name, (key, first) in cameras.items():
                from shardmill.tasks.formats.lerobot.frames import frames_at

                videos[name] = frames_at(store, key, (times + first).tolist(), info.fps)
                stack.callback(videos[name].close)
            for batch in rows.to_batches(max(1, BATCH_BYTES // _row_bytes(info))):
                columns = {
                    name: array_column(list(itertools.islice(videos[name], len(batch))), False)
                    if name in videos
                    else self._column(batch[name], feature)
                    for name, feature in features.items()
                }
                yield batch_of(columns | {"task": self._tasks(batch, tasks)})

    @functools.cached_property
    def _data(self) -> DataFiles:
        return DataFiles()

    def _tasks(self, batch: pa.RecordBatch, tasks: list[str]) -> pa.Array:
        indices = batch["task_index"].to_pylist()
        if any(index is None or not 0 <= index < len(tasks) for index in indices):
            raise InputError("a frame has a task_index that meta/ lacks: copy the dataset again")
        return texts([tasks[index] for index in indices])

    def _column(self, column: pa.Array, feature: FeatureInfo) -> pa.Array:
        if feature.dtype == "image":
            from shardmill.tasks.formats.tables.pictures import decode_pictures

            return decode_pictures(column, self.settings.max_expansion, self.reference)
        return shaped(column, feature.shape)


def _files(episode: Episode) -> list[str]:
    return [episode.data_file, *(key for key, _ in episode.videos.values())]


def _stamp(store: Store, key: str) -> tuple[int, str] | None:
    entry = store.stat(key)
    return (entry.size, entry.stamp) if entry else None


def _expected_type(feature: FeatureInfo) -> Type | None:
    """Return the type of a feature's column, if its description tells it."""
    shape = feature.shape
    if feature.dtype in _CAMERAS:
        if len(shape) != 3 or 3 not in (shape[0], shape[2]):
            return None
        height, width = shape[:2] if shape[2] == 3 else shape[1:]  # Some datasets list the channels first.
        return array_of(scalar(pa.uint8()), (height, width, 3))
    if not re.fullmatch(r"bool|string|u?int(8|16|32|64)|float(16|32|64)", feature.dtype):
        return None
    return array_of(scalar(pa.type_for_alias(feature.dtype)), () if shape == (1,) else shape)


def _row_bytes(info: Info) -> int:
    sizes = (math.prod(each.shape) * (1 if each.dtype in _CAMERAS else 4) for each in info.features.values())
    return max(1, sum(sizes))


def _constants(info: Info, episode: Episode) -> dict[str, pa.Array]:
    """Return what the metadata says of an episode. A feature's `names` are given as JSON."""
    words = {
        "@robot_type": info.robot_type,
        "@source": episode.source,
        "@split": info.split_of(episode.number),
    }
    words |= {f"{name}@names": json.dumps(each.names) for name, each in info.features.items() if each.names}
    return {"@fps": from_numpy(np.array([float(info.fps)]))} | {
        name: texts([text]) for name, text in words.items() if text
    }
