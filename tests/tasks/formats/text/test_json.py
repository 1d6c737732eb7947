import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import convert, inspect, verify
from support.contract import ReaderContract
from support.texts import columns_of, failure_of, is_kept

ROWS = [{"n": 1, "word": "José", "day": "2024-01-02"}, {"n": 2, "tags": [{"k": 1.5}]}]
EXPECTED = {"n": [1, 2], "word": ["José", None], "day": ["2024-01-02", None], "tags": [None, [{"k": 1.5}]]}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


class TestJsonLines(ReaderContract):
    reader, suffix, splits_files = "json", ".jsonl", True
    dump = staticmethod(lines)

    def write(self, path, numbers, more=1):
        path.write_text(self.dump([{"n": n, "inner": {"list": [n, more]}} for n in numbers]))

    def write_wider(self, path, numbers):
        self.write(path, numbers, 0.5)


class TestJsonArray(TestJsonLines):
    suffix, splits_files = ".json", False
    dump = staticmethod(json.dumps)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + lines(ROWS).replace("\n", "\r\n\r\n"),
        lines(ROWS).rstrip(),
        json.dumps(ROWS),
        json.dumps(ROWS) + "\n",
        "\ufeff\n" + json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
        json.dumps(ROWS)[:-1] + ",]",
        "".join(json.dumps(row, indent=2) for row in ROWS),
        "".join(map(json.dumps, ROWS)),
    ],
)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_every_way_of_saving_records_gives_the_same_rows(tmp_path, name, text):
    assert columns_of(tmp_path, name, text) == EXPECTED


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2.5], [1.0, 2.5]),
        ([1, "007", True], ["1", "007", "true"]),
        ([1, 2**64 - 1], [1, 2**64 - 1]),
        ([0.5, 2**53 + 1], ["0.5", str(2**53 + 1)]),
        ([2**53 + 1, 0.5], [str(2**53 + 1), "0.5"]),
        ([[], [None], [1]], [[], [None], [1]]),
        ([[1], 2], ["[1]", "2"]),
        ([{"a": 1}, ["é"]], ['{"a": 1}', '["é"]']),
        ([{}, {"a": 1}, {"b": "x"}], [{"a": None, "b": None}, {"a": 1, "b": None}, {"a": None, "b": "x"}]),
        ([["by", 0.5, None]], [["by", "0.5", None]]),
        ([float("inf"), 1], [float("inf"), 1.0]),
    ],
)
@pytest.mark.parametrize("gap", [0, 600], ids=["together", "far apart"])
def test_a_changing_type_is_unified_exactly(tmp_path, values, expected, gap):
    text = "".join(lines([{"v": value}] + [{"v": None}] * gap) for value in values)
    found = columns_of(tmp_path, "a.jsonl", text, shard_size=5000)["v"][:: gap + 1]
    assert repr(found) == repr(expected)


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 2**65)
    | st.floats(allow_nan=False)
    | st.text("a\né", max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("pq"), inner),
    max_leaves=4,
)


@settings(max_examples=80)
@given(st.lists(VALUES, min_size=1, max_size=4))
def test_no_value_is_lost_and_the_sharding_has_no_say(values):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "in").mkdir()
        for index, value in enumerate(values):
            (folder / "in" / f"{index}.jsonl").write_text(lines([{"v": value}]))
        apart = convert(folder / "in", folder / "out", shard_size=1).to_arrow()["v"].to_pylist()
        assert all(map(is_kept, apart, values))
        assert verify(folder / "out") == []
        assert columns_of(folder, "all.json", json.dumps([{"v": value} for value in values]))["v"] == apart


def test_an_array_longer_than_a_block_is_read_in_pieces(tmp_path):
    rows = [{"n": n * 1001, "text": "é" * (n % 900)} for n in range(3000)]
    found = columns_of(tmp_path, "a.json", json.dumps(rows, ensure_ascii=False))
    assert found == {name: [row[name] for row in rows] for name in ("n", "text")}


def test_a_document_is_one_row_unless_a_field_is_named(tmp_path):
    text = json.dumps({"version": 1, "data": ROWS})
    assert columns_of(tmp_path, "a.json", text)["version"] == [1]
    assert "field=data" in inspect(tmp_path / "a.json").notes[0]
    assert columns_of(tmp_path, "a.json", text, reader_options={"field": "data"}) == EXPECTED


def test_values_that_are_not_objects_get_a_column(tmp_path):
    assert columns_of(tmp_path, "a.jsonl", "[1, 2]\n[3]\n") == {"value": [[1, 2], [3]]}


def test_an_object_with_endless_keys_is_kept_as_text(tmp_path):
    rows = [{"counts": {f"word{n}": n}} for n in range(1100)]
    assert list(map(json.loads, columns_of(tmp_path, "a.jsonl", lines(rows))["counts"])) == [
        row["counts"] for row in rows
    ]


def test_excluded_keys_are_left_out(tmp_path):
    assert columns_of(tmp_path, "a.jsonl", lines(ROWS), exclude=["t*", "day", "word"]) == {"n": [1, 2]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines([{"n": 1}] * 2000) + '{"n": }\n', "line 2,001 is not valid JSON"),
        ('[\n{"n": 1}\n{"n": 2}]', "line 3 is not valid JSON"),
        ('[{"n": 1},', "check that the file is whole"),
        (lines([{"n": 1}] * 2000) + '{"n": 1, "n": 2}\n', "the key 'n' twice"),
        ('{"n":' + "[" * 100 + "]" * 100 + "}", "nested over 48 levels"),
        ("1\n007\n", "line 2 is not valid JSON"),
        ("[" * 100_000, "nested over 48 levels"),
        ('{"a": "é"}'.encode("cp1252"), "encoding="),
    ],
    ids=range(8),
)
def test_faults_are_named(tmp_path, text, message):
    failure_of(tmp_path, "a.json", text, message, shard_size=5000)


def test_a_lone_array_in_a_file_of_lines_is_one_row(tmp_path):
    assert columns_of(tmp_path, "a.jsonl", "[1, 2]\n") == {"value": [[1, 2]]}
    assert columns_of(tmp_path, "a.json", "[1, 2]\n") == {"value": [1, 2]}


@pytest.mark.parametrize("other", ["1", '"text"'])  # Arrow parses the first file, and Python the second.
def test_minus_zero_keeps_its_sign_among_floats(tmp_path, out, other):
    (tmp_path / "a.jsonl").write_text(f'{{"x": 1.5, "n": 1, "o": 1}}\n{{"x": -0, "n": -0, "o": {other}}}\n')
    dataset = convert(tmp_path / "a.jsonl", out)
    assert repr([dataset["x"].tolist(), dataset["n"].tolist()]) == "[[1.5, -0.0], [1, 0]]"
    assert verify(out) == []


@pytest.mark.parametrize(("last", "expected"), [("-1e22", -1e22), ("-9007199254740993", "-9007199254740993")])
def test_a_late_huge_number_is_a_float_only_if_that_is_exact(tmp_path, last, expected):
    text = '{"x":1.5e20}\n' * 500 + f'{{"x":{last}}}\n'
    assert columns_of(tmp_path, "a.jsonl", text)["x"][-1] == expected
