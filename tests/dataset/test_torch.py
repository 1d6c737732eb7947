import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from support.stored import ROWS, assert_same, store_columns

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
EXAMPLES = Path(__file__).parents[2] / "examples"


def numbers(loader):
    return [batch["n"].tolist() for batch in loader]


def loader_of(batches, **options):
    return DataLoader(
        batches, batch_size=None, **{"num_workers": 2, "multiprocessing_context": "fork"} | options
    )


@pytest.mark.filterwarnings("error")
def test_tensors_keep_their_dtypes_and_show_their_nulls(stored, expected):
    ds = stored["arrow"].with_format("torch")
    batch = ds[:4]
    for name in ("u1", "u8", "f2", "c16", "flag", "image", "iq"):
        assert_same(batch[name].numpy(), expected[name][:4])
    assert_same(batch["event"]["z"].numpy(), expected["event"]["z"][:4])
    assert batch["when"].tolist() == expected["when"][:4].view("i8").tolist()
    assert batch["gaps"] == expected["gaps"][:4].tolist()
    assert [tuple(row.shape) for row in batch["patch"]] == [(1, 2), (2, 2), (3, 2), (1, 2)]
    assert (ds[2]["gaps"], ds[20]["hits"], ds[2]["name"], ds[2]["i2"].dtype) == (
        None,
        None,
        "né2",
        torch.int16,
    )
    batch["image"] += 1
    assert_same(ds[:4]["image"].numpy(), expected["image"][:4])


def test_null_floats_become_nan(out):
    ds = store_columns(out, {"x": np.ma.MaskedArray([1.0, 0.0], [False, True])}, [[2]])
    assert ds.with_format("torch")["x"].isnan().tolist() == [False, True]


@pytest.mark.parametrize("format", ["numpy", "torch"])
def test_a_loader_takes_it_as_a_map_style_dataset(stored, expected, format):
    ds = stored["arrow"].select(["n", "iq", "event", "_source"]).with_format(format)
    batches = list(DataLoader(ds, batch_size=16, shuffle=True, num_workers=2, multiprocessing_context="fork"))
    order = torch.cat([batch["n"] for batch in batches]).numpy()
    assert sorted(order) == list(range(ROWS))
    assert_same(torch.cat([batch["iq"] for batch in batches]).numpy(), expected["iq"][order])


@pytest.mark.parametrize("rows", [40, 39])
def test_each_row_comes_once_with_two_ranks_of_two_workers(numbered, rows):
    options = {"shuffle": True, "seed": 3, "world_size": 2, "buffer_size": 200}
    loaders = [loader_of(numbered.subset(slice(rows)).to_torch(3, rank=rank, **options)) for rank in (0, 1)]
    first, second = map(numbers, loaders)
    assert len(first) == len(second) == len(loaders[0]) == 7
    seen = [row for batch in first + second for row in batch]
    assert len(set(seen)) == len(seen) == rows - rows % 2


def test_spawned_workers_share_an_epoch_and_follow_set_epoch(stored):
    ds = stored["arrow"].select("n")
    batches = ds.to_torch(4, shuffle=True, seed=0, rank=1, world_size=2, start=1)
    loader = loader_of(batches, multiprocessing_context="spawn", persistent_workers=True)
    options = {"shuffle": True, "seed": 0, "rank": 1, "world_size": 2}
    assert numbers(loader) == numbers(ds.batches(4, **options))[1:]
    batches.set_epoch(1)
    assert numbers(loader) == numbers(ds.batches(4, epoch=1, **options))


def test_start_resumes_an_epoch_of_several_workers(numbered):
    def epoch(start):
        return numbers(loader_of(numbered.to_torch(3, shuffle=True, seed=0, start=start), num_workers=3))

    assert epoch(5) == epoch(0)[5:]


@pytest.mark.parametrize("persistent", [False, True])
def test_without_a_seed_workers_agree_on_a_new_order_for_each_pass(numbered, persistent):
    loader = loader_of(numbered.to_torch(5, shuffle=True), persistent_workers=persistent)
    first, second = np.ravel(numbers(loader)).tolist(), np.ravel(numbers(loader)).tolist()
    assert sorted(first) == sorted(second) == list(range(ROWS))
    assert first != second


def test_ranks_come_from_torch_distributed(stored):
    from torch.testing._internal.distributed.fake_pg import FakeStore  # A group that needs no peers.

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    try:
        assert numbers(stored["arrow"].select("n").to_torch(10)) == [list(range(10, 20))]
    finally:
        torch.distributed.destroy_process_group()


def test_every_kind_of_column_passes_through_a_loader(stored):
    (batch,) = loader_of(stored["arrow"].to_torch(ROWS, pad=True))
    assert (batch["patch"].shape, batch["name"][7]) == ((ROWS, 3, 2), None)


def test_the_example_learns_to_tell_complex_signals_apart(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "make_samples.py", "samples"], cwd=tmp_path, check=True)
    command = [sys.executable, EXAMPLES / "train_signals.py", "samples", "out"]
    assert float(subprocess.check_output(command, cwd=tmp_path).split()[-1]) > 0.9


def assert_same_tensors(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same_tensors(*pair)
    elif isinstance(expected, torch.Tensor):
        assert_same(found.numpy(), expected.numpy())
    else:
        assert found == expected


def test_a_worker_s_batches_arrive_as_they_were_made(stored):
    for view, size in [(stored["arrow"], 16), (stored["arrow"].select(["n", "hits"]).windows(2), 40)]:
        loader = DataLoader(
            view.to_torch(size), batch_size=None, num_workers=1, multiprocessing_context="fork"
        )
        assert_same_tensors(list(loader), list(view.batches(size, format="torch")))
