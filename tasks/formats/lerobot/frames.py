"""Decode the frames of a LeRobot camera that are shown at given times."""

from collections.abc import Generator, Sequence
from typing import Any

from numpy.typing import NDArray

from shardmill.storage.errors import InputError
from shardmill.storage.stores import Store
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.media.ffmpeg import frames_of, open_container

with needs("Reading video", "video"):
    from av.video.reformatter import VideoReformatter


def frames_at(store: Store, key: str, times: Sequence[float], fps: float) -> Generator[NDArray[Any]]:
    """Yield, as RGB, the frame within half a step of each time. The times are seconds, and rise."""
    try:
        with store.open(key) as blob, open_container(blob) as container:
            yield from _frames_at(container, times, margin=0.5 / fps)
    except InputError as error:
        raise InputError(f"in {key}, {error}") from None


def _frames_at(container: Any, times: Sequence[float], margin: float) -> Generator[NDArray[Any]]:
    reformatter, stream = VideoReformatter(), container.streams.video[0]
    container.seek(int(max(0, times[0] - margin) / stream.time_base), stream=stream)
    frames, frame = frames_of(container, stream), None
    for time in times:
        if frame is None or frame.time < time - margin:
            frame = next((each for each in frames if each.time >= time - margin), None)
        if frame is None or frame.time > time + margin:
            raise InputError(f"there is no frame at {time:.3f} s: copy it again, or --exclude its camera")
        yield reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
