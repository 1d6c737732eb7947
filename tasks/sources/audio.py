"""Sound files: a row for each, or for each clip of one, with its samples as they are stored."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.errors import InputError
from shardmill.storage.files import InputFile
from shardmill.storage.stores import Blob
from shardmill.storage.types import List, Ragged, Record, Type, array_of, scalar
from shardmill.tasks.sources.base import Cut, Layout, Probed, Reading
from shardmill.tasks.sources.containers import check_whole
from shardmill.tasks.sources.media import array_column, batch_of, in_batches, needs, numbers, varies
from shardmill.tasks.sources.settings import Settings
from shardmill.tasks.sources.stream import Outline, StreamSource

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
_SCALED = b"scaled"


class AudioSettings(Settings, frozen=True):
    clip: Annotated[float, msgspec.Meta(gt=0)] | None = None  # Seconds.
    dtype: Literal["float32", "float64"] | None = None


class _Track(NamedTuple):
    rate: int
    channels: int
    dtype: str
    frames: int | None
    notes: list[str]
    read: Callable[[int | None], Iterator[Samples]]  # In pieces of this many frames, or all at once.


class AudioSource(StreamSource):
    sentence = "A row is one sound file, or one clip of it."
    settings_type = AudioSettings
    settings: AudioSettings

    def outline(self, file: InputFile) -> Outline:
        with file.open() as blob:
            check_whole(blob)
            with _open_track(blob, self.settings) as track:
                pass
        clip, frames = self._clip_frames(track), track.frames
        nbytes = (
            file.size * 10 if frames is None else frames * track.channels * np.dtype(track.dtype).itemsize
        )
        self.settings.check_expansion(nbytes, file.size, "its sound")
        element = scalar(pa.type_for_alias(self.settings.dtype or track.dtype))
        samples: Type = List(element) if track.channels == 1 else Ragged(element)
        if frames and not frames % (clip or frames):
            samples = array_of(element, (clip or frames, track.channels)[: 1 if track.channels == 1 else 2])
        columns = {"samples": samples, "sample_rate": scalar(pa.int32())}
        if clip:
            columns["time"] = scalar(pa.float64())
        rows = 1 if not clip else None if frames is None else -(-frames // clip)
        notes = ("Only samples are kept, not tags, cue points or cover art.", *track.notes)
        return Outline(Record.of(columns), nbytes, rows, track.dtype.encode(), notes)

    def _clip_frames(self, track: _Track) -> int | None:
        return max(1, round(self.settings.clip * track.rate)) if self.settings.clip else None

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        """Full scale is 32,768 in one file and 1.0 in another, so a mixture is brought to one scale."""
        layout = super().arrange(files, earlier)
        dtypes = {msgspec.msgpack.decode(file.probes[0].detail, type=Outline).detail for file in files}
        decision = _SCALED if self.settings.dtype or len(dtypes) > 1 else dtypes.pop()
        decision = earlier.decision if earlier else decision
        notes = layout.notes
        if decision == _SCALED and not earlier:
            reason = "As asked" if self.settings.dtype else "As the files' sample types differ"
            notes += (f"{reason}, samples are floats with a full scale of 1.",)
        return msgspec.structs.replace(layout, decision=decision, notes=notes)

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        schema, splits = super().cut(probed, decision, size)
        stored = splits[0].detail.decode()
        if decision == _SCALED:
            element = scalar(pa.type_for_alias(self._float_for(stored)))
            fields = dict(schema.fields)
            if "samples" in fields:
                fields["samples"] = msgspec.structs.replace(fields["samples"], element=element)
            return Cut(Record.of(fields), splits)
        if stored != decision.decode():
            raise InputError(
                f"its samples are {stored}, on another scale than the dataset's {decision.decode()}: "
                "convert all the files again with --mode overwrite"
            )
        return Cut(schema, splits)

    def _float_for(self, stored: str) -> str:
        return self.settings.dtype or np.result_type(stored, np.float32).name

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> Iterator[pa.RecordBatch]:
        ragged, position = varies(reading.schema, "samples"), 0
        with file.open() as blob, _open_track(blob, self.settings) as track:
            clip = self._clip_frames(track)
            for rows in in_batches(track.read(clip), lambda row: row.nbytes):
                if reading.decision == _SCALED:
                    rows = [_scaled(row, self._float_for(track.dtype)) for row in rows]
                columns = {
                    "samples": array_column([r[:, 0] if track.channels == 1 else r for r in rows], ragged),
                    "sample_rate": numbers([track.rate] * len(rows), np.int32),
                }
                if clip:
                    starts = (position + clip * row for row in range(len(rows)))
                    columns["time"] = numbers((start / track.rate for start in starts), np.float64)
                position += sum(map(len, rows))
                yield batch_of(columns)
        if track.frames not in (None, position):
            raise InputError("it has fewer samples than its header says: it was cut short, so copy it again")


def _scaled(samples: Samples, dtype: str) -> Samples:
    floats = samples.astype(dtype)
    if samples.dtype.kind == "u":
        floats -= 128
    if samples.dtype.kind != "f":
        floats /= 2 ** (8 * samples.dtype.itemsize - 1)
    return floats


@contextlib.contextmanager
def _open_track(blob: Blob, settings: Settings) -> Iterator[_Track]:
    """Through libsndfile, unless it does not know the format or would guess the length."""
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
            notes.append("Samples of 24 bits fill the top of an int32.")
        elif sound.subtype not in _STORED_AS_THEY_ARE:
            notes.append(f"{sound.subtype_info} is decoded to {dtype}.")

        def read(count: int | None) -> Iterator[Samples]:
            for _ in range(0, sound.frames, count) if count else range(1):
                if not dtype.endswith("8"):
                    yield sound.read(count or sound.frames, dtype, always_2d=True)
                else:  # The library widens these.
                    wide = sound.read(count or sound.frames, "int16", always_2d=True)
                    yield ((wide >> 8) + (128 if dtype == "uint8" else 0)).astype(dtype)

        yield _Track(sound.samplerate, sound.channels, dtype, sound.frames, notes, read)


def _knows_length(sound: Any, blob: Blob) -> bool:
    if sound.format == "OGG":  # It reads only the first of several streams that are chained.
        start = max(0, blob.size - 65_536)
        tail = blob.read(start, blob.size - start)
        return tail[tail.rfind(b"OggS\0") :][14:18] == blob.read(14, 4)
    if sound.format == "MP3":  # Only a first frame of this kind gives the length.
        tag = blob.read(0, 10)
        start = 10 + sum(byte << 7 * at for at, byte in enumerate(tag[:5:-1])) if tag[:3] == b"ID3" else 0
        first = blob.read(start, min(64, blob.size - start))
        return b"Xing" in first or b"Info" in first
    return sound.frames != _UNKNOWN_LENGTH


@contextlib.contextmanager
def _ffmpeg_track(blob: Blob, settings: Settings) -> Iterator[_Track]:
    from shardmill.tasks.sources.ffmpeg import frames_of, open_container, others_left_out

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
        yield _Track(rate, channels, dtype.name, None, notes, lambda count: _regroup(pieces(), count))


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
