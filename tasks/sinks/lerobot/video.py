"""Encode a camera's frames with LeRobot's own video settings, and join videos without encoding them again."""

import contextlib
import os
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.errors import UsageError
from shardmill.storage.stores import Store
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.sinks.lerobot.features import LeRobotSettings

with needs("Exporting video", "video"):
    import av
    from av.video.reformatter import VideoReformatter

_PIXEL_FORMAT = "yuv420p"
_KEY_FRAME_EVERY = 2  # Training reads frames at random.
_SIDES = range(16, 8193)
# The encoder and its preset. Without B-frames, packets are in order of time, which `join_videos` needs.
_ENCODERS: dict[str, tuple[str, int | str, dict[str, str]]] = {
    "av1": ("libsvtav1", 12, {}),
    "h264": ("libx264", "medium", {"bf": "0"}),
}


def check_size(column: str, shape: tuple[int, ...], settings: LeRobotSettings) -> None:
    if any(side not in _SIDES or (side % 2 and settings.codec == "h264") for side in shape[:2]):
        raise UsageError(
            f"{column!r} has frames of {shape[1]}x{shape[0]}, but video needs sides of {_SIDES[0]} to "
            f"{_SIDES[-1]} pixels, and h264 even ones: store pictures, with --sink-option video=false"
        )


def video_info(shape: tuple[int, ...], settings: LeRobotSettings, fps: float) -> dict[str, Any]:
    """Describe a camera's videos for meta/info.json."""
    video = {
        "height": shape[0],
        "width": shape[1],
        "codec": settings.codec,
        "pix_fmt": _PIXEL_FORMAT,
        "fps": fps,
        "channels": 3,
        "g": _KEY_FRAME_EVERY,
        "crf": settings.crf,
        "preset": _ENCODERS[settings.codec][1],
    }
    return {f"video.{name}": value for name, value in video.items()} | {
        "has_audio": False,
        "is_depth_map": False,
    }


def _rate(settings: LeRobotSettings) -> Fraction:
    return Fraction(settings.fps or 0).limit_denominator(1001)


class VideoWriter(contextlib.AbstractContextManager["VideoWriter"]):
    """Encodes RGB frames of one shape to a local file, which is whole once the `with` block has ended."""

    def __init__(self, path: str, shape: tuple[int, ...], settings: LeRobotSettings) -> None:
        os.environ.setdefault("SVT_LOG", "1")  # Or the encoder prints its settings for every video.
        encoder, preset, options = _ENCODERS[settings.codec]
        options = options | {"g": str(_KEY_FRAME_EVERY), "crf": str(settings.crf), "preset": str(preset)}
        self._container: Any = av.open(path, "w", format="mp4")
        self._container.metadata["comment"] = f"Lossy: {settings.codec} at crf {settings.crf}"
        stream: Any = self._container.add_stream(encoder, _rate(settings), options)
        stream.height, stream.width, stream.pix_fmt = *shape[:2], _PIXEL_FORMAT
        self._stream, self._reformatter = stream, VideoReformatter()

    def write(self, pixels: NDArray[np.uint8]) -> None:
        frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), "rgb24")
        self._container.mux(
            self._stream.encode(self._reformatter.reformat(frame, format=_PIXEL_FORMAT, threads=1))
        )

    def __exit__(self, *_: object) -> None:
        with self._container:
            self._container.mux(self._stream.encode())


def join_videos(store: Store, keys: Iterable[str], path: str, settings: LeRobotSettings) -> None:
    """Copy the packets of stored videos, one after another, to a local file."""
    frames, joined, tick = 0, None, 1 / _rate(settings)
    with av.open(path, "w", format="mp4") as target:
        for key in keys:
            with store.open(key) as blob, blob.stream() as file, av.open(file, "r", format="mp4") as source:
                if joined is None:
                    target.metadata["comment"] = source.metadata["comment"]
                    joined = target.add_stream_from_template(source.streams.video[0], opaque=True)
                    joined.time_base = tick
                for packet in source.demux():
                    if packet.size:
                        packet.stream, packet.time_base = joined, tick
                        packet.pts, packet.dts, packet.duration = frames, frames, 1
                        target.mux(packet)
                        frames += 1
