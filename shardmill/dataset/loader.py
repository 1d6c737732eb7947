"""Batches for a torch `DataLoader`. Importing this imports torch."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardmill.dataset.epoch import Epoch, check_at_least


def distributed_ranks() -> dict[str, int]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return {}
    return {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}


class TorchBatches(IterableDataset[Any]):
    """Shares one rank's batches among the loader's workers."""

    def __init__(self, batches: Callable[[Epoch, int, int], Iterator[Any]], first: Epoch, rows: int) -> None:
        self._batches, self._first, self._rows = batches, first, rows
        self._number = torch.tensor(first.epoch).share_memory_()  # Persistent workers must see it change.
        self._passes = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. `start` holds only for the epoch that it was given with."""
        check_at_least(0, epoch=epoch)
        self._number.fill_(epoch)

    def _epoch(self) -> Epoch:
        number = int(self._number)
        return (
            self._first
            if number == self._first.epoch
            else dataclasses.replace(self._first, epoch=number, start=0)
        )

    def __len__(self) -> int:
        epoch = self._epoch()
        return max(0, epoch.count(self._rows) - epoch.start)

    def __iter__(self) -> Iterator[Any]:
        epoch, worker = self._epoch(), get_worker_info()
        if worker is None:
            return self._batches(epoch, 0, 1)
        self._passes += 1
        if epoch.seed is None:  # The loader draws one seed for its workers, and adds each one's id to it.
            epoch = dataclasses.replace(epoch, seed=worker.seed - worker.id + self._passes)
        return self._batches(epoch, worker.id, worker.num_workers)
