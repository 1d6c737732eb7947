"""Read the arrays that the rows of a table ask for, through the reader of each file's format."""

import bisect
import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.batches import take_column
from shardmill.storage.columns.decode import to_numpy
from shardmill.storage.columns.encode import from_numpy
from shardmill.storage.columns.types import BYTES, List, Ragged, Tensor
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile, some_of
from shardmill.storage.stores import open_store
from shardmill.tasks.formats import FORMATS, open_reader
from shardmill.tasks.inputs.recognition import Recogniser
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.jobs.steps import Call
from shardmill.tasks.layout.reader import TreeReader
from shardmill.tasks.layout.variables import join_path
from shardmill.tasks.query.errors import suggest
from shardmill.tasks.query.loading.requests import LoadRequest, requests_of, root_of
from shardmill.tasks.query.wrapping import WHOLE_FILE, raising_faults_of, read_rows
from shardmill.tasks.readers.base import BATCH_BYTES, Reader, Reading, probe_whole
from shardmill.tasks.readers.tree import Array, Group, Link, StepTooLong, Tree, join_cells

MOST_OPEN_FILES = 256  # A process may often open only 1,024, and an HDF5 file can take two.
_MOST_SUGGESTED = 1000
_MOST_ARRAYS = 64  # Whose descriptions are kept, for each file.


class _OpenFile(NamedTuple):
    file: InputFile
    reader: Reader
    tree: Tree | None  # None if the format is not a tree of arrays.
    arrays: dict[str, Array]
    members: dict[str, frozenset[str]]  # Of each group that was looked into.


class _BadRequest(InputError):
    """A fault of one of the requests for an array, rather than of them all."""

    def __init__(self, request: LoadRequest, cause: str) -> None:
        super().__init__(cause)
        self.request = request


def find_file(root: str, request: LoadRequest) -> tuple[InputFile, list[InputFile]]:
    """Return the input that a row names, and the files that it consists of: many, for a Zarr store."""
    store = open_store(root)
    if entry := store.stat(request.file):
        return InputFile(root, *entry), [InputFile(root, *entry)]
    for marker in FORMATS["zarr"].markers:
        if entry := store.stat(f"{request.file}/{marker}"):
            entries = sorted(store.walk(request.file))
            return InputFile.of_folder(root, request.file, entry, entries), [
                InputFile(root, *e) for e in entries
            ]
    raise InputError(
        f"row {request.row:,} names {request.file}, which is not in {root}: "
        "restore it or set root. To drop the rows whose files are absent, join the files to the table instead"
    )


class Loader:
    """Reads for every batch of a shard, and keeps HDF5, NumPy and Zarr files open in between."""

    def __init__(self, *, reference: bool) -> None:
        self._reference = reference
        self._open: dict[tuple[str, str], _OpenFile] = {}  # The most recently used last.
        weakref.finalize(self, _close, self._open, 0)

    def load(
        self, table: InputFile, call: Call, operands: Sequence[pa.Array], rows: Sequence[int]
    ) -> pa.Array:
        """Return the column that a call of `sm.load` gives for these rows of a table."""
        by_array: dict[tuple[str, str | None], list[tuple[int, LoadRequest]]] = {}
        for place, request in enumerate(requests_of(call, table, operands, rows)):
            if request:
                by_array.setdefault((request.file, request.path), []).append((place, request))
        loaded = [pa.nulls(1)] * len(rows)
        for asked in by_array.values():
            places, requests = zip(*asked, strict=True)
            with self._opened(table, call, requests[0]) as opened:
                for place, value in zip(places, _read(opened, requests), strict=True):
                    loaded[place] = value
        return join_cells(loaded)

    def size_of(self, table: InputFile, call: Call, request: LoadRequest) -> int:
        """Estimate the bytes that a request gives, from its file's metadata."""
        with self._opened(table, call, request) as opened:
            if not opened.tree:
                return opened.reader.probe(opened.file).nbytes
            array = _array(opened, opened.tree, request)
            return array.nbytes if request.first is None else _slice_bytes(array)

    @contextlib.contextmanager
    def _opened(self, table: InputFile, call: Call, request: LoadRequest) -> Iterator[_OpenFile]:
        """Open the file of a request. Errors in the block are given its name and the table's row."""
        key = root_of(call, table), request.file
        opened = self._open.get(key)
        file = opened.file if opened else find_file(key[0], request)[0]
        try:
            with raising_faults_of(file):
                opened = self._open.pop(key, None) or self._open_file(file, call)
                if opened.tree:
                    _close(self._open, MOST_OPEN_FILES - 1)
                    self._open[key] = opened
                try:
                    yield opened
                except _BadRequest as error:
                    request = error.request
                    raise
        except InputError as error:
            raise InputError(f"row {request.row:,} names {file.name}: {error}") from None

    def _open_file(self, file: InputFile, call: Call) -> _OpenFile:
        name = Recogniser([file]).of(file) or "hdf5"  # That reader can say what an unknown file is instead.
        options = ReadOptions(reader=name, reader_options=call.options.get("reader_options", {}))
        reader = open_reader(options, reference=self._reference)
        return _OpenFile(
            file, reader, reader.open_tree(file) if isinstance(reader, TreeReader) else None, {}, {}
        )


def _close(files: dict[tuple[str, str], _OpenFile], kept: int) -> None:
    """Close the files that have gone unused for longest, until so many are left."""
    while len(files) > kept:
        if tree := files.pop(next(iter(files))).tree:
            tree.close()


def _read(opened: _OpenFile, requests: Sequence[LoadRequest]) -> Iterator[pa.Array]:
    """Yield one row for each request. All of them are for the same array."""
    if not (tree := opened.tree):
        rows = _rows_of_file(opened, requests[0])
        _check_indices(requests, len(rows))
        if len(rows) != 1 and any(request.first is None for request in requests):
            raise InputError(f"it has {len(rows):,} rows, not one: choose one with index")
        yield from (rows.slice(request.first or 0, 1) for request in requests)
        return
    array = _array(opened, tree, requests[0])
    _check_indices(requests, array.shape[0] if array.shape else 0)
    slices = dict(_slices(tree, array, sorted({each.first for each in requests if each.first is not None})))
    for request in requests:
        yield _indexed(tree.whole(array) if request.first is None else slices[request.first], request)


def _check_indices(requests: Sequence[LoadRequest], count: int) -> None:
    for request in requests:
        if request.first is not None and request.first >= count:
            name = request.path or "it"
            raise _BadRequest(request, f"{name} has a length of {count:,}, and so no index {request.first:,}")


def _array(opened: _OpenFile, tree: Tree, request: LoadRequest) -> Array:
    """Describe the array at a request's path. With no path, the file must hold just one."""
    path = request.path
    if path is None:
        if len(names := tree.members("")) != 1:
            raise InputError(f"it holds {some_of(names, 8) or 'nothing'}: choose an array with path")
        (path,) = names
    if path not in opened.arrays:
        if len(opened.arrays) == _MOST_ARRAYS:
            opened.arrays.clear()
        opened.arrays[path] = _find_array(opened, tree, path)
    return opened.arrays[path]


def _find_array(opened: _OpenFile, tree: Tree, path: str) -> Array:
    node: Group | Array | Link = Group("")
    for name in path.split("/"):
        if isinstance(node, Link):
            break
        if node.path not in opened.members:
            opened.members[node.path] = frozenset(tree.members(node.path) if isinstance(node, Group) else ())
        if name not in (known := opened.members[node.path]):
            hint = suggest(name, itertools.islice(known, _MOST_SUGGESTED), 0.8) or "filter that row out"
            raise InputError(f"it has no array {path!r}: {hint}")
        node = tree.node(join_path(node.path, name))
    if isinstance(node, Link):
        raise InputError(f"{node.path!r} is a link to {node.target}, not followed as {node.reason}")
    if isinstance(node, Group):
        raise InputError(f"{path!r} is a group: add the name of one of its arrays to the path")
    if node.problem:
        raise InputError(f"{path}: {node.problem}")
    return node


def _slices(tree: Tree, array: Array, indices: list[int]) -> Iterator[tuple[int, pa.Array]]:
    """Yield each of these sorted indices with its slice. Neighbours, and rows of a chunk, share a read."""
    runs: list[list[int]] = []
    for index in indices:
        if not runs or (
            index > runs[-1][-1] + 1 and index // array.chunk_rows > runs[-1][-1] // array.chunk_rows
        ):
            runs.append([])
        runs[-1].append(index)
    step = max(1, BATCH_BYTES // max(1, _slice_bytes(array)))
    for run in runs:
        while run:
            start = run[0]
            try:
                for rows in tree.slices(array, start, run[-1] + 1, step):
                    count = bisect.bisect_left(run, start + len(rows))
                    taken = (
                        rows if count == len(rows) else take_column(rows, np.array(run[:count], int) - start)
                    )
                    yield from ((index, taken.slice(at, 1)) for at, index in enumerate(run[:count]))
                    run, start = run[count:], start + len(rows)
            except StepTooLong as shorter:
                step = shorter.step


def _slice_bytes(array: Array) -> int:
    return array.nbytes // max(1, array.shape[0] if array.shape else 1)


def _indexed(row: pa.Array, request: LoadRequest) -> pa.Array:
    """Apply what is left of a request's index to the one row that was read for it."""
    if not request.rest:
        return row
    if isinstance(values := to_numpy(row), dict):
        raise _BadRequest(
            request, f"{request.path} has fields, so it cannot be cut: leave out all but one index"
        )
    try:
        return from_numpy(np.asarray(values[0][request.rest])[None])
    except IndexError as error:
        raise _BadRequest(request, f"{request.path} cannot be cut as its path asks: {error}") from None


def _rows_of_file(opened: _OpenFile, request: LoadRequest) -> pa.Array:
    """Read the one column of arrays that a file such as a picture or a sound has."""
    file, reader = opened.file, opened.reader
    if request.path is not None:
        raise InputError(f"{reader.options.reader} files hold no named arrays: leave out path")
    probed = probe_whole(reader, file)
    decision = reader.arrange([probed], None).decision
    schema, splits = reader.cut(probed, decision, WHOLE_FILE)
    names = [
        name for name, kind in schema.fields if kind == BYTES or isinstance(kind, Tensor | List | Ragged)
    ]
    if len(names) != 1:
        raise InputError(f"it has the columns {some_of(schema.names)}, not one array: join it instead")
    columns = [rows.batch[names[0]] for rows in read_rows(reader, file, splits, Reading(decision, schema))]
    return columns[0] if len(columns) == 1 else join_cells(columns or [pa.nulls(0)])
