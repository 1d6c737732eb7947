"""Open a sound or video file with FFmpeg's libraries, through PyAV."""

import contextlib
from collections.abc import Iterator
from typing import Any

from shardmill.storage.errors import InputError
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.batching import needs

with needs("Reading video, AAC and some MP3 files", "video"):
    import av

# FFmpeg also knows playlists and scripts, which would have it read other files and addresses.
_CONTAINERS = (
    "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv,ogg,yuv4mpegpipe,h264,hevc,m4v,ivf,mxf,dv,nut,gif,"
    "mp3,aac,ac3,eac3,amr,ape,wv,flac,wav,w64,aiff,caf,au,nistsphere"
)
_MPEG1_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_DAMAGED = "it is cut short, damaged or in no known format"


@contextlib.contextmanager
def open_container(blob: Blob) -> Iterator[Any]:
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    try:
        with (
            blob.stream() as stream,
            av.open(stream, "r", container_options=options, metadata_errors="replace") as container,
        ):
            yield container
    except av.FFmpegError as error:
        raise InputError(f"{_DAMAGED} ({error.strerror}): copy it again") from error


def whole_packets(container: Any, stream: Any) -> Iterator[Any]:
    """Yield a stream's packets, refusing an incomplete one, and then an empty one that drains the decoder."""
    is_mp3 = container.format.name == "mp3"
    for packet in container.demux(stream):
        if packet.is_corrupt or (is_mp3 and _is_short_mp3_frame(packet, stream.sample_rate)):
            raise InputError(f"{_DAMAGED} (a packet is incomplete): copy it again")
        yield packet


def _is_short_mp3_frame(packet: Any, rate: int) -> bool:
    header = int.from_bytes(memoryview(packet)[:3]) if packet.size else 0
    if header & 0xFFE600 != 0xFFE200:  # Not the start of a layer III frame.
        return False
    bytes_per_kilobit, kilobits = (144_000, _MPEG1_KILOBITS) if header & 0x800 else (72_000, _MPEG2_KILOBITS)
    return packet.size < bytes_per_kilobit * kilobits[header >> 4 & 15] // rate


def frames_of(container: Any, stream: Any) -> Iterator[Any]:
    stream.codec_context.thread_count = 1  # The cores are shared out by process.
    for packet in whole_packets(container, stream):
        for frame in packet.decode():
            if frame.is_corrupt:
                raise InputError(f"{_DAMAGED} (a frame has errors): copy it again")
            yield frame


def others_left_out(container: Any, stream: Any) -> list[str]:
    kinds = sorted({other.type for other in container.streams if other.index != stream.index})
    names = (f"other {kind}" if kind == stream.type else kind for kind in kinds)
    return [f"Only the main {stream.type} track is read: {name} tracks are left out." for name in names]
