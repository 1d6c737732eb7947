"""Write a dataset from what is in memory, or from what streams out of a database."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

import shardmill
from shardmill.arguments import Location, parse_options, spec_of
from shardmill.options import GROUPS, takes_options
from shardmill.storage.errors import InputError, UsageError
from shardmill.tasks.jobs.query import Scan
from shardmill.tasks.sinks.streaming import OvertakenError, write_batches
from shardmill.writing.batches import batches_of, is_in_memory

if TYPE_CHECKING:
    from shardmill.dataset import Dataset
    from shardmill.keywords import StoreKeywords


@takes_options("store")
def write(
    data: Any,
    output: Location,
    *,
    source: str | None = None,
    batched: bool = False,
    **options: Unpack[StoreKeywords],
) -> Dataset:
    """Write data from memory, or from a stream, as a dataset, and open it.

    The data is read a batch at a time. If another writer commits to the output meanwhile, arrays, tables and
    lists are written again after it. A stream cannot be read twice, so then the call fails and adds nothing.

    Args:
        data: An array, a dict of columns, an iterable of rows, a database cursor, anything with
            `__arrow_c_stream__`, or the data of pandas, Hugging Face, torch, Dask, Modin, Daft, Spark, Ray or
            TensorFlow.
        output: The dataset's folder or URL.
        source: The name that these rows get in `_source`.
        batched: Whether `data` is an iterable of such things, each a batch of rows.

    Raises:
        UsageError: Arrow cannot hold a column's values exactly, or the call is wrong. Nothing was written.

    Example:
        ds = sm.write({"x": np.zeros((100, 8)), "label": range(100)}, "written")
    """
    if unknown := options.keys() - {option.name for option in GROUPS["store"]}:
        raise UsageError(f"write has no option {min(unknown)!r}: see help(shardmill.write)")
    *_, write, run = parse_options(dict(options))
    while True:  # It goes round only when another writer has committed, so one of them always gets on.
        spec = spec_of("write", Scan((source,) if source else ()), output, write, run)
        try:
            write_batches(spec, batches_of(data, batched=batched))
        except InputError as error:
            raise UsageError(f"nothing was written: {error}") from None
        except OvertakenError:
            if batched or not is_in_memory(data):
                raise
        else:
            return shardmill.open(spec.output)
