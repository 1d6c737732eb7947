"""Batches for a torch `DataLoader`. Importing this imports torch."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from torch.utils.data import IterableDataset, get_worker_info

from shardmill.batching.epoch import Epoch, check_at_least
from shardmill.batching.options import BatchSource
from shardmill.batching.passes import Count, Passes, Place
from shardmill.batching.sending import WorkerBatch
from shardmill.batching.trainers import WITHOUT_PREPARE, Trainer, check_dealable, find_trainer
from shardmill.storage.errors import UsageError


class TorchBatches(IterableDataset[Any]):
    """One rank's batches, shared among a loader's workers. Get one from `to_torch`.

    Each pass over it is the next epoch, until `set_epoch` is called.
    """

    def __init__(self, data: BatchSource, options: Epoch, ranks: dict[str, Any]) -> None:
        self._data, self._options, self._given_ranks = data, options.seeded(), ranks
        self._passes = Passes(Count(Place(options.seed, options.epoch, step=options.start)))
        self._sender = Trainer()  # Of the process that sent this copy to a spawned worker.
        self._progress: _Progress | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sender": self._trainer(), "_progress": None}

    def _trainer(self) -> Trainer:
        return find_trainer() or self._sender

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of all passes until the next call. A resumed epoch still skips what is done."""
        check_at_least(0, epoch=epoch)
        trainer = self._trainer()
        with self._passes.count() as count:
            if trainer.is_starting_pass and (count.is_pinned or epoch <= count.upcoming.epoch):
                return  # Accelerate counts from 0, whatever the user has set or resumed.
            if epoch != count.upcoming.epoch:
                count.upcoming = Place(count.upcoming.seed, int(epoch))
            count.is_pinned, count.is_with_workers = trainer.name != "accelerate", False
        self._progress = None

    def __len__(self) -> int:
        """Count the batches in an epoch, less those before `start`."""
        if (rows := self._data._count()) is None:
            raise TypeError("the number of a frame's batches is not known until they are read")
        trainer = self._trainer()
        with self._passes.count() as count:
            # Lightning asks once, and cuts every epoch to that length.
            skipped = 0 if trainer.name == "lightning" else count.upcoming.step
        return len(self._epoch(Place(0, 0, step=skipped), trainer).steps(rows))

    def __iter__(self) -> Iterator[Any]:
        trainer = self._trainer()
        epoch = self._epoch(self._passes.begin(trainer.epoch), trainer)
        if worker := get_worker_info():
            epoch = dataclasses.replace(epoch, worker=worker.id, workers=worker.num_workers)
        self._progress = _Progress(epoch, trainer, self._data._count())
        return _Pass(self._data, self._passes, self._progress)

    def _epoch(self, place: Place, trainer: Trainer) -> Epoch:
        options, deals_to = self._options, trainer.deals_to
        ranks = trainer._replace(**self._given_ranks)
        if deals_to > 1 and ranks.world_size > 1:
            raise UsageError(f"Accelerate shares out the batches: give no world_size, or {WITHOUT_PREPARE}")
        # Ranks cannot tell each other a random seed, but each epoch has a new order in any case.
        unchosen_seed = options.seed if ranks.world_size == 1 else 0
        step_size = options.size * ranks.world_size * deals_to
        return dataclasses.replace(
            options,
            seed=unchosen_seed if place.seed is None else place.seed,
            epoch=place.epoch,
            rank=ranks.rank,
            world_size=ranks.world_size,
            start=0,
            resumed_at=place.position + place.step * step_size,
            multiple=deals_to if options.even or options.drop_last else 1,
        )

    def state_dict(self) -> dict[str, Any]:
        """Say how far the epochs have come, in plain values that are the same on every rank.

        torchdata's `StatefulDataLoader` calls this itself, in each worker.

        Raises:
            UsageError: If workers or Accelerate have read ahead, so that only the loader knows the place.

        Example:
            torch.save({"model": model.state_dict(), "data": batches.state_dict()}, "checkpoint.pt")
        """
        trainer, progress = self._trainer(), self._progress
        if progress and get_worker_info():
            return progress.state()
        with self._passes.count() as count:
            if progress is None or progress.has_ended:
                progress = _Progress(self._epoch(count.upcoming, trainer), trainer, self._data._count())
            is_dealt = progress.trainer.name == "accelerate" and trainer.name != "accelerate"
            if count.is_with_workers or is_dealt:
                raise UsageError(
                    "the loader reads ahead, so only it knows the place: save the state of torchdata's "
                    "StatefulDataLoader (in Accelerate, use_stateful_dataloader=True), "
                    "or resume with epoch= and start="
                )
        return progress.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from a saved place, with any number of ranks and any batch size.

        Raises:
            UsageError: If the state is of other rows, or of another kind of shuffle.
        """
        place = _checked(state, self._options, self._data._count()).place
        if not get_worker_info():  # A worker's own place is given to its pass.
            with self._passes.count() as count:
                count.upcoming, count.is_with_workers, self._progress = place, False, None


class _State(msgspec.Struct):
    place: Place
    rows: int | None
    order: str
    stride: int  # From one of a worker's steps to its next, in positions. It is 0 without workers.


def _order_of(epoch: Epoch) -> str:
    """Describe the options that the order follows from, beside the seed and the epoch."""
    if not epoch.shuffle:
        return "no shuffle"
    weights = "" if epoch.weights is None else " and weights"
    return f"shuffle={epoch.shuffle!r}, buffer_size={epoch.buffer_size}{weights}"


def _checked(state: Mapping[str, Any], epoch: Epoch, rows: int | None) -> _State:
    try:
        saved = msgspec.convert(state, _State)
    except msgspec.ValidationError as error:
        raise UsageError(f"this is not a state that state_dict gave: {error}") from None
    if (saved.rows, saved.order) != (rows, _order_of(epoch)):
        raise UsageError(
            f"the state is of {saved.rows} rows with {saved.order}, not {rows} with {_order_of(epoch)}: "
            "resume with the same data and options, or start a new epoch"
        )
    return saved


@dataclasses.dataclass
class _Progress:
    """How far one process has come in a pass."""

    epoch: Epoch
    trainer: Trainer
    rows: int | None
    batches: int = 0
    has_ended: bool = False

    @property
    def stride(self) -> int:
        return self.epoch.step_size * self.epoch.workers if get_worker_info() else 0

    def state(self) -> dict[str, Any]:
        epoch = self.epoch
        # Accelerate takes its snapshot when it has read all but one of the next step's batches.
        done = self.batches - self.batches % self.trainer.deals_to
        place = Place(epoch.seed, epoch.epoch, epoch.position_of(epoch.worker + done * epoch.workers))
        return msgspec.to_builtins(_State(place, self.rows, _order_of(epoch), self.stride))


class _Pass:
    """One process's batches in one epoch. `StatefulDataLoader` saves and restores its state too."""

    def __init__(self, data: BatchSource, passes: Passes, progress: _Progress) -> None:
        self._data, self._passes, self._progress = data, passes, progress
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        progress = self._progress
        if self._batches is None:
            shared_folder = self._passes.folder if progress.epoch.workers > 1 else None
            self._batches = self._data._batches(progress.epoch, shared_folder)
        if (batch := next(self._batches, None)) is None:
            progress.has_ended = True
            raise StopIteration
        if progress.trainer.deals_to > 1:
            check_dealable(batch)
        progress.batches += 1
        return WorkerBatch(batch) if isinstance(batch, dict) and get_worker_info() else batch

    def state_dict(self) -> dict[str, Any]:
        return self._progress.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        progress = self._progress
        epoch, trainer, rows = progress.epoch, progress.trainer, progress.rows
        saved = _checked(state, epoch, rows)
        if saved.stride != progress.stride:
            raise UsageError(
                "workers can resume only with the total batch size that they had: keep size * world_size"
            )
        if saved.stride and trainer.deals_to > 1:
            raise UsageError(f"Accelerate cannot resume workers exactly: use none, or {WITHOUT_PREPARE}")
        place = saved.place
        epoch = dataclasses.replace(
            epoch, seed=place.seed, epoch=place.epoch, resumed_at=place.position, worker=0
        )
        if trainer.epoch > place.epoch and rows is not None and not epoch.steps(rows):
            # Lightning saves after an epoch's last batch, and takes the resumed pass for the next epoch.
            # The workers' turns run on into that one.
            end = rows - rows % epoch.granule
            turn = max(0, place.position - end) // epoch.step_size
            epoch = dataclasses.replace(epoch, epoch=place.epoch + 1, resumed_at=turn * epoch.step_size)
        progress.epoch, progress.batches, self._batches = epoch, 0, None
        with self._passes.count() as count:
            count.advance(Place(epoch.seed, epoch.epoch))
