"""The methods `batches` and `to_torch`, with the one set of options that datasets and frames share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardmill.arguments import parse_size
from shardmill.batching.epoch import Epoch, Shuffle
from shardmill.batching.formats import FormatOptions
from shardmill.storage.errors import UsageError

if TYPE_CHECKING:
    from shardmill.batching.loader import TorchBatches


class BatchOptions(FormatOptions, total=False):
    columns: Sequence[str] | None
    shuffle: Shuffle
    seed: int | None
    epoch: int
    weights: ArrayLike | None
    drop_last: bool
    even: bool
    rank: int
    world_size: int
    start: int
    prefetch: int
    buffer_size: int | str | None


class BatchSource(Protocol):
    """Rows whose columns and format are settled. It can be sent to a worker process."""

    def _count(self) -> int | None:
        """Count the rows, or return None if only reading them all would tell."""

    def _batches(self, epoch: Epoch, shared_folder: str | None = None) -> Iterator[Any]:
        """Yield one worker's batches. A rank's workers may share what they read through `shared_folder`."""


class Batched(ABC):
    """Rows that a training loop can read: a dataset, a view of one, or a frame."""

    __slots__ = ()

    @abstractmethod
    def _batch_source(self, columns: Sequence[str] | None, formats: FormatOptions) -> BatchSource: ...

    def batches(self, size: int, **options: Unpack[BatchOptions]) -> Iterator[Any]:
        """Make one pass over the rows, `size` at a time.

        Args:
            size: The rows in each batch of this rank.
            shuffle: True permutes all rows where they can be read singly, and is otherwise like "blocks",
                which visits the stored blocks in random order and mixes `buffer_size` bytes of them.
            seed, epoch: Together they fix the order. With no seed, each pass has a new one.
            weights: A number for each row of a dataset, to which its chance of being drawn is proportional.
                An epoch is still `len(ds)` draws, and each row comes as often as its share says, rounded
                up or down at random. They need a shuffle, and 16 bytes of memory for each row.
            drop_last: Leave out the last step if it is short.
            even: Give every rank equal batches, by leaving out fewer than `world_size` rows. False gives
                every row to some rank, for evaluation.
            rank, world_size: This process's place among those that share the epoch. To shuffle, they
                need a seed.
            start: The number of steps that are done already, which are not read. To shuffle, give a seed.
            prefetch: The number of batches to read ahead in background threads. Small batches are read
                together, about 1 MB at a time, and count as one. 0 uses no thread.
            buffer_size: The bytes that a shuffle by blocks mixes, over all ranks, such as "1GB".
            columns: Read only these.
            format, dtype, pad, decode, dense: As for `Dataset.with_format`.

        Raises:
            UsageError: If an option is unknown or out of range, or a column does not exist.

        Example:
            for batch in ds.batches(256, shuffle=True, seed=0, epoch=3, columns=["x", "label"]):
                train(batch["x"], batch["label"])
        """
        data, epoch = self._plan(size, dict(options))
        return data._batches(epoch.seeded())

    def to_torch(self, size: int, **options: Unpack[BatchOptions]) -> TorchBatches:
        """Make an `IterableDataset` of batches, for a `DataLoader` with `batch_size=None`.

        It takes the arguments of `batches`, and raises its errors. The format is "torch" unless given.
        Each pass is the next epoch, and finds its own rank unless `rank` and `world_size` are given.

        Example:
            loader = DataLoader(ds.to_torch(64, shuffle=True, seed=0), batch_size=None, num_workers=4)
        """
        from shardmill.batching.loader import TorchBatches

        chosen: dict[str, Any] = {"format": "torch", **options}
        ranks = {name: chosen[name] for name in ("rank", "world_size") if chosen.get(name) is not None}
        if "world_size" not in ranks:
            chosen.pop("rank", None)  # It can be checked only once the world's size is found.
        return TorchBatches(*self._plan(size, chosen), ranks)

    def _plan(self, size: int, options: dict[str, Any]) -> tuple[BatchSource, Epoch]:
        if unknown := options.keys() - (known := BatchOptions.__annotations__):
            raise UsageError(f"there is no option {min(unknown)!r}: the options are {', '.join(known)}")
        options = {name: value for name, value in options.items() if value is not None}
        formats: Any = {name: options.pop(name) for name in FormatOptions.__annotations__ if name in options}
        data = self._batch_source(options.pop("columns", None), formats)
        if isinstance(options.get("buffer_size"), str):
            options["buffer_size"] = parse_size(options["buffer_size"])
        if "weights" in options:
            options["weights"] = _checked_weights(options["weights"], data._count())
        return data, Epoch(size, **options)


def _checked_weights(given: ArrayLike, rows: int | None) -> NDArray[np.float64]:
    """Check a user's weights, and return a copy that is scaled so that its sum cannot overflow."""
    if rows is None:
        raise UsageError("a frame's rows are read in order, and cannot be drawn by weights: convert it first")
    weights = np.asarray(given)
    if weights.shape != (rows,) or weights.dtype.kind not in "biuf":
        raise UsageError(
            f"weights must be {rows:,} numbers, one for each row, not {weights.dtype}{list(weights.shape)}"
        )
    if np.ma.is_masked(given) or not (np.isfinite(weights).all() and weights.any() and weights.min() >= 0):
        raise UsageError("weights must be finite, with none null or below zero and at least one above")
    return np.divide(weights, weights.max(), dtype=np.float64)
