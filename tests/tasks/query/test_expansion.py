"""`explode`, `windows`, `patches` and saved selections, against plain loops over NumPy arrays."""

import itertools
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill as sm
from shardmill.tasks.query.expansion import row_readers, take, window_stream
from support import convert, run, verify, write_h5, write_numbered
from support.frames import as_lists, convert_frame, rows_of
from support.stored import ROWS, assert_same, every_kind, indexed, store_columns

COUNTS = [23, 2, 14]
N = np.arange(sum(COUNTS))
FILE = np.repeat(range(len(COUNTS)), COUNTS)
EPISODE = N // 9
TIME = 2 * N + 2 * (N > 30)
SHARD_SIZES = st.sampled_from([1000, 400, 1 << 20])
OFFSETS = st.integers(1, 6) | st.lists(st.integers(-5, 5), min_size=1, max_size=3)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("episodes")
    for number in range(len(COUNTS)):
        n = N[number == FILE]
        columns = {"n": n, "iq": (n[:, None] * [1, 1j]).astype("c8"), "episode": EPISODE[n], "time": TIME[n]}
        write_h5(folder / f"f{number}.h5", columns, {"index": number})
    return folder


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """A dataset with a column of every kind in each encoding, and its values."""
    written, expected = every_kind()
    names = ("arrow", "lists", "parquet")
    stored = {name: store_columns(tmp_path_factory.mktemp(name), written, encoding=name) for name in names}
    return stored, expected


def saved(frame, folder, **options):
    out = Path(tempfile.mkdtemp(dir=folder.parent)) / "out"
    dataset = convert_frame(frame, out, **options)
    assert not verify(out, sources=True)
    return dataset


def expected_windows(kept, offsets, stride, by, on, pad):
    """Each window's own row, and for each column its rows and which of them are padding."""
    runs = []
    for n in kept:
        continues = runs and runs[-1][-1] == n - 1 and (by is None or FILE[n] == FILE[n - 1])
        if continues and (by != "episode" or EPISODE[n] == EPISODE[n - 1]) and (not on or n != 31):
            runs[-1].append(n)
        else:
            runs.append([n])
    steps = {name: range(each) if isinstance(each, int) else each for name, each in offsets.items()}
    every = [0, *itertools.chain(*steps.values())]
    found = []
    for rows in runs:
        fitting = [
            at for at in range(len(rows)) if pad or (at + min(every) >= 0 and at + max(every) < len(rows))
        ]
        for at in fitting[::stride]:
            places = {name: at + np.array(each) for name, each in steps.items()}
            inside = {name: each.clip(0, len(rows) - 1) for name, each in places.items()}
            found.append(
                (
                    rows[at],
                    {name: (np.array(rows)[inside[name]], places[name] != inside[name]) for name in steps},
                )
            )
    return found


def assert_windows(batch, expected, pad):
    anchors = [anchor for anchor, _ in expected]
    assert batch["_source"].tolist() == [f"f{number}.h5" for number in FILE[anchors]]
    assert batch["time"].tolist() == TIME[anchors].tolist()
    n, iq = (np.array([columns[name][0] for _, columns in expected]) for name in ("n", "iq"))
    assert_same(batch["n"], n)
    assert_same(batch["iq"], (iq[..., None] * [1, 1j]).astype("c8"))
    for name in ("n", "iq") if pad else ():
        assert batch[f"{name}.is_pad"].tolist() == [columns[name][1].tolist() for _, columns in expected]


@settings(max_examples=12)
@given(
    st.fixed_dictionaries({"n": OFFSETS, "iq": OFFSETS}),
    st.integers(1, 4),
    st.sampled_from(["_source", "episode", None]),
    st.booleans(),
    st.sampled_from([None, "edge"]),
    st.sets(st.sampled_from(N.tolist()), max_size=4),
    SHARD_SIZES,
)
def test_windows_are_the_same_however_they_are_made(files, offsets, stride, by, on, pad, dropped, size):
    frame = sm.read(files, where=f"not n in {sorted(dropped)}" if dropped else None)
    options = {"stride": stride, "by": by, "pad": pad} | ({"on": "time", "step": 2} if on else {})
    expected = expected_windows([n for n in N if n not in dropped], offsets, stride, by, on, pad)
    dataset = saved(frame, files, shard_size=1000, format="parquet" if stride % 2 else "arrow")
    frame = frame if by else sm.read(dataset)
    if not expected:
        for attempt in (lambda: dataset.windows(offsets, **options), frame.windows(offsets, **options).head):
            with pytest.raises(sm.UsageError, match="a window needs"):
                attempt()
        return
    view = dataset.windows(offsets, **options)
    assert_windows(view[:], expected, pad)
    assert_windows(next(view.batches(100)), expected, pad)
    mixed = [
        row for batch in view.batches(3, shuffle="blocks", buffer_size=200) for row in batch["n"].tolist()
    ]
    assert sorted(mixed) == sorted(view["n"].tolist())
    assert_windows(saved(frame.windows(offsets, **options), files, shard_size=size)[:], expected, pad)
    order = np.random.default_rng(size).permutation(len(view))
    assert_windows(
        saved(sm.read(view.subset(order)), files, shard_size=size)[:], [expected[at] for at in order], pad
    )


@pytest.mark.parametrize("encoding", ["arrow", "lists", "parquet"])
def test_every_kind_of_column_is_saved_as_windows_and_in_any_order(kinds, encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(take, "_HELD_BYTES", 500_000)
    dataset, expected = kinds[0][encoding], kinds[1]
    rows = np.array([range(n, n + 3) for a, b in [(0, 15), (15, 26), (26, 40)] for n in range(a, b - 2, 2)])
    wanted = indexed(expected, rows) | {"_source": expected["_source"][rows[:, 0]]}
    for frame in (sm.read(dataset).windows(3, 2), sm.read(dataset.windows(3, 2))):
        assert_same(saved(frame, tmp_path, shard_size="2MB")[:], wanted)
    order = np.random.default_rng(0).integers(ROWS, size=50)
    assert_same(
        saved(sm.read(dataset.subset(order)), tmp_path, shard_size="2MB")[:], indexed(expected, order)
    )


def test_a_saved_selection_keeps_its_constants_and_gaps_and_can_be_selected_from(files, out):
    dataset = convert(files, out, where="n != 5")
    picked = saved(sm.read(dataset.subset([30, 31, 3, 4, 5, 6, 32]).select(["n"])), files, shard_size=100)
    assert picked.columns == ["n", "_source"]
    assert [picked.constants(name) for name in picked.sources] == [{"@index": 2}, {"@index": 0}]
    assert picked.windows(2)["n"].tolist() == [[31, 32], [3, 4], [6, 7]]
    assert rows_of(sm.read(picked.subset([1, 2, 6])), "n") == [32, 3, 33]


def test_a_selection_is_refused_once_its_dataset_has_other_rows(files, tmp_path, out):
    frame = sm.read(convert(files, out).subset([3, 1]))
    convert_frame(frame, tmp_path / "picked")
    convert(files, out, where="n > 2", mode="overwrite")
    with pytest.raises(sm.UsageError, match="has changed since these rows were chosen"):
        convert_frame(frame, tmp_path / "picked", mode="sync")


ARRAYS = st.lists(st.none() | st.tuples(st.integers(0, 5), st.integers(1, 4)), min_size=1, max_size=12)


def ragged(shapes, dtype, rank):
    values = (
        None if s is None else np.arange(np.prod(s[:rank])).reshape(s[:rank]) + 100 * n
        for n, s in enumerate(shapes)
    )
    return [None if row is None else row.astype(dtype) * (1j if dtype == "c8" else 1) for row in values]


@settings(max_examples=8)
@given(ARRAYS, st.sampled_from(["i2", "c8"]), st.integers(1, 2), SHARD_SIZES)
def test_explode_and_patches_equal_loops_over_ragged_rows(files, shapes, dtype, rank, size):
    rows = ragged([*shapes, (3, 2)], dtype, rank)
    dataset = sm.write({"n": np.arange(len(rows)), "x": rows}, tempfile.mkdtemp(dir=files.parent))
    present = [(n, row) for n, row in enumerate(rows) if row is not None]
    exploded = saved(sm.read(dataset).explode("x"), files, shard_size=size)
    assert exploded["n"].tolist() == [n for n, row in present for _ in row]
    assert as_lists(exploded["x"]) == [each.tolist() for _, row in present for each in row]

    tiles = [(n, [at], row[at : at + 2].tolist()) for n, row in present for at in range(len(row) - 1)]
    view = dataset.patches("x", 2, stride=1)
    for made in (
        view,
        *(saved(f, files, shard_size=size) for f in (sm.read(view), sm.read(dataset).patches("x", 2, 1))),
    ):
        assert list(zip(made["n"], made["x.start"].tolist(), as_lists(made["x"]), strict=True)) == tiles


@pytest.mark.parametrize("encoding", ["arrow", "lists", "parquet"])
@pytest.mark.parametrize(
    ("name", "shape", "stride"),
    [("image", (2, 2), (2, 1)), ("bits", (2, 3), None), ("wide iq", (1, 1000), 900)],
)
def test_patches_are_tiles_in_c_order(kinds, tmp_path, encoding, name, shape, stride):
    dataset, values = kinds[0][encoding].select(["n", name, "name"]), kinds[1][name]
    steps = np.broadcast_to(stride or shape, 2)
    corners = list(
        itertools.product(
            *(range(0, a - b + 1, c) for a, b, c in zip(values.shape[1:], shape, steps, strict=False))
        )
    )
    owners = np.repeat(range(ROWS), len(corners))
    tiles = np.array([row[y : y + shape[0], x : x + shape[1]] for row in values for y, x in corners])
    wanted = {
        "n": owners,
        name: tiles,
        "name": kinds[1]["name"][owners],
        f"{name}.start": np.array(corners * ROWS),
    }
    view = dataset.patches(name, shape, stride)
    assert_same(view[:], wanted)
    assert_same(view[[7, 2, 7]], indexed(wanted, [7, 2, 7]))
    assert_same(view[5], indexed(wanted, 5))
    assert len(view[:0][name]) == 0
    for shuffle in (True, "blocks"):
        batches = list(view.batches(16, shuffle=shuffle, buffer_size="1MB"))
        found = [
            (n, *at) for batch in batches for n, at in zip(batch["n"], batch[f"{name}.start"], strict=True)
        ]
        order = [n * len(corners) + corners.index((y, x)) for n, y, x in found]
        assert sorted(order) == list(range(len(tiles))) != order
        assert_same(np.concatenate([batch[name] for batch in batches]), tiles[order])
    assert_same(
        saved(sm.read(dataset).patches(name, shape, stride), tmp_path).select(view.columns)[:], wanted
    )


def test_explode_takes_columns_together_and_steps_may_follow(tmp_path, out, monkeypatch):
    monkeypatch.setattr(row_readers, "BATCH_BYTES", 200)
    x = np.arange(60).reshape(5, 4, 3)
    write_h5(tmp_path / "in/a.h5", {"x": x, "t": x[..., 0] * 1j, "n": np.arange(5)}, {"rate": 2})
    frame = sm.read(tmp_path / "in", where="n != 2").explode(["x", "t"])
    frame["total"] = frame.x.sum()
    dataset = saved(frame, tmp_path, shard_size=200)
    kept = x[[0, 1, 3, 4]].reshape(-1, 3)
    assert_same(
        dataset.select(["x", "t", "total"])[:], {"x": kept, "t": kept[:, 0] * 1j, "total": kept.sum(1)}
    )
    assert dataset.constants("a.h5") == {"@rate": 2}
    assert dataset.windows(8)["n"].tolist() == [[0] * 4 + [1] * 4, [3] * 4 + [4] * 4]


def test_windows_span_the_batches_and_splits_of_text(tmp_path, monkeypatch):
    monkeypatch.setattr(window_stream, "BATCH_BYTES", 2000)
    (tmp_path / "a.csv").write_text("n,v\n" + "".join(f"{n},{'' if n % 7 else n}\n" for n in range(3000)))
    dataset = saved(sm.read(tmp_path / "a.csv").windows(50, 33), tmp_path, shard_size="10kB")
    rows = np.arange(0, 2951, 33)[:, None] + np.arange(50)
    assert (dataset["n"] == rows).all()
    assert dataset["v"].tolist() == np.ma.MaskedArray(rows, rows % 7 > 0).tolist()


def test_a_column_that_appears_late_gives_the_same_windows_for_any_shards(tmp_path):
    lines = [f'{{"n": {n}, "text": "{"x" * 1000}"}}' for n in range(3000)]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, '{"n": 3000, "late": 2.5}']))
    for size in ("500kB", "100MB"):
        dataset = saved(sm.read(tmp_path / "a.jsonl").windows(2), tmp_path, shard_size=size)
        assert as_lists(dataset["late"]) == [None] * 2999 + [[None, 2.5]]


def test_new_rows_can_be_made_before_and_after_reordering(files):
    size = 600
    backwards = sm.read(files)[["n", "iq"]].sort("n", descending=True)
    expected = np.array([[n, n - 1, n - 2] for n in range(N[-1], 1, -2)])
    stored = saved(backwards, files, shard_size=size)
    for frame in (
        backwards.windows(3, 2, by=None),
        sm.read(stored).windows(3, 2, by=None),
        sm.read(stored.windows(3, 2, by=None)),
    ):
        windows = saved(frame, files, shard_size=size)
        assert windows["n"].tolist() == expected.tolist()
        assert windows["_source"].tolist() == [f"f{number}.h5" for number in FILE[expected[:, 0]]]
        assert windows.constants("f1.h5") == {"@index": 1}
    assert saved(backwards.explode("iq"), files, shard_size=size)["n"].tolist() == N[::-1].repeat(2).tolist()
    mixed = saved(sm.read(files).windows(3).shuffle(), files, shard_size=size)["n"].tolist()
    assert sorted(mixed) == [[n, n + 1, n + 2] for n in N[:-2] if FILE[n] == FILE[n + 2]] != mixed


def test_windows_do_not_bridge_rows_that_were_dropped_before_a_sort(files):
    frame = sm.read(files).filter("n != 2").sort("n")
    stored = saved(frame, files)
    for make in (lambda: stored.windows(2), lambda: frame.windows(2).head()):
        with pytest.raises(sm.UsageError, match="filtered and then sorted"):
            make()
    expected = [[n, n + 1] for n in N[:-1] if FILE[n] == FILE[n + 1] and n not in (1, 2)]
    assert stored.windows(2, on="n", step=1)[:]["n"].tolist() == expected
    assert saved(sm.read(files).sort("n").filter("n != 2").windows(2), files)["n"].tolist() == expected


def test_rows_that_two_shards_read_are_counted_once_as_unmatched(files, tmp_path, out):
    (tmp_path / "labels.csv").write_text("n,label\n3,a\n")
    frame = sm.read(files).join(sm.read(tmp_path / "labels.csv"), on="n").windows(4)
    assert run(frame._spec(out, {"shard_size": 600})).unmatched == {"labels.csv": len(N) - 1}
    assert len(list((out / "data").iterdir())) > len(COUNTS)


def test_windows_stay_within_the_groups_of_a_file(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, count in enumerate([40, 3, 25]):
            file[f"demo_{number}/n"] = 100 * number + np.arange(count)
    plain = convert(tmp_path / "a.h5", tmp_path / "plain", rows="slices", groups="demo_*")
    windows = saved(
        sm.read(tmp_path / "a.h5", rows="slices", groups="demo_*").windows(5, 3), tmp_path, shard_size=200
    )
    assert_same(windows[:], plain.windows(5, 3)[:])


def test_append_and_sync_equal_a_fresh_run(tmp_path, out):
    def frame():
        return sm.read(tmp_path / "in").windows(3, 2).explode(["x", "n"]).patches("x", 4)

    write_numbered(tmp_path / "in", [9, 6])
    convert_frame(frame(), out)
    write_h5(tmp_path / "in/f2.h5", {"n": np.arange(2), "x": np.ones((2, 8), "f4")})
    write_h5(tmp_path / "in/f3.h5", {"n": np.arange(4), "x": np.ones((4, 8), "f4")})
    assert_same(convert(tmp_path / "in", out, mode="append")[:], saved(frame(), tmp_path)[:])
    write_numbered(tmp_path / "in", [5])
    assert_same(convert_frame(frame(), out, mode="sync")[:], saved(frame(), tmp_path)[:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda df: df.explode("nope"), "there is no column 'nope'"),
        (lambda df: df.explode("n"), "'n' holds int64, which has no axis"),
        (lambda df: df.assign(one=df.iq[:1]).explode(["iq", "one"]), "have 1 and 2 slices"),
        (lambda df: df.patches("iq", (1, 1)), "fewer axes than the patch"),
        (lambda df: df.patches("iq", 3), "no row of 'iq' is as large"),
        (lambda df: df.patches("iq", 1, (1, 1)), "one for each of its axes"),
        (lambda df: df.windows(24), "needs 24 consecutive rows, and the longest run has 23"),
        (lambda df: df.windows(2, by=None), "cannot cross from one file to the next"),
        (lambda df: df.windows(2, by="iq"), "one plain value"),
        (lambda df: df.windows(2, on="time", step="6h"), "cannot advance by '6h'"),
        (lambda df: df.windows(2, on="time", step="soon"), "not a time step"),
        (lambda df: df.windows(2, on="time"), "go together"),
        (lambda df: df.windows(2, pad=True), "None or 'edge'"),
        (lambda df: df.windows(2.5), "whole number"),
        (lambda df: df.windows(range(1, 10**12)), "100,000 offsets"),
        (lambda df: df.explode("iq").filter(df.n > 0), "comes from another frame"),
    ],
)
def test_a_mistake_is_named_before_any_work(files, out, change, message):
    with pytest.raises(sm.UsageError, match=message):
        convert_frame(change(sm.read(files)), out)
    assert not list(out.rglob("part-*"))
