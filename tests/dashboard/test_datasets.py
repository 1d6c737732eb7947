"""What the dataset page shows of each kind of value, and how little it reads."""

import asyncio
import base64
import decimal
import io
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays
from PIL import Image

import shardmill as sm
from shardmill.dashboard.datasets import examiner, sections
from shardmill.dashboard.datasets.examiner import Examiner, Window
from shardmill.dashboard.datasets.pictures import LARGE, SMALL, draw
from shardmill.dashboard.datasets.previews import preview
from shardmill.dashboard.datasets.sections import Sections
from shardmill.storage.columns.conform import type_of
from shardmill.storage.columns.encode import from_numpy
from shardmill.storage.errors import ShardmillError
from support import convert, write_numbered

RANDOM = np.random.default_rng(0)


def shown(value, side=SMALL):
    cell = value if isinstance(value, pa.Array) else from_numpy(np.asarray(value)[None])
    return preview(cell, type_of(cell), side)


def pixels(picture):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(picture.png))))


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((100,), "f4", [("lines", "")]),
        ((1, 100, 1), "i2", [("lines", "")]),
        ((1024, 2), "f2", [("lines", "")]),
        ((100,), "c8", [("lines", "magnitude"), ("lines", "phase")]),
        ((20, 30), "f8", [("heat", "")]),
        ((20, 30), "?", [("heat", "")]),
        ((20, 30), "u1", [("image", "")]),
        ((20, 30, 3), "u2", [("image", "")]),
        ((3, 20, 30), "f4", [("image", "")]),
        ((10, 20, 30, 4), "u1", [("image", "[5, :, :, :]")]),
        ((10, 20, 30), "f4", [("heat", "[5, :, :]")]),
        ((20, 30, 2), "f4", [("heat", "[:, :, 1]")]),
        ((3, 20, 30), "c16", [("heat", "magnitude, [1, :, :]"), ("heat", "phase, [1, :, :]")]),
    ],
)
def test_an_array_is_drawn_as_its_shape_suggests(shape, dtype, expected):
    pictures = shown(RANDOM.integers(0, 200, shape).astype(dtype)).pictures
    assert [(picture.kind, picture.label) for picture in pictures] == expected


def test_pictures_hold_the_values():
    photo = RANDOM.integers(0, 256, (20, 30, 3), np.uint8)
    for stored in (photo, photo.transpose(2, 0, 1)):
        assert np.array_equal(pixels(shown(stored).pictures[0]), photo)

    magnitude, phase = shown(np.arange(1, 11) * np.exp(0.25j * np.arange(10))).pictures
    assert magnitude.lines[0] == pytest.approx(range(1, 11))
    assert phase.lines[0] == pytest.approx(np.arange(10) / 4)

    (heat,) = shown([[1, 2, 3], [np.nan, np.inf, 1], [3, 3, 3]]).pictures
    assert (heat.low, heat.high) == (1, 3)
    assert pixels(heat).tolist() == [[0, 127, 254], [255, 255, 0], [254] * 3]


def test_a_long_line_keeps_its_spikes():
    signal = np.zeros(100_000)
    signal[[31_337, 77_777]] = 5, -2
    ((line,),) = [picture.lines for picture in shown(signal).pictures]
    assert (len(line), min(line), max(line)) == (2 * SMALL, -2, 5)


@given(
    arrays.arrays(
        arrays.floating_dtypes(endianness="=") | arrays.integer_dtypes(endianness="="),
        arrays.array_shapes(max_dims=4, max_side=7).filter(lambda shape: np.prod(shape) > 8),
    )
)
def test_any_numbers_can_be_drawn(values):
    assert len(draw([values], SMALL)) == 1
    assert len(draw([values, values], LARGE)) == 2


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.uint64(2**64 - 1), "18446744073709551615"),
        (np.float32(0.1), "0.1"),
        (np.complex64(1 - 2j), "(1-2j)"),
        ([[1, 2], [3, 4]], "[[1, 2], [3, 4]]"),
        (np.zeros((0, 3)), "[]"),
        (pa.array([None], pa.float32()), "null"),
        (pa.array([[1, None]]), "[1, null]"),
        (pa.array([decimal.Decimal("1.10")]), "1.10"),
        (pa.array(["é" * 1000], pa.large_string()), "é" * 60 + "… (2.0 kB)"),
        (pa.array([b"\x89PNG"], pa.large_binary()), r"b'\x89PNG'"),
        (np.array(list("abcdefghij")), "['a', 'b', 'c', 'd', 'e', 'f', 'g', 'h', …] (10 values)"),
    ],
)
def test_other_values_are_spelt_out(value, text):
    assert (shown(value).text, shown(value).pictures) == (text, ())


def test_an_encoded_image_is_drawn_unless_it_is_damaged():
    Image.new("RGB", (512, 256), "red").save(file := io.BytesIO(), "PNG")
    (picture,) = shown(pa.array([file.getvalue()], pa.large_binary())).pictures
    assert (pixels(picture).shape, pixels(picture)[0, 0].tolist()) == ((64, 128, 3), [255, 0, 0])
    assert shown(pa.array([file.getvalue()[:100]], pa.large_binary())).pictures == ()


@pytest.mark.parametrize("shape", [(1 << 36,), (1 << 18, 1 << 18), (1 << 12,) * 3, (1 << 17, 1 << 17, 3)])
def test_a_row_of_any_size_is_drawn_in_little_memory(shape):
    row = np.broadcast_to(np.float32(1), shape)
    tracemalloc.start()
    try:
        assert all(draw(planes, LARGE) for planes in ([row], [row, row]))
        assert tracemalloc.get_traced_memory()[1] < 80e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_statistics_are_exact_or_say_that_they_are_of_a_sample(tmp_path, out, monkeypatch, format):
    dataset = convert(write_numbered(tmp_path / "in", [1000] * 10), out, format=format, shard_size=40_000)
    whole = Sections(str(out)).statistics(Window())
    assert (whole["measured"], whole["columns"]["n"]["mean"]) == (10_000, dataset["n"].mean())

    monkeypatch.setattr(sections, "_SAMPLE_BYTES", 100_000)
    sample = Sections(str(out)).statistics(Window())
    assert 1000 < sample["measured"] == sample["columns"]["n"]["count"] <= 2500
    assert sample["columns"]["n"]["min"] == 0
    assert sample["columns"]["n"]["max"] > 9000


def test_a_column_too_large_to_unpack_does_not_hide_the_others(out, monkeypatch):
    sm.write({"n": [7], "huge": np.zeros((1, 1000), np.complex64)}, out, compression="zstd")
    monkeypatch.setattr(sections, "_LARGEST_UNPACKED_ROW", 1000)
    dataset = Sections(str(out))
    assert [cell.text for cell in dataset.rows(Window())["rows"][0]["cells"]] == ["7", "too large to preview"]
    assert dataset.statistics(Window())["too_large"] == ["huge"]


def test_the_fields_of_wide_records_come_a_page_at_a_time(out):
    sm.write([{"event": {f"f{index}": index for index in range(50)}}], out)
    dataset, window, names = Sections(str(out)), Window(column=40), [f"event.f{n}" for n in range(40, 50)]
    assert [column["name"] for column in dataset.schema(window)["columns"]] == names
    assert [cell.text for cell in dataset.rows(window)["rows"][0]["cells"]] == list(map(str, range(40, 50)))
    assert list(dataset.statistics(window)["columns"]) == names


def test_a_dataset_with_no_rows_has_every_section(out):
    sm.write({"n": np.zeros(0)}, out)
    dataset = Sections(str(out))
    assert dataset.rows(Window())["rows"] == dataset.constants(Window())["constants"] == []
    assert dataset.statistics(Window())["columns"]["n"]["count"] == 0


@pytest.mark.parametrize(
    ("name", "limit", "words"),
    [("_MOST_SECONDS", 0.2, "longer than 0.2 s"), ("_MOST_BYTES", 10**7, "10.0 MB")],
)
def test_a_read_past_its_limits_is_stopped_and_the_next_is_answered(out, monkeypatch, name, limit, words):
    sm.write({"n": [7]}, out)
    (catalog,) = out.glob("__shardmill__/catalogs/*")
    catalog.unlink()
    os.mkfifo(catalog)  # Reading it never ends.

    async def read_twice(reader):
        child = await reader.start()
        monkeypatch.setattr(examiner, name, limit)
        with pytest.raises(ShardmillError, match=words):
            await reader.read("rows", str(out), Window())
        await child.wait()
        monkeypatch.undo()
        schema = await reader.read("schema", str(out), Window())
        await reader.stop()
        return schema

    with ThreadPoolExecutor() as pool:  # The shared browser has an event loop in this thread.
        assert pool.submit(asyncio.run, read_twice(Examiner())).result()["rows"] == 1


@pytest.mark.corpus
def test_every_section_of_every_public_file_can_be_shown(corpus, tmp_path):
    shown = 0
    for path in sorted(corpus.glob("*/*")):
        try:
            rows = len(convert(path, out := tmp_path / f"{path.parent.name}-{path.name}"))
        except ShardmillError:
            continue
        dataset, shown = Sections(str(out)), shown + 1
        assert len(dataset.rows(Window(limit=2))["rows"]) == min(rows, 2), path
        for section in (dataset.schema, dataset.rows, dataset.statistics, dataset.constants):
            assert len(msgspec.json.encode(section(Window(limit=1)))) < 20e6, path
    assert shown > 100
