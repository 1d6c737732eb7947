"""Image files: a row for each, or for each page or frame of one that has several."""

import functools
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.encode import binaries, element_type, from_numpy, texts
from shardmill.storage.columns.types import BYTES, Record, Type, array_of, innermost, scalar
from shardmill.storage.columns.unify import unify
from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.formats.batching import in_batches, numbers, outlines_of
from shardmill.tasks.formats.media.array_columns import array_column, varies
from shardmill.tasks.formats.media.image.common import CommonPicture
from shardmill.tasks.formats.media.image.pixels import (
    Form,
    ImageSettings,
    Picture,
    Pixels,
    final_shape,
    finish,
    rows_of,
)
from shardmill.tasks.formats.media.image.plain import TIFF_MARKS, decode_plain, looks_whole, plain_form
from shardmill.tasks.readers.base import Constant, Cut, Layout, Probed, Reading, Split
from shardmill.tasks.readers.stream import Outline, StreamReader


class _Pages(NamedTuple):
    start: int
    stop: int
    plain: Form | None = None  # Set if the quick decoder can read the file.
    description: str = ""  # That of a plain TIFF file, whose tags are not read again.


_PAGES = msgspec.msgpack.Decoder(_Pages)


def open_picture(stream: BinaryIO, stored: int, settings: ImageSettings, raw: bool) -> Picture:
    mark = stream.read(4)
    stream.seek(0)
    if mark not in TIFF_MARKS:
        return CommonPicture(stream, stored, settings, raw)
    from shardmill.tasks.formats.media.image.tiff import TiffPicture

    return TiffPicture(stream, raw, shown=bool(settings.mode))


def checked_forms(picture: Picture, stored: int, settings: ImageSettings) -> Counter[Form]:
    """Count the pages of each form, and refuse a file that would expand too far."""
    if isinstance(picture, CommonPicture):  # Its frames are alike, and their number may be false.
        forms = Counter({picture.form(0): picture.count})
    else:
        forms = Counter(map(picture.form, range(picture.count)))
    settings.check_expansion(sum(form.nbytes * count for form, count in forms.items()), stored, "its image")
    return forms


def decode_image(data: bytes, settings: ImageSettings, raw: bool, reference: bool) -> Pixels:
    """Decode an image that another format holds. Several pages make a first axis."""
    stream = io.BytesIO(data)
    if not reference and (form := plain_form(stream, raw)):
        settings.check_expansion(form.nbytes, len(data), "its image")
        if (pixels := decode_plain(data)) is not None:
            return finish(pixels, form, settings)
    picture = open_picture(stream, len(data), settings, raw)
    checked_forms(picture, len(data), settings)
    pages = list(rows_of(picture, range(picture.count), settings))
    return pages[0] if len(pages) == 1 else np.stack(pages)


def setting_notes(settings: ImageSettings) -> list[str]:
    notes = [f"Images are converted to {settings.mode}."] if settings.mode else []
    if settings.size:
        notes.append(f"Images are resized to {settings.size[0]} wide and {settings.size[1]} high.")
    return notes


class ImageReader(StreamReader):
    sentence = "A row is one image, or one page or frame of a file that has several."
    settings_type = ImageSettings
    settings: ImageSettings

    def outline(self, file: InputFile) -> Outline:
        if not self.settings.decode:
            if self.settings.size or self.settings.mode:
                raise UsageError("size and mode need images to be decoded: leave out decode=false")
            return Outline(Record.of({"image": BYTES}), file.size, 1, notes=("Images are kept encoded.",))
        with file.open() as blob, blob.stream() as stream:
            if not self.reference and (form := plain_form(stream, self.options.raw)):
                self.settings.check_expansion(form.nbytes, file.size, "its image")
                return _outline(((form, 1),), self.settings, form)
            picture = open_picture(stream, file.size, self.settings, self.options.raw)
            forms = checked_forms(picture, file.size, self.settings)
            if picture.is_plain and not self.reference:
                plain, description = picture.form(0), str(picture.constants.get("@description", ""))
                outline = _outline(((plain, 1),), self.settings, plain, description)
            else:
                outline = _outline(tuple(forms.items()), self.settings)
        return msgspec.structs.replace(outline, notes=(*outline.notes, *picture.notes))

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        """Decide on one depth where `mode` asks for pictures that are alike: the least that a file has."""
        layout = super().arrange(files, earlier)
        if earlier:
            return msgspec.structs.replace(layout, decision=earlier.decision)
        if not self.settings.mode or self.options.align == "none":
            return layout
        depths = {_depth(outline.schema) for outline in outlines_of(files)}
        least = min(depths, key=lambda depth: (np.dtype(depth).itemsize, depth))
        return msgspec.structs.replace(layout, decision=least.encode())

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        if decision and (depth := _depth(next(outlines_of([probed])).schema)) != decision.decode():
            raise InputError(
                f"its pixels are {depth}, on another scale than the others' {decision.decode()}: save it "
                "with their depth, or convert with --align none to keep every value as it is stored"
            )
        return super().cut(probed, decision, size)

    def divide(self, file: InputFile, outline: Outline, size: int) -> list[Split]:
        count = outline.rows or 1
        if count == 1:
            return super().divide(file, outline, size)
        each = outline.nbytes // count + 1
        step = max(1, size // each)
        spans = (_Pages(start, min(start + step, count)) for start in range(0, count, step))
        return [
            Split.of(each * (s.stop - s.start), s.stop - s.start, msgspec.msgpack.encode(s)) for s in spans
        ]

    def batches(
        self, file: InputFile, detail: bytes, reading: Reading
    ) -> Iterator[pa.RecordBatch | Constant]:
        with file.open() as blob:
            if not self.settings.decode:
                if not looks_whole(data := blob.read(0, blob.size)):
                    self._decode_and_discard(data)
                yield batch_of({"image": binaries([data])})
                return
            start, stop, plain, description = _PAGES.decode(detail)
            ragged = varies(reading.schema, "image")
            pixels = decode_plain(blob.read(0, blob.size)) if plain else None
            if (
                plain
                and pixels is not None
                and (pixels.shape, pixels.dtype) == (plain.shape, np.dtype(plain.dtype))
            ):
                if description:
                    yield Constant(file.name, "@description", texts([description]))
                yield batch_of({"image": array_column([finish(pixels, plain, self.settings)], ragged)})
                return
            with blob.stream() as stream:
                picture = open_picture(stream, file.size, self.settings, self.options.raw)
                yield from self._pages(file, picture, start, stop, ragged)

    def _pages(
        self, file: InputFile, picture: Picture, start: int, stop: int, ragged: bool
    ) -> Iterator[pa.RecordBatch | Constant]:
        for name, value in picture.constants.items() if not start else ():
            yield Constant(
                file.name, name, texts([value]) if isinstance(value, str) else from_numpy(value[None])
            )
        for rows in in_batches(rows_of(picture, range(start, stop), self.settings), lambda row: row.nbytes):
            columns = {"image": array_column(rows, ragged)}
            if picture.count > 1:
                columns["page"] = numbers(range(start, start := start + len(rows)))
            yield batch_of(columns)

    def _decode_and_discard(self, data: bytes) -> None:
        """Check that an image is whole by decoding it, which for most formats is the only way."""
        picture = open_picture(io.BytesIO(data), len(data), self.settings, raw=True)
        checked_forms(picture, len(data), self.settings)
        if isinstance(picture, CommonPicture):
            picture.pixels(picture.count - 1)


@functools.lru_cache(maxsize=4096)
def _outline(
    forms: tuple[tuple[Form, int], ...],
    settings: ImageSettings,
    plain: Form | None = None,
    description: str = "",
) -> Outline:
    finals = [(Form(final_shape(form, settings), form.dtype), count) for form, count in forms]
    columns = {"image": unify(array_of(_element(form.dtype), form.shape) for form, _ in finals)}
    if (pages := sum(count for _, count in forms)) > 1:
        columns["page"] = scalar(pa.int64())
    notes = ["Only pixels are kept, not tags or colour profiles; decode=false keeps whole files."]
    for form, _ in forms:
        if 2 <= form.orientation <= 8:
            notes.append("Images are turned upright as their EXIF orientation says; --raw leaves them.")
        if form.mode and not settings.mode:
            stored = (
                "Black-and-white pixels are 0 or 1" if form.mode == "1" else f"Some pixels are {form.mode}"
            )
            notes.append(f"{stored}, as they are stored.")
    nbytes = sum(form.nbytes * count for form, count in finals)
    detail = msgspec.msgpack.encode(_Pages(0, pages, plain, description))
    return Outline(Record.of(columns), nbytes, pages, detail, (*notes, *setting_notes(settings)))


def _depth(schema: Record) -> str:
    """Name the dtype of an outline's pixels."""
    return str(innermost(dict(schema.fields)["image"]))


@functools.cache
def _element(dtype: str) -> Type:
    return element_type(np.dtype(dtype))
