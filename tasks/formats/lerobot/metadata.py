"""The files in a LeRobot dataset's meta/ folder, in versions 2.0, 2.1 and 3.0 of its layout."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.storage.errors import UsageError
from shardmill.storage.stores import Store

VERSION = "v3.0"
INFO, STATISTICS, TASKS = "meta/info.json", "meta/stats.json", "meta/tasks.parquet"
EPISODES_FOLDER = "meta/episodes"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_FIELD = re.compile(r"\{(\w+)(?::0(\d)d)?\}")


class FeatureInfo(msgspec.Struct, omit_defaults=True):
    dtype: str  # A NumPy name, "string", "image" or "video".
    shape: tuple[int, ...]
    names: Any  # Of its axes or its elements.
    info: dict[str, Any] | None = None  # How a video was encoded.

    @property
    def is_depth(self) -> bool:
        return any((self.info or {}).get(key) for key in ("is_depth_map", "video.is_depth_map"))


class Info(msgspec.Struct):
    """The contents of meta/info.json."""

    codebase_version: str
    fps: Annotated[int, msgspec.Meta(gt=0)] | Annotated[float, msgspec.Meta(gt=0)]
    features: dict[str, FeatureInfo]
    robot_type: str | None = None
    total_episodes: int = 0
    total_frames: int = 0
    total_tasks: int = 0
    chunks_size: Annotated[int, msgspec.Meta(gt=0)] = 1000
    data_files_size_in_mb: int | float = 100
    video_files_size_in_mb: int | float = 200
    splits: dict[str, str] = {}  # Each a range of episodes, such as "0:50".
    data_path: str = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    video_path: str | None = None

    def data_file(self, place: Mapping[str, int]) -> str:
        return _filled(self.data_path, place)

    def video_file(self, camera: str, place: Mapping[str, int]) -> str:
        return _filled(self.video_path or "", {"video_key": camera, **place})

    def split_of(self, episode: int) -> str | None:
        spans = {name: re.fullmatch(r"([0-9]+):([0-9]+)", span) for name, span in self.splits.items()}
        return next(
            (name for name, span in spans.items() if span and int(span[1]) <= episode < int(span[2])), None
        )

    def text(self) -> str:
        return json.dumps(msgspec.to_builtins(self), indent=4)


class Episode(msgspec.Struct, array_like=True):
    """Where the frames of one episode are."""

    number: int
    length: int
    data_file: str
    videos: dict[str, tuple[str, float]]  # By camera: its file, and the time at which the episode begins.
    tasks: Any  # Frames name theirs by index. This is here so that a change of their text is noticed.
    source: str | None  # What the episode was exported from, if we exported it.


def _filled(template: str, values: Mapping[str, object]) -> str:
    """Fill in a path. `str.format` would let the dataset's own text reach into objects."""
    path = _FIELD.sub(lambda field: str(values[field[1]]).zfill(int(field[2] or 0)), template)
    if {"", ".."} & set(path.split("/")):
        raise ValueError(f"the path {path!r} is not within the dataset")
    return path


@contextlib.contextmanager
def _reading(store: Store, key: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError, pa.ArrowInvalid) as error:
        raise UsageError(
            f"{store.location}/{key} is missing or damaged ({type(error).__name__}: {error}): copy it again"
        ) from None


def load_info(store: Store) -> Info:
    with _reading(store, INFO):
        fields = json.loads(store.read(INFO))
        for feature in dict(fields["features"]).values():
            feature["names"] = dict(feature).get("names")
        info = msgspec.convert(fields, Info)
    if info.codebase_version not in ("v2.0", "v2.1", VERSION) or fields.get("storage_format") not in (
        None,
        "lerobot",
    ):
        raise UsageError(
            f"{store.location} is not in version 2.0, 2.1 or 3.0 of LeRobot's Parquet layout: "
            "convert it with LeRobot"
        )
    return info


def load_tasks(store: Store, info: Info) -> list[str]:
    """Return the text of each task, in the order of their indices."""
    key = TASKS if info.codebase_version == VERSION else "meta/tasks.jsonl"
    with _reading(store, key):
        # The text is a pandas index, which older writers left unnamed.
        tasks = {
            row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in _rows(store, key)
        }
        return [str(tasks[index]) for index in range(len(tasks))]


def load_episodes(store: Store, info: Info) -> list[Episode]:
    cameras = [name for name, feature in info.features.items() if feature.dtype == "video"]

    def of_version_3(row: dict[str, Any]) -> Episode:
        def place(prefix: str) -> dict[str, int]:
            return {name: row[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}

        videos = {
            camera: (
                info.video_file(camera, place(f"videos/{camera}")),
                float(row[f"videos/{camera}/from_timestamp"]),
            )
            for camera in cameras
        }
        return Episode(
            int(row["episode_index"]),
            int(row["length"]),
            info.data_file(place("data")),
            videos,
            row.get("tasks"),
            row.get("source"),
        )

    def of_version_2(row: dict[str, Any]) -> Episode:
        number = int(row["episode_index"])
        place = {"episode_chunk": number // info.chunks_size, "episode_index": number}
        videos = {camera: (info.video_file(camera, place), 0.0) for camera in cameras}
        return Episode(number, int(row["length"]), info.data_file(place), videos, row.get("tasks"), None)

    is_current = info.codebase_version == VERSION
    with _reading(store, EPISODES_FOLDER if is_current else (legacy := "meta/episodes.jsonl")):
        if is_current:
            keys = [entry.key for entry in store.walk(EPISODES_FOLDER) if entry.key.endswith(".parquet")]
            episodes = [of_version_3(row) for key in keys for row in _rows(store, key)]
        else:
            episodes = list(map(of_version_2, _rows(store, legacy)))
        if len(episodes) < info.total_episodes:
            raise ValueError(f"it lists {len(episodes):,} of {info.total_episodes:,} episodes")
    return sorted(episodes, key=lambda episode: episode.number)


def _rows(store: Store, key: str) -> list[dict[str, Any]]:
    if key.endswith(".jsonl"):
        return [dict(json.loads(line)) for line in store.read(key).splitlines() if line.strip()]
    with store.open(key) as blob, blob.arrow_file() as file:
        reader = pq.ParquetFile(file)
        columns = [name for name in reader.schema_arrow.names if not name.startswith("stats/")]
        return reader.read(columns, use_threads=False).to_pylist()
