"""Jobs that exchange rows: their sources and constants, mistakes, failures, save modes and resumption."""

import os
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pytest

import shardmill as sm
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.query.reordering.orders import random_keys
from shardmill.tasks.query.reordering.sorted_rows import SortedRows
from shardmill.tasks.schedule import advance, perform
from support import cli, convert, inspect, merge, run, verify, write_h5
from support.frames import convert_frame, rows_of

SMALL = {"shard_size": 40_000}


def shuffled(values, seed=0):
    return np.asarray(values)[random_keys(seed, 0, len(values)).argsort()].tolist()


def write_file(folder, number):
    n = np.arange(10) + 10 * number
    columns = {"n": n, "k": n % 7, "z": (n[:, None] * [1, 1j]).astype("c8")}
    return write_h5(folder / f"f{number}.h5", columns, {"number": number})


@pytest.fixture
def files(tmp_path):
    for number in range(4):
        write_file(tmp_path / "in", number)
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def assert_whole(dataset, numbers):
    """Each row has its own values and source, and each source its constant."""
    rows = dataset[:]
    assert rows["n"].tolist() == list(numbers)
    assert (rows["z"] == rows["n"][:, None] * [1, 1j]).all()
    assert [name[-5:] for name in rows["_source"]] == [f"f{n // 10}.h5" for n in numbers]
    assert all(dataset.constants(name) == {"@number": int(name[-4])} for name in rows["_source"])
    assert verify(dataset) == []


def run_until(spec, stage):
    """Perform units until one of this stage is due, and return the job."""
    job = RunState(spec)
    while (units := advance(job).units)[0].kind != stage:
        for unit in units:
            assert perform(job, unit, Watcher()) is None
    return job


@sm.batch_function
def refuses_row_33(batch):
    if 33 in batch["n"]:
        raise ValueError("not that one")
    return {"twice": batch["n"] * 2}


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_shuffled_dataset_keeps_its_sources_when_read_merged_and_shuffled_again(
    files, tmp_path, out, format
):
    order = shuffled(range(40))
    assert_whole(convert_frame(sm.read(files).shuffle(0), out, format=format, **SMALL), order)
    assert os.listdir(out / "__shardmill__/staging") == []
    assert_whole(merge([out], tmp_path / "merged", shard_size=1000), order)
    odd = [n for n in order if n % 2]
    assert_whole(convert_frame(sm.read(out).filter("n % 2 == 1"), tmp_path / "odd", shard_size=900), odd)
    assert_whole(
        convert_frame(sm.read(out).shuffle(1), tmp_path / "again", shard_size=900), shuffled(order, 1)
    )
    assert_whole(convert_frame(sm.read(out).sort("n"), tmp_path / "sorted"), range(40))
    assert_whole(convert_frame(sm.read(sm.open(out).subset(range(5, 30))), tmp_path / "some"), order[5:30])


def test_frames_are_combined_before_and_after_an_exchange(files, tmp_path):
    (labels := tmp_path / "labels.csv").write_text("k,name\n" + "".join(f"{k % 6},n{k}\n" for k in range(9)))
    frame, names, order = sm.read(files), sm.read(labels).unique("k"), shuffled(range(40))
    for number, joined in enumerate([frame.join(names, "k").shuffle(0), frame.shuffle(0).join(names, "k")]):
        outcome = run(joined._spec(tmp_path / f"{number}", SMALL))
        assert outcome.unmatched == {"labels.csv": 5}
        assert_whole(dataset := sm.open(tmp_path / f"{number}"), order)
        assert list(dataset["name"]) == [f"n{n % 7}" if n % 7 < 6 else None for n in order]
    both = convert_frame(frame.sample(3).concat(frame.shuffle(0)), tmp_path / "both", **SMALL)
    assert both["n"].tolist() == sorted(order[:3]) + order
    pairs = convert_frame(
        frame.shuffle(0).zip(frame.sort("n", True), suffix="2"), tmp_path / "pairs", **SMALL
    )
    assert (pairs["n"].tolist(), pairs["n2"].tolist()) == (order, list(range(39, -1, -1)))
    assert verify(both) == verify(pairs) == []


def test_arrays_are_loaded_after_a_shuffle(files, out):
    (files / "t.csv").write_text("file,at\n" + "".join(f"f{n // 10}.h5,{n % 10}\n" for n in range(40)))
    frame = sm.read(files / "t.csv").shuffle(0)
    frame["n"] = sm.load(frame["file"], path="n", index=frame["at"])
    assert convert_frame(frame, out, shard_size=200)["n"].tolist() == shuffled(range(40))
    assert verify(out) == []
    shutil.copytree(files, files.parent / "more")
    frame = sm.read([files / "t.csv", files.parent / "more/t.csv"]).shuffle(0)
    with pytest.raises(sm.UsageError, match="give load a root"):
        frame.assign(n=sm.load(frame["file"], path="n", index=frame["at"])).head()


@pytest.mark.parametrize("shard_size", [None, 500])
def test_rows_are_expanded_before_and_after_an_exchange(files, tmp_path, shard_size):
    frame, order = sm.read(files), shuffled(range(40))
    windows = [[n, n - 1] for n in range(39, 0, -1) if n % 10]
    cases = [
        (frame.sort("n", descending=True).windows(2), windows),
        (frame.windows(2).shuffle(0), shuffled([pair[::-1] for pair in windows[::-1]])),
        (frame.shuffle(0).explode("z"), np.repeat(order, 2).tolist()),
        (frame.explode("z").unique("n"), list(range(40))),
    ]
    for number, (made, wanted) in enumerate(cases):
        dataset = convert_frame(made, tmp_path / str(number), shard_size=shard_size)
        assert dataset["n"].tolist() == wanted
        assert list(dataset["_source"]) == [f"f{np.min(n) // 10}.h5" for n in wanted]
        assert verify(dataset) == []


def test_a_frame_is_read_in_place_and_leaves_nothing(files, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    frame = sm.read(files)
    frame["at"] = frame.row_index()
    is_low = frame["k"] < 5
    frame = frame.unique("k").shuffle(0)[is_low]
    assert frame.columns == ["k", "n", "z", "at"]
    assert rows_of(frame, "at") == [n for n in shuffled(range(7)) if n < 5]
    assert [len(batch["n"]) for batch in frame.batches(3)] == [3, 2]
    assert os.listdir(scratch) == []


def test_no_window_spans_rows_that_a_sample_dropped(files, out):
    windows = convert_frame(sm.read(files).sample(0.7), out).windows(2)
    assert len(windows) > 5
    assert set(np.diff(windows[:]["n"]).ravel()) == {1}


def test_text_that_comes_late_widens_a_key_and_an_enum_keeps_its_names(tmp_path, out):
    keys = [f"{n % 50:03}" for n in range(30_000)] + ["x"]
    (table := tmp_path / "t.csv").write_text(
        "k,n\n" + "".join(f"{int(k) if k != 'x' else k},{n}\n" for n, k in enumerate(keys))
    )
    written = [key.lstrip("0") or "0" for key in keys]
    assert list(convert_frame(sm.read(table).sort("k"), out, shard_size=200_000)["k"]) == sorted(written)
    assert list(convert_frame(sm.read(table).unique("k"), tmp_path / "u", shard_size=200_000)["n"]) == [
        *range(50),
        30_000,
    ]
    sm.write(pa.table({"e": pa.array(["b", "a", None, "c", "a"]).dictionary_encode()}), tmp_path / "enums")
    assert rows_of(sm.read(tmp_path / "enums").sort("e"), "e") == ["a", "a", "b", "c", None]


@pytest.mark.parametrize("step", [("shuffle", 0), ("sort", "k"), ("unique", "k"), ("sample", 0.5)])
def test_no_rows_give_an_empty_dataset_with_its_columns(files, out, step):
    dataset = convert_frame(getattr(sm.read(files).filter("n < 0"), step[0])(step[1]), out)
    assert (len(dataset), dataset.columns, verify(out)) == (0, ["k", "n", "z", "_source"], [])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda df: df.sort("kk"), "no column 'kk' for `sort by kk`"),
        (lambda df: df.unique("z"), "needs one value for each row"),
        (lambda df: df.shuffle(0).filter("nn > 0"), "no column 'nn'"),
        (lambda df: df.assign(n=0).sort("k")[df.n > 3], "earlier values of 'n' are gone"),
        (lambda df: df.sort(df.k), "assign any expression to a column first"),
        (lambda df: df.sort(["k", "n"], [True]), "one of those for each key"),
        (lambda df: df.shuffle(-1), "a seed must be at least 0"),
        (lambda df: df.sample(1.5), "a share from 0.0 to 1.0"),
    ],
)
def test_a_mistake_is_named_before_any_row_is_read(files, out, make, message):
    performed = []
    with pytest.raises(sm.UsageError, match=message):
        convert_frame(make(sm.read(files)), out, performed)
    assert {unit.kind for unit in performed} <= {"list", "probe", "plan"}


def test_the_command_line_takes_the_steps_in_order(files, out):
    done = cli("convert", files, "-o", out, "--sort", "k", "--sort", "n", "--unique", "k", "--shuffle", "3")
    assert done.returncode == 0, done.stderr
    assert_whole(sm.open(out), shuffled(range(7), 3))
    plan = inspect(files, sort="k", shuffle=0)
    assert (plan.rows, plan.notes[-2:]) == (40, ["Then: sort by k.", "Then: shuffle with seed 0."])


def test_append_is_refused_and_sync_equals_a_fresh_run(files, out):
    convert(files, out, unique="n", shuffle=0)
    assert run(sm.read(files, unique="n", shuffle=0)._spec(out, {"mode": "append"})).state == "unchanged"
    write_file(files, 4)
    with pytest.raises(sm.UsageError, match="use --mode sync"):
        convert(files, out, mode="append")
    (files / "f1.h5").unlink()
    assert_whole(convert(files, out, mode="sync"), shuffled([*range(10), *range(20, 50)]))


def test_a_bad_file_costs_no_work_and_is_skipped_only_if_asked(files, tmp_path, out):
    frame, performed = sm.read(files).map_batches(refuses_row_33).sort("k"), []
    assert [failure.file for failure in run(frame._spec(out, SMALL), performed).failures] == ["f3.h5"]
    assert "convert" not in {unit.kind for unit in performed}
    dataset = convert_frame(frame, out, performed := [], on_error="skip", **SMALL)
    assert [unit.label for unit in performed if unit.kind == "spill"] == ["f3.h5"]
    assert_whole(dataset, sorted(range(30), key=lambda n: n % 7))
    late = sm.read(files).sort("n").map_batches(refuses_row_33)
    outcome = run(late._spec(tmp_path / "late", {"on_error": "skip", "shard_size": 2000}))
    assert (outcome.state, outcome.failures) == ("failed", [])
    assert "not that one" in outcome.message


def test_a_job_resumes_and_spills_again_only_what_was_lost_or_damaged(files, out):
    frame = sm.read(files).shuffle(0)
    run_until(frame._spec(out, SMALL), "convert")
    lost, damaged, *others = sorted(out.glob("__shardmill__/staging/*/workspace/spills/*"))
    assert len(others) == 2  # One for each shard.
    lost.unlink()
    data = bytearray(damaged.read_bytes())
    data[len(data) // 4] ^= 1
    damaged.write_bytes(data)
    performed = []
    assert "damaged" in run(frame._spec(out, SMALL), performed).message
    assert_whole(convert_frame(frame, out, performed, **SMALL), shuffled(range(40)))
    assert [unit.kind for unit in performed].count("spill") == 2


def test_verification_finds_rows_in_another_order_and_a_changed_input(files, out, monkeypatch):
    convert(files, out, shuffle=0)
    with monkeypatch.context() as patch:
        patch.setattr("shardmill.tasks.exchange.units.random_keys", lambda _, *rows: random_keys(1, *rows))
        assert len(verify(out)) == 1
    write_h5(files / "f2.h5", {"n": [1]})
    (problem,) = verify(out)
    assert "f2.h5 has changed" in problem


def test_an_input_that_is_skipped_after_its_exchange_takes_no_other_rows_with_it(files, tmp_path, out):
    for name in "ab":
        write_h5(tmp_path / f"odd/{name}.h5", {"n": [b"text", b"more"]})
    frame = sm.read(files).concat(sm.read(tmp_path / "odd").shuffle(0))
    outcome = run(frame._spec(out, {"on_error": "skip"}))
    assert (outcome.rows, [failure.file for failure in outcome.failures]) == (40, ["odd/a.h5", "odd/b.h5"])


def test_shuffled_rows_are_exported(files, out):
    sm.export(sm.read(files)[["n"]].shuffle(0), out, to="hdf5", progress=False, **SMALL)
    numbers, sources = [], []
    for path in sorted(out.glob("*.h5")):
        with h5py.File(path) as file:
            numbers += file["n"][:].tolist()
            sources += file["_source"].asstr()[:].tolist()
    assert numbers == shuffled(range(40))
    assert sources == [f"f{n // 10}.h5" for n in numbers]


def test_little_is_held_at_once_where_a_sort_puts_the_largest_rows_together(tmp_path, out, monkeypatch):
    sizes = np.random.default_rng(0).permutation([*[1] * 9000, *range(5000, 5200)])
    rows = pa.LargeListArray.from_arrays(np.append(0, sizes.cumsum()), np.zeros(sizes.sum()))
    sm.write(pa.table({"size": sizes, "x": rows}), tmp_path / "in")
    monkeypatch.setattr("shardmill.tasks.query.reordering.spills.RUN_BYTES", 1 << 20)
    loaded, load = [], SortedRows._load
    monkeypatch.setattr(
        SortedRows, "_load", lambda self, blocks: loaded.append(blocks["size"].sum()) or load(self, blocks)
    )
    dataset = convert_frame(sm.read(tmp_path / "in").sort("size"), out, shard_size=1_000_000)
    assert dataset["size"].tolist() == sorted(sizes)
    assert max(loaded) < rows.nbytes / 2


def test_row_index_stays_with_its_row_through_every_reordering(files, out):
    frame = sm.read(files).shuffle(0)
    frame = frame[frame.row_index() < 7].assign(old=lambda df: df.n).sort("k").sample(1.0)
    earlier = frame["old"]
    frame = frame.select("n").assign(at=frame.row_index(), again=earlier)
    dataset = convert_frame(frame, out)
    assert [*frame.columns, "_source"] == dataset.columns == ["n", "at", "again", "_source"]
    assert dataset["at"].tolist() == (dataset["n"] % 10).tolist()
    assert set(dataset["at"]) == set(range(7))
    assert dataset["again"].tolist() == dataset["n"].tolist()
    assert verify(out) == []
