"""Find out which trainer is reading the batches, and how it shares them among processes.

Neither Accelerate nor Lightning tells an `IterableDataset` what it does with it, and each needs something
else. So this module, alone, looks for them among the callers. It imports neither.
"""

import inspect
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch

from shardmill.storage.errors import UsageError

WITHOUT_PREPARE = "leave the loader out of accelerator.prepare, and each rank will read its own batches"


class Trainer(NamedTuple):
    name: str = ""  # "accelerate" or "lightning". A loop of the user's own has none.
    rank: int = 0
    world_size: int = 1
    epoch: int = 0  # The one that it is about to train, if it says.
    deals_to: int = 1  # Accelerate reads every batch in one process, and deals them out to this many.
    is_starting_pass: bool = False  # Accelerate calls of its own accord, and not on the user's behalf.


def find_trainer() -> Trainer | None:
    """Find the trainer that has called, or else the default process group, or else return None."""
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        module = frame.f_globals.get("__name__", "")
        if module == "accelerate.data_loader" and (trainer := _accelerate(frame)):
            return trainer
        is_lightning = module.startswith(("lightning.pytorch.loops.", "pytorch_lightning.loops."))
        if is_lightning and (owner := getattr(frame.f_locals.get("self"), "trainer", None)):
            return _lightning(owner)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Trainer("", torch.distributed.get_rank(), torch.distributed.get_world_size())
    return None


def _accelerate(frame: FrameType) -> Trainer | None:
    from accelerate import PartialState

    caller = frame.f_locals.get("self")
    if type(caller).__name__ == "IterableDatasetShard":
        raise UsageError(
            "with dispatch_batches=False, Accelerate would share out batches that are shared already: "
            f"leave that setting out, or {WITHOUT_PREPARE}"
        )
    if type(caller).__name__ != "DataLoaderDispatcher":
        return None
    return Trainer(
        "accelerate",
        epoch=vars(caller).get("iteration", 0),  # A stateful loader starts its workers before it has one.
        deals_to=PartialState().num_processes,
        is_starting_pass=frame.f_back is not None and frame.f_back.f_code.co_name == "__iter__",
    )


def _lightning(trainer: Any) -> Trainer:
    # Processes that hold parts of one model have one rank here, and so read the same rows.
    ranks = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    # On resuming, it starts a pass before it has brought `current_epoch` up to date.
    loop = trainer.fit_loop
    batches = loop.epoch_loop.batch_progress
    ends_epoch = batches.is_last_batch and batches.current.completed < batches.current.processed
    epoch = loop.epoch_progress.current.processed + ends_epoch
    return Trainer("lightning", ranks["rank"], ranks["num_replicas"], epoch)


def check_dealable(batch: Mapping[str, Any]) -> None:
    """Refuse a batch that Accelerate cannot join to others and send between processes."""
    for name, values in batch.items():
        if isinstance(values, Mapping):
            check_dealable(values)
        elif not isinstance(values, torch.Tensor) or f"{name}.shape" in batch:
            raise UsageError(
                f"Accelerate deals out only tensors of one shape, and {name!r} is not one: "
                f"give columns=[...] without it, or {WITHOUT_PREPARE}"
            )
