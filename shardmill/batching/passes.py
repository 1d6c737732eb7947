"""Count a loader's passes, so that each is the next epoch.

A `DataLoader` iterates over copies of its dataset in worker processes, and never over the original. The
copies therefore keep the count in a small file, in a temporary folder that goes with the original.
"""

import contextlib
import copy
import multiprocessing
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import msgspec
from torch.utils.data import get_worker_info

from shardmill.batching.locks import locked


class Place(msgspec.Struct, frozen=True):
    """Where a pass begins, or how far it has come."""

    seed: int | None
    epoch: int
    position: int = 0
    step: int = 0  # Steps after `position`, whose size is not known until the ranks are.


class WorkersPass(msgspec.Struct):
    """A pass that some of a loader's workers have begun, and that the others are to join."""

    place: Place
    loader: tuple[int, int]  # The seed that it drew for its workers, and their number.
    joined: set[int]


class Count(msgspec.Struct):
    """Where the next pass will begin, and what workers need to agree on the current one."""

    upcoming: Place
    is_pinned: bool = False  # The user sets the epochs.
    is_with_workers: bool = False  # They began the latest pass, and nobody has set the place since.
    workers_pass: WorkersPass | None = None

    def begin(self, least_epoch: int) -> Place:
        """Start the upcoming pass. A trainer that is further on moves it to its own epoch."""
        place = self.upcoming
        if place.epoch < least_epoch and not self.is_pinned:
            place = Place(place.seed, least_epoch)
        self.advance(place)
        return place

    def advance(self, place: Place) -> None:
        """Note that a pass has begun at a place."""
        epoch = place.epoch if self.is_pinned else place.epoch + 1
        self.upcoming = Place(place.seed, epoch)


class Passes:
    """The count of passes. A copy that is sent to a child process shares it, and any other has its own."""

    def __init__(self, count: Count) -> None:
        self.folder = os.path.join(tempfile.gettempdir(), f"shardmill-{os.urandom(8).hex()}")
        self._count = count
        weakref.finalize(self, _remove, self.folder, os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        with self.count() as count:
            return Passes, (copy.deepcopy(count),)

    @contextlib.contextmanager
    def count(self) -> Iterator[Count]:
        """Lock the count, to read or change it. Ranks that one process started each have their own."""
        parent = multiprocessing.parent_process() if get_worker_info() else None
        os.makedirs(self.folder, 0o700, exist_ok=True)
        with locked(f"{self.folder}/passes-{parent.pid if parent else os.getpid()}") as file:
            if stored := file.read():
                self._count = msgspec.json.decode(stored, type=Count)
            yield self._count
            file.seek(0)
            file.write(msgspec.json.encode(self._count))
            file.truncate()

    def begin(self, least_epoch: int) -> Place:
        """Start a pass, or join the one that another worker has started."""
        worker = get_worker_info()
        with self.count() as count:
            count.is_with_workers = worker is not None
            if worker is None:
                return count.begin(least_epoch)
            loader, begun = (worker.seed - worker.id, worker.num_workers), count.workers_pass
            if begun is None or begun.loader != loader or worker.id in begun.joined:
                begun = count.workers_pass = WorkersPass(count.begin(least_epoch), loader, set())
            begun.joined.add(worker.id)
            return begun.place


def _reduce_for_child(passes: Passes) -> tuple[Any, ...]:
    with passes.count():
        return object.__new__, (Passes,), vars(passes)


ForkingPickler.register(Passes, _reduce_for_child)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
