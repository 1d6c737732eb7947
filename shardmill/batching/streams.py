"""Shuffle and read ahead on any stream of record batches."""

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import wrap
from shardmill.storage.columns.batches import join

THREADS = min(8, os.cpu_count() or 1)

T = TypeVar("T")
R = TypeVar("R")


def shuffled(stream: Iterable[pa.RecordBatch], seed: Any, buffer_size: int) -> Iterator[pa.RecordBatch]:
    """Yield the same rows, mixed within each stretch of about `buffer_size` bytes."""
    random, batches = np.random.default_rng(seed), iter(stream)
    while True:
        held, nbytes = [], 0
        while nbytes < buffer_size and (batch := next(batches, None)) is not None:
            held.append(batch)
            nbytes += batch.nbytes
        if not held:
            return
        count, held = len(held), [join(held)]
        for places in np.array_split(random.permutation(len(held[0])), count):
            yield held[0].take(wrap(places))


def in_groups(items: Iterable[T], count: int) -> Iterator[list[T]]:
    """Yield lists of `count` items, and then one of the rest."""
    left = iter(items)
    return iter(lambda: list(itertools.islice(left, count)), [])


def map_ahead(function: Callable[[T], R], items: Iterable[T], depth: int, threads: int = 1) -> Iterator[R]:
    """Map a function, making up to `depth` results in the background before they are asked for."""
    if not depth:
        yield from map(function, items)
        return
    pool, pending = ThreadPoolExecutor(threads, "shardmill-read"), collections.deque[Future[R]]()
    try:
        futures = (pool.submit(function, item) for item in items)
        pending.extend(itertools.islice(futures, depth))
        while pending:
            pending.extend(itertools.islice(futures, 1))
            yield pending.popleft().result()
    finally:
        for future in pending:  # The pool's own `cancel_futures` fails while Python is exiting.
            future.cancel()
        pool.shutdown(wait=False)  # The garbage collector may close this generator in the pool's own thread.


def prefetched(stream: Iterable[T], depth: int) -> Iterator[T]:
    """Yield the same values, none of which is None, making up to `depth` of them in the background."""
    items = iter(stream)
    for item in map_ahead(lambda _: next(items, None), itertools.count(), depth):
        if item is None:
            return
        yield item
