"""The decoders that bring a variable to its dataset's standard."""

import functools
import math
from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.conform import conform
from shardmill.storage.columns.encode import texts
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import some_of
from shardmill.tasks.layout.conventions import sparse
from shardmill.tasks.layout.conventions.wrappers import Reshaping, pick
from shardmill.tasks.layout.declarations import Label, Labels, StandardAxis
from shardmill.tasks.layout.fetching import Values
from shardmill.tasks.layout.labels import read_labels
from shardmill.tasks.layout.variables import Decoder, Variable, cells_in_steps, load_decoder
from shardmill.tasks.readers.tree import Tree

_MISSING_WORDS = {"", "-", "--", "?", "n/a", "na", "nan", "none", "null", "missing", "unknown"}

# By the digests of a file's labels and the standard's. All the variables along an axis share its places.
_recent_places: dict[tuple[bytes, bytes, str], arrays.Integers] = {}
_MOST_RECENT = 8


class Aligned(Reshaping, frozen=True):
    """An array with the standard's labels along some axes. The axis past its last is a sparse row's."""

    axes: list[tuple[int, str, Labels]]  # Each one's number, the standard axis to match, and its own labels.

    def keeps_rows(self, variable: Variable) -> bool:
        return all(number for number, _, _ in self.axes) and super().keeps_rows(variable)

    def cells(self, values: Values, variable: Variable, rows: range) -> Iterator[pa.Array]:
        places = {
            number: _places(values.tree, labels, values.standard.axis(name))
            for number, name, labels in self.axes
        }
        length, *widths = self.inner_shape
        sparse_places = places.pop(len(self.inner_shape), None)
        inner_rows = range(0, length, length) if 0 in places else rows
        batches = self.inner_cells(values, variable, inner_rows)
        if sparse_places is not None:
            width = self.axes[-1][2].count
            batches = (sparse.take_columns(cells, sparse_places, width, variable) for cells in batches)
        if 0 in places:
            return cells_in_steps(pick(next(batches), self.inner_shape, places), variable, rows)
        return (pick(cells, (len(cells) // max(1, math.prod(widths)), *widths), places) for cells in batches)


def _places(tree: Tree, labels: Labels, axis: StandardAxis) -> arrays.Integers:
    """Find where a file has each of the standard's labels, with -1 for those that it lacks."""
    if axis.others == "kept" and labels.set_digest != axis.set_digest:  # Another tile, which runs backwards.
        return np.arange(labels.count)[::-1]
    key = labels.order_digest, axis.order_digest, axis.others
    if (places := _recent_places.get(key)) is None:
        if len(_recent_places) >= _MOST_RECENT:
            _recent_places.clear()
        places = _recent_places[key] = _match(tree, labels, axis)
    return places


def _match(tree: Tree, labels: Labels, axis: StandardAxis) -> arrays.Integers:
    own = {label: place for place, label in enumerate(load_labels(tree, labels))}
    wanted = standard_labels(axis)
    if axis.others == "inner" and (lacking := [str(label) for label in wanted if label not in own]):
        raise _misfit(labels, f"lacks {some_of(lacking)}, which the rows already stored have")
    places = np.array([own.pop(label, -1) for label in wanted], np.int64)
    if axis.others != "inner" and own:
        raise _misfit(labels, f"has {some_of(list(map(str, own)))}, which the rows already stored lack")
    return places


def _misfit(labels: Labels, problem: str) -> InputError:
    return InputError(f"{labels.variable!r} {problem}: convert all the files together, with --mode overwrite")


def load_labels(tree: Tree, labels: Labels) -> list[Label]:
    """Read the labels that a probe described."""
    decoder = load_decoder(labels.decoder)
    variable = Variable(labels.variable, None, (labels.count,), labels.element, 0, labels.stored, decoder)
    return read_labels(tree, variable, are_names=labels.are_names)


@functools.lru_cache(maxsize=_MOST_RECENT)
def standard_labels(axis: StandardAxis) -> list[Label]:
    return msgspec.msgpack.decode(axis.labels)


class Restated(Decoder, frozen=True):
    """Values that replace the stored ones, as those would no longer describe the aligned data."""

    values: list[Label]
    axis: str = ""  # If set, the values are the labels of this standard axis.

    def keeps_rows(self, variable: Variable) -> bool:
        return False

    def cells(self, values: Values, variable: Variable, rows: range) -> Iterator[pa.Array]:
        stated = standard_labels(values.standard.axis(self.axis)) if self.axis else self.values
        cells = texts(list(map(str, stated))) if isinstance(stated[0], str) else arrays.wrap(np.array(stated))
        return cells_in_steps(conform(cells, variable.element), variable, rows)


class MissingWord(Decoder, frozen=True):
    """Null, for a word such as "None" in an attribute that is elsewhere a number."""

    def convert(self, cells: pa.Array, variable: Variable, *, check: bool) -> pa.Array:
        if not are_missing_words(cells):
            raise InputError(
                f"{variable.name!r} is text, and a number in the rows already stored: "
                "convert all the files together, with --mode overwrite"
            )
        return pa.nulls(len(cells))


def are_missing_words(cells: pa.Array) -> bool:
    return all(isinstance(word, str) and word.strip().lower() in _MISSING_WORDS for word in cells.to_pylist())
