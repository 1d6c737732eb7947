"""Open the sound in a file: by itself if it is plain WAV, or else through libsndfile or FFmpeg."""

import contextlib
import itertools
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.errors import InputError
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.media.framing import check_no_more_sound, count_ogg_streams
from shardmill.tasks.readers.settings import Settings

with needs("Reading sound", "audio"):
    import soundfile

Samples: TypeAlias = NDArray[Any]  # By time, then channel.

_DTYPES = {
    "PCM_U8": "uint8",
    "PCM_S8": "int8",
    "DOUBLE": "float64",
    **dict.fromkeys(("PCM_24", "PCM_32", "DWVW_24", "ALAC_20", "ALAC_24", "ALAC_32"), "int32"),
    **dict.fromkeys(
        ("FLOAT", "VORBIS", "OPUS", "MPEG_LAYER_I", "MPEG_LAYER_II", "MPEG_LAYER_III"), "float32"
    ),
}  # All the rest decode to 16 bits.
_STORED_AS_THEY_ARE = ("PCM_U8", "PCM_S8", "PCM_16", "PCM_32", "FLOAT", "DOUBLE")
_UNKNOWN_LENGTH = 2**63 - 1
_WAV_HEADER = struct.Struct("<4s4x8sIHHI4xHH")
_EXTENSIBLE = 0xFFFE
_WAV_DTYPES = {  # By encoding and width.
    (1, 1): "uint8",
    (1, 2): "int16",
    **{(1, width): "int32" for width in (3, 4)},
    **{(1, width): "int64" for width in range(5, 9)},
    (3, 4): "float32",
    (3, 8): "float64",
}
_XING = re.compile(rb"(?:Xing|Info)...(.)....(....)", re.DOTALL)  # Its flags, and the stream's size.
_MORE_MP3 = re.compile(rb"(?:TAG.{125})?(?:ID3|\xff[\xe0-\xff])", re.DOTALL)
_PADDED = "Samples of {} bits fill the top of an {}."


class Track(NamedTuple):
    rate: int
    channels: int
    dtype: str
    frames: int | None
    notes: list[str]
    read: Callable[[int | None], Iterator[Samples]]  # In pieces of this many frames, or all at once.


class PlainWav(NamedTuple):
    """A WAV file whose samples need only be copied, which for a short clip is quicker than a library."""

    rate: int
    channels: int
    dtype: str
    width: int  # Of a sample, in bytes.
    frames: int
    offset: int

    def track(self, blob: Blob) -> Track:
        def read(count: int | None) -> Iterator[Samples]:
            count = count or self.frames
            for start in range(0, self.frames, count):
                stored = np.empty((min(count, self.frames - start), self.channels * self.width), np.uint8)
                blob.read_into(stored.data.cast("B"), self.offset + start * stored.shape[1])
                if padding:
                    cells = np.pad(stored.reshape(-1, self.width), ((0, 0), (padding, 0)))
                    stored = cells.reshape(len(stored), -1)
                yield stored.view(self.dtype)

        padding = np.dtype(self.dtype).itemsize - self.width
        notes = [_PADDED.format(8 * self.width, self.dtype)] if padding else []
        return Track(self.rate, self.channels, self.dtype, self.frames, notes, read)


def find_plain_wav(blob: Blob) -> PlainWav | None:
    head = blob.read(0, min(blob.size, 1024))
    try:
        riff, wave, size, encoding, channels, rate, stride, bits = _WAV_HEADER.unpack_from(head)
        if encoding == _EXTENSIBLE:
            (encoding,) = struct.unpack_from("<H", head, 44)
        width = (bits + 7) // 8
        dtype = _WAV_DTYPES.get((encoding, width))
        if riff + wave != b"RIFFWAVEfmt " or not (dtype and rate and 0 < stride == channels * width):
            return None
        name, offset = b"", 20
        while name != b"data":
            offset += size + size % 2 + 8
            name, size = struct.unpack_from("<4sI", head, offset - 8)
    except struct.error:
        return None
    if not stride <= size <= blob.size - offset:
        return None
    check_no_more_sound(blob, offset + size)
    return PlainWav(rate, channels, dtype, width, size // stride, offset)


@contextlib.contextmanager
def open_track(blob: Blob, settings: Settings) -> Iterator[Track]:
    """Open a sound with libsndfile, or with FFmpeg if that lacks the format or would guess its length."""
    with contextlib.ExitStack() as stack:
        try:
            sound = stack.enter_context(soundfile.SoundFile(blob.path or stack.enter_context(blob.stream())))
        except soundfile.LibsndfileError:
            sound = None
        if sound is None or not _knows_length(sound, blob):
            yield stack.enter_context(_ffmpeg_track(blob, settings))
            return
        if not sound.frames and blob.size > 8192:
            raise InputError(
                "its header counts no samples, though data follows: its recording was not closed"
            )
        dtype = _DTYPES.get(sound.subtype, "int16")
        notes = []
        if sound.subtype == "PCM_24":
            notes.append(_PADDED.format(24, dtype))
        elif sound.subtype not in _STORED_AS_THEY_ARE:
            notes.append(f"{sound.subtype_info} is decoded to {dtype}.")

        def read(count: int | None) -> Iterator[Samples]:
            for _ in range(0, sound.frames, count) if count else range(1):
                if not dtype.endswith("8"):
                    yield sound.read(count or sound.frames, dtype, always_2d=True)
                else:  # The library widens these.
                    wide = sound.read(count or sound.frames, "int16", always_2d=True)
                    yield ((wide >> 8) + (128 if dtype == "uint8" else 0)).astype(dtype)

        yield Track(sound.samplerate, sound.channels, dtype, sound.frames, notes, read)


def _knows_length(sound: Any, blob: Blob) -> bool:
    if sound.format == "OGG":  # It reads only the first of several streams that are chained.
        return count_ogg_streams(blob) == 1
    return _states_mp3_length(blob) if sound.format == "MP3" else sound.frames != _UNKNOWN_LENGTH


def _states_mp3_length(blob: Blob) -> bool:
    """Tell whether an MP3 file has a Xing frame that gives its whole length, not that of a first part."""
    tag = blob.read(0, 10)
    start = 10 + sum(byte << 7 * at for at, byte in enumerate(tag[:5:-1])) if tag[:3] == b"ID3" else 0
    if not (xing := _XING.search(blob.read(start, min(64, blob.size - start)))):
        return False
    has_size = xing[1][0] & 3 == 3
    end = min(start + int.from_bytes(xing[2]), blob.size) if has_size else blob.size
    return not _MORE_MP3.match(blob.read(end, min(132, blob.size - end)))


@contextlib.contextmanager
def _ffmpeg_track(blob: Blob, settings: Settings) -> Iterator[Track]:
    from shardmill.tasks.formats.media.ffmpeg import frames_of, open_container, others_left_out

    with open_container(blob) as container:
        stream = container.streams.best("audio")
        if stream is None or stream.codec_context is None:
            raise InputError("it has no sound in a known format: leave it out")
        frames = frames_of(container, stream)
        if (first := next(frames, None)) is None:
            raise InputError("none of its sound can be decoded: it is cut short or damaged, so copy it again")
        rate, channels, dtype = form = first.sample_rate, first.layout.nb_channels, first.to_ndarray().dtype

        def pieces() -> Iterator[Samples]:
            nbytes = 0
            for frame in itertools.chain([first], frames):
                samples = frame.to_ndarray()
                if (frame.sample_rate, frame.layout.nb_channels, samples.dtype) != form:
                    raise InputError("its sample rate or channels change part way: split it there")
                settings.check_expansion(nbytes := nbytes + samples.nbytes, blob.size, "its sound")
                yield samples.T if frame.format.is_planar else samples.reshape(-1, channels)

        notes = [f"{stream.codec.long_name} is decoded to {dtype}.", *others_left_out(container, stream)]
        yield Track(rate, channels, dtype.name, None, notes, lambda count: _regroup(pieces(), count))


def _regroup(pieces: Iterator[Samples], count: int | None) -> Iterator[Samples]:
    held, length = [], 0
    for piece in pieces:
        held.append(piece)
        length += len(piece)
        if count and length >= count:
            *full, rest = np.split(np.concatenate(held), range(count, length + 1, count))
            yield from full
            held, length = [rest], len(rest)
    if length:
        yield np.concatenate(held)
