"""Find siblings of like structure that hold nearly all of a file's bytes, and so are its items."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardmill.storage.columns.types import Record, Type
from shardmill.tasks.layout.patterns import Pattern, generalise, has_number, literal, segment_for, template
from shardmill.tasks.layout.variables import Variable, common_type, is_text

ROW_SHARE = 0.9  # The share of the bytes that rows must hold.
MANY_SIBLINGS = 64  # From this many siblings on, their names do not matter.
SHORT_AXIS = 4  # Lengths up to this (colours, axes, corners) often coincide.
_MANY_NESTED = 16
_SMALL_BYTES = 256


class Finding(NamedTuple):
    """The items that one probe guessed."""

    items: Pattern = Pattern()
    declined: Pattern = Pattern()  # Siblings that might have been items, but look like columns.


class _Node:
    """A group or dataset, with the bytes that it holds."""

    __slots__ = ("children", "dataset", "name", "nbytes", "parent")

    def __init__(self, name: str, parent: "_Node | None") -> None:
        self.name, self.parent = name, parent
        self.children: dict[str, _Node] = {}
        self.dataset: Variable | None = None
        self.nbytes = 0

    @property
    def path(self) -> str:
        return f"{self.parent.path}/{self.name}".removeprefix("/") if self.parent else ""

    def datasets(self, prefix: str = "") -> Iterator[tuple[str, Variable]]:
        """Yield the datasets at or under this node, each with its path from here."""
        if self.dataset:
            yield prefix, self.dataset
        for name, child in self.children.items():
            yield from child.datasets(f"{prefix}/{name}")


def may_be_in_item(variable: Variable) -> bool:
    """Whether a dataset counts in the search for items. Parts of one whole, like a model's layers, do not."""
    marks = variable.marks
    is_part = marks.use == "aside" or (marks.use == "whole" and not marks.axis)
    return variable.attribute is None and bool(variable.stored) and not is_part


def find_items(datasets: Sequence[Variable], wide_depth: int = 0) -> Finding:
    """Guess a file's items: follow the branches with most bytes until they are like siblings.

    `wide_depth` is set when only a section of a very wide group is at hand. The members at that depth are
    then too many to be anything but items.
    """
    if buckets := [each.path.split("/") for each in datasets if each.marks.use == "bucket"]:
        patterns = {Pattern((*literal(path[:-1]), template(path[-1]))) for path in buckets}
        return Finding(generalise([each for each in patterns if len(each.segments) == len(buckets[0])]))
    are_few = not wide_depth and len(datasets) < MANY_SIBLINGS
    if are_few and not has_number("".join([each.path for each in datasets])):
        return Finding()
    # Headers and lists of names, such as those of the training set, say nothing about the items.
    numeric = [each for each in datasets if not is_text(each.element)]
    if 2 * sum(each.nbytes for each in numeric) >= sum(each.nbytes for each in datasets):
        datasets = [each.but(nbytes=0) if is_text(each.element) else each for each in datasets]
    root = _build_tree(datasets)
    found, level = Finding(), [root]
    segments: tuple[str, ...] = ()
    while children := [child for node in level for child in node.children.values()]:
        outer, (level, unlike) = level, _heaviest(children, root.nbytes)
        segments += ("*" if unlike else segment_for(node.name for node in level),)
        is_wide = len(segments) == wide_depth
        if not is_wide and not _is_family(level, segments[-1]):
            continue
        pattern = Pattern(segments, frozenset(node.path for node in unlike))
        if not is_wide and _are_columns(level, segments[-1], datasets):
            return found if found.items else Finding(declined=pattern)
        if not found.items or _is_nested_series(outer, level):
            found = Finding(pattern)
    return found


def _build_tree(datasets: Sequence[Variable]) -> _Node:
    root = _Node("", None)
    for dataset in datasets:
        node = root
        node.nbytes += dataset.nbytes
        for name in filter(None, dataset.path.split("/")):
            if name not in node.children:
                node.children[name] = _Node(name, node)
            node = node.children[name]
            node.nbytes += dataset.nbytes
        node.dataset = dataset
    return root


def _heaviest(nodes: list[_Node], total: int) -> tuple[list[_Node], list[_Node]]:
    """Choose the nodes of one level to follow.

    If they were chosen by structure and not by name, also return the others, which a `*` would match too.
    """
    named: dict[str, list[_Node]] = {}
    for node in nodes:
        named.setdefault(template(node.name), []).append(node)
    if len(named) <= 1:
        return nodes, []
    heaviest = max(named.values(), key=_nbytes)
    like = _alike(nodes) if len(nodes) >= MANY_SIBLINGS else []
    # Any array of labels is like a bare series, so a few of those with other names are not items.
    strays = len(set(like) - set(heaviest))
    are_items = len(like) >= MANY_SIBLINGS and _nbytes(like) >= ROW_SHARE * total
    if are_items and strays > (3 if like[0].dataset else 0):
        chosen = set(like)
        return like, [node for node in nodes if node not in chosen]
    return (heaviest if _nbytes(heaviest) >= ROW_SHARE * total else nodes), []


def _nbytes(nodes: list[_Node]) -> int:
    return sum(node.nbytes for node in nodes)


def _alike(nodes: list[_Node]) -> list[_Node]:
    """Keep the nodes that consist largely of the datasets that most of the nodes hold."""
    elements = Counter(node.dataset.element for node in nodes if node.dataset)
    odd = {each for each in elements if not _share_a_type({each, elements.most_common(1)[0][0]})}
    contents = [{} if node.dataset and node.dataset.element in odd else _contents(node) for node in nodes]
    counts = Counter(key for held in contents for key in held)
    usual = {key for key, count in counts.items() if count > len(nodes) / 2}
    return [
        node
        for node, held in zip(nodes, contents, strict=True)
        if (shared := usual & held.keys())
        and (2 * len(shared) >= len(held) or 2 * sum(held[key] for key in shared) >= node.nbytes)
    ]


def _contents(node: _Node) -> dict[str | int, int]:
    if node.dataset:
        return {node.dataset.rank: node.nbytes}
    return {path: dataset.nbytes for path, dataset in node.datasets()}


def _is_family(nodes: list[_Node], segment: str) -> bool:
    """Whether nodes are numerous and similar enough to be items."""
    if len({node.name for node in nodes}) < (MANY_SIBLINGS if segment == "*" else 2):
        return False
    bare = {node.dataset.element for node in nodes if node.dataset}
    if not _share_a_type(bare):
        return False
    like = len(_alike(nodes))
    return like == len(nodes) if segment == "*" else like > len(nodes) / 2


def _share_a_type(elements: set[Type]) -> bool:
    fields = {element.names for element in elements if isinstance(element, Record)}
    return len(fields) <= 1 and (not elements or common_type(elements) is not None)


def _are_columns(nodes: list[_Node], segment: str, datasets: Sequence[Variable]) -> bool:
    """Whether like siblings are columns of one table, such as `cam0` and `cam1`, rather than items."""
    held = [[dataset for _, dataset in node.datasets()] for node in nodes]
    mains = [max(each, key=lambda dataset: dataset.nbytes) for each in held]
    lengths: dict[_Node | None, set[tuple[int, ...]]] = {}
    for node, main in zip(nodes, mains, strict=True):
        lengths.setdefault(node.parent, set()).add((main.shape or ())[:1])
    most_lengths = max(map(len, lengths.values()))
    is_few, rank = len(nodes) < MANY_SIBLINGS * len(lengths), mains[0].rank
    if nodes[0].dataset:
        if any(main.marks.axis or main.marks.label for main in mains):
            return True
        if rank == 0:
            return is_few or (segment == "*" and _nbytes(nodes) < _SMALL_BYTES * len(nodes))
        if is_few or rank == 1:
            # Among many named columns there may be a few constants, or a second table.
            return most_lengths <= (len(nodes) // 8 if segment == "*" else 1)
    if most_lengths > 1 or not (is_few or rank == 1):
        return False
    inside = {dataset.path for each in held for dataset in each}
    others = (each for each in datasets if each.path not in inside and not is_text(each.element))
    # An array as long as there are siblings has a value for each of them.
    unrelated = {(1,), (len(nodes) if len(nodes) > SHORT_AXIS else 1,)}
    shared = {each.shape[:1] for each in others if each.shape} - unrelated
    return all(length <= shared for length in lengths.values())


def _is_nested_series(outer: list[_Node], inner: list[_Node]) -> bool:
    """Whether these are trials of subjects, say, and not the same few parts of every item."""
    names = {frozenset(node.children) for node in outer}
    return len(inner) >= _MANY_NESTED * len(outer) or (len(names) > 1 and not inner[0].dataset)
