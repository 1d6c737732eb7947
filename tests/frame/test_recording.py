"""What a frame records, and that a job obeys it."""

import json
import os

import numpy as np
import pyarrow as pa
import pytest

import shardmill as sm
from shardmill.tasks.query.steps import computing
from support import cli, convert, verify, write_h5, write_numbered
from support.frames import convert_frame, rows_of


@pytest.fixture
def inputs(tmp_path):
    return write_numbered(tmp_path / "in", [5, 0, 7, 3])


def test_the_steps_print_and_answer_without_a_run(inputs):
    frame = sm.read(inputs / "*.h5")
    frame["power"] = (abs(frame["x"]) ** 2).mean()
    frame = frame[frame.n > 3].rename(columns={"n": "number"})
    del frame["x"]
    assert repr(frame).splitlines()[2:] == [
        "  set power = mean(abs(x) ** 2)",
        "  where n > 3",
        "  rename n to number",
        "  drop x",
    ]
    assert frame.columns == ["number", "power"]
    assert frame.schema.types[:2] == [pa.int64(), pa.float32()]
    assert {name: values.tolist() for name, values in frame.head(2).items()} == {
        "number": [4, 5],
        "power": [16, 25],
        "_source": ["f0.h5", "f2.h5"],
    }
    assert frame.filter("number < 0").head()["power"].shape == (0,)


def test_a_column_keeps_the_values_it_had_when_it_was_taken(inputs):
    frame = sm.read(inputs)
    frame["m"] = -frame.n
    old = frame.n
    frame["n"], frame["m"] = frame["m"], frame["n"]
    frame.n += 100
    frame["old"], frame["now"] = old, sm.col("n")
    row = list(frame[["n", "m", "old", "now"]].filter("old == 2"))
    assert row == [{"n": 98, "m": 2, "old": 2, "now": 98, "_source": "f0.h5"}]


def test_a_derived_frame_does_not_follow_later_changes(inputs):
    frame = sm.read(inputs)
    derived = frame[["n"]]
    frame["n"] = 0
    assert rows_of(derived, "n") == list(range(15))


def test_a_long_chain_of_steps_runs(inputs):
    frame = sm.read(inputs)
    for _ in range(400):
        frame["n"] = frame.n + 1
    assert frame.head(1)["n"] == [400]


@pytest.mark.parametrize("shard_size", [64, 10**6])
def test_rows_know_their_source_and_their_index_in_it(inputs, out, shard_size):
    frame = sm.read(inputs).filter("n % 2 == 0")
    frame["index"] = frame.row_index()
    frame["file"] = frame._source.extract(r"f(\d+)").astype(int)
    dataset = convert_frame(frame[["index", "file"]], out, shard_size=shard_size)
    assert dataset["index"].tolist() == [0, 2, 4, 1, 3, 5, 0, 2]
    assert dataset["file"].tolist() == [0, 0, 0, 2, 2, 2, 3, 3]
    assert dataset.sources == ["f0.h5", "f1.h5", "f2.h5", "f3.h5"]
    assert dataset.constants("f3.h5") == {"@index": 3}
    assert verify(out) == []


def test_each_group_counts_its_own_rows(tmp_path, out, monkeypatch):
    write_h5(tmp_path / "a.h5", {f"ep{n}/t": np.arange(length) for n, length in enumerate([3, 1, 4, 2])})
    monkeypatch.setattr("shardmill.tasks.query.steps.analysis.Needs.batch_rows", 3)
    steps = {"where": "t != 1", "set": ["i=row_index()", "s=_source"]}
    dataset = convert(tmp_path / "a.h5", out, groups="ep*", rows="slices", **steps)
    assert dataset["i"].tolist() == dataset["t"].tolist() == [0, 2, 0, 0, 2, 3, 0]
    assert dataset["s"].tolist() == dataset["_source"].tolist()


def test_rows_are_numbered_in_a_file_whose_splits_are_not_counted(tmp_path, out):
    (tmp_path / "a.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(3000)))
    dataset = convert(tmp_path / "a.csv", out, set="i=row_index()", shard_size=2000)
    assert dataset["i"].tolist() == list(range(3000))


def test_set_and_where_apply_in_the_order_typed(inputs, out):
    steps = ["--where", "n > 10", "--set", "n=n*2", "--where=n < 27", "--set", "m = n + 1"]
    assert cli("convert", inputs, "-o", out, *steps).returncode == 0
    assert sm.open(out)["m"].tolist() == [23, 25, 27]
    assert rows_of(sm.read(inputs, where="n < 2", set={"n": "n + 5"}), "n") == [5, 6]
    assert rows_of(sm.read(inputs, set={"n": sm.col("n") - 13}, where="n >= 0"), "n") == [0, 1]


def test_the_steps_are_stored_and_are_part_of_the_job(inputs, out):
    steps = {"set": {"y": "clip(x * -0.0, -np.inf, [1.5]) + 2j"}, "where": "n in (1, 6, 20)"}
    convert(inputs, out, **steps)
    (catalog,) = out.glob("__shardmill__/catalogs/*.json")
    assert [step["type"] for step in json.loads(catalog.read_text())["origin"]["options"]["steps"]] == [
        "set",
        "where",
    ]
    performed = []
    convert(inputs, out, performed, **steps)
    assert [unit.kind for unit in performed] == ["list"]
    with pytest.raises(sm.UsageError, match="other settings"):
        convert(inputs, out, where="n > 1")
    write_h5(inputs / "f4.h5", {"n": [19, 20], "x": np.ones((2, 8), "f4")})
    assert convert(inputs, out, mode="append")["n"].tolist() == [1, 6, 20]
    assert verify(out) == []


def test_verification_replays_the_steps(inputs, out, monkeypatch):
    evaluate = computing.evaluate
    with monkeypatch.context() as patch:
        patch.setattr(computing, "evaluate", lambda *given: (v := evaluate(*given))._replace(data=v.data + 1))
        convert(inputs, out, set="y=n*2")
    assert "f0.h5: row 0 of 'y' differs from the stored value" in verify(out)


def test_a_filter_that_keeps_nothing_leaves_the_schema(inputs, out):
    dataset = convert(inputs, out, where="n < 0", set="y=x[:2]")
    assert (len(dataset), dataset.schema.field("y").type) == (0, pa.list_(pa.float32(), 2))
    assert verify(out) == []


def test_columns_that_nothing_uses_are_not_read(tmp_path, out):
    path = write_h5(
        tmp_path / "a.h5", {"a": np.arange(9), "b": np.arange(9), "bad": np.ones(9)}, fletcher32=True
    )
    contents = path.read_bytes()
    path.write_bytes(contents.replace(np.ones(9).tobytes(), np.zeros(9).tobytes()))
    frame = sm.read(path)
    frame["unused"] = frame.bad * 2
    with pytest.raises(sm.JobError):
        convert_frame(frame, tmp_path / "all")
    assert convert_frame(frame[frame.b > 6][["a"]], out)["a"].tolist() == [7, 8]
    assert rows_of(frame.drop(["bad", "unused"]), "a") == list(range(9))
    assert (
        rows_of(frame.concat(frame)[["a"]].zip(frame.concat(frame).rename({"a": "c"})[["c"]]), "c")
        == [*range(9)] * 2
    )


def test_a_wide_result_is_made_a_few_rows_at_a_time_and_in_more_shards(tmp_path, out):
    write_h5(tmp_path / "a.h5", {"n": np.arange(4000) % 1000})
    convert(tmp_path / "a.h5", out, set="hot=one_hot(n, 1000)", shard_size="8MB")
    parts = [pa.ipc.open_file(path) for path in out.glob("data/*")]
    assert len(parts) > 1
    assert max(part.get_batch(0).nbytes for part in parts) < 5e6


def test_batches_hold_each_row_once_and_shuffle_by_the_seed(inputs):
    frame = sm.read(inputs)

    def numbers(**options):
        return [batch["n"].tolist() for batch in frame.batches(4, **options)]

    assert numbers() == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14]]
    assert numbers(drop_last=True) == numbers()[:3]
    mixed = numbers(shuffle=True, seed=1)
    assert mixed == numbers(shuffle=True, seed=1) != numbers(shuffle=True, seed=2)
    assert sorted(np.concatenate(mixed)) == list(range(15))
    for batch in frame.batches(4, shuffle=True):
        assert batch["_source"].tolist() == [f"f{0 if n < 5 else 2 if n < 12 else 3}.h5" for n in batch["n"]]


def test_a_job_with_no_steps_loads_none_of_this(inputs, out):
    done = cli("convert", inputs, "-o", out, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert "shardmill.tasks.sinks.convert" in done.stderr
    assert "frames" not in done.stderr


def test_a_set_of_names_is_recorded_in_one_order(inputs):
    assert repr(sm.read(inputs).drop(set("fedcba"))).endswith("drop a, b, c, d, e, f")
