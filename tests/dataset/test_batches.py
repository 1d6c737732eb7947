import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill as sm
from shardmill.batching.streams import map_ahead, prefetched, shuffled
from shardmill.storage.columns.batches import rebatch
from support.servers import until
from support.stored import ROWS, assert_same, indexed, store_columns

epochs = st.fixed_dictionaries(
    {
        "size": st.integers(1, 12),
        "shuffle": st.booleans(),
        "seed": st.integers(0, 9),
        "drop_last": st.booleans(),
        "buffer_size": st.sampled_from([1, 300, 10**6]),
        "prefetch": st.integers(0, 2),
    }
)


def numbers(batches):
    return [batch["n"].tolist() for batch in batches]


@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_hold_the_rows_that_they_name(ds, expected, shuffle):
    batches = list(ds.batches(7, shuffle=shuffle, buffer_size=10**6))
    order = np.concatenate(numbers(batches)).tolist()
    assert (sorted(order), order == sorted(order)) == (list(range(ROWS)), not shuffle)
    for batch in batches:
        assert_same(batch, indexed(expected, batch["n"]))


@given(epochs, st.integers(1, 4), st.slices(ROWS))
def test_ranks_get_disjoint_rows_and_equal_batches(numbered, options, world_size, index):
    view = numbered.subset(index)
    ranks = [numbers(view.batches(**options, rank=rank, world_size=world_size)) for rank in range(world_size)]
    whole, rest = divmod(len(view) // world_size, options["size"])
    sizes = [options["size"]] * whole + [rest] * (rest > 0 and not options["drop_last"])
    assert [list(map(len, rank)) for rank in ranks] == [sizes] * world_size
    seen = [row for rank in ranks for batch in rank for row in batch]
    assert len(set(seen)) == len(seen)
    assert set(seen) <= set(range(ROWS)[index])


@given(epochs, st.integers(0, 9))
def test_start_resumes_an_epoch(numbered, options, start):
    options |= {"rank": 1, "world_size": 2}
    assert numbers(numbered.batches(**options, start=start)) == numbers(numbered.batches(**options))[start:]


def test_the_order_follows_from_the_seed_and_the_epoch(numbered):
    def order(**options):
        return tuple(next(numbered.batches(ROWS, shuffle=True, **options))["n"])

    assert order(seed=1) == order(seed=1)
    assert len({order(seed=0), order(seed=1), order(seed=0, epoch=1), order(), order()}) == 5


def test_a_local_shuffle_is_global_and_a_buffered_one_mixes_whole_blocks(tmp_path):
    def blocks_in_first_batch(encoding):
        ds = store_columns(tmp_path / encoding, {"n": np.arange(2000)}, [[100] * 10] * 2, encoding)
        return set(next(ds.batches(200, shuffle=True, seed=0, buffer_size=8000))["n"] // 100)

    assert len(blocks_in_first_batch("arrow")) == 20
    assert len(mixed := blocks_in_first_batch("parquet")) == 4
    assert mixed != {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size must be at least 1"),
        ({"rank": 2, "world_size": 2}, "rank must be below"),
        ({"shuffle": True, "world_size": 2}, "give a seed"),
        ({"shuffle": True, "start": 2}, "give a seed"),
        ({"columns": ["m"]}, "no column 'm'"),
        ({"dtype": {"m": "f4"}}, "no column 'm'"),
        ({"format": "jax"}, "no format 'jax'"),
        ({"format": "arrow", "pad": True}, "not padded"),
        ({"format": "arrow", "dtype": "f4"}, "keeps the stored types"),
    ],
)
def test_wrong_options_are_refused_at_the_call(stored, options, message):
    with pytest.raises(sm.UsageError, match=message):
        stored["arrow"].batches(**{"size": 4, **options})


def test_an_abandoned_pass_leaves_no_thread(numbered):
    before = set(threading.enumerate())
    next(numbered.batches(2, shuffle=True, buffer_size=1))
    assert until(lambda: set(threading.enumerate()) <= before, patience=10)


def test_prefetching_runs_ahead_by_its_depth_and_passes_errors_on():
    made = threading.Semaphore(0)
    results = map_ahead(lambda number: made.release() or 1 // (3 - number), range(9), depth=2)
    next(results)
    assert [made.acquire(timeout=10) for _ in range(3)] == [True] * 3
    assert not made.acquire(blocking=False)
    with pytest.raises(ZeroDivisionError):
        list(results)


@given(st.lists(st.integers(0, 9), max_size=8), st.integers(1, 12), st.integers(1, 200))
def test_any_stream_can_be_shuffled_and_rebatched(sizes, size, buffer_size):
    stream = [pa.record_batch({"n": n}) for n in np.split(np.arange(sum(sizes)), np.cumsum(sizes, dtype=int))]
    batches = list(prefetched(rebatch(shuffled(stream, 0, buffer_size), size), 2))
    assert all(len(batch) == size for batch in batches[:-1])
    assert sorted(n for batch in batches for n in batch["n"].to_pylist()) == list(range(sum(sizes)))


def test_only_a_batch_that_has_a_null_is_masked(stored):
    for batch in stored["arrow"].batches(4, shuffle=True, seed=0, columns=["n", "gaps"]):
        assert np.ma.isMaskedArray(batch["gaps"]) == bool({2, 30} & set(batch["n"]))


def test_head_is_the_first_rows(numbered):
    assert numbered.head()["n"].tolist() == [0, 1, 2, 3, 4]
    assert numbered.windows(2).head(1)["n"].tolist() == [[0, 1]]
    assert len(numbered.head(100, format="pandas")) == ROWS


def test_a_script_that_leaves_an_epoch_unfinished_ends_quietly(stored):
    script = "import sys, torch, shardmill as sm; left = sm.open(sys.argv[1]).batches(2); next(left)"
    ended = subprocess.run([sys.executable, "-c", script, stored["parquet"]], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_a_buffer_of_a_few_rows_from_each_block_does_not_keep_the_blocks(tmp_path):
    values = np.arange(40_000.0).repeat(32).reshape(-1, 32)
    ds = store_columns(tmp_path, {"x": values}, [[1000] * 40], "lz4").select("x")
    held = ds._fetcher.hold(np.arange(0, 40_000, 1000), ("x",))
    assert sum(piece.get_total_buffer_size() for piece in held) < values.nbytes / 100


@pytest.mark.parametrize("pad", [False, True])
def test_a_null_cell_masks_only_the_ragged_rows_of_its_own_batch(out, pad):
    cells = [[None if n == 5 else n] * (1 + n % 2) for n in range(6000)]
    ds = sm.write(pa.table({"n": range(6000), "x": cells}), out).subset(np.arange(40))
    for batch in ds.batches(4, shuffle=True, seed=0, pad=pad):
        assert np.ma.isMaskedArray(batch["x"][0]) == (5 in batch["n"])
