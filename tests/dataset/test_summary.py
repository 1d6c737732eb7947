import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill as sm
from shardmill.dataset.display import brief, digits_for
from shardmill.dataset.overview import describe
from support import cli, convert, write_h5, write_numbered
from support.stored import ROWS, store_columns


def test_the_summary_agrees_with_numpy(ds, expected):
    summary = json.loads(json.dumps(ds.subset(slice(None, 0, -1)).summary(), allow_nan=True))
    image, found = expected["image"][1:], summary["image"]
    assert (found["count"], found["min"], found["max"]) == (image.size, image.min(), image.max())
    assert (found["mean"], found["std"]) == pytest.approx((image.mean(), image.std()))
    assert summary["patch"]["max"] == pytest.approx(abs(39 + 1j))
    assert summary["patch"]["shapes"] == {"min": [1, 2], "max": [3, 2]}
    assert [summary[name]["nulls"] for name in ("gaps", "name", "hits", "n")] == [2, 1, 1, 0]
    assert summary["mode"]["top"] == [["on", 20], ["off", 19]]
    assert summary["event.id"]["max"] == expected["event"]["id"][1:].max()
    assert summary["when"]["min"] == str(expected["when"][1:].min())


def test_close_values_are_printed_with_the_digits_that_tell_them_apart(out):
    times = 1.7e9 + np.arange(5000) / 2
    dataset = sm.write({"time": times, "near": 1 + np.arange(5000) * 1e-12, "same": np.full(5000, 0.1)}, out)
    head, *rows = dataset.summary().cells()
    printed = {row[0]: [row[head.index(key)] for key in ("min", "max", "mean")] for row in rows}
    assert printed["time"] == ["1700000000", "1700002499.5", "1700001249.8"]
    assert printed["near"] == ["1", "1.000000004999", "1.0000000024995"]
    assert printed["same"] == ["0.1"] * 3
    shown = "\n".join(describe(out, with_summary=True).lines())
    assert all(words in shown for words in ("1700000000.5", "1700002499.5"))


@given(st.lists(st.floats(allow_nan=False), max_size=4, unique=True))
def test_different_numbers_never_print_alike(numbers):
    assert len({brief(number, digits_for(numbers)) for number in numbers}) == len(numbers)


def test_an_axis_gives_figures_for_each_channel(ds, expected):
    found = ds.select("image").summary(axis=-1)["image"]
    assert found["std"] == pytest.approx(expected["image"].std((0, 1, 2)).tolist())
    with pytest.raises(sm.UsageError, match="'n' cannot be summarised by channel"):
        ds.summary(axis=-1)


def test_names_and_values_stay_text_in_a_notebook_and_a_terminal(out):
    ds = store_columns(out, {"<b>\x1b": np.array(["<script>"] * ROWS)})
    for page in (ds._repr_html_(), ds.summary()._repr_html_()):
        assert "&lt;script&gt;" in page
        assert "<b>" not in page
    assert "40 rows and 2 columns" in repr(ds)
    assert "<b>\\x1b" in repr(ds)
    assert "\x1b" not in repr(ds.summary())


def test_show_tells_what_is_there_and_what_is_not(tmp_path, out):
    folder = write_numbered(tmp_path / "in", [3, 2])
    write_h5(folder / "f2.h5", {"n": [5], "x": np.ones((1, 8), "f4"), "junk": [1]})
    (folder / "empty.h5").touch()
    convert(folder, out, on_error="skip", exclude=["junk"])
    words = " ".join(cli("show", out, "--summary", check=True).stdout.split())
    for phrase in (
        "6 rows in 1 part",
        "A row is one slice",
        "x float32[8] [0, 0, 0, …] [1, 1, 1, …]",
        "Constants of f0.h5: @index 0",
        "Excluded: junk",
        "Skipped 1 file: empty.h5:",
        "n 6 0 0 5 2.5",
    ):
        assert phrase in words
    found = json.loads(cli("show", out, "--summary", "--json", check=True).stdout)
    assert (found["rows"], found["columns"]["n"], found["summary"]["x"]["count"]) == (6, "int64", 48)
    assert [failure["file"] for failure in found["skipped"]] == ["empty.h5"]
