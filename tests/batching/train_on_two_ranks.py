"""Train as one of two ranks, and save the rows seen: train_on_two_ranks.py TRAINER FOLDER"""

import itertools
import json
import os
import sys

import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardmill as sm

TRAINER, FOLDER = sys.argv[1:]
RANK = int(os.environ["RANK"])


def loader_of(kind=DataLoader, workers=0, **options):
    batches = sm.open(f"{FOLDER}/out").to_torch(**{"size": 4, "shuffle": True, "columns": ["n"]} | options)
    return kind(
        batches, batch_size=None, num_workers=workers, multiprocessing_context="fork" if workers else None
    )


def numbers(loader, count=None):
    return [batch["n"].tolist() for batch in itertools.islice(loader, count)]


def interrupted(saved, resumed):
    """Three epochs, of which a second loader takes over after three steps of the second."""
    first, batches = numbers(saved), iter(saved)
    before = numbers(batches, 3)
    resumed.load_state_dict(saved.state_dict())
    return [first, before + numbers(resumed), numbers(resumed)]


def ddp():
    plain = loader_of(workers=2)  # Before there are ranks.
    spawning = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    spawned = DataLoader(loader_of().dataset, batch_size=None, **spawning)
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    epochs = [[], [], []]
    for seen in epochs:
        for batch in plain:
            model(batch["n"][:, None].float()).sum().backward()
            seen.append(batch["n"].tolist())
    resumed = interrupted(loader_of(StatefulDataLoader, 2), loader_of(StatefulDataLoader, 2))
    return {"plain": epochs, "resumed": resumed, "spawned": [numbers(spawned) for _ in epochs]}


def lightning():
    import pytorch_lightning as pl

    class Model(pl.LightningModule):
        def __init__(self, epochs):
            super().__init__()
            self.layer, self.epochs = torch.nn.Linear(1, 1), epochs

        def training_step(self, batch, _):
            self.epochs[self.current_epoch].append(batch["n"].tolist())
            return self.layer(batch["n"][:, None].float()).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    def fit(epochs, loader, checkpoint=None, every_n_steps=None, **limit):
        saver = pl.callbacks.ModelCheckpoint(
            FOLDER, "saved", every_n_train_steps=every_n_steps, enable_version_counter=False
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = pl.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", callbacks=[saver], **quiet, **limit
        )
        trainer.fit(Model(epochs), loader, ckpt_path=checkpoint)
        return epochs

    def resumed(kind, workers, **first):
        epochs = fit([[], [], []], loader_of(kind, workers), **first)
        return fit(epochs, loader_of(kind, workers), f"{FOLDER}/saved.ckpt", max_epochs=3)

    found = {"plain": fit([[], [], []], loader_of(workers=2), max_epochs=3)}
    found["resumed with a plain loader"] = resumed(DataLoader, 2, max_epochs=1)
    for workers in (0, 2):
        last = {"max_steps": 7, "every_n_steps": 7}
        found[f"resumed after a last batch, {workers}"] = resumed(StatefulDataLoader, workers, **last)
        found[f"resumed at an end, {workers}"] = resumed(StatefulDataLoader, workers, max_epochs=1)
        found[f"resumed midway, {workers}"] = resumed(
            StatefulDataLoader, workers, max_steps=10, every_n_steps=10
        )
    return found


def accelerate():
    import pytest
    from accelerate import Accelerator, DataLoaderConfiguration

    def prepared(loader, **settings):
        return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**settings)).prepare(loader)

    loaders = {
        "plain": prepared(loader_of(seed=0)),
        "workers": prepared(loader_of(seed=0, workers=2)),
        "stateful workers": prepared(loader_of(seed=0, workers=2), use_stateful_dataloader=True),
        "not prepared": loader_of(),
    }
    assert set(map(len, loaders.values())) == {7}
    found = {name: [numbers(loader) for _ in range(3)] for name, loader in loaders.items()}
    found["resumed"] = interrupted(*(prepared(loader_of(seed=0), use_stateful_dataloader=True) for _ in "ab"))
    with pytest.raises(ValueError, match="split_batches"):  # Accelerate itself needs a `batch_size` for that.
        prepared(loader_of(), split_batches=True)
    refused = {
        "leave that setting out": prepared(loader_of(), dispatch_batches=False),
        "give no world_size": prepared(loader_of(seed=0, rank=RANK, world_size=2)),
    }
    if RANK == 0:  # Only it reads.
        refused["'_source' is not one"] = prepared(loader_of(columns=None))
    for message, loader in refused.items():
        with pytest.raises(sm.UsageError, match=message):
            numbers(loader)
    return found


if __name__ == "__main__":
    result = {"ddp": ddp, "lightning": lightning, "accelerate": accelerate}[TRAINER]()
    with open(f"{FOLDER}/{RANK}.json", "w") as file:
        json.dump(result, file)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
