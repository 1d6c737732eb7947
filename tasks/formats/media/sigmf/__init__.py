"""SigMF recordings of radio signals: a row for each frame of samples, with the labels that apply to it."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.encode import element_type, from_numpy
from shardmill.storage.columns.types import Record, array_of
from shardmill.storage.columns.unify import unify
from shardmill.storage.errors import InputError
from shardmill.storage.evidence import current_state
from shardmill.storage.inputs import Dependency, InputFile
from shardmill.storage.values import from_values
from shardmill.tasks.formats.media.sigmf.recording import DATA, Recording, open_recording, partner_of
from shardmill.tasks.readers.base import Constant, Probe, Reading, Split
from shardmill.tasks.readers.format import COMPRESSED_SUFFIX
from shardmill.tasks.readers.remarks import Remarks
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.stream import Outline, StreamReader

_LARGEST_ROW = 1 << 30


class SigmfSettings(Settings, frozen=True):
    frame: Annotated[int, msgspec.Meta(gt=0)] | None = None  # Samples in a row. None: the whole recording.


class SigmfReader(StreamReader):
    sentence = "A row is one recording, or one frame of its samples."
    settings_type = SigmfSettings
    settings: SigmfSettings

    def probe(self, file: InputFile, section: bytes | None = None) -> Probe:
        """Note the recording's other file. Where both are inputs, the metadata gives the rows."""
        other = partner_of(file)
        needs = (
            (Dependency(replace(current_state(other), root=""), not file.name.endswith(DATA)),)
            if other
            else ()
        )
        return replace(super().probe(file, section), remarks=Remarks(needs))

    def outline(self, file: InputFile) -> Outline:
        with open_recording(file, self.settings) as recording:
            frame, empty = self._frame(recording), self._decoded(recording.read(0, 0))
            sample_bytes = empty.itemsize * recording.channels
            if min(frame, recording.count) * sample_bytes > _LARGEST_ROW:
                raise InputError("a row would be over the limit of 1 GiB: give --reader-option frame=N")
            whole, rest = divmod(recording.count, frame)
            shapes = [(frame, *empty.shape[1:])] * bool(whole) + [(rest, *empty.shape[1:])] * bool(rest)
            samples = unify(array_of(element_type(empty.dtype), shape) for shape in shapes or [(frame,)])
            others = schema_of(batch_of(recording.describe_frames(np.arange(0), frame))).fields
        notes = ["Integer samples are scaled to floats with a full scale of 1; --raw keeps their values."]
        notes = notes * (recording.component.kind != "f" and not self.options.raw)
        notes += ["The last frame of a recording may be shorter than the rest."] * bool(whole and rest)
        schema = Record((("samples", samples), *others))
        return Outline(schema, recording.count * sample_bytes, whole + bool(rest), notes=tuple(notes))

    def divide(self, file: InputFile, outline: Outline, size: int) -> list[Split]:
        rows = outline.rows or 0
        step = max(1, rows if COMPRESSED_SUFFIX.search(file.name) else rows * size // max(1, outline.nbytes))
        spans = list(itertools.pairwise([*range(0, rows, step), rows])) or [(0, 0)]
        return [
            Split.of(outline.nbytes * (b - a) // max(1, rows), b - a, msgspec.msgpack.encode((a, b)))
            for a, b in spans
        ]

    def batches(
        self, file: InputFile, detail: bytes, reading: Reading
    ) -> Iterator[pa.RecordBatch | Constant]:
        first, last = msgspec.msgpack.decode(detail)
        with open_recording(file, self.settings) as recording:
            if not first:
                recording.check_hash()
                for name, value in recording.constants().items():
                    yield Constant(file.name, f"@{name}", from_values([value], name, lenient=True))
            frame = self._frame(recording)
            step = max(1, reading.batch_bytes // (8 * frame * recording.channels))
            # A short last frame is a batch of its own.
            whole = min(last, recording.count // frame)
            for a, b in itertools.pairwise(sorted({*range(first, whole, step), whole, last})):
                samples = self._decoded(recording.read(a * frame, min(b * frame, recording.count)))
                column = from_numpy(samples.reshape(b - a, -1, *samples.shape[1:]))
                yield batch_of(
                    {"samples": column, **recording.describe_frames(np.arange(a, b) * frame, frame)}
                )

    def _frame(self, recording: Recording) -> int:
        return self.settings.frame or max(1, recording.count)

    def _decoded(self, stored: NDArray[Any]) -> NDArray[Any]:
        """Turn (sample, channel, component) into one number for each sample, or for each of its channels."""
        is_complex, values = stored.shape[2] == 2, stored
        if is_complex or not self.options.raw:
            values = stored.astype(np.result_type(stored.dtype, np.float32), copy=False)
        if stored.dtype.kind != "f" and not self.options.raw:
            full_scale = 2 ** (8 * stored.itemsize - 1)
            values -= full_scale * (stored.dtype.kind == "u")
            values /= full_scale
        values = values.view(f"c{2 * values.itemsize}") if is_complex else values
        return values[:, 0, 0] if values.shape[1] == 1 else values[..., 0]
