"""Exports for the Hugging Face Hub, as `datasets` and our own reader see them."""

import io

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import yaml
from numpy.testing import assert_array_equal
from PIL import Image

from shardmill.plugin import SinkContract
from shardmill.plugin.contracts.in_process import convert, export
from shardmill.plugin.contracts.read_back import comparable
from shardmill.plugin.contracts.sinks import sample_columns
from shardmill.storage.columns.encode import from_numpy, from_rows
from shardmill.storage.errors import UsageError


class TestHuggingFace(SinkContract):
    sink = "huggingface"

    @staticmethod
    def read(output):
        import os
        import tempfile

        os.environ.update(HF_HUB_OFFLINE="1", USE_TORCH="0")
        import datasets
        import numpy as np

        rows = []
        with tempfile.TemporaryDirectory() as cache:
            for split, dataset in datasets.load_dataset(output, cache_dir=cache).items():
                pictures = [
                    name for name, kind in dataset.features.items() if isinstance(kind, datasets.Image)
                ]
                table = dataset.data.table
                for at in range(len(dataset)):
                    rows.append({name: table[name][at] for name in table.column_names} | {"_split": split})
                    rows[-1] |= {
                        name: np.asarray(dataset.select_columns(name)[at][name]) for name in pictures
                    }
        return rows


@pytest.fixture
def load(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return lambda output: datasets.load_dataset(str(output), cache_dir=str(tmp_path / "cache"))


def table_file(path, **columns):
    with pa.ipc.new_file(path, (table := pa.table(columns)).schema) as writer:
        writer.write_table(table)
    return path


def noise(*shape, dtype="u1"):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)


def test_pictures_load_as_pictures_with_the_same_pixels(tmp_path, load):
    Image.fromarray(noise(8, 8, 3)).save(jpeg := io.BytesIO(), "JPEG")
    pictures = {
        "front": noise(2, 8, 9, 3),
        "depth_image": noise(2, 4, 5, dtype="u2"),
        "image": [noise(3, 4), noise(5, 2, 4)],
    }
    columns = {
        name: from_rows(rows) if name == "image" else from_numpy(rows) for name, rows in pictures.items()
    }
    source = table_file(
        tmp_path / "a.arrow", **columns, jpg=[jpeg.getvalue(), None], counts=from_numpy(noise(2, 8, 8))
    )
    export(source, tmp_path / "out", "huggingface")
    rows = load(tmp_path / "out")["train"].to_iterable_dataset()
    for at, row in enumerate(rows):
        for name, expected in pictures.items():
            assert isinstance(row[name], Image.Image)
            assert_array_equal(np.asarray(row[name]), expected[at], strict=True)
        assert row["counts"] == noise(2, 8, 8)[at].tolist()
    assert [row["jpg"] and row["jpg"].format for row in rows] == ["JPEG", None]
    back = convert(tmp_path / "out", tmp_path / "back", reader_options={"decode": True})
    for name, expected in pictures.items():
        assert comparable(back.to_arrow()[name]) == comparable(expected), name


@pytest.mark.parametrize(("dtype", "subtype"), [("int16", "PCM_16"), ("float32", "FLOAT")])
def test_sound_loads_as_audio_with_the_same_samples(tmp_path, load, dtype, subtype):
    import datasets

    sounds = {8000: noise(101, dtype="i2").astype(dtype), 44100: noise(50, 2, dtype="i2").astype(dtype)}
    (tmp_path / "in").mkdir()
    for rate, samples in sounds.items():
        soundfile.write(tmp_path / f"in/{rate}.wav", samples, rate, subtype)
    export(tmp_path / "in", tmp_path / "out", "huggingface")
    dataset = load(tmp_path / "out")["train"]
    assert isinstance(dataset.features["samples"], datasets.Audio)
    for (rate, samples), file in zip(sounds.items(), dataset.data["samples"].to_pylist(), strict=True):
        found, found_rate = soundfile.read(io.BytesIO(file["bytes"]), dtype=dtype)
        assert_array_equal(found, samples, strict=True)
        assert found_rate == rate


def test_our_reader_gives_back_every_value(tmp_path):
    columns = sample_columns()
    export(
        table_file(tmp_path / "a.arrow", **columns),
        tmp_path / "out",
        "huggingface",
        sink_options={"images": ""},
    )
    table = convert(tmp_path / "out", tmp_path / "back").to_arrow()
    for name, column in columns.items():
        assert comparable(table[name]) == comparable(column), name


def test_an_append_adds_its_split_to_a_card_that_was_edited(tmp_path, load):
    a, b, out = (
        table_file(tmp_path / "a.arrow", n=[1, 2]),
        table_file(tmp_path / "b.arrow", n=[3]),
        tmp_path / "out",
    )
    options = {"title": "Birds: <b>\n---", "license": "mit"}
    export({"train": a}, out, "huggingface", sink_options=options)
    (card := out / "README.md").write_text(card.read_text() + "Recorded at dawn.\n")
    export({"no": b}, out, "huggingface", sink_options=options, mode="append")
    assert {split: rows["n"][:] for split, rows in load(out).items()} == {"train": [1, 2], "no": [3]}
    _, front, text = card.read_text().split("---\n", 2)
    assert yaml.safe_load(front)["pretty_name"] == options["title"]
    assert "| train | 2 |\n| no | 1 |" in text
    assert text.endswith("at dawn.\n")
    assert "<b>" not in text
    assert sorted(path.name for path in out.iterdir()) == [".cache", "README.md", "data"]


@pytest.mark.parametrize(
    ("split", "options", "message"),
    [
        ("all", {}, "no split named"),
        ("train", {"images": "n"}, "'n' is int64"),
        ("train", {"audio": "wave"}, "sample_rate"),
        ("train", {}, r"shape \(2, 2, 5\).*images="),
    ],
)
def test_what_datasets_could_not_load_is_refused(tmp_path, split, options, message):
    image, wave = from_rows([noise(2, 2), noise(2, 2, 5)]), from_numpy(noise(2, 9, dtype="i2"))
    source = table_file(tmp_path / "a.arrow", n=[1, 2], image=image, wave=wave)
    with pytest.raises(UsageError, match=message):
        export({split: source}, tmp_path / "out", "huggingface", sink_options=options)
    assert not (tmp_path / "out/data").exists()
