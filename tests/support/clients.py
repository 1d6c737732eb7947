"""Isolated generators, and a reader that reads through deltalake, whose client panics after a fork."""

import os
import time
from collections.abc import Iterator

import pyarrow as pa

from shardmill.plugin import Entry, Format, InputError, StreamReader, isolated

FORMAT = Format("support.clients:DeltaReader", extensions=(".delta-path",))


@isolated
def scan(path: str) -> Iterator[pa.RecordBatch]:
    from deltalake import DeltaTable

    yield from DeltaTable(path).to_pyarrow_dataset().to_batches()


@isolated
def process_id() -> Iterator[int]:
    yield os.getpid()


class DeltaReader(StreamReader):
    """Each input file holds the path of a table. `is_direct` says whether the client ran in this process."""

    sentence = "A row is a row of the table."

    def batches(self, file, detail, reading):
        with file.open() as blob:
            path = blob.read(0, blob.size).decode()
        is_direct = list(process_id()) == [os.getpid()]
        for batch in scan(path):
            yield batch.append_column("is_direct", [is_direct] * len(batch))


@isolated
def doubled(entry: Entry, times: int = 2) -> Iterator[Entry]:
    yield from [entry._replace(size=2 * entry.size)] * times


@isolated
def failing(how: str) -> Iterator[int]:
    yield os.getpid()
    if how == "die":
        os._exit(3)
    if how == "hang":
        time.sleep(3600)
    raise {"input": InputError, "memory": MemoryError, "other": KeyError}[how]("the cause")
