"""WebDataset tars: a row for each run of members that share a name, and a column for each extension."""

import io
import itertools
import json
import sys
import tarfile
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.encode import as_text, binaries, texts
from shardmill.storage.columns.types import NULL, Record, Type
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.storage.values import from_values, settle_inferred
from shardmill.tasks.formats import FORMATS
from shardmill.tasks.formats.batching import declared, numbered
from shardmill.tasks.formats.media.array_columns import array_column, varies
from shardmill.tasks.formats.media.image import decode_image, setting_notes
from shardmill.tasks.formats.media.image.pixels import ImageSettings
from shardmill.tasks.readers.base import BATCH_BYTES, Constant, Reading
from shardmill.tasks.readers.compression import open_stream
from shardmill.tasks.readers.stream import Outline, StreamReader

KEY = "__key__"

_KINDS = {
    **dict.fromkeys(("txt", "text", "transcript"), "text"),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), "integers"),
    **dict.fromkeys(("json", "jsn"), "JSON"),
    "npy": "arrays",
    **{extension[1:]: "images" for extension in FORMATS["image"].extensions},
}
_SAMPLE = 8
_CUT_SHORT = "it is no tar archive, or ends before its end mark: if it was cut short, copy it again"


class _Sample(NamedTuple):
    key: str
    members: dict[str, bytes]


class _Header(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise InputError(_CUT_SHORT) from None


class WebDatasetReader(StreamReader):
    sentence = "A row is one sample: the members of a tar that share a name."
    settings_type = ImageSettings
    settings: ImageSettings

    def outline(self, file: InputFile) -> Outline:
        with open_stream(file, self.settings) as stream:
            samples = (item for item in self._samples(file, stream) if isinstance(item, _Sample))
            rows, stored = self._decode_some(itertools.islice(samples, _SAMPLE))
        if not rows:
            return Outline(Record(()), 0)
        batch = self._batch(rows, Record(()))
        notes = [
            f"Members named .{name} are {f'decoded as {kind}' if kind else 'kept as bytes'}."
            for name, kind in ((name, self._kind(name)) for name in batch.schema.names[1:])
        ]
        nbytes = file.size * batch.nbytes // (stored + tarfile.BLOCKSIZE * len(rows))
        return Outline(schema_of(batch), nbytes, notes=(*notes, *setting_notes(self.settings)))

    def batches(
        self, file: InputFile, detail: bytes, reading: Reading
    ) -> Iterator[pa.RecordBatch | Constant]:
        with open_stream(file, self.settings) as stream:
            for is_sample, items in itertools.groupby(
                self._samples(file, stream), lambda item: isinstance(item, _Sample)
            ):
                if not is_sample:
                    yield from (item for item in items if isinstance(item, Constant))
                    continue
                samples = (item for item in items if isinstance(item, _Sample))
                while rows := self._decode_some(samples)[0]:
                    yield self._batch(rows, reading.schema)

    def settle(self, types: frozenset[Type]) -> Type:
        return settle_inferred(types)

    def _samples(self, file: InputFile, stream: BinaryIO) -> Iterator[_Sample | Constant]:
        """Group members into samples. One that is hidden or has no extension becomes a constant."""
        sample, loose = _Sample("", {}), Counter[str]()
        seen: dict[int, str] = {}  # One extension of each sample so far.
        for name, data in self._members(stream, file.size):
            folder, slash, base = name.rpartition("/")
            stem, _, extension = base.partition(".")
            if not stem or not extension:
                yield Constant(file.name, numbered(name, loose), binaries([data]))
                continue
            key, extension = folder + slash + stem, extension.lower()
            if key != sample.key:
                if sample.members:
                    yield _checked(sample, seen)
                sample = _Sample(key, {})
            if extension in sample.members or extension == KEY:
                raise InputError(f"two of its members are named {name!r}: rename one")
            sample.members[extension] = data
        if sample.members:
            yield _checked(sample, seen)

    def _members(self, stream: BinaryIO, stored: int) -> Iterator[tuple[str, bytes]]:
        total = 0
        with tarfile.open(
            fileobj=stream, mode="r:" if stream.seekable() else "r|", tarinfo=_Header
        ) as archive:
            try:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    if member.issym() or member.islnk():
                        raise InputError(
                            f"{member.name!r} is a link: pack it with tar --dereference --hard-dereference"
                        )
                    self.settings.check_expansion(total := total + member.size, stored)
                    if member.isfile() and (content := archive.extractfile(member)):
                        yield member.name, content.read()
            except tarfile.ReadError:
                raise InputError(_CUT_SHORT) from None
            # Reading on also reaches the checksum of a compressed archive.
            while rest := archive.fileobj.read(BATCH_BYTES):
                if rest.strip(b"\0"):
                    raise InputError(
                        "data follows its end mark: join archives with tar --concatenate, not cat"
                    )

    def _kind(self, extension: str) -> str | None:
        return _KINDS.get(extension.rpartition(".")[2]) if self.settings.decode else None

    def _decode_some(self, samples: Iterator[_Sample]) -> tuple[list[dict[str, Any]], int]:
        """Decode a batch of samples, and return them with their size in the archive."""
        rows: list[dict[str, Any]] = []
        stored = decoded = 0
        for key, members in samples:
            row: dict[str, Any] = {KEY: key}
            rows.append(row)
            for extension, data in members.items():
                try:
                    value = self._decode(extension, data) if self.keeps(extension) else None
                except (
                    InputError,
                    ValueError,
                    OSError,
                    RuntimeError,
                    SyntaxError,
                    EOFError,
                    MemoryError,
                ) as error:
                    raise InputError(
                        f"its member {key}.{extension} cannot be decoded ({error}): "
                        "mend it, or keep members as bytes with decode=false"
                    ) from None
                row[extension] = value
                stored += len(data)
                decoded += getattr(value, "nbytes", len(data)) + 256
            if decoded >= BATCH_BYTES:
                break
        return rows, stored

    def _decode(self, extension: str, data: bytes) -> Any:
        match self._kind(extension):
            case "integers":
                return int(data)
            case "JSON":
                return json.loads(data)
            case "images":
                return decode_image(data, self.settings, self.options.raw, self.reference)
            case "arrays":
                return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        return data

    def _batch(self, rows: list[dict[str, Any]], schema: Record) -> pa.RecordBatch:
        columns, known = {}, dict(schema.fields)
        for name in dict.fromkeys(itertools.chain.from_iterable(rows)):
            values, kind = [row.get(name) for row in rows], self._kind(name)
            if kind in ("images", "arrays"):
                column = array_column(values, varies(schema, name))
                columns[name] = declared(column, known.get(name, NULL), name)
            elif kind == "JSON":
                columns[name] = from_values(values, name, lenient=True, hint=known.get(name, NULL))
            elif name == KEY:
                columns[name] = texts([row[KEY] for row in rows])
            else:
                column = from_values(values, name)
                is_text = kind == "text" and column.null_count < len(column)
                columns[name] = as_text(column) if is_text else column
        return batch_of(columns)


def _checked(sample: _Sample, seen: dict[int, str]) -> _Sample:
    """Refuse a sample whose name came earlier with other extensions, since its members lie apart."""
    if seen.setdefault(hash(sample.key), sys.intern(min(sample.members))) not in sample.members:
        raise InputError(f"the members of {sample.key!r} are not side by side: pack it with tar --sort=name")
    return sample
