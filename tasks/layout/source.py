"""The source for every format that is a tree of named arrays."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import ClassVar

import msgspec
import pyarrow as pa

from shardmill.storage.errors import InputError
from shardmill.storage.files import InputFile
from shardmill.storage.types import Record, array_of
from shardmill.tasks.sources.base import (
    BATCH_BYTES,
    Constant,
    Cut,
    Layout,
    Probe,
    Probed,
    Reading,
    Rows,
    Source,
    Split,
)
from shardmill.tasks.sources.tree import Array, Group, Tree

_ARRAYS = msgspec.msgpack.Decoder(list[Array])
_RANGE = msgspec.msgpack.Decoder(tuple[list[Array], list[Array]])


class TreeSource(Source):
    tree: ClassVar[type[Tree]]

    def probe(self, file: InputFile, section: bytes | None = None) -> Probe:
        with self.tree(file, reference=self.reference) as tree:
            arrays = [array for array in _walk(tree, "") if self._wanted(_name(array))]
        return Probe(sum(array.nbytes for array in arrays), msgspec.msgpack.encode(arrays))

    def _wanted(self, name: str) -> bool:
        include, exclude = self.options.include or ("*",), self.options.exclude
        return any(fnmatchcase(name, glob) for glob in include) and not any(
            fnmatchcase(name, glob) for glob in exclude
        )

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        return Layout("A row is one slice along the first axis of a file's datasets.")

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        arrays = _ARRAYS.decode(probed.probes[0].detail)
        columns = [array for array in arrays if array.attribute is None]
        constants = [array for array in arrays if array.attribute is not None]
        for array in arrays:
            if array.problem:
                raise InputError(f"{_name(array)}: {array.problem}")
        lengths = {array.shape[0] if array.shape else -1 for array in columns}
        if len(lengths) != 1 or -1 in lengths:
            raise InputError("its datasets do not share a first axis; choose some with --include")
        rows, nbytes = lengths.pop(), sum(array.nbytes for array in columns)
        chunk = max(columns, key=lambda array: array.nbytes).chunk_rows
        pieces = max(1, -(-nbytes // size))
        step = max(1, -(-rows // (pieces * chunk))) * chunk
        splits = []
        for start in range(0, rows or 1, step):
            stop = min(rows, start + step)
            narrowed = [self.tree.narrow(array, start, stop) for array in columns]
            detail = msgspec.msgpack.encode((narrowed, [] if start else constants))
            share = nbytes * (stop - start) // (rows or 1)
            splits.append(Split([probed.file.name], share, stop - start, start, detail))
        schema = {array.path: array_of(array.element, (array.shape or ())[1:]) for array in columns}
        return Cut(Record.of(schema), splits)

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        columns, constants = _RANGE.decode(split.detail)
        if reading.columns is not None:
            columns = [array for array in columns if array.path in reading.columns] or columns[:1]
        start, rows = split.start or 0, split.rows or 0
        step = max(1, BATCH_BYTES * rows // max(1, split.nbytes))
        with self.tree(file, reference=self.reference) as tree:
            for array in constants:
                yield Constant(file.name, _name(array), tree.whole(array))
            for values in zip(*(tree.slices(a, start, start + rows, step) for a in columns), strict=True):
                batch = pa.RecordBatch.from_arrays(list(values), [array.path for array in columns])
                yield Rows(batch, [(file.name, len(batch))])


def _name(array: Array) -> str:
    return array.path if array.attribute is None else f"{array.path}@{array.attribute}"


def _walk(tree: Tree, path: str) -> Iterator[Array]:
    node = tree.node(path)
    if isinstance(node, Array):
        yield node
    if isinstance(node, Array | Group):
        yield from tree.attributes(path)
    if isinstance(node, Group):
        for name in tree.members(path):
            yield from _walk(tree, f"{path}/{name}" if path else name)
