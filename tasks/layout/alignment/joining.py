"""Choose the labels of one axis of a dataset from those that its files have."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import msgspec

from shardmill.storage.inputs import some_of
from shardmill.tasks.layout.alignment.decoders import load_labels
from shardmill.tasks.layout.declarations import Label, Labels, StandardAxis
from shardmill.tasks.layout.labels import digest_labels
from shardmill.tasks.layout.questions import ask_about_meaning
from shardmill.tasks.readers.tree import Tree

_BY_POSITION = ("--align none", "by position, as stored")


class Labelled(NamedTuple):
    """The labels that one file or item has along an axis."""

    file: str
    place: str  # The file, or an item in it, as messages name it.
    labels: Labels


def agree_on(
    name: str, found: Sequence[Labelled], align: str | None, open_tree: Callable[[str], Tree]
) -> tuple[StandardAxis, str]:
    """Return the standard for an axis, in the first file's order, and a note if any file must change.

    Of the files that have one set of labels, only the first is opened.
    """

    def read(each: Labelled) -> list[Label]:
        with open_tree(each.file) as tree:
            return load_labels(tree, each.labels)

    first, labels = found[0], read(found[0])
    title = first.labels.variable
    others: Literal["refused", "kept", "outer", "inner"] = "kept"
    if align in ("outer", "inner"):
        others = "outer" if align == "outer" else "inner"
    elif any(each.labels.are_names for each in found):
        others = "refused"
    moved = [each for each in found if each.labels.order_digest != first.labels.order_digest]
    unlike = {each.labels.set_digest: each for each in reversed(moved)}
    unlike.pop(first.labels.set_digest, None)
    if others == "kept":
        moved = [each for each in moved if _is_reordered(each.labels, first.labels)]
    elif moved and (repeating := [each for each in found if not each.labels.are_distinct]):
        raise ask_about_meaning(
            f"{title!r} is not the same everywhere, and repeats a label in {repeating[0].place}", _BY_POSITION
        )
    note = f"{title}: in {some_of([each.place for each in moved])}, put in the order of {first.place}."
    if unlike and others != "kept":
        for each in (each for each in found if unlike.get(each.labels.set_digest) is each):
            labels = _joined(labels, read(each), others, first, each)
        if first.labels.direction:
            labels.sort(reverse=first.labels.direction < 0)
        which = "any file has" if others == "outer" else "all the files share"
        note = f"{title}: the {len(labels):,} labels that {which}."
    encoded = msgspec.msgpack.encode(labels)
    axis = StandardAxis(
        name,
        encoded,
        len(labels),
        digest_labels(labels),
        digest_labels(sorted(labels)),
        first.labels.direction,
        others,
    )
    return axis, note if moved else ""


def _is_reordered(labels: Labels, first: Labels) -> bool:
    is_same_set = labels.are_distinct and labels.set_digest == first.set_digest
    return is_same_set or labels.direction * first.direction < 0


def _joined(
    ours: list[Label], theirs: list[Label], how: str, first: Labelled, other: Labelled
) -> list[Label]:
    """Return the union or the intersection of two lists of labels, or ask which is meant."""
    title, files = first.labels.variable, f"{first.place} and {other.place}"
    if isinstance(ours[0], str) != isinstance(theirs[0], str):
        raise ask_about_meaning(
            f"{title!r} is text in one of {files}, and numbers in the other", _BY_POSITION
        )
    if how == "outer":
        return list(dict.fromkeys(ours + theirs))
    shared = set(ours).intersection(theirs)
    union = ("--align outer", "all the labels, with NaN or null where a file lacks one, or zero if sparse")
    if how == "refused":
        odd = [str(label) for label in ours + theirs if label not in shared]
        problem = f"{title!r} differs between {files}: only one has {some_of(odd)}"
        raise ask_about_meaning(
            problem, union, ("--align inner", "the labels that all the files share"), _BY_POSITION
        )
    if not shared:
        raise ask_about_meaning(
            f"{title!r} has no label in {other.place} that the files before it share", union, _BY_POSITION
        )
    return [label for label in ours if label in shared]
