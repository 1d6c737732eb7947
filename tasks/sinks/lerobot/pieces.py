"""A worker's share of the export: for each source in a shard, its videos, its other columns and statistics.

An episode may span shards, and no worker knows its number. So the commit makes episodes of these pieces.
"""

import contextlib
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns import arrays
from shardmill.storage.columns.batches import batch_of, join_small
from shardmill.storage.columns.conform import conform
from shardmill.storage.columns.decode import to_numpy
from shardmill.storage.columns.encode import texts
from shardmill.storage.columns.types import SOURCE_COLUMN, TEXT, Tensor, arrow_type
from shardmill.storage.dataset.parts import ROW_GROUP_BYTES
from shardmill.storage.errors import UsageError
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.readers.batches import runs_in
from shardmill.tasks.sinks.export.hub import ENCODED_FILE, encoded_files, png
from shardmill.tasks.sinks.export.shard import ExportShard
from shardmill.tasks.sinks.lerobot.features import (
    TASK,
    Feature,
    LeRobotSettings,
    features_of,
    is_encoded,
    task_column,
)
from shardmill.tasks.sinks.lerobot.statistics import (
    Statistics,
    combine,
    pixel_sample,
    summarise,
    summarise_camera,
)

if TYPE_CHECKING:
    from shardmill.tasks.sinks.lerobot.video import VideoWriter

ROWS_FILE, PIECES_FILE = "rows.arrow", "pieces.msgpack"
_MOST_SAMPLES = 512  # Of a camera's frames, before they are summarised.


class EpisodePiece(msgspec.Struct):
    """The consecutive rows of one source in one shard."""

    source: str
    split: str
    rows_key: str  # Of the shard's staged Arrow file: the features that are not videos, then the task.
    batches: list[int] = []  # Its own in that file.
    frames: int = 0
    videos: dict[str, str] = {}  # The staged key, by feature.
    shapes: dict[str, tuple[int, ...]] = {}  # Of each camera's frames.
    statistics: dict[str, Statistics] = {}


def data_fields(features: Iterable[Feature]) -> list[pa.Field]:
    """Return the columns that the features have in a data file. LeRobot stores one number as no array."""

    def arrow(feature: Feature) -> pa.DataType:
        kind = feature.kind
        if feature.form == "image":
            return ENCODED_FILE
        if isinstance(kind, Tensor) and kind.shape == (1,):
            return arrow_type(kind.element)
        return pa.string() if kind == TEXT else arrow_type(kind, "lists")

    return [pa.field(feature.name, arrow(feature)) for feature in features if feature.form != "video"]


def scattered_error(source: str) -> UsageError:
    """Return the error for a source whose rows have those of others between them."""
    return UsageError(
        f"the rows of {source} are not together, so they make no episode: export them in their own order, "
        "with no shuffle or sort"
    )


def write_pieces(shard: ExportShard, settings: LeRobotSettings) -> None:
    """Stage the shard's videos, its `ROWS_FILE`, and the list of its pieces as `PIECES_FILE`."""
    features, staging = features_of(shard.schema, settings), shard.staging
    schema = pa.schema([*data_fields(features), (TASK, TEXT.arrow)])
    pieces: dict[str, EpisodePiece] = {}
    numbers = itertools.count()
    with staging.path(ROWS_FILE) as path, pa.ipc.new_file(path, schema) as writer:
        for source, runs in itertools.groupby(_by_source(shard.batches()), lambda run: run[0]):
            if source in pieces:
                raise scattered_error(source)
            piece = pieces[source] = EpisodePiece(source, shard.split, staging.key(ROWS_FILE))
            with _PieceEncoder(shard, piece, len(pieces), features, settings) as encoder:
                for batch in join_small((encoder.encode(rows) for _, rows in runs), ROW_GROUP_BYTES // 4):
                    encoder.summarise(batch)
                    writer.write_batch(batch.cast(schema))
                    piece.batches.append(next(numbers))
    with staging.create(PIECES_FILE) as file:
        file.write(msgspec.msgpack.encode(list(pieces.values())))


def _by_source(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[str, pa.RecordBatch]]:
    for batch in batches:
        start = 0
        for source, count in runs_in(batch[SOURCE_COLUMN].dictionary_encode()):
            yield source, batch.slice(start, count)
            start += count


class _PieceEncoder(contextlib.ExitStack):
    """Encodes the cameras of one piece, and fills in its record."""

    def __init__(
        self,
        shard: ExportShard,
        piece: EpisodePiece,
        number: int,
        features: list[Feature],
        settings: LeRobotSettings,
    ) -> None:
        super().__init__()
        self._staging, self._piece, self._number = shard.staging, piece, number
        self._features, self._settings = features, settings
        self._task_column = task_column(shard.schema, settings)
        self._videos: dict[str, VideoWriter] = {}
        self._samples: dict[str, list[NDArray[np.uint8]]] = {}

    def encode(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Add the frames to the videos, and return the rest of the rows."""
        columns = {}
        for feature in self._features:
            column, kind = batch[feature.column], feature.kind
            if feature.form == "video":
                for row in to_numpy(column, kind):
                    pixels = self._pixels(feature, row)
                    self._video(feature, pixels.shape).write(pixels)
            elif feature.form == "image":
                columns[feature.name] = encoded_files(
                    [self._file(feature, row) for row in to_numpy(column, kind)]
                )
            elif isinstance(kind, Tensor) and kind.shape == (1,):
                columns[feature.name] = arrays.fixed_values(column)
            else:
                columns[feature.name] = conform(column, kind, "lists")
        task = texts([self._settings.task or ""])[0]
        columns[TASK] = batch[self._task_column] if self._task_column else pa.repeat(task, len(batch))
        self._piece.frames += len(batch)
        return batch_of(columns)

    def summarise(self, batch: pa.RecordBatch) -> None:
        """Add to the piece's statistics the numbers of rows that `encode` gave, and the frames so far."""
        names = [
            feature.name for feature in self._features if feature.form == "plain" and feature.kind != TEXT
        ]
        self._add({name: summarise(np.ma.asanyarray(to_numpy(batch[name]))) for name in names})
        for name in list(self._samples):
            self._summarise_camera(name)

    def _summarise_camera(self, name: str) -> None:
        self._add({name: summarise_camera(self._samples.pop(name))})

    def _add(self, statistics: dict[str, Statistics]) -> None:
        self._piece.statistics = combine([self._piece.statistics, statistics])

    def _file(self, camera: Feature, row: Any) -> bytes:
        pixels = self._pixels(camera, row)
        return bytes(row) if is_encoded(camera.kind) else png(pixels)

    def _pixels(self, camera: Feature, row: Any) -> NDArray[np.uint8]:
        """Return a frame as RGB, check its shape, and keep a sample of it."""
        where = f"{camera.column!r} in {self._piece.source}"
        if row is None or np.ma.is_masked(row):
            raise UsageError(f"{where} lacks a frame: filter such rows out, or --exclude the column")
        pixels = _decoded(bytes(row), where) if is_encoded(camera.kind) else np.asarray(row)
        if pixels.shape != self._piece.shapes.setdefault(camera.name, pixels.shape):
            raise UsageError(f"{where} has frames of several sizes: resize them, or --exclude the column")
        self._samples.setdefault(camera.name, []).append(pixel_sample(pixels))
        if len(self._samples[camera.name]) >= _MOST_SAMPLES:
            self._summarise_camera(camera.name)
        return pixels

    def _video(self, camera: Feature, shape: tuple[int, ...]) -> "VideoWriter":
        if camera.name not in self._videos:
            from shardmill.tasks.sinks.lerobot.video import VideoWriter, check_size

            check_size(camera.column, shape, self._settings)
            name = f"{self._number}-{len(self._videos)}.mp4"
            path = self.enter_context(self._staging.path(name))
            self._videos[camera.name] = self.enter_context(VideoWriter(path, shape, self._settings))
            self._piece.videos[camera.name] = self._staging.key(name)
        return self._videos[camera.name]


def _decoded(file: bytes, where: str) -> NDArray[np.uint8]:
    with needs("Exporting pictures", "image"):
        from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(file), formats=("JPEG", "PNG", "WEBP", "BMP")) as picture:
            if picture.mode != "RGB":
                raise ValueError(f"its pixels are {picture.mode}")
            return np.asarray(picture)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise UsageError(
            f"{where} has a value that is no RGB picture ({cause}): --exclude it, or list only the other "
            "cameras in --sink-option cameras"
        ) from None
