"""Open a SigMF recording: its JSON metadata, and the samples that lie beside it or in the same archive."""

import codecs
import contextlib
import functools
import hashlib
import json
import re
import tarfile
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns import arrays
from shardmill.storage.columns.encode import texts, with_nulls
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import Blob
from shardmill.storage.stores.derived import BlobRange
from shardmill.tasks.readers.compression import unpack
from shardmill.tasks.readers.format import CODECS
from shardmill.tasks.readers.settings import Settings

METADATA, DATA = ".sigmf-meta", ".sigmf-data"

_DATATYPE = re.compile(r"([rc])(f32|f64|[iu]8|[iu]16|[iu]32)(?:_([lb])e)?")
_LARGEST_METADATA = 512 << 20
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Core(msgspec.Struct, rename=lambda name: f"core:{name}"):
    pass


class _Global(_Core):
    datatype: str
    num_channels: Annotated[int, msgspec.Meta(gt=0)] = 1
    offset: _Count = 0  # The index of the file's first sample, in a recording that spans several.
    dataset: str = ""  # The name of a file of samples that is not called like the metadata.
    trailing_bytes: _Count = 0
    sha512: str = ""


class _Capture(_Core):
    sample_start: _Count = 0
    header_bytes: _Count = 0
    frequency: float | None = None


class _Annotation(_Core):
    sample_start: _Count = 0
    sample_count: _Count | None = None  # None: to the end of its capture.
    label: str = ""


class _Metadata(msgspec.Struct):
    globals: _Global = msgspec.field(name="global")
    captures: list[_Capture] = []
    annotations: list[_Annotation] = []


class Recording:
    """Places in it count from its own first sample."""

    def __init__(self, document: bytes, data: Blob) -> None:
        self._document, self._data, self._metadata = document, data, _parse(document)
        stated = self._metadata.globals
        if not (found := _DATATYPE.fullmatch(stated.datatype)):
            raise InputError(f"its core:datatype, {stated.datatype!r}, is none of SigMF's: correct it")
        self.component = np.dtype(f"{'>' if found[3] == 'b' else '<'}{found[2][0]}{int(found[2][1:]) // 8}")
        self.channels, self._components = stated.num_channels, 2 if found[1] == "c" else 1
        self._sample_bytes = self.component.itemsize * self.channels * self._components
        self._captures = sorted(self._metadata.captures, key=lambda each: each.sample_start) or [_Capture()]
        self._starts = np.array(
            [0, *(each.sample_start - stated.offset for each in self._captures[1:])]
        ).clip(0)
        self._skipped = np.cumsum([each.header_bytes for each in self._captures])
        held = data.size - stated.trailing_bytes - int(self._skipped[-1])
        self.count, spare = divmod(held, self._sample_bytes)
        latest = max((each.sample_start - stated.offset for each in self._metadata.annotations), default=0)
        if spare or self.count < max(latest, self._starts[-1]):
            raise InputError("its samples end before its metadata says they do: copy the recording again")

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Read samples as they are stored, in the shape (sample, channel, component)."""
        size = self._sample_bytes
        octets = np.empty((stop - start) * size, np.uint8)
        cuts = self._starts[(self._starts > start) & (self._starts < stop)].tolist()
        for first, last in zip([start, *cuts], [*cuts, stop], strict=True):
            offset = int(self._skipped[self._capture_at(first)]) + first * size
            self._data.read_into(octets.data[(first - start) * size : (last - start) * size], offset)
        return octets.view(self.component).reshape(stop - start, self.channels, self._components)

    def _capture_at(self, places: Any) -> Any:
        return (np.searchsorted(self._starts, places, "right") - 1).clip(0)

    def describe_frames(self, starts: NDArray[np.int64], frame: int) -> dict[str, pa.Array]:
        """Make the columns that accompany consecutive frames of `frame` samples, beginning at `starts`."""
        labels: list[dict[str, None]] = [{} for _ in starts]
        if len(starts):
            names, lows, highs = self._labelled
            for at in np.flatnonzero((lows < starts[-1] + frame) & (highs > starts[0]) & (highs > lows)):
                first, last = max(0, lows[at] - starts[0]) // frame, (highs[at] - 1 - starts[0]) // frame
                for held in labels[first : last + 1]:
                    held[names[at]] = None
        offsets = arrays.wrap(arrays.offsets_of(np.array(list(map(len, labels)), np.int64)))
        columns = {
            "sample_start": arrays.wrap(starts + self._metadata.globals.offset),
            "labels": pa.LargeListArray.from_arrays(
                offsets, texts([name for held in labels for name in held])
            ),
        }
        if not np.isnan(self._frequencies).all():
            frequencies = self._frequencies[self._capture_at(starts)]
            columns["frequency"] = with_nulls(frequencies, pa.float64(), np.isnan(frequencies))
        return columns

    @functools.cached_property
    def _frequencies(self) -> NDArray[np.float64]:
        return np.array([each.frequency for each in self._captures], np.float64)

    @functools.cached_property
    def _labelled(self) -> tuple[list[str], NDArray[np.int64], NDArray[np.int64]]:
        """The label of each annotation that has one, its first sample, and the sample after its last."""
        found = [each for each in self._metadata.annotations if each.label]
        lows = np.array([each.sample_start - self._metadata.globals.offset for each in found], np.int64)
        counts = np.array(
            [-1 if each.sample_count is None else each.sample_count for each in found], np.int64
        )
        capture_ends = np.append(self._starts[1:], self.count)[self._capture_at(lows)]
        return [each.label for each in found], lows, np.where(counts < 0, capture_ends, lows + counts)

    def constants(self) -> dict[str, Any]:
        """Return every global field, the captures and the annotations. Lists and objects become JSON text."""
        document = json.loads(self._document)
        return {
            name: json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
            for name, value in (document.pop("global") | document).items()
        }

    def check_hash(self) -> None:
        if stated := self._metadata.globals.sha512:
            found = hashlib.sha512()
            for block in self._data.blocks():
                found.update(block)
            if found.hexdigest() != stated.lower():
                raise InputError("its samples do not match its core:sha512: copy the recording again")


@contextlib.contextmanager
def open_recording(file: InputFile, settings: Settings) -> Iterator[Recording]:
    """Open a recording, given its metadata, its samples or its archive."""
    if other := partner_of(file):
        metadata, samples = (file, other) if file.name.endswith(METADATA) else (other, file)
        if not other.exists():
            raise InputError(f"{other.name}, which belongs with it, is missing: put that file beside it")
        with samples.open() as data:
            yield Recording(_read_metadata(metadata), data)
        return
    with file.open() as stored:
        is_compressed = CODECS.match(stored.read(0, min(stored.size, 10)))
        with unpack(file, settings) if is_compressed else contextlib.nullcontext(stored) as archive:
            yield _from_archive(archive)


def _read_metadata(file: InputFile) -> bytes:
    with file.open() as blob:
        return _whole(blob)


def _whole(metadata: Blob) -> bytes:
    if metadata.size > _LARGEST_METADATA:
        raise InputError("its metadata is over the limit of 512 MiB: cut the recording into several")
    return metadata.read(0, metadata.size)


def partner_of(file: InputFile) -> InputFile | None:
    """Find the file of samples that belongs with a file of metadata, or the reverse. An archive has none."""
    own = file.location.rpartition("/")[2]
    if own.endswith(DATA):
        return file.beside(own.removesuffix(DATA) + METADATA)
    if not own.endswith(METADATA):
        return None
    name = _parse(_read_metadata(file)).globals.dataset or own.removesuffix(METADATA) + DATA
    if "/" in name or name in (".", ".."):
        raise InputError(f"its core:dataset, {name!r}, is not the name of a file beside it: correct it")
    return file.beside(name)


def _parse(document: bytes) -> _Metadata:
    try:
        return msgspec.json.decode(document.removeprefix(codecs.BOM_UTF8), type=_Metadata, strict=False)
    except msgspec.DecodeError as error:
        raise InputError(f"it is not SigMF metadata ({error}): check that it is whole") from None


def _from_archive(archive: Blob) -> Recording:
    try:
        with archive.stream() as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            members = {
                each.name: BlobRange(archive, each.offset_data, each.size) for each in tar if each.isfile()
            }
    except tarfile.TarError:
        raise InputError(f"it is neither a whole SigMF archive nor a {METADATA} file: check it") from None
    found = [[blob for name, blob in members.items() if name.endswith(kind)] for kind in (METADATA, DATA)]
    if list(map(len, found)) != [1, 1]:
        raise InputError("it does not hold exactly one recording: unpack it with tar, and convert the folder")
    return Recording(_whole(found[0][0]), found[1][0])
