"""Read the labels along an axis, and digest them so that files can be compared without being opened."""

from collections.abc import Sequence

import msgspec
import numpy as np
import xxhash

from shardmill.storage.errors import InputError
from shardmill.tasks.layout.declarations import Label, Labels
from shardmill.tasks.layout.fetching import Values
from shardmill.tasks.layout.variables import Variable, save_decoder
from shardmill.tasks.readers.tree import Tree

MOST_LABELS = 1 << 20  # A longer axis is not compared between files.


def describe_labels(tree: Tree, variable: Variable, *, are_names: bool) -> Labels | None:
    """Describe a vector of labels, or return None if it cannot serve as one.

    Text is always names. With `are_names` so are numbers, unless they only count the places.
    """
    if variable.rank != 1 or not 0 < variable.length <= MOST_LABELS:
        return None
    try:
        values = read_labels(tree, variable, are_names=are_names)
    except InputError:  # Reading will report it, unless the variable is excluded.
        return None
    kinds, count = set(map(type, values)), variable.length
    if kinds != {str} and (not kinds <= {int, float} or any(value != value for value in values)):
        return None
    are_distinct = len(set(values)) == count
    only_count = values in (list(range(count)), list(range(1, count + 1)))
    return Labels(
        variable.name,
        variable.stored,
        variable.element,
        save_decoder(variable.decoder),
        count,
        order_digest=digest_labels(values),
        set_digest=digest_labels(sorted(values)),
        are_names=kinds == {str} or (are_names and not only_count),
        are_distinct=are_distinct,
        direction=_direction(values) if are_distinct else 0,
    )


def read_labels(tree: Tree, variable: Variable, *, are_names: bool) -> list[Label]:
    """Read labels so that equal ones compare and encode alike, whichever types their files give them."""
    labels = map(_plain, Values(tree).cells([variable]).to_pylist())
    return list(map(_as_written, labels) if are_names else labels)


def _as_written(label: Label) -> Label:
    """Round a single-precision number to its shortest decimal, so that 0.1 is one level in any type."""
    is_single = isinstance(label, float) and abs(label) < 2**63 and float(np.float32(label)) == label
    return float(str(np.float32(label))) if is_single else label


def _plain(label: Label | bytes) -> Label:
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    return int(label) if isinstance(label, float) and label.is_integer() and abs(label) < 2**63 else label


def digest_labels(labels: Sequence[Label]) -> bytes:
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode(labels))


def _direction(labels: Sequence[Label]) -> int:
    """Return 1 for distinct numbers that only rise, -1 if they only fall, and 0 for any other labels."""
    if len(labels) < 2 or isinstance(labels[0], str):
        return 0
    return (labels == sorted(labels)) - (labels == sorted(labels, reverse=True))
