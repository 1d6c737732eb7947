"""The two bases of sinks that write one file for each shard: by batch, and by row."""

import itertools
import re
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import pyarrow as pa

from shardmill.storage.columns.decode import split_rows, to_numpy
from shardmill.storage.columns.types import Schema
from shardmill.tasks.sinks.export.folder import FolderSink
from shardmill.tasks.sinks.export.publications import Publication
from shardmill.tasks.sinks.export.shard import ExportShard


class _FileSink(FolderSink):
    """Names the files `part-00000`, `part-00001` and so on in row order, in a folder for each split."""

    extension: ClassVar[str]  # With the dot.
    has_split_column = False

    def arrange(self, publication: Publication) -> dict[str, str]:
        taken = [] if publication.mode == "overwrite" else filter(None, map(self._match, self.names()))
        first: dict[str, int] = {}
        for match in taken:
            first[match["folder"]] = max(first.get(match["folder"], 0), int(match["number"]) + 1)
        names = {}
        for split, group in itertools.groupby(publication.shards, lambda shard: shard.split):
            folder, shards = f"{split}/" * bool(split), list(group)
            # A file with no rows is kept only to show the columns of a split that has no other.
            shards = [shard for shard in shards if shard.rows] or shards[: folder not in first]
            for number, shard in enumerate(shards, first.get(folder, 0)):
                (key,) = shard.files
                names[key] = f"{folder}part-{number:05}{self.extension}"
        return names

    def is_replaced(self, name: str) -> bool:
        match = self._match(name)
        return match is not None and match["folder"].removesuffix("/") in ("", *self.export.splits)

    def looks_exported(self) -> bool:
        return any(map(self._match, self.names()))

    def _match(self, name: str) -> re.Match[str] | None:
        return re.fullmatch(rf"(?P<folder>([^/]+/)?)part-(?P<number>[0-9]+){re.escape(self.extension)}", name)


class BatchSink(_FileSink):
    """A sink that writes each shard to a file, from Arrow batches. Set `extension`, and write `write_file`.

    Example:
        class FeatherSink(BatchSink):
            extension = ".feather"

            def write_file(self, path, batches, shard):
                with pa.ipc.new_file(path, arrow_schema(shard.schema)) as writer:
                    for batch in batches:
                        writer.write_batch(batch)
    """

    @abstractmethod
    def write_file(self, path: str, batches: Iterator[pa.RecordBatch], shard: ExportShard) -> None:
        """Write all the batches, of which there may be none, to a new local file."""

    def write_shard(self, shard: ExportShard) -> None:
        with shard.staging.path(f"part{self.extension}") as path:
            self.write_file(path, shard.batches(), shard)


class RowSink(_FileSink):
    """A sink that writes each shard to a file, row by row. Set `extension`, and write `write_file`.

    A row is a dict of NumPy values, text and bytes, with None for a null and a dict for a record.

    Example:
        class LinesSink(RowSink):
            extension = ".txt"

            def write_file(self, path, rows, shard):
                with open(path, "w") as file:
                    file.writelines(f"{row['caption']}\\n" for row in rows)
    """

    @abstractmethod
    def write_file(self, path: str, rows: Iterator[dict[str, Any]], shard: ExportShard) -> None:
        """Write all the rows, of which there may be none, to a new local file."""

    def write_shard(self, shard: ExportShard) -> None:
        with shard.staging.path(f"part{self.extension}") as path:
            rows = (row for batch in shard.batches() for row in _rows(batch, shard.schema))
            self.write_file(path, rows, shard)


def _rows(batch: pa.RecordBatch, schema: Schema) -> list[dict[str, Any]]:
    return split_rows({name: to_numpy(batch[name], kind) for name, kind in schema.fields}, len(batch))
