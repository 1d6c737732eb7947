"""Offsets, ends and counts that no format declares: suggested by their names, and proved by their values.

An index of episodes makes each episode a source. Any other makes ragged columns of the arrays it indexes.
"""

import contextlib

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.types import scalar
from shardmill.storage.errors import InputError
from shardmill.tasks.layout import episodes
from shardmill.tasks.layout.alignment.decoders import Restated
from shardmill.tasks.layout.conventions.index_candidates import Candidate, candidates
from shardmill.tasks.layout.conventions.index_names import nouns
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.conventions.ragged import (
    Index,
    RowStarts,
    install,
    integers,
    ragged,
    with_end,
)
from shardmill.tasks.layout.patterns import has_number
from shardmill.tasks.layout.variables import ANY_DECODING, Variable, last_name_of, parent_of

NAME = "ragged array"

_ROW_STARTS = "row starts"
_EPISODES = nouns("episode ep traj trajectory demo rollout")
_ROWS = nouns(
    "cell doc document entry event example graph item jet molecule profile read sample seq sequence"
)
_SECTIONS = nouns("batch bin chunk class classes file fold shard split")  # These hold rows, and are none.
# These bound the search. With more variables in the group above, only an index's own group is searched, and
# a group with more pairs of a candidate and a dataset is a wide table, which is not searched at all.
_MOST_NEARBY, _MOST_PAIRS = 1024, 1_000_000
_LAST_ROW_FACTOR = 20  # Where only starts are given, the last row may be this many times as long as the mean.
_LARGEST_ROW_BYTES = 256 << 20  # An index of larger pieces marks sections of a table, whatever its name.


def apply(inventory: Inventory) -> None:
    groups: dict[str, list[Candidate]] = {}
    other_names: set[str] = set()
    for path, dataset in inventory.datasets.items():
        found = list(candidates(inventory, dataset))
        if found:
            groups.setdefault(parent_of(path), []).extend(found)
        if not found or found[0].series is not dataset:
            other_names.update(path.split("/"))
    subjects = _EPISODES.union(*map(nouns, other_names))
    for group, found in groups.items():
        # Most columns such as `frame_index` name no array of the file, which spares searching their groups.
        is_paired = len(found) > 1 and any(each.holds in ("starts", "offsets") for each in found)
        if not is_paired and all(_needs_name(each) and each.subject.isdisjoint(subjects) for each in found):
            continue
        if len(found) * len(inventory.datasets_under(group)) > _MOST_PAIRS:
            continue
        search = _Search(inventory, group, found)
        # Counts go first, as the offsets beside them only say where each row starts.
        for candidate in sorted(found, key=lambda each: each.holds not in ("counts", "lengths")):
            with contextlib.suppress(InputError):  # Reading will report it, unless the dataset is excluded.
                search.try_index(candidate)


def as_one_row(variable: Variable) -> Variable:
    """Give a variable its latent decoding: the flat array of an item's only row, or that row's offsets."""
    if variable.marks.latent_decoding == _ROW_STARTS:
        return _row_starts(variable).marked(latent_decoding="")
    count = Restated([variable.length])
    counts = Variable("its length", None, (1,), scalar(pa.int64()), 8, variable.stored[:1], count)
    return _guessed_column(variable, Index(counts, "counts")).marked(latent_decoding="")


def _ragged_decoding(flat: Variable) -> str:
    return f"ragged {flat.marks.decoding}"


def _guessed_column(flat: Variable, index: Index) -> Variable:
    return ragged(flat, index, is_guess=True, convention=NAME, decoding=_ragged_decoding(flat), axes=())


def _row_starts(offsets: Variable) -> Variable:
    starts = offsets.but(shape=(offsets.length - 1,), decoder=RowStarts())
    decoding = _ROW_STARTS if starts.length else ANY_DECODING
    return starts.marked(convention=NAME, note="where each row starts in the flat array", decoding=decoding)


def _is_named(array: Variable, candidate: Candidate) -> bool:
    """Whether an array's path, from the candidate's own group on, has the candidate's subject."""
    own = array.path.removeprefix(f"{parent_of(candidate.dataset.path)}/")
    return not candidate.subject.isdisjoint(nouns(own))


def _is_of_episodes(candidate: Candidate) -> bool:
    is_dataset = candidate.series is candidate.dataset
    return is_dataset and candidate.holds != "positions" and not candidate.subject.isdisjoint(_EPISODES)


def _needs_name(candidate: Candidate) -> bool:
    """Whether its name says too little, unless it also names the array that it indexes."""
    if candidate.holds == "counts":
        return bool(candidate.subject)
    return candidate.holds == "positions" or not candidate.subject <= _ROWS


class _Search:
    """Tries the candidates of one group."""

    def __init__(self, inventory: Inventory, group: str, siblings: list[Candidate]) -> None:
        self._inventory, self._tree, self._siblings = inventory, inventory.tree, siblings
        self._inside = [each for each in inventory.datasets_under(group) if each.shape]
        # A numbered group is likely one of many items, whose arrays have nothing to do with each other.
        above = inventory.under(group if has_number(last_name_of(group)) else parent_of(group))
        is_small = len(above) <= _MOST_NEARBY
        self._nearby = (
            [each for each in above if each.attribute is None and each.shape] if is_small else self._inside
        )

    def try_index(self, candidate: Candidate) -> None:
        """Divide the arrays that a candidate indexes, in its own group or else in the one above."""
        if not candidate.subject.isdisjoint(_SECTIONS) or not self._is_free(candidate.dataset):
            return
        if not (proved := self._prove(candidate)):
            if _is_of_episodes(candidate) and candidate.holds == "ends":
                note = "not used, as its last entry is no array's length"
                self._inventory.remark(candidate.dataset, convention=episodes.NAME, note=note)
            return
        index, total = proved
        inside = self._free(self._inside, candidate, total)
        arrays = inside or self._free(self._nearby, candidate, total)
        if _is_of_episodes(candidate):
            self._mark_episodes(candidate.dataset, index, arrays if total > index.rows else [])
        elif not index.rows:
            # An empty file cannot show which of its arrays are ragged, so it agrees with any other file.
            for array in arrays:
                self._inventory.remark(array, decoding=ANY_DECODING)
            self._keep_offsets(index)
        elif index.rows == 1:
            # Any count of an array's slices looks like this, so it is an index only if other items prove it.
            for array in arrays:
                flat = self._inventory.current(array)[0]
                self._inventory.remark(array, latent_decoding=_ragged_decoding(flat))
            if arrays and index.kind == "offsets" and index.variable.decoder is None:
                self._inventory.remark(index.variable, latent_decoding=_ROW_STARTS)
        else:
            self._divide(index, self._indexed(candidate, index, arrays, is_inside=bool(inside)))

    def _prove(self, candidate: Candidate) -> tuple[Index, int] | None:
        """Return a candidate as an index, with its total, if its values exactly cover an array nearby."""
        targets = [each for each in self._nearby if each is not candidate.dataset]
        if _needs_name(candidate) and not (_is_of_episodes(candidate) or self._starts(candidate)):
            targets = [each for each in targets if _is_named(each, candidate)]
        lengths = {each.length for each in targets}
        if candidate.holds == "positions":  # A longer one more likely says which row each slice belongs to.
            lengths = {length for length in lengths if length > candidate.series.length or not length}
        if not lengths:
            return None
        index = self._as_index(candidate)
        if (total := index.total(self._tree, max(lengths))) is None:
            return None
        if total not in lengths or self._gives_only_starts(candidate, index, total):
            return self._as_starts(candidate, index, total, lengths)
        starts = self._starts(candidate)
        is_in_order = not starts or any(index.has_starts(self._tree, series) for series in starts)
        return (index, total) if is_in_order else None

    def _gives_only_starts(self, candidate: Candidate, index: Index, total: int) -> bool:
        """Whether offsets that reach an array's length are the starts of rows, of which the last is empty."""
        indexes = [each.dataset.path for each in self._siblings]
        others = {each.length for each in self._inside if each.path not in indexes} - {total}
        has_columns = index.kind == "offsets" and index.rows + 1 in others and index.rows not in others
        return has_columns or candidate.holds == "starts"

    def _as_starts(
        self, candidate: Candidate, index: Index, last: int, lengths: set[int]
    ) -> tuple[Index, int] | None:
        """Read offsets as the starts of rows, if just one length of array leaves a likely last row."""
        is_counted = any(each.holds in ("counts", "lengths", "ends") for each in self._beside(candidate))
        if index.kind != "offsets" or not last or candidate.series.decoder or is_counted:
            return None
        longest = last + _LAST_ROW_FACTOR * last / index.rows
        match [length for length in lengths if last <= length <= longest and length > index.rows + 1]:
            case [total]:
                return Index(with_end(candidate.series, total), "offsets"), total
        return None

    def _is_free(self, dataset: Variable) -> bool:
        """Whether nothing has yet said how a dataset relates to the rows."""
        now = self._inventory.decoded(dataset.path)
        if not now or now.path != dataset.path or now.length != dataset.length:
            return False
        return not now.marks.use and now.marks.convention != NAME

    def _free(self, arrays: list[Variable], candidate: Candidate, length: int) -> list[Variable]:
        others = (each for each in arrays if each is not candidate.dataset and each.length == length)
        return [each for each in others if self._is_free(each)]

    def _as_index(self, candidate: Candidate) -> Index:
        """Tell from a candidate's name and first entry whether it holds counts, offsets or ends."""
        series, length = candidate.series, candidate.series.length
        if candidate.holds in ("counts", "lengths"):
            return Index(series, "counts")
        # A first entry of 0 is where the first row starts, or else where an empty first row ends.
        has_shorter = any(each.length == length - 1 for each in self._inside)
        may_be_offsets = candidate.holds in ("offsets", "starts") or (
            candidate.holds == "positions" and has_shorter
        )
        is_offsets = may_be_offsets and length and next(integers(self._tree, series))[0] == 0
        return Index(series, "offsets" if is_offsets else "ends")

    def _beside(self, candidate: Candidate) -> list[Candidate]:
        """List the other candidates that have the same length, and may describe the same rows."""
        return [
            each
            for each in self._siblings
            if each is not candidate
            and each.series.shape == candidate.series.shape
            and (each.subject == candidate.subject or not each.subject or not candidate.subject)
        ]

    def _starts(self, candidate: Candidate) -> list[Variable]:
        """List the series that may say where the rows of a candidate's counts or ends start."""
        beside = [] if candidate.holds in ("starts", "offsets") else self._beside(candidate)
        return [each.series for each in beside if each.holds in ("starts", "offsets")]

    def _indexed(
        self, candidate: Candidate, index: Index, arrays: list[Variable], *, is_inside: bool
    ) -> list[Variable]:
        """Choose among the arrays of the right length. The weaker the name, the more else must agree."""
        if not arrays or sum(each.nbytes for each in arrays) > index.rows * _LARGEST_ROW_BYTES:
            return []
        named = [each for each in arrays if _is_named(each, candidate)]
        if arrays[0].length == index.rows:  # The rows' other columns have that length too.
            return arrays if len(arrays) == 1 and index.kind == "offsets" else named
        # The jets of a file may number the same as its muons, which have an index of their own.
        unnamed = [each for each in arrays if not any(_is_named(each, other) for other in self._siblings)]
        if named:
            return named + unnamed if is_inside else named
        is_weak = index.kind == "counts" and (not is_inside or self._has_bins(index))
        return unnamed if self._starts(candidate) or not (is_weak or _needs_name(candidate)) else []

    def _has_bins(self, counts: Index) -> bool:
        """Whether counts lie beside their bins or classes, so that they only add up to the samples."""
        beside = (each for each in self._inside if each.length - counts.rows in (0, 1))
        return any(nouns(each.path) & (_SECTIONS | {"edge"}) for each in beside)

    def _divide(self, index: Index, arrays: list[Variable]) -> None:
        for array in arrays:
            flat = self._inventory.current(array)[0]
            install(self._inventory, array, _guessed_column(flat, index))
        if arrays:
            self._keep_offsets(index)

    def _keep_offsets(self, index: Index) -> None:
        """Make offsets as long as the rows, so that they are a column as ends and counts are."""
        if index.kind == "offsets" and index.variable.decoder is None:
            self._inventory.replace(index.variable, _row_starts(index.variable))

    def _mark_episodes(self, dataset: Variable, index: Index, steps: list[Variable]) -> None:
        if steps and index.rows:
            ends = np.concatenate(list(index.ends(self._tree)))
            self._inventory.replace(dataset, episodes.as_boundaries(dataset, ends))
            for array in steps:
                self._inventory.remark(array, use="rows")
