"""Send a batch from a `DataLoader`'s worker to the main process in few pieces.

torch gives each tensor a shared memory file of its own, which takes far longer than copying a small tensor.
A ragged column would need one for each row.
"""

import math
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

_SHARED_BYTES = 256 << 10  # A smaller tensor is quicker to send through the worker's pipe.


class WorkerBatch(dict[str, Any]):
    """A batch in a worker. It arrives in the main process as a plain dict."""


class _Call(NamedTuple):
    """Stands for a value, which unpickling makes by calling the function."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def _packed(value: Any) -> Any:
    if type(value) in (dict, WorkerBatch):
        return {name: _packed(field) for name, field in value.items()}
    if _is_plain(value) and value.nbytes < _SHARED_BYTES:
        try:
            return _Call(torch.as_tensor, (value.numpy(),))
        except (TypeError, RuntimeError):  # NumPy has no such tensor: a `collate_fn` may make any.
            return value
    if type(value) is list:
        return _packed_list(value)
    return value


def _packed_list(items: list[Any]) -> Any:
    """Join the rows of a ragged column, which may be null, into one tensor."""
    rows = [item for item in items if item is not None]
    if not rows or isinstance(rows[0], str | bytes | int):
        return items
    if not all(_is_plain(row) and row.dtype == rows[0].dtype for row in rows):
        return list(map(_packed, items))
    cells = torch.cat([row if row.ndim == 1 else row.reshape(-1) for row in rows])
    return _Call(_rows, (_packed(cells), [None if row is None else tuple(row.shape) for row in items]))


def _rows(cells: torch.Tensor, shapes: list[tuple[int, ...] | None]) -> list[torch.Tensor | None]:
    pieces = cells.split_with_sizes([0 if shape is None else math.prod(shape) for shape in shapes])
    return [
        None if shape is None else piece if len(shape) == 1 else piece.view(shape)
        for piece, shape in zip(pieces, shapes, strict=True)
    ]


def _is_plain(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout == torch.strided
        and not value.requires_grad
    )


ForkingPickler.register(WorkerBatch, lambda batch: (dict, (_packed(batch),)))
