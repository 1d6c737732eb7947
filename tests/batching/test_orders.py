"""The order of an epoch: whoever reads it, however it is cut, and wherever it resumes."""

import dataclasses
import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import shardmill as sm
from shardmill.batching.epoch import Epoch
from shardmill.batching.orders import Permutation, by_blocks, permuted
from support import write_numbered
from support.stored import store_columns

ROWS = 61
shuffles = st.sampled_from([False, True, "blocks"])


@pytest.fixture(scope="module", params=["arrow", "lz4", "frame"])
def rows(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    if request.param == "frame":
        return sm.read(write_numbered(folder, [30, 31]))
    columns = {"n": np.arange(ROWS), "x": np.zeros(ROWS)}
    return store_columns(folder, columns, [[7, 1, 9], [14], [10, 10, 10]], request.param)


@pytest.fixture(scope="module", params=["arrow", "lz4"])
def dataset(request, tmp_path_factory):
    return store_columns(tmp_path_factory.mktemp("ds"), {"n": np.arange(1000)}, [[50] * 20], request.param)


def steps(rows, size, world_size=1, workers=1, **options):
    """Each step's batches, as a loader on each rank would give them."""

    def loaded(rank):
        source, epoch = rows._plan(size, {"rank": rank, "world_size": world_size, "seed": 0, **options})
        each = (
            source._batches(dataclasses.replace(epoch, worker=n, workers=workers)) for n in range(workers)
        )
        return [batch["n"].tolist() for turn in itertools.zip_longest(*each) for batch in turn if batch]

    return list(itertools.zip_longest(*map(loaded, range(world_size)), fillvalue=[]))


def together(found):
    return [sorted(itertools.chain(*step)) for step in found]


def flat(found):
    return [row for step in found for batch in step for row in batch]


@given(shuffles, st.sampled_from([2, 3, 4, 6]), st.integers(1, 3), st.sampled_from([1, 600, 10**6]))
def test_a_step_holds_the_same_rows_for_any_ranks_and_workers(rows, shuffle, world_size, workers, buffer):
    options = {"shuffle": shuffle, "buffer_size": buffer, "even": False}
    alone = steps(rows, 12, **options)
    assert sorted(flat(alone)) == list(range(ROWS))
    assert together(steps(rows, 12 // world_size, world_size, workers, **options)) == together(alone)


@given(shuffles, st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_ranks_get_equal_batches_and_lose_few_rows(rows, shuffle, size, world_size, drop_last):
    found = steps(rows, size, world_size, shuffle=shuffle, drop_last=drop_last, buffer_size=600)
    assert all(len(set(map(len, step))) == 1 for step in found)
    assert (
        len(set(flat(found))) == len(flat(found)) == ROWS - ROWS % (world_size * (size if drop_last else 1))
    )


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_an_epoch_resumes_on_more_ranks_with_larger_steps(dataset, shuffle):
    options = {"shuffle": shuffle, "buffer_size": 4000}
    before, after = steps(dataset, 10, 2, **options)[:10], steps(dataset, 10, 4, start=5, **options)
    assert sorted(flat(before + after)) == list(range(1000))


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_the_order_follows_from_the_epoch_and_not_from_the_columns(dataset, shuffle):
    def order(**options):
        return flat(steps(dataset, 50, shuffle=shuffle, buffer_size=4000, **options))

    assert order() == order(columns=["n"]) != order(epoch=1)


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_weights_draw_each_row_as_often_as_its_share(dataset, shuffle):
    view, weights = (
        dataset.subset(slice(None, None, -1)),
        np.random.default_rng(0).exponential(size=1000) ** 2,
    )
    weights[:100] = weights[-1] = 0
    expected = (weights / weights.sum() * 1000)[::-1]
    options = {"shuffle": shuffle, "weights": weights, "buffer_size": 4000}
    counts = np.array(
        [np.bincount(flat(steps(view, 50, 2, epoch=epoch, **options)), minlength=1000) for epoch in range(20)]
    )
    assert (abs(counts - expected) < 1).all()
    assert abs(counts.mean(0) - expected).mean() < 0.1


@pytest.mark.parametrize("weights", [[1, 2], np.zeros(1000), np.full(1000, np.nan), np.arange(-1, 999), "n"])
def test_wrong_weights_are_refused(dataset, weights):
    with pytest.raises(sm.UsageError, match="weights must be"):
        dataset.batches(4, shuffle=True, weights=weights)


def test_weights_need_a_shuffle_of_stored_rows(dataset, tmp_path):
    with pytest.raises(sm.UsageError, match="give shuffle=True"):
        dataset.batches(4, weights=np.ones(1000))
    with pytest.raises(sm.UsageError, match="convert it first"):
        sm.read(write_numbered(tmp_path, [2])).batches(4, shuffle=True, weights=[1, 1])


@pytest.mark.parametrize("count", [1, 2, 65_537, 131_072, 300_001])
def test_a_permutation_gives_each_number_once(count):
    assert (np.sort(Permutation(count, (0,))[np.arange(count)]) == np.arange(count)).all()


@pytest.mark.parametrize("count", [70_000, 2**18, 200_000_000])
def test_a_permutation_shows_no_pattern(count):
    order, other = (Permutation(count, (seed,))[np.arange(60_000)] for seed in (0, 1))
    for first, second in [(np.arange(60_000), order), (order[:-1], order[1:]), (order, other)]:
        for figure in (lambda numbers: numbers * 16 // (numbers.max() + 1), lambda numbers: numbers % 16):
            assert stats.chisquare(np.bincount(figure(first) * 16 + figure(second))).pvalue > 1e-4


def test_the_order_of_a_trillion_rows_needs_little_memory():
    tracemalloc.start()
    first = next(permuted(Epoch(256, shuffle=True, seed=0), 10**12))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6
    assert first.max() > 0.99e12


@pytest.mark.parametrize("world_size", [2, 3, 8])
def test_each_step_mixes_a_buffers_blocks_and_ranks_read_few_twice(world_size):
    edges = np.arange(0, 250 * 256 + 1, 250)
    options = {"shuffle": "blocks", "seed": 0, "world_size": world_size}
    buffers = (by_blocks(Epoch(64, rank=rank, **options), edges, 16_000) for rank in range(world_size))
    ranks = [list(itertools.chain(*each)) for each in buffers]
    assert len({row // 250 for runs in ranks for row in runs[0][:64]}) == 64
    assert sum(len(set(run // 250)) for runs in ranks for run in runs) < 1.2 * 256


def test_a_buffer_of_more_rows_than_lanes_gives_each_once():
    edges = np.array([0, 5, 70_001, 500_000, 700_003])
    runs = itertools.chain(*by_blocks(Epoch(100, shuffle="blocks", seed=0), edges, 400_000))
    assert (np.sort(np.concatenate(list(runs))) == np.arange(700_003)).all()


def test_each_batch_has_a_seed_of_its_own_which_resuming_keeps():
    def seeds(**options):
        epoch = Epoch(4, seed=0, world_size=2, **options)
        return list(map(epoch.batch_seed, epoch.steps(80)))

    assert len({*seeds(rank=0), *seeds(rank=1), *seeds(epoch=1)}) == 30
    assert seeds(start=3) == seeds(resumed_at=24) == seeds()[3:]
    assert seeds(worker=1, workers=2) == seeds()[1::2]
