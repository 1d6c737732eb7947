"""Epochs that advance by themselves, and saved places, in one rank."""

import copy
import gc
import itertools
import json
import multiprocessing
import os
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardmill as sm
from support import write_numbered
from support.stored import store_columns

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")
OPTIONS = {"shuffle": True, "seed": 1, "columns": ["n"]}


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return store_columns(tmp_path_factory.mktemp("ds"), {"n": np.arange(40)})


def numbers(batches, count=None):
    return [batch["n"].tolist() for batch in itertools.islice(batches, count)]


def loader_of(batches, workers, kind=DataLoader, **options):
    context = "fork" if workers else None
    return kind(batches, batch_size=None, num_workers=workers, multiprocessing_context=context, **options)


def epoch(rows, number):
    return numbers(rows.batches(6, epoch=number, **OPTIONS))


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_each_pass_is_the_next_epoch_until_one_is_set(ds, workers, persistent):
    batches = ds.to_torch(6, epoch=2, start=1, **OPTIONS)
    loader = loader_of(batches, workers, persistent_workers=persistent)
    assert len(batches) == 6
    torch.manual_seed(0)
    assert numbers(loader, 2) == epoch(ds, 2)[1:3]
    torch.manual_seed(0)  # The workers' seeds repeat.
    assert (numbers(loader), len(loader)) == (epoch(ds, 3), 7)
    batches.set_epoch(0)
    assert numbers(loader) == numbers(loader) == epoch(ds, 0)


def test_a_frame_feeds_workers_and_resumes_as_a_dataset_does(tmp_path):
    frame = sm.read(write_numbered(tmp_path, [9, 11]))
    loader = loader_of(frame.to_torch(6, **OPTIONS), 2)
    assert [numbers(loader), numbers(loader)] == [epoch(frame, 0), epoch(frame, 1)]
    first, second = frame.to_torch(6, **OPTIONS), frame.to_torch(6, **OPTIONS)
    before = numbers(first, 1)
    second.load_state_dict(first.state_dict())
    assert before + numbers(second) == epoch(frame, 0)
    source, plan = ForkingPickler.loads(ForkingPickler.dumps(frame._plan(6, OPTIONS)))
    assert numbers(source._batches(plan)) == epoch(frame, 0)


def test_a_state_resumes_on_other_ranks_with_another_batch_size(ds):
    saved = ds.to_torch(np.int64(5), shuffle=True, epoch=np.int64(0))
    numbers(saved)
    before, state = numbers(saved, 2), json.loads(json.dumps(saved.state_dict()))
    assert state["place"]["epoch"] == 1
    for rank in range(3):
        batches = ds.to_torch(4, shuffle=True, seed=9, rank=rank, world_size=3)
        batches.load_state_dict(state)
        batches.set_epoch(1)
        before += numbers(batches)
    assert sorted(itertools.chain(*before)) == list(range(40))


def test_a_state_from_between_passes_starts_the_next_epoch(ds):
    saved, resumed = ds.to_torch(6, **OPTIONS), ds.to_torch(6, **OPTIONS)
    numbers(saved)
    resumed.load_state_dict(saved.state_dict())
    assert numbers(resumed) == epoch(ds, 1)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("done", [3, 7, None])
def test_a_stateful_loader_resumes_exactly(ds, workers, done):
    saved, resumed = (loader_of(ds.to_torch(6, **OPTIONS), workers, StatefulDataLoader) for _ in range(2))
    numbers(saved)
    numbers(saved, done)
    resumed.load_state_dict(saved.state_dict())
    if done:
        assert numbers(resumed) == epoch(ds, 1)[done:]
    assert numbers(resumed) == epoch(ds, 2)


def test_a_place_that_cannot_be_known_or_served_is_refused(ds):
    batches = ds.to_torch(6, **OPTIONS)
    for other in (ds.subset(slice(9)).to_torch(6, **OPTIONS), ds.to_torch(6, shuffle="blocks")):
        with pytest.raises(sm.UsageError, match="resume with the same data and options"):
            other.load_state_dict(batches.state_dict())
    with pytest.raises(sm.UsageError, match="not a state"):
        batches.load_state_dict({"epoch": 1})
    numbers(loader_of(batches, 1), 1)
    with pytest.raises(sm.UsageError, match="StatefulDataLoader"):
        batches.state_dict()


def test_a_slow_worker_joins_its_pass_though_the_next_epoch_has_been_set(ds):
    batches, is_set = ds.to_torch(6, **OPTIONS), multiprocessing.get_context("fork").Event()
    begun = iter(loader_of(batches, 2, worker_init_fn=lambda worker: worker and is_set.wait()))
    first = numbers(begun, 1)
    batches.set_epoch(5)
    is_set.set()
    assert first + numbers(begun) == epoch(ds, 0)


def test_a_copy_counts_its_own_epochs(ds):
    batches = ds.to_torch(6, **OPTIONS)
    numbers(batches)
    other = copy.deepcopy(batches)
    assert numbers(batches) == numbers(other) == epoch(ds, 1)


def test_its_temporary_folder_goes_with_it(ds):
    batches = ds.to_torch(6)
    numbers(batches)
    assert os.listdir(folder := batches._passes.folder)
    del batches
    gc.collect()
    assert not os.path.exists(folder)
