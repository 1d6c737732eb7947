"""A dataset as a source for Ray Data. Importing this imports Ray."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

if TYPE_CHECKING:
    from shardmill.dataset.core import Dataset


class RaySource(Datasource):
    """Cuts a dataset into tasks for Ray's workers, which read their own rows."""

    def __init__(self, dataset: "Dataset", row_bytes: float) -> None:
        super().__init__()
        self._dataset, self._row_bytes = dataset, row_bytes

    def estimate_inmemory_data_size(self) -> int:
        return int(len(self._dataset) * self._row_bytes)

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        step = max(1, -(-len(self._dataset) // parallelism))
        pieces = (
            self._dataset.subset(slice(at, at + step)) for at in range(0, len(self._dataset) or 1, step)
        )
        return [
            ReadTask(
                functools.partial(_tables, piece),
                BlockMetadata(
                    num_rows=len(piece),
                    size_bytes=int(len(piece) * self._row_bytes),
                    input_files=None,
                    exec_stats=None,
                ),
            )
            for piece in pieces
        ]


def _tables(dataset: "Dataset") -> Iterator[pa.Table]:
    for batch in pa.RecordBatchReader.from_stream(dataset):
        yield pa.Table.from_batches([batch], dataset.schema)
