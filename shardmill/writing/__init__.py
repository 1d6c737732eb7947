"""Write a dataset from what is in memory, or from what streams out of a database."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import shardmill
from shardmill.arguments import Location, make_spec
from shardmill.storage.errors import InputError, UsageError
from shardmill.tasks.sinks.streaming import write_batches
from shardmill.writing.batches import batches_of

if TYPE_CHECKING:
    from shardmill.dataset import Dataset


def write(
    data: Any,
    output: Location,
    *,
    source: str | None = None,
    batched: bool = False,
    mode: str = "create",
    format: str | None = None,
    compression: str | None = None,
    tensors: str | None = None,
    shard_size: int | str | None = None,
) -> Dataset:
    """Write `data` as a dataset, reading it once and a batch at a time.

    `data` is an array, a dict of columns, an iterable of rows, a pandas, Hugging Face or torch dataset, or
    anything with `__arrow_c_stream__`. With `batched`, it is an iterable of those. `source` names the rows
    in `_source`. Raises `UsageError`, naming the column, for values that Arrow cannot hold exactly.
    """
    if mode == "sync":
        raise UsageError("mode='sync' follows files, and data in memory has none: use append or overwrite")
    encoding = {"format": format, "compression": compression, "tensors": tensors}
    spec = make_spec("merge", output, output, mode=mode, shard_size=shard_size, **encoding)
    try:
        write_batches(spec, batches_of(data, batched=batched), source)
    except InputError as error:
        raise UsageError(f"nothing was written: {error}") from None
    return shardmill.open(spec.output)
