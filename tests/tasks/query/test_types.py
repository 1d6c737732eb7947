"""Nulls, ragged rows, structs, text and times in expressions."""

import datetime
from datetime import date, timedelta
from decimal import Decimal

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill as sm
from support import convert, verify, write_h5
from support.frames import as_lists, convert_frame, rows_of, stored_rows

DAY = datetime.datetime(2024, 1, 2)
TABLE = {
    "n": [1, None, 3],
    "flag": [True, False, None],
    "text": ["Ab7", None, "c"],
    "kind": pa.array(["cat", "dog", None]).dictionary_encode(),
    "hits": pa.array([[1, 2, 3], None, [4, None]], pa.list_(pa.float32())),
    "pair": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int16(), 2)),
    "event": [{"e": 1.5, "p": {"z": 2}}, None, {"e": 2.5, "p": {"z": 3}}],
    "tracks": [[{"pt": 1}, {"pt": 2}], [], [{"pt": 5}]],
    "time": [DAY, None, DAY.replace(year=2020)],
    "blob": [b"\xff", b"a", None],
    "obs/qpos": [1, 2, 3],
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "a.parquet"
    pq.write_table(pa.table(TABLE), path)
    return path


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("n * 2", [2, None, 6]),
        ("2 ** (n - 1)", [1, None, 4]),
        ("n * pair", [[1, 2], [None, None], [15, 18]]),
        ("(n * pair).sum()", [3, None, 33]),
        ("n is None", [False, True, False]),
        ("n.fill_null(9)", [1, 9, 3]),
        ("n if flag else -1", [1, -1, None]),
        ("where(n > 2, None, n)", [1, None, None]),
        ("n is None or n > 2", [False, True, True]),
        ("flag and n < 2", [True, False, False]),
        ("not flag", [False, True, None]),
        ("1 < col('obs/qpos') < 3", [False, True, False]),
        ("clip(n, None, 2)", [1, None, 2]),
        ("[n, 7]", [[1, 7], [None, 7], [3, 7]]),
        ("[10, 20, 30, 40][n]", [20, None, 40]),
        ("hits + 1", [[2, 3, 4], None, [5, None]]),
        ("hits[1]", [2, None, None]),
        ("hits.sum()", [6, None, None]),
        ("hits.max().fill_null(0)", [3, 0, 0]),
        ("hits.fill_null(0).sum()", [6, 0, 4]),
        ("cumsum(hits)", [[1, 3, 6], None, [None, None]]),
        ("len(hits)", [3, None, 2]),
        ("hits[hits > 1]", [[2, 3], None, [4]]),
        ("pad(hits, (0, 3))[:3]", [[1, 2, 3], None, [4, None, 0]]),
        ("pair.as_complex()", [1 + 2j, 3 + 4j, 5 + 6j]),
        ("pair[pair.argmax()]", [2, 4, 6]),
        ("event.e + event['p'].z", [3.5, None, 5.5]),
        ("tracks.pt.sum()", [3, 0, 5]),
        ("text + '!'", ["Ab7!", None, "c!"]),
        ("text.str.lower().startswith('a')", [True, None, False]),
        (r"int(text.extract('\d'))", [7, None, None]),
        ("kind == 'dog'", [False, True, None]),
        ("kind in ['cat', 'cow']", [True, False, None]),
        ("kind.index_in(['dog', 'cat'])", [1, 0, None]),
        ("kind.fill_null('none')", ["cat", "dog", "none"]),
        ("'odd' if pair[0] == 3 else 'even'", ["even", "odd", "even"]),
        ("n.astype(str)", ["1", None, "3"]),
        ("'same'", ["same"] * 3),
        ("time > '2023-06-01'", [True, None, False]),
        ("time.astype('datetime64[Y]').astype(int) + 1970", [2024, None, 2020]),
        ("blob == 'a'", [False, True, None]),
    ],
)
def test_an_expression_gives(table, text, expected):
    assert as_lists(rows_of(sm.read(table, set={"y": text})[["y"]], "y")) == expected


def test_a_null_condition_drops_its_row(table):
    frame = sm.read(table)
    assert rows_of(frame[frame.n != 1], "obs/qpos") == [3]
    assert rows_of(frame[frame.time >= DAY], "obs/qpos") == [1]


def test_columns_that_pass_through_a_filter_are_stored_as_without_one(table, tmp_path):
    plain = convert(table, tmp_path / "plain").to_arrow()
    filtered = convert(table, tmp_path / "filtered", where="row_index() != 0").to_arrow()
    assert filtered.schema == plain.schema
    assert filtered.to_pylist() == plain.to_pylist()[1:]


def test_a_column_that_a_file_lacks_is_null_there_and_keeps_its_dtype(tmp_path, out):
    write_h5(tmp_path / "in/a.h5", {"x": np.ones((2, 9), "f4")})
    write_h5(
        tmp_path / "in/b.h5", {"x": np.ones((1, 9), "f4"), "w": np.float32([2]), "v": np.float32([[1, 3]])}
    )
    steps = {"a": "w.fill_null(1) * x[0]", "b": "v.mean().fill_null(0)", "c": "v * 2"}
    dataset = convert(tmp_path / "in", out, set=steps)
    assert (dataset["a"].tolist(), dataset["b"].tolist()) == ([1, 1, 2], [0, 0, 2])
    assert dataset["a"].dtype == dataset["b"].dtype == np.float32
    assert as_lists(stored_rows(dataset, "c")) == [None, None, [2, 6]]
    assert verify(out) == []


@pytest.mark.parametrize("shard_size", [500, 10**6])
def test_a_result_is_ragged_only_if_some_row_makes_it_so(tmp_path, out, shard_size):
    lengths = [5 + row % 3 for row in range(99)] + [3]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        rows = np.fromiter((np.arange(length, dtype="f4") for length in lengths), object)
        file.create_dataset("v", data=rows, dtype=h5py.vlen_dtype("f4"))
    frame = sm.read(tmp_path / "a.h5", set={"two": "v[:2]", "four": "v[:4]"})
    dataset = convert(tmp_path / "a.h5", out, set={"two": "v[:2]", "four": "v[:4]"}, shard_size=shard_size)
    assert dataset.schema.types[1:3] == [pa.list_(pa.float32(), 2), pa.large_list(pa.float32())]
    assert (
        [len(row) for row in dataset["four"]]
        == [len(row) for row in rows_of(frame, "four")]
        == [4] * 99 + [3]
    )
    assert verify(out) == []


def test_ragged_complex_images_of_any_size_and_rank(tmp_path, out):
    shapes = [(2, 3), (20, 30), (2, 3), (4,), (20, 30), (0, 2)]
    images = [
        np.arange(n, n + np.prod(shape)).reshape(shape) * np.complex64(1j) for n, shape in enumerate(shapes)
    ]
    write_h5(tmp_path / "a.h5", {f"g{n}/z": image for n, image in enumerate(images)} | {"g6/other": 1})
    convert(tmp_path / "a.h5", tmp_path / "ragged", groups="g*", rows="whole")
    dataset = convert(tmp_path / "ragged", out, set=["t=z.T.conj()", "s=t.sum(axis=0)"])
    assert as_lists(dataset["t"]) == as_lists([*(image.T.conj() for image in images), None])
    assert as_lists(dataset["s"]) == as_lists([*(image.T.conj().sum(axis=0) for image in images), None])
    assert verify(out) == []


def test_fields_and_enums_of_a_compound_dataset(tmp_path, out):
    colour = h5py.enum_dtype({"red": 0, "blue": 1}, "u1")
    events = np.array([(1, [1, 2], 0), (2, [3, 4], 1)], [("i", "i2"), ("p", "f4", 2), ("colour", colour)])
    write_h5(tmp_path / "a.h5", {"event": events, "n": [0, 1]})
    dataset = convert(tmp_path / "a.h5", out, where="event.colour == 'blue'", set="y=event.p * event.i")
    assert dataset["y"].tolist() == [[6, 8]]


def test_a_text_file_whose_types_widen_late_keeps_every_value(tmp_path, out):
    lines = [f'{{"n": {n}, "code": {n}}}\n' for n in range(120_000)]
    (tmp_path / "a.jsonl").write_text("".join(lines) + '{"n": 0.5, "code": "x", "late": true}\n')
    frame = sm.read(tmp_path / "a.jsonl", set="half=n/2", where="n < 2")
    dataset = convert(tmp_path / "a.jsonl", out, set="half=n/2", where="n < 2")
    assert dataset["half"].tolist() == rows_of(frame, "half") == [0, 0.5, 0.25]
    assert dataset["code"].tolist() == ["0", "1", "x"]
    assert dataset["late"].tolist() == [None, None, True]
    assert verify(out) == []


@pytest.mark.parametrize("shard_size", [None, 500_000])
def test_a_late_change_of_type_never_gives_rows_different_meanings(tmp_path, out, shard_size):
    lines = f"1,7,{'.' * 60}\n" * 40_000
    (tmp_path / "a.csv").write_text(f"n,code,filler\n{lines}1.5,x,.\n{lines}")
    frame = sm.read(tmp_path / "a.csv")
    for value, message in (
        (frame.n.astype(str), "'n' is int64 .* float64"),
        (frame.code + frame.code, "text"),
    ):
        with pytest.raises(sm.JobError, match=f"{message} in others"):
            convert_frame(frame.assign(y=value)[["y"]], out, shard_size=shard_size)
    assert convert_frame(frame.assign(y=frame.n * 2)[["y"]], out, shard_size=shard_size)["y"].sum() == 160_003


@pytest.mark.parametrize("is_enum", [False, True])
def test_text_that_repeats_gives_what_each_row_gives_alone(tmp_path, monkeypatch, is_enum):
    random = np.random.default_rng(0)
    names = pa.array(random.choice(["a-1", "b-22", "c", "unseen"], 200), mask=random.random(200) < 0.2)
    table = pa.table({"name": names.dictionary_encode() if is_enum else names, "n": np.arange(200)})
    pq.write_table(table, tmp_path / "t.parquet")
    frame = sm.read(
        tmp_path / "t.parquet",
        where="name.fill_null('') != 'unseen'",
        set=[
            r"digits=name.extract('-(\\d+)')",
            "size=name.str_len() + n",
            "either=(name == 'c') | (n > 150)",
            "hot=name.index_in(['a-1', 'b-22', 'c']).one_hot(3)",
            "label=name.upper() + n.astype(str) + file_name()",
            "some=array([1, 2, 3])[array([1, 2, 3]) < name.fill_null('').str_len()] * n",
        ],
    )
    found = frame.head(200, format="arrow")
    monkeypatch.setattr("shardmill.tasks.query.steps.computing._LEAST_REPEATS", 10**6)
    assert found.equals(frame.head(200, format="arrow"))
    kept = [name for name in names.to_pylist() if name != "unseen"]
    assert found["digits"].to_pylist() == [name and (name.partition("-")[2] or None) for name in kept]


@pytest.mark.parametrize(
    ("values", "condition", "expected"),
    [
        ([Decimal("1.10"), None, Decimal("2.50")], lambda x: x == 1.1, [0]),
        ([Decimal("1.10"), None, Decimal("2.50")], lambda x: x > 2, [2]),
        ([b"\xff", None, b"a"], lambda x: x > "b", [0]),
        (np.array([2**60 + 1, 2**60 + 2, 2**64 - 1], "u8"), lambda x: x.isin([2**60 + 2, 2**60, -1]), [1]),
        ([date(2020, 1, 1), date(2020, 1, 2)], lambda x: x.isin(["2020-01-02"]), [1]),
        ([date(2020, 1, 1), date(2020, 1, 2)], lambda x: (x + timedelta(1)).isin([date(2020, 1, 2)]), [0]),
        (
            [datetime.datetime(2020, 1, 1, 11)],
            lambda x: x == datetime.datetime.fromisoformat("2020-01-01T12+01:00"),
            [0],
        ),
        (["ab", None, "é"], lambda x: "len(x) == 1", [2]),
    ],
)
def test_constants_compare_as_they_are_written(tmp_path, values, condition, expected):
    pq.write_table(pa.table({"x": values, "n": range(len(values))}), tmp_path / "t.parquet")
    assert rows_of(sm.read(tmp_path / "t.parquet").filter(condition(sm.col("x"))), "n") == expected
