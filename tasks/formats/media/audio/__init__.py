"""Sound files: a row for each, or for each clip of one, with its samples as they are stored."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.types import List, Ragged, Record, Type, array_of, scalar
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.batching import in_batches, numbers, outlines_of
from shardmill.tasks.formats.media.array_columns import array_column, varies
from shardmill.tasks.formats.media.audio.tracks import PlainWav, Samples, Track, find_plain_wav, open_track
from shardmill.tasks.formats.media.framing import check_whole
from shardmill.tasks.readers.base import Cut, Layout, Probed, Reading
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.stream import Outline, StreamReader

_SCALED = b"scaled"


class AudioSettings(Settings, frozen=True):
    clip: Annotated[float, msgspec.Meta(gt=0)] | None = None  # Seconds.
    dtype: Literal["float32", "float64"] | None = None


class _Detail(NamedTuple):
    dtype: str
    plain: PlainWav | None


_DETAIL = msgspec.msgpack.Decoder(_Detail)


class AudioReader(StreamReader):
    sentence = "A row is one sound file, or one clip of it."
    settings_type = AudioSettings
    settings: AudioSettings

    def outline(self, file: InputFile) -> Outline:
        with file.open() as blob:
            plain = find_plain_wav(blob)
            if self.reference and plain and plain.dtype != "int64":  # Neither library reads those.
                plain = None
            if not plain:
                check_whole(blob)
            with self._open(blob, plain) as track:
                detail = msgspec.msgpack.encode(_Detail(track.dtype, plain))
        clip, frames = self._clip_frames(track), track.frames
        nbytes = (
            file.size * 10 if frames is None else frames * track.channels * np.dtype(track.dtype).itemsize
        )
        self.settings.check_expansion(nbytes, file.size, "its sound")
        element = _number(self.settings.dtype or track.dtype)
        samples: Type = List(element) if track.channels == 1 else Ragged(element)
        if frames and not frames % (clip or frames):
            samples = array_of(element, (clip or frames, track.channels)[: 1 if track.channels == 1 else 2])
        columns = {"samples": samples, "sample_rate": _number("int32")}
        if clip:
            columns["time"] = _number("float64")
        rows = 1 if not clip else None if frames is None else -(-frames // clip)
        notes = ("Only samples are kept, not tags, cue points or cover art.", *track.notes)
        return Outline(Record.of(columns), nbytes, rows, detail, notes)

    def _open(self, blob: Blob, plain: PlainWav | None) -> contextlib.AbstractContextManager[Track]:
        return contextlib.nullcontext(plain.track(blob)) if plain else open_track(blob, self.settings)

    def _clip_frames(self, track: Track) -> int | None:
        return max(1, round(self.settings.clip * track.rate)) if self.settings.clip else None

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        """Decide whether to scale samples to floats, as files with different sample types need."""
        layout = super().arrange(files, earlier)
        dtypes = {_DETAIL.decode(outline.detail).dtype for outline in outlines_of(files)}
        decision = _SCALED if self.settings.dtype or len(dtypes) > 1 else dtypes.pop().encode()
        decision = earlier.decision if earlier else decision
        notes = layout.notes
        if decision == _SCALED and not earlier:
            reason = "As asked" if self.settings.dtype else "As the files' sample types differ"
            notes += (f"{reason}, samples are floats with a full scale of 1.",)
        return msgspec.structs.replace(layout, decision=decision, notes=notes)

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        schema, splits = super().cut(probed, decision, size)
        stored = _DETAIL.decode(splits[0].detail).dtype
        if decision == _SCALED and (stored != "int64" or self.settings.dtype):
            element = _number(self._float_for(stored))
            fields = dict(schema.fields)
            if "samples" in fields:
                fields["samples"] = msgspec.structs.replace(fields["samples"], element=element)
            return Cut(Record.of(fields), splits)
        if stored != decision.decode():
            raise InputError(
                f"its samples are {stored}, on another scale than the dataset's: "
                "convert all the files with --mode overwrite --reader-option dtype=float64"
            )
        return Cut(schema, splits)

    def _float_for(self, stored: str) -> str:
        return self.settings.dtype or np.result_type(stored, np.float32).name

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> Iterator[pa.RecordBatch]:
        ragged, position = varies(reading.schema, "samples"), 0
        with file.open() as blob, self._open(blob, _DETAIL.decode(detail).plain) as track:
            clip = self._clip_frames(track)
            for rows in in_batches(track.read(clip), lambda row: row.nbytes):
                if reading.decision == _SCALED:
                    rows = [_scaled(row, self._float_for(track.dtype)) for row in rows]
                columns = {
                    "samples": array_column([r[:, 0] if track.channels == 1 else r for r in rows], ragged),
                    "sample_rate": _rates(track.rate, len(rows)),
                }
                if clip:
                    starts = (position + clip * row for row in range(len(rows)))
                    columns["time"] = numbers((start / track.rate for start in starts), np.float64)
                position += sum(map(len, rows))
                yield batch_of(columns)
        if track.frames not in (None, position):
            raise InputError("it has fewer samples than its header says: it was cut short, so copy it again")


@functools.cache
def _number(dtype: str) -> Type:
    return scalar(pa.type_for_alias(dtype))


@functools.lru_cache(maxsize=64)
def _rates(rate: int, rows: int) -> pa.Array:
    return numbers([rate] * rows, np.int32)


def _scaled(samples: Samples, dtype: str) -> Samples:
    floats = samples.astype(dtype)
    if samples.dtype.kind == "u":
        floats -= 128
    if samples.dtype.kind != "f":
        floats /= 2 ** (8 * samples.dtype.itemsize - 1)
    return floats
