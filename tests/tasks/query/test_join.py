"""`join`: against DuckDB, with every kind of key, and through appends and mistakes."""

import contextlib
import datetime
import json
import os
import sqlite3

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr

import shardmill as sm
from shardmill.tasks.query import keys
from shardmill.tasks.query.joining import mapped, right_side
from shardmill.tasks.query.options import parse_steps
from support import cli, convert, verify, write_h5, write_numbered
from support.frames import as_lists, convert_frame, rows_of, stored_rows


def write_table(folder, table, files=1):
    folder.mkdir()
    edges = np.linspace(0, len(table), files + 1).astype(int)
    for number in range(files):
        part = table[edges[number] : edges[number + 1]]
        pq.write_table(part, folder / f"{number}.parquet", row_group_size=7)
    return sm.read(folder)


def table_frame(tmp_path, name, **columns):
    return write_table(tmp_path / name, pa.table(columns))


SMALL_LOOKUP = {
    "joining.mapped._BLOCK_BYTES": 1,
    "joining.mapped._RESIDENT_BYTES": 0,
    "joining.lookup._SPILL_BLOCK_BYTES": 48,
    "reordering.spills.RUN_BYTES": 300,
    "reordering.sorted_rows.BATCH_BYTES": 48,
}


def random_keys(random, count):
    return {
        "k": pa.array(random.integers(-3, 4, count), mask=random.random(count) < 0.1),
        "t": pa.array(random.choice(["", "a", "é", "a\0b"], count).tolist(), mask=random.random(count) < 0.1),
    }


@pytest.mark.parametrize("seed", range(12))
def test_a_join_equals_duckdbs(tmp_path, out, monkeypatch, seed):
    random, how = np.random.default_rng(seed), ["left", "inner", "semi", "anti"][seed % 4]
    for name in SMALL_LOOKUP if seed % 3 else ():
        monkeypatch.setattr(f"shardmill.tasks.query.{name}", SMALL_LOOKUP[name])
    for name in ("FRAME_BATCH_BYTES", "GATHERED_BYTES"):
        monkeypatch.setattr(
            f"shardmill.tasks.query.joining.matching.{name}", int(random.choice([900, 10**6]))
        )
    left = pa.table({"n": np.arange(60), **random_keys(random, 60)})
    ragged = [None if size == 3 else [size] * size for size in random.integers(4, size=30).tolist()]
    right = pa.table({"m": np.arange(30), **random_keys(random, 30), "ragged": ragged})
    on = [["k"], ["t"], ["k", "t"]][seed // 4]
    frame = write_table(tmp_path / "left", left, 3).join(
        write_table(tmp_path / "right", right, 2), on, how, many=True, suffix="_r"
    )
    dataset = convert_frame(frame, out, shard_size=int(random.integers(400, 4000)))
    names = ["n", "m", "ragged"] if how in ("left", "inner") else ["n"]
    query = f"from l {how} join r using ({', '.join(on)}) select {', '.join(names)} order by all"
    expected = duckdb.connect().register("l", left).register("r", right).sql(query).fetchall()
    assert list(zip(*(as_lists(stored_rows(dataset, name)) for name in names), strict=True)) == expected
    assert dataset["_source"].tolist() == [f"{row[0] // 20}.parquet" for row in expected]
    assert rows_of(frame[["n"]], "n") == [row[0] for row in expected]
    assert verify(out) == []


NOON = datetime.datetime(2020, 1, 1, 12)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (pa.array([3, 2**53 + 1, 0, -2]), pa.array([2.0**53, 3.0, -0.0, -2.0, 0.5]), [1, None, 2, 3]),
        (pa.array([-1, 5], pa.int8()), pa.array([2**64 - 1, 5], pa.uint64()), [None, 1]),
        (pa.array([0.1, 0.5, np.nan], pa.float32()), pa.array([0.1, 0.5, np.nan]), [None, 1, 2]),
        (pa.array(["b", None, "B"]).dictionary_encode(), pa.array([None, b"b"]), [1, None, None]),
        (
            pa.array([NOON, NOON.replace(microsecond=1)], pa.timestamp("ns")),
            pa.array([NOON], pa.timestamp("ms")),
            [0, None],
        ),
        (pa.array([NOON, NOON.replace(hour=0)]), pa.array([NOON.date()]), [None, 0]),
    ],
)
def test_keys_compare_exactly_whatever_their_types(tmp_path, ours, theirs, expected):
    right = table_frame(tmp_path, "right", other=theirs, m=np.arange(len(theirs)))
    frame = table_frame(tmp_path, "left", key=ours).join(right, {"key": "other"})
    assert frame.columns == ["key", "m"]
    assert as_lists(rows_of(frame, "m")) == expected


def test_keys_with_one_hash_are_told_apart(tmp_path, monkeypatch):
    real = keys.Keys.hashes
    monkeypatch.setattr(
        keys.Keys, "hashes", lambda self, seed: self.words[0] % 8 if seed else real(self, 0) * 0
    )
    right = table_frame(tmp_path, "right", k=[1, 2], m=[10, 20])
    assert as_lists(rows_of(table_frame(tmp_path, "left", k=[2, 9, 1]).join(right, "k"), "m")) == [
        20,
        None,
        10,
    ]


def test_arrays_and_constants_of_the_right_side_are_kept(tmp_path, out):
    waves = (np.arange(12) * 1j).reshape(3, 2, 2)
    right = sm.read(write_h5(tmp_path / "f0.h5", {"n": [2, 0, 9], "wave": waves, "rate": 5}))
    dataset = convert_frame(sm.read(write_numbered(tmp_path / "in", [2, 1])).join(right, "n"), out)
    assert as_lists(stored_rows(dataset, "wave")) == [waves[1].tolist(), None, waves[0].tolist()]
    assert dataset["_source"].tolist() == ["f0.h5", "f0.h5", "f1.h5"]
    assert (dataset.constants("f1.h5"), dataset.constants("f0.h5#2")) == ({"@index": 1}, {"rate": 5})
    assert verify(out) == []


def test_a_right_side_whose_types_widen_late_is_read_again(tmp_path):
    lines = [f"{n},{n}" for n in range(300_000)]
    (tmp_path / "labels.csv").write_text("\n".join(["n,label", *lines[:200_000], "-1,x", *lines[200_000:]]))
    frame = table_frame(tmp_path, "left", n=[7, -1]).join(sm.read(tmp_path / "labels.csv"), "n")
    assert rows_of(frame, "label") == ["7", "x"]


def test_the_names_of_files_and_groups_are_keys(tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    write_h5(tmp_path / "in/sub/a.b.h5", {"data/one": [1, 2], "data/two.x": [3, 4]})
    frame = sm.read(
        tmp_path / "in", groups="data/*", rows="whole", set={"stem": "file_name(extension=False)"}
    )
    assert "stem = file_name(extension=False)" in repr(frame)
    (row, other) = frame.assign(file=frame.file_name(), group=frame.group_name())
    assert [row["file"], row["stem"], row["group"], other["group"]] == ["a.b.h5", "a.b", "one", "two.x"]
    plain = table_frame(tmp_path, "plain", n=[1])
    assert rows_of(plain.assign(group=plain.group_name()), "group") == [None]
    labels = table_frame(tmp_path, "labels", source=["sub/a.b.h5::data/two.x"], label=["b"])
    assert rows_of(frame.join(labels, {"_source": "source"})[["label"]], "label") == [None, "b"]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"n": [0, 1, 1]}, {}, r"n 1 is in several rows of 0.parquet: pass many=True"),
        ({"n": [8, 9]}, {}, r"no row has a match in 0.parquet: for n, the left side has 0 and the right 8"),
        ({"n": ["0"]}, {}, r"'n' is int64 on the left side of the join, as in 0, and string on the right"),
        ({"number": [0]}, {"on": {"n": "numbr"}}, r"right side .* no column 'numbr': did you mean 'number'"),
        ({"trace": [0]}, {"on": "trace"}, r"left side .* no column 'trace': .*group_name"),
        ({"x": [0]}, {"on": "x"}, r"'x' on the left side of the join is float32\[8\], not a single value"),
        ({"n": [0], "x": [5]}, {}, r"both frames have the column 'x'.*suffix="),
        ({"n": [0], "x": [5], "x2": [5]}, {"suffix": "2"}, r"already is a column 'x2'"),
        ({"n": [0]}, {"how": "outer"}, r"no 'outer' join"),
        ({"n": [0]}, {"on": sm.col("n")}, r"does not name columns"),
    ],
)
def test_a_mistake_is_named_before_any_shard_runs(tmp_path, out, columns, options, message):
    left, performed = sm.read(write_numbered(tmp_path / "in", [2, 2])), []
    with pytest.raises(sm.UsageError, match=message):
        convert_frame(
            left.join(table_frame(tmp_path, "right", **columns), **{"on": "n"} | options), out, performed
        )
    assert "convert" not in [unit.kind for unit in performed]


def test_the_left_side_may_grow_and_shrink_but_the_right_may_not_change(tmp_path, out):
    inputs = write_numbered(tmp_path / "in", [2, 2, 2])
    right = write_table(tmp_path / "right", pa.table({"n": [7, 1, 4, 2], "m": [70, 10, 40, 20]}), 2)
    frame = sm.read(inputs).join(right, "n", "inner")
    assert convert_frame(frame, out)["m"].tolist() == [10, 20, 40]
    write_h5(inputs / "f3.h5", {"n": [7, 8], "x": np.ones((2, 8), "f4")})
    assert convert_frame(frame, out, mode="append")["m"].tolist() == [10, 20, 40, 70]
    (inputs / "f1.h5").unlink()
    assert convert_frame(frame, out, mode="sync")["m"].tolist() == [10, 40, 70]
    assert verify(out) == []

    pq.write_table(pa.table({"n": [0], "m": [0]}), tmp_path / "right/1.parquet")
    assert any("1.parquet" in problem for problem in verify(out))
    for change in (lambda _: None, os.unlink):
        change(tmp_path / "right/1.parquet")
        with pytest.raises(sm.UsageError, match=r"right side of the join has changed \(1.parquet\)"):
            convert_frame(frame, out, mode="sync")


def test_a_bad_file_may_be_skipped_on_the_left_but_not_on_the_right(tmp_path, out):
    inputs = write_numbered(tmp_path / "in", [2, 2])
    frame = sm.read(inputs).join(
        write_table(tmp_path / "right", pa.table({"n": [0, 3], "m": [5, 6]}), 2), "n"
    )
    (inputs / "f0.h5").write_bytes(b"damaged")
    assert as_lists(stored_rows(convert_frame(frame, out, on_error="skip"), "m")) == [None, 6]
    (tmp_path / "right/0.parquet").write_bytes(b"damaged")
    with pytest.raises(sm.JobError, match="cannot be joined"):
        convert_frame(frame, tmp_path / "other", on_error="skip")


def test_the_command_joins_among_its_steps_and_counts_the_rows_with_no_match(tmp_path, out):
    inputs = write_numbered(tmp_path / "in", [2, 2, 3])
    (tmp_path / "labels.csv").write_text("name,label\nf1,b\nf0,a\n")
    (inputs / "Thumbs.db").write_text("not data")
    steps = ["--set", "stem=file_name(extension=False)", "--join", tmp_path / "labels.csv"]
    result = cli(
        "convert", inputs, "-o", out, *steps, "--on", "stem=name", "--where", "label != 'a'", "--json"
    )
    assert sm.open(out)["n"].tolist() == [2, 3]
    assert json.loads(result.stdout)["unmatched"] == {"labels.csv": 3}
    assert "3 rows found no match in labels.csv" in result.stderr
    assert "they are not hdf5 files: Thumbs.db" in result.stderr
    with pytest.raises(sm.UsageError, match="--join and --on go together"):
        sm.read(inputs, join=tmp_path / "labels.csv")


def test_a_large_lookup_gives_batches_of_the_usual_size(tmp_path, out, monkeypatch):
    monkeypatch.setattr(mapped, "_RESIDENT_BYTES", 0)
    right = table_frame(tmp_path, "right", n=np.arange(0, 90, 2), m=np.arange(45))
    frame = sm.read(write_numbered(tmp_path / "in", [90], width=50_000)).join(right, "n", "inner")
    dataset = convert_frame(frame, out, shard_size=10**8)
    assert (dataset["x"][:, -1] / 2).tolist() == dataset["m"].tolist() == list(range(45))
    assert (
        max(len(batch) for batch in pa.ipc.open_file(next(out.glob("data/*"))).read_all().to_batches()) < 21
    )


def test_a_job_reads_the_right_side_once(tmp_path, out, monkeypatch):
    right = table_frame(tmp_path, "right", n=np.arange(40), m=np.arange(40))
    built, store_table = [], right_side.store_table
    monkeypatch.setattr(right_side, "store_table", lambda *given: built.append(store_table(*given)))
    monkeypatch.setattr(right_side, "_MOST_OPEN", 0)  # As if each shard ran in a new process.
    dataset = convert_frame(
        sm.read(write_numbered(tmp_path / "in", [20, 20])).join(right, "n"), out, shard_size=500
    )
    assert (dataset["m"].tolist(), len(built)) == (list(range(40)), 1)
    assert not list(out.rglob("workspace"))


@pytest.mark.parametrize("seed", range(4))
def test_wide_rows_in_the_same_order_are_read_from_their_own_files(tmp_path, out, monkeypatch, seed):
    random, stored, store_table = np.random.default_rng(seed), [], right_side.store_table
    for name, value in {"_LARGE_BYTES": 0, "_WIDE_ROW_BYTES": 100}.items():
        monkeypatch.setattr(f"shardmill.tasks.query.joining.reader.{name}", value)
    monkeypatch.setattr(right_side, "SPLIT_BYTES", 3000)
    monkeypatch.setattr(
        right_side, "store_table", lambda *given: stored.append(given[2].names) or store_table(*given)
    )
    first = np.arange(10)[:: -1 if seed == 3 else 1]  # The planner judges the order by the first file.
    numbers = [first, random.integers(45, size=30)]
    for name, own in zip("ab", numbers, strict=True):
        write_h5(tmp_path / f"left/{name}.h5", {"n": own})
    right = sm.read(write_numbered(tmp_path / "right", [25, 0, 15], width=64))
    frame = sm.read(tmp_path / "left").join(right.assign(x=right.x + 0) if seed == 2 else right, "n")
    dataset = convert_frame(frame, out, shard_size=int(random.integers(1000, 9000)))
    assert as_lists(stored_rows(dataset, "x")) == [
        [n] * 64 if n < 40 else None for n in np.concatenate(numbers)
    ]
    assert stored == [["n"], ["n", "x"]][: 1 + (seed == 3)]
    assert verify(out) == []


def test_files_of_different_variables_on_one_coordinate_are_offered_the_join(tmp_path, out):
    for name in ("t2m", "u10"):
        grid = {"time": np.arange(4).astype("M8[D]").astype("M8[ns]"), "x": np.arange(30.0)}
        xr.Dataset({name: (list(grid), np.ones((4, 30)))}, grid).to_netcdf(tmp_path / f"{name}.nc")
    with pytest.raises(sm.UsageError, match=r"(t2m|u10)\.nc --join (t2m|u10)\.nc --on time: "):
        convert(tmp_path / "*.nc", out)
    dataset = convert(tmp_path / "t2m.nc", out, join=tmp_path / "u10.nc", on="time")
    assert (len(dataset), sorted(dataset.columns)) == (4, ["_source", "t2m", "time", "u10"])


def test_either_side_of_a_large_join_may_be_reordered_first(tmp_path, out, monkeypatch):
    monkeypatch.setattr(mapped, "_RESIDENT_BYTES", 0)
    left = sm.read(write_numbered(tmp_path / "in", [5, 5])).sort("n", descending=True)
    right = table_frame(tmp_path, "right", n=[7, 2, 7], m=[70, 20, 71]).unique("n").shuffle(seed=0)
    dataset = convert_frame(left.join(right, "n", "inner"), out)
    assert (dataset["m"].tolist(), dataset["_source"].tolist()) == ([70, 20], ["f1.h5", "f0.h5"])
    assert verify(out) == []


def test_each_table_of_the_join_option_has_its_own_settings(tmp_path, out):
    with contextlib.closing(sqlite3.connect(tmp_path / "lab.db")) as database:
        database.executescript(
            "create table a (n int, v int); insert into a values (1, 10);"
            "create table b (n int, w int); insert into b values (0, 20);"
        )
    files, url = write_numbered(tmp_path / "in", [2]), f"sqlite:///{tmp_path}/lab.db"
    joins = [word for name in "ab" for word in ("--join", url, "--join-option", f"table={name}", "--on", "n")]
    done = cli("convert", files, "-o", out, *joins)
    assert done.returncode == 0, done.stderr
    assert sm.open(out)[["v", "w"]].to_arrow().to_pydict() == {"v": [None, 10], "w": [20, None]}
    assert rows_of(sm.read(files, join=url, on="n", join_options={"table": "b"}), "w") == [20, None]


def test_no_reader_s_setting_may_be_a_secret():
    with pytest.raises(sm.UsageError, match="password cannot be one"):
        parse_steps([("join", "a.csv"), ("on", "n"), ("join_options", "password=x")])
    with pytest.raises(sm.UsageError, match="password cannot be one"):
        sm.load("a.png", reader_options={"password": "x"})


def test_numpy_s_strings_serve_as_names(tmp_path, out):
    n, x, how, suffix, pad = np.array(["n", "x", "inner", "_b", "edge"])
    frame = sm.read(write_numbered(tmp_path / "in", [2], 2))
    frame = frame.join(frame, n, how, suffix=suffix).patches(x, 2).windows({x: 2}, by=n, pad=pad)
    assert convert_frame(frame.sort(n), out)["x_b"].tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("how", ["join", "concat", "load"])
def test_an_append_that_would_lose_the_spelling_of_stored_cells_is_refused(tmp_path, out, how):
    write_h5(tmp_path / "x.h5", {"x": [1, 2]})
    (tmp_path / "b.csv").write_text("n,v\n0,5\n")
    (folder := tmp_path / "in").mkdir()
    (folder / "0.csv").write_text("n,country\n0,NA\n")
    frame, other = sm.read(folder), sm.read(tmp_path / "b.csv")
    frame = {
        "join": frame.join(other, "n"),
        "concat": frame.concat(other),
        "load": frame.assign(x=sm.load("x.h5", "x", root=tmp_path)),
    }[how]
    convert_frame(frame, out)
    (folder / "1.csv").write_text("n,country\n1,FR\n")
    with pytest.raises(sm.UsageError, match="'country' holds text in the new files"):
        convert_frame(frame, out, mode="append")


@pytest.mark.parametrize("how", ["patches", "explode", "windows", "selection"])
def test_a_right_side_of_new_rows_is_read_in_place_from_any_row(tmp_path, out, monkeypatch, how):
    for name in ("_LARGE_BYTES", "_WIDE_ROW_BYTES"):
        monkeypatch.setattr(f"shardmill.tasks.query.joining.reader.{name}", 0)
    cells = np.arange(40).reshape(20, 2)
    right = sm.read(write_h5(tmp_path / "right.h5", {"n": cells[:, 0], "m": cells, "x": cells}, chunks=True))
    if how == "selection":
        right = sm.read(convert_frame(right, tmp_path / "stored").subset(slice(None, None, -1)))
    right, key, wanted = {
        "patches": (right.patches("x", 2), "n", [24, 25]),
        "explode": (right.explode(["m", "x"]), "m", 24),
        "windows": (right.windows({"x": [-1]}), "n", [[22, 23]]),
        "selection": (right, "n", [24, 25]),
    }[how]
    frame = sm.read(write_h5(tmp_path / "left.h5", {"key": [24]}), rows="slices").join(right, {"key": key})
    assert convert_frame(frame, out)["x"].tolist() == [wanted]
