"""Video files: a row for each frame, with its time. A long file is shared out at its key frames."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.encode import from_numpy
from shardmill.storage.columns.types import Record
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.batching import Positive, Size, in_batches, needs, numbers
from shardmill.tasks.formats.media.array_columns import array_column, varies
from shardmill.tasks.formats.media.ffmpeg import frames_of, open_container, others_left_out, whole_packets
from shardmill.tasks.formats.media.framing import check_whole
from shardmill.tasks.readers.base import Reading, Split
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.stream import Outline, StreamReader

with needs("Reading video", "video"):
    from av.video.reformatter import VideoReformatter

_INDEXED_CONTAINERS = ("mov", "matroska")  # Where seeking is exact.
# Frames are alike, so honest video compresses far better than other data. This is one byte for 100 kB.
_MAX_EXPANSION = 100_000


class VideoSettings(Settings, frozen=True):
    size: Size | None = None
    every: Positive = 1
    max_expansion: Positive = _MAX_EXPANSION


class _Span(NamedTuple):
    """The frames shown from `start` until `stop`, in the stream's own ticks. None is the file's end."""

    start: int | None
    stop: int | None
    keys: dict[int, int]  # The index of each key frame, by its time.
    packets: int


class _Frame(NamedTuple):
    pixels: NDArray[Any]
    number: int
    time: float | None


class VideoReader(StreamReader):
    sentence = "A row is one frame of a video."
    settings_type = VideoSettings
    settings: VideoSettings

    def outline(self, file: InputFile) -> Outline:
        with file.open() as blob:
            check_whole(blob)
            with open_container(blob) as container:
                stream = _main_stream(container)
                notes = others_left_out(container, stream)
                first: list[Any] = []
                whole = self._survey(container, stream, first, file.size)
        if not first:
            if whole.packets:
                raise InputError("none of its frames can be decoded: it is damaged, so copy it again")
            return Outline(Record(()), 0, 0, msgspec.msgpack.encode(whole))
        frame = first[0]
        is_mirrored = _is_mirrored(frame)
        row = _Frame(self._pixels(frame, VideoReformatter(), is_mirrored), 0, 0.0)
        notes.append(f"Frames stored as {frame.format.name} are decoded to {_pixel_format(frame.format)}.")
        if (frame.rotation or is_mirrored) and not self.options.raw:
            notes.append("Frames are turned upright as their file says; --raw leaves them.")
        if self.settings.size:
            notes.append("Frames are resized to {} wide and {} high.".format(*self.settings.size))
        if self.settings.every > 1:
            notes.append(f"Only one frame in every {self.settings.every} is kept.")
        nbytes = row.pixels.nbytes * math.ceil(whole.packets / self.settings.every)
        schema = schema_of(_batch([row], ragged=False))
        return Outline(schema, nbytes, None, msgspec.msgpack.encode(whole), tuple(notes))

    def _survey(self, container: Any, stream: Any, first: list[Any], stored: int) -> _Span:
        """List the packets, and decode only enough of them to put one frame in `first`."""
        frame_bytes = stream.codec_context.width * stream.codec_context.height * 3
        stream.codec_context.thread_count = 1
        self.settings.check_expansion(frame_bytes * stream.frames, stored, "its video")
        times, keys, end = [], set(), 0
        for packet in whole_packets(container, stream):
            if packet.size and not packet.is_discard:
                times.append(packet.pts)
                end = (packet.pos or 0) + packet.size
                if packet.is_keyframe:
                    keys.add(packet.pts)
                self.settings.check_expansion(frame_bytes * len(times), stored, "its video")
            if not first:
                first += packet.decode()
        if container.format.name == "yuv4mpegpipe" and end < stored:
            raise InputError("its last frame is incomplete: it was cut short, so copy it again")
        is_indexed = container.format.name.startswith(_INDEXED_CONTAINERS)
        if not is_indexed or None in times or len(set(times)) < len(times):
            return _Span(None, None, {}, len(times))
        return _Span(None, None, {t: at for at, t in enumerate(sorted(times)) if t in keys}, len(times))

    def divide(self, file: InputFile, outline: Outline, size: int) -> list[Split]:
        whole = msgspec.msgpack.decode(outline.detail, type=_Span)
        if self.reference or outline.nbytes <= size:
            return super().divide(file, outline, size)
        each = outline.nbytes / whole.packets
        edges: list[tuple[int | None, int]] = [(None, 0)]
        keys: list[dict[int, int]] = [{}]
        for time, index in whole.keys.items():
            if (index - edges[-1][1]) * each >= size * 0.8:
                edges.append((time, index))
                keys.append({})
            keys[-1][time] = index
        pairs = itertools.pairwise([*edges, (None, whole.packets)])
        spans = [
            _Span(start, stop, own, last - first)
            for ((start, first), (stop, last)), own in zip(pairs, keys, strict=True)
        ]
        return [Split.of(int(span.packets * each), None, msgspec.msgpack.encode(span)) for span in spans]

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> Iterator[pa.RecordBatch]:
        ragged = varies(reading.schema, "frame")
        with file.open() as blob:
            frames = self._frames(blob, msgspec.msgpack.decode(detail, type=_Span))
            # Frames that are this large are written one by one, which saves a copy.
            for rows in in_batches(frames, lambda frame: frame.pixels.nbytes, 256 << 10):
                yield _batch(rows, ragged)

    def _frames(self, blob: Blob, span: _Span) -> Iterator[_Frame]:
        reformatter, number, is_mirrored = VideoReformatter(), -1, False
        for frame, origin in _decode(blob, span):
            if number < 0:  # Asked once, since a frame's side data keeps it alive until a collection.
                is_mirrored = _is_mirrored(frame)
            number = span.keys.get(frame.pts, number + 1)
            if not number % self.settings.every:
                ticks = frame.best_effort_timestamp
                time = None if ticks is None else float((ticks - origin) * frame.time_base)
                yield _Frame(self._pixels(frame, reformatter, is_mirrored), number, time)

    def _pixels(self, frame: Any, reformatter: VideoReformatter, is_mirrored: bool) -> NDArray[Any]:
        turns = 0 if self.options.raw else round(frame.rotation / 90) % 4
        width, height = (self.settings.size or (None, None))[:: -1 if turns % 2 else 1]
        pixels = reformatter.reformat(
            frame, width, height, _pixel_format(frame.format), threads=1
        ).to_ndarray()
        if is_mirrored and not self.options.raw:
            pixels = pixels[::-1]
        return np.rot90(pixels, turns) if turns else pixels


def _is_mirrored(frame: Any) -> bool:
    """Tell whether the frame is shown with its rows reversed, before it is turned by its `rotation`."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False
    a, b, _, c, d, *_ = np.frombuffer(matrix, np.int32).tolist()
    return a * d < b * c


def _main_stream(container: Any) -> Any:
    stream = container.streams.best("video")
    if stream is None:
        raise InputError("it has no video track: for its sound, use --reader audio")
    if stream.codec_context is None:
        raise InputError("FFmpeg has no decoder for its video: encode it in another format")
    return stream


def _decode(blob: Blob, span: _Span) -> Iterator[tuple[Any, int]]:
    """Yield the span's frames, each with the tick at which its track begins."""
    for seek in (span.start is not None, False):
        with open_container(blob) as container:
            stream = _main_stream(container)
            if seek:
                container.seek(span.start, stream=stream)
            frames = frames_of(container, stream)
            if span.start is not None:
                frames = itertools.dropwhile(lambda frame: frame.pts < span.start, frames)
            if seek:
                # Not every frame that is marked as a key can be decoded alone. Then begin at the beginning.
                try:
                    first = next(frames, None)
                except Exception:
                    continue
                if first is None or first.pts != span.start:
                    continue
                frames = itertools.chain([first], frames)
            if span.stop is not None:
                frames = itertools.takewhile(lambda frame: frame.pts < span.stop, frames)
            yield from zip(frames, itertools.repeat(stream.start_time or 0))
            return


def _pixel_format(stored: Any) -> str:
    """Choose grey, RGB or RGBA, at the stored depth or the next above it."""
    components = stored.components
    is_deep = any(component.bits > 8 for component in components)
    if stored.name.startswith(("gray", "mono")):
        return "gray16le" if is_deep else "gray"
    if any(component.is_alpha for component in components) and not stored.has_palette:
        return "rgba64le" if is_deep else "rgba"
    return "rgb48le" if is_deep else "rgb24"


def _batch(rows: list[_Frame], ragged: bool) -> pa.RecordBatch:
    times = np.array([row.time for row in rows], np.float64)
    unknown = np.isnan(times)
    return batch_of(
        {
            "frame": array_column([row.pixels for row in rows], ragged),
            "frame_index": numbers(row.number for row in rows),
            "time": from_numpy(np.ma.MaskedArray(times, unknown) if unknown.any() else times),
        }
    )
