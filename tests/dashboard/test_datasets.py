"""What the dataset page shows of each kind of value, and how little it reads."""

import asyncio
import base64
import decimal
import io
import json
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import h5py
import msgspec
import netCDF4
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

import shardmill as sm
from shardmill.dashboard.datasets import sections, supervision
from shardmill.dashboard.datasets.pictures import LARGE, SMALL, draw
from shardmill.dashboard.datasets.previews import preview
from shardmill.dashboard.datasets.questions import Viewport
from shardmill.dashboard.datasets.sections import Sections
from shardmill.dashboard.datasets.spelling import LINES_PER_PAGE, spell
from shardmill.dashboard.datasets.supervision import SupervisedChild
from shardmill.storage.columns.conform import type_of
from shardmill.storage.columns.encode import from_numpy
from shardmill.storage.errors import ShardmillError
from support import convert, write_h5, write_numbered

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

    magnitude, phase = shown(np.arange(1, 21) * np.exp(0.125j * np.arange(20))).pictures
    assert magnitude.lines[0] == pytest.approx(range(1, 21))
    assert phase.lines[0] == pytest.approx(np.arange(20) / 8)

    (heat,) = draw([np.array([[1, 2, 3], [np.nan, np.inf, 1], [3, 3, 3]])], SMALL)
    assert (heat.low, heat.high) == (1, 3)
    assert pixels(heat).tolist() == [[0, 127, 254], [255, 255, 0], [254] * 3]


def test_a_long_line_keeps_its_spikes():
    signal = np.zeros(100_000)
    signal[[31_337, 77_777]] = 5, -2
    ((line,),) = [picture.lines for picture in shown(signal).pictures]
    assert (len(line), min(line), max(line)) == (2 * SMALL, -2, 5)


@pytest.mark.parametrize("side", [SMALL, LARGE])
@pytest.mark.parametrize(("ground", "line"), [(0, 255), (255, 0), (0, 1)])
def test_thin_lines_in_a_mask_are_seen(side, ground, line):
    mask = np.full((1200, 1200), ground, np.uint8)
    mask[601], mask[:, 301] = line, line
    (picture,) = shown(mask, side).pictures
    is_marked = pixels(picture) != pixels(picture)[0, 0]
    assert (picture.low, picture.high) == (min(ground, line), max(ground, line))
    assert (is_marked.all(axis=0).sum(), is_marked.all(axis=1).sum()) == (1, 1)


def test_a_waterfall_keeps_its_carrier_its_dead_channel_and_its_proportions():
    waterfall = RANDOM.normal(100, 1, (400, 4000)).astype(np.float32)
    waterfall[:, 1001], waterfall[:, 3001] = 120, 80
    (picture,) = shown(waterfall).pictures
    shades = pixels(picture)
    assert shades.shape == (25, 250)
    assert np.flatnonzero((shades == 254).all(axis=0)).tolist() == [1001 // 16]
    assert np.flatnonzero((shades < 100).any(axis=0)).tolist() == [3001 // 16]


@given(st.sampled_from([(1_500_000,), (3, 900), (700, 90), (90, 700), (300, 300, 3), (5, 60, 70)]), st.data())
def test_a_picture_gives_the_true_range_of_its_row(shape, data):
    values = np.zeros(shape, np.float32)
    places = data.draw(st.lists(st.integers(0, values.size - 1), min_size=4, max_size=4, unique=True))
    values.flat[places] = -3, 7, np.nan, np.inf
    (picture,) = draw([values], SMALL)
    assert (picture.whole or (picture.low, picture.high)) == (-3, 7)


@pytest.mark.parametrize("shape", [(1200,), (30, 40)])
def test_the_magnitude_of_a_pure_tone_is_flat(shape):
    magnitude, _ = shown(np.exp(0.37j * np.arange(1200)).astype(np.complex64).reshape(shape)).pictures
    assert magnitude.low == magnitude.high == pytest.approx(1)
    if magnitude.lines:
        assert np.ptp(magnitude.lines) < 1e-6 * (magnitude.high - magnitude.floor)
    else:
        assert np.ptp(pixels(magnitude)) == 0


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
        (np.eye(3, dtype=int), "[[1, 0, 0], [0, 1, 0], [0, 0, 1]]"),
        (np.zeros((0, 3)), "[]"),
        (
            pa.array([[{"energy_in_joules": 0.123456789, "detector_number": 12, "last": True}]]),
            "[{energy_in_joules: 0.123456789, detector_number: 12, last: True}]",
        ),
        (pa.array([b"a" * 5000], pa.binary(5000)), f"b'{'a' * 32}'… (5.0 kB)"),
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


def test_images_and_signals_are_drawn_however_hdf5_holds_them(tmp_path, out):
    jpeg, png = io.BytesIO(), io.BytesIO()
    for file, format in ((jpeg, "JPEG"), (png, "PNG")):
        Image.new("RGB", (40, 30), "red").save(file, format)
    path = write_h5(tmp_path / "a.h5", {"opaque": np.array([np.void(png.getvalue())] * 2)})
    with h5py.File(path, "a") as file:
        photos = file.create_dataset("photo", (2,), h5py.vlen_dtype(np.uint8))
        signals = file.create_dataset("signal", (2,), h5py.vlen_dtype(np.complex64))
        for row in range(2):
            photos[row] = np.frombuffer(jpeg.getvalue(), np.uint8)
            signals[row] = 1j * np.arange(50 + row, dtype=np.complex64)
    convert(path, out)
    opaque, photo, signal = Sections(str(out)).rows(Viewport())["rows"][1]["cells"]
    assert [cell.pictures[0].label for cell in (opaque, photo, signal)] == ["PNG", "JPEG", "magnitude"]
    assert signal.pictures[0].lines == [list(range(51))]


def test_a_list_of_complex_numbers_is_drawn():
    magnitude, _ = shown(pa.array([[{"real": 3.0 * n, "imag": 4.0 * n} for n in range(20)]])).pictures
    assert magnitude.lines == [list(range(0, 100, 5))]


def in_full(cell):
    _, count = spell(cell, type_of(cell), 0)
    return [
        line for first in range(0, count, LINES_PER_PAGE) for line in spell(cell, type_of(cell), first)[0]
    ]


@given(st.lists(st.integers(1, 23), min_size=1, max_size=3), st.sampled_from(["f4", "f8", "u8", "c16"]))
def test_every_number_of_an_array_can_be_read_at_its_index(shape, dtype):
    values = (np.random.default_rng(0).random(shape) * 1e18).astype(dtype)
    found = np.zeros_like(values)
    for line in in_full(from_numpy(values[None])):
        *index, start = json.loads(line.label)
        found[tuple(index)][start : start + len(line.numbers)] = list(map(values.dtype.type, line.numbers))
    assert np.array_equal(found, values)


def test_text_bytes_and_records_can_be_read_in_full():
    text, data = "é" * 5000 + "\nend", RANDOM.bytes(5000)
    assert "".join(line.text for line in in_full(pa.array([text], pa.large_string()))) == text.replace(
        "\n", ""
    )
    dump = in_full(pa.array([data], pa.large_binary()))
    assert bytes.fromhex("".join(line.text[:48] for line in dump)) == data
    record = pa.array([{"names": ["a", None], "hits": [{"x": 1}, {"x": None}]}])
    assert [(line.label, line.text or line.numbers) for line in in_full(record)] == [
        (".names[0]", "a"),
        (".names[1]", "null"),
        (".hits.x[0]", ("1", "null")),
    ]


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
    whole = Sections(str(out)).statistics(Viewport())
    assert (whole["measured"], whole["columns"]["n"]["mean"]) == (10_000, dataset["n"].mean())

    monkeypatch.setattr(sections, "_SAMPLE_BYTES", 100_000)
    sample = Sections(str(out)).statistics(Viewport())
    assert 1000 < sample["measured"] == sample["columns"]["n"]["count"] <= 2500
    assert sample["columns"]["n"]["min"] == 0
    assert sample["columns"]["n"]["max"] > 9000


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_a_sample_weighs_batches_by_their_rows(tmp_path, out, monkeypatch, compression):
    for index, rows in enumerate([20] * 30 + [2000] * 10):
        write_h5(tmp_path / f"in/f{index:02}.h5", {"x": np.full(rows, index, float)})
    dataset = convert(tmp_path / "in", out, shard_size=16_000, compression=compression)
    monkeypatch.setattr(sections, "_SAMPLE_BYTES", 140_000)
    found = Sections(str(out)).statistics(Viewport())
    assert found["measured"] < found["total"]
    assert found["columns"]["x"]["mean"] == pytest.approx(dataset["x"].mean(), rel=0.02)


def test_statistics_and_pictures_pass_over_a_fill_value(tmp_path, out):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None), file.createDimension("x", 30)
        file.createVariable("v", "i2", ("time", "x"), fill_value=-9999)[:2, :20] = np.arange(40).reshape(
            2, 20
        )
    assert convert(tmp_path / "a.nc", out)["v"].min() == -9999
    dataset = Sections(str(out))
    figures = dataset.statistics(Viewport())["columns"]["v"]
    assert [figures[name] for name in ("count", "nulls", "min", "mean")] == [40, 20, 0, 19.5]
    (picture,) = dataset.rows(Viewport())["rows"][1]["cells"][0].pictures
    assert (picture.low, picture.high) == (20, 39)


def test_long_lists_are_paged_and_searched(tmp_path, out):
    write_h5(tmp_path / "in/a.h5", {"n": [1, 2]}, {f"c{n:03}": n for n in range(250)})
    with h5py.File(tmp_path / "in/a.h5", "a") as file:
        # Names that differ only in their digits would be listed as one.
        file.update(
            {f"e{n:03}".translate(str.maketrans("0123456789", "abcdefghij")): [1, 2] for n in range(250)}
        )
    for n in range(250):
        (tmp_path / f"in/bad{n:03}.h5").write_bytes(b"damaged")
    convert(tmp_path / "in", out, on_error="skip", exclude="e*")
    dataset = Sections(str(out))
    for name, last in (("constants", "249"), ("skipped", "249"), ("excluded", "ECEJ")):
        first, second = (dataset.constants(Viewport(list=name, offset=offset)) for offset in (0, 200))
        assert (len(first[name]), first["pages"][name]["next"]) == (200, 200)
        assert (len(second[name]), second["pages"][name]["next"]) == (50, None)
        assert dataset.constants(Viewport(list=name, q=last))[name] == second[name][-1:]


def test_a_column_too_large_to_unpack_does_not_hide_the_others(out, monkeypatch):
    sm.write({"n": [7], "huge": np.zeros((1, 1000), np.complex64)}, out, compression="zstd")
    monkeypatch.setattr(sections, "_LARGEST_UNPACKED_ROW", 1000)
    dataset = Sections(str(out))
    assert [cell.text for cell in dataset.rows(Viewport())["rows"][0]["cells"]] == [
        "7",
        "too large to preview",
    ]
    assert dataset.statistics(Viewport())["too_large"] == ["huge"]


def test_the_fields_of_wide_records_come_a_page_at_a_time(out):
    sm.write([{"event": {f"f{index}": index for index in range(50)}}], out)
    dataset, viewport, names = Sections(str(out)), Viewport(column=40), [f"event.f{n}" for n in range(40, 50)]
    assert [column["name"] for column in dataset.schema(viewport)["columns"]] == names
    assert [cell.text for cell in dataset.rows(viewport)["rows"][0]["cells"]] == list(map(str, range(40, 50)))
    assert list(dataset.statistics(viewport)["columns"]) == names


def test_a_dataset_with_no_rows_has_every_section(out):
    sm.write({"n": np.zeros(0)}, out)
    dataset = Sections(str(out))
    assert dataset.rows(Viewport())["rows"] == dataset.constants(Viewport())["constants"] == []
    assert dataset.statistics(Viewport())["columns"]["n"]["count"] == 0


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
        monkeypatch.setattr(supervision, name, limit)
        with pytest.raises(ShardmillError, match=words):
            await reader.read("rows", str(out), Viewport())
        await child.wait()
        monkeypatch.undo()
        schema = await reader.read("schema", str(out), Viewport())
        await reader.stop()
        return schema

    with ThreadPoolExecutor() as pool:  # The shared browser has an event loop in this thread.
        assert pool.submit(asyncio.run, read_twice(SupervisedChild())).result()["rows"] == 1


@pytest.mark.corpus
def test_every_section_of_every_public_file_can_be_shown(corpus, tmp_path):
    shown = 0
    for number, path in enumerate(sorted(corpus.glob("*/*"))):
        try:
            rows = len(convert(path, out := tmp_path / f"out{number}"))
        except ShardmillError:
            continue
        dataset, shown = Sections(str(out)), shown + 1
        assert len(dataset.rows(Viewport(limit=2))["rows"]) == min(rows, 2), path
        for section in (dataset.schema, dataset.rows, dataset.statistics, dataset.constants):
            assert len(msgspec.json.encode(section(Viewport(limit=1)))) < 20e6, path
        values = [
            Viewport(constant=constant["name"]) for constant in dataset.constants(Viewport())["constants"]
        ]
        values += [Viewport(cell=column["name"]) for column in dataset.schema(Viewport())["columns"] if rows]
        assert all(dataset.value(viewport)["lines"] for viewport in values), path
    assert shown > 100
