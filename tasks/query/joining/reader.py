"""Give each row of a frame the columns of the rows that have its key in another.

The left side streams through in its own order, and keeps its sources. The right side is read into a
`KeyLookup` while the job is planned, or only its keys are if it can stay in place. Its files add no rows
of their own, only their constants.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from shardmill.storage import records
from shardmill.storage.columns.types import SOURCE_COLUMN, Record, Schema, Type
from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.jobs.query import Join
from shardmill.tasks.query.columns import row_bytes, subset
from shardmill.tasks.query.combining.overlap import Overlap
from shardmill.tasks.query.combining.sides import (
    CombinedReader,
    outer_name,
    right_side_changed,
    via,
)
from shardmill.tasks.query.joining.in_place import RowsInPlace
from shardmill.tasks.query.joining.matching import GATHERED_BYTES, Matcher
from shardmill.tasks.query.joining.regrouping import copied_pieces, joined_batches
from shardmill.tasks.query.joining.right_side import (
    SPLIT_BYTES,
    RightInput,
    RightSummary,
    check_join_keys,
    open_right_side,
)
from shardmill.tasks.query.keys import Keys, shown
from shardmill.tasks.query.workspace import Workspace
from shardmill.tasks.query.wrapping import (
    InnerSplit,
    has_rows,
    in_types_of,
    narrowed,
    raising_faults_of,
    read_rows,
    trial_cuts,
)
from shardmill.tasks.readers.base import Constant, Cut, Layout, Probed, Reader, Reading, Rows, Split

_NOTE = "Join: "
_LARGE_BYTES, _WIDE_ROW_BYTES = 64 << 20, 64 << 10


class _Decision(msgspec.Struct, array_like=True, frozen=True):
    left: bytes
    right: RightInput
    overlap: Overlap = Overlap()


@functools.lru_cache(maxsize=4)
def _decode(decision: bytes) -> _Decision:
    return msgspec.msgpack.decode(decision, type=_Decision)


class JoinReader(CombinedReader):
    def __init__(
        self, join: Join, open_side: Callable[..., Reader], workspace: Workspace, *, reference: bool
    ) -> None:
        super().__init__(join.sides, open_side, reference=reference)
        self._join, self._workspace = join, workspace
        self._opened: dict[bool, tuple[RightSummary, Matcher]] = {}  # By `stays_in_place`.

    def settle(self, types: frozenset[Type]) -> Type | None:
        """Ask the left side alone, since the right one's types are settled before any row is joined."""
        return self._readers[0].settle(types) if 0 in self._readers else None

    def check_append(self, stored: Schema, wider: Schema) -> None:
        if 0 in self._readers:
            self._readers[0].check_append(stored, wider)

    def _open(self, right: RightInput) -> tuple[RightSummary, Matcher]:
        """Open the stored right side, which the first process to ask for it makes."""
        if right.stays_in_place not in self._opened:
            reader = self.reader_of(right.files[0])
            lookup, summary = open_right_side(self._join, reader, right, self._workspace.folder)
            in_place = RowsInPlace(reader, Reading(right.decision, summary.schema), summary.splits)
            rows = in_place if right.stays_in_place else lookup.table
            self._opened[right.stays_in_place] = (
                summary,
                Matcher(self._join, lookup, rows, summary.schema, Overlap()),
            )
        return self._opened[right.stays_in_place]

    def _matcher(self, decision: _Decision) -> Matcher:
        return self._open(decision.right)[1]._replace(overlap=decision.overlap)

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        left, right = self.by_side(files)
        if earlier:
            decision = _decode(earlier.decision)
            changed = [each.file for each in right] or [
                file for file in decision.right.files if file.has_changed()
            ]
            if changed:
                raise right_side_changed([file.name for file in changed])
            notes = tuple(note for note in earlier.notes if note.startswith(_NOTE))
            others = tuple(note for note in earlier.notes if note not in notes)
            layout = self.arrange_side(left, replace(earlier, decision=decision.left, notes=others))
            decision = replace(decision, left=layout.decision)
            return replace(
                layout,
                decision=msgspec.msgpack.encode(decision),
                notes=layout.notes + notes,
                fills=earlier.fills | layout.fills,
                meanings=earlier.meanings | layout.meanings,
            )
        if not left or not right or len(right) < via(right[0].file).peers:
            return Layout("No row can be joined.")  # A file has failed, and rows would lose their matches.
        layout, theirs = self.arrange_side(left, None), self.arrange_side(right, None)
        decision = self._checked(_Decision(layout.decision, self._right_input(right, theirs.decision)), left)
        keys = ", ".join(ours if ours == other else f"{ours} = {other}" for ours, other in self._join.on)
        told = (f"{self._join.how} join with {decision.right.label} on {keys}.", *theirs.notes)
        fills = {decision.overlap.renamed.get(name, name): fill for name, fill in theirs.fills.items()}
        meanings = {decision.overlap.renamed.get(name, name): each for name, each in theirs.meanings.items()}
        return Layout(
            layout.sentence,
            msgspec.msgpack.encode(decision),
            (*layout.roles, *(role for role in theirs.roles if role.role != "column")),
            (*layout.notes, *(_NOTE + note for note in told)),
            (fills if self._join.adds_columns else {}) | layout.fills,
            (meanings if self._join.adds_columns else {}) | layout.meanings,
        )

    def _right_input(self, files: Sequence[Probed], decision: bytes) -> RightInput:
        """Describe the right side. It is to stay in place if it is large, with rows wide enough to seek."""
        splits: list[Split] = []
        for probed in files:
            with raising_faults_of(probed.file, named=True):
                splits += self.cut_side(probed, decision, SPLIT_BYTES).splits
        nbytes, counts = sum(split.nbytes for split in splits), [split.rows for split in splits]
        is_wide = None not in counts and nbytes >= max(
            _LARGE_BYTES, sum(filter(None, counts)) * _WIDE_ROW_BYTES
        )
        stays = is_wide and self._join.adds_columns and not self._join.many
        return RightInput([probed.file for probed in files], decision, records.digest(splits), stays)

    def _checked(self, decision: _Decision, left: Sequence[Probed]) -> _Decision:
        """Check the keys of both sides, and return the decision with the columns that they share."""
        theirs, cuts = self._matcher(decision).payload, list(trial_cuts(self.cut_side, left, decision.left))
        filled = [(file, cut) for file, cut in cuts if has_rows(cut)]
        schemas = list(dict.fromkeys(cut.schema for _, cut in cuts))
        if filled:
            check_join_keys([name for name in self._join.left_keys if name != SOURCE_COLUMN], schemas, "left")
        ours = {name for schema in schemas for name in schema.names}
        decision = replace(decision, overlap=Overlap.between(ours, theirs.names, self._join.suffix))
        if self._try_rows(decision, filled):
            return decision
        return replace(decision, right=replace(decision.right, stays_in_place=False))

    def _try_rows(self, decision: _Decision, cuts: Sequence[tuple[InputFile, Cut]]) -> bool:
        """Join the first batch that has a match, and return whether its matches are in the same order.

        Raises `UsageError` if no batch has one, having read all of the left side's keys.
        """
        matcher = self._matcher(decision)
        example, has_read, is_complete = "no key at all", False, True
        for file, (schema, splits) in cuts:
            reading = self._left_reading(decision, schema, frozenset())
            try:
                with raising_faults_of(file):
                    for item in read_rows(self.reader_of(file), via(file).file, splits, reading):
                        keys, matches = matcher.find(item)
                        if matches.counts.any() or not self._join.adds_columns:
                            next(matcher.joined(item, matches, frozenset(), file.name), None)
                            return bool((np.diff(matches.rows[matches.counts > 0]) >= 0).all())
                        if not (absent := Keys.of(keys).absent).all() and not has_read:
                            example = shown(keys, int(absent.argmin()))
                        has_read = True
            except InputError:
                is_complete = False  # The job reports it.
        if has_read and is_complete:
            raise UsageError(
                f"no row has a match in {decision.right.label}: for {' and '.join(self._join.left_keys)}, "
                f"the left side has {example} and the right {matcher.lookup.some_key()}; "
                "make them agree, with astype, strip or extract, say"
            )
        return False

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        if not decision:
            raise InputError("its rows cannot be joined while another file of the join fails")
        decided, file, join = _decode(decision), probed.file, self._join
        if via(file).side:
            return self._cut_right(probed, decided)
        added = self._matcher(decided).added
        cut_at = functools.partial(self.cut_side, probed, decided.left)
        schema, splits = cut_at(size)
        growth = 1 + row_bytes(added) // max(1, row_bytes(schema))
        if growth > 1:
            splits = cut_at(max(1, size // growth)).splits
        if late := set(schema.names).intersection(added.names):
            raise InputError(
                f"it has a column {min(late)!r}, as the right side has: "
                "use --mode overwrite to replace all rows"
            )
        keeps_rows = join.how == "left" and not join.many
        joined = [
            Split(
                [outer_name(file, source) for source in split.sources],
                split.nbytes * growth,
                split.rows if keeps_rows or split.rows == 0 else None,
                split.start if keeps_rows else None,
                msgspec.msgpack.encode(InnerSplit(split, schema)),
            )
            for split in splits
        ]
        return Cut(Record(schema.fields + added.fields), joined)

    def _cut_right(self, probed: Probed, decision: _Decision) -> Cut:
        """Cut a file of the right side into splits of no rows, which give its constants."""
        file = probed.file
        schema, splits = self.cut_side(probed, decision.right.decision, SPLIT_BYTES)
        smallest = subset(schema, ())  # Constants come with rows, so one column is read for them.
        is_read = file.name in self._open(decision.right)[0].has_constants
        return Cut(
            Record(()),
            [
                Split(
                    [outer_name(file, source) for source in split.sources],
                    is_read * split.nbytes * row_bytes(smallest) // max(1, row_bytes(schema)),
                    rows=0,
                    detail=msgspec.msgpack.encode(InnerSplit(split, smallest)) if is_read else b"",
                )
                for split in splits
            ],
        )

    def _left_reading(self, decision: _Decision, schema: Schema, wanted: frozenset[str] | None) -> Reading:
        """Ask the left side for its part of the `wanted` columns, its keys and the shared columns."""
        if wanted is not None:
            wanted = wanted.difference(self._matcher(decision).added.names)
            wanted = wanted.union(self._join.left_keys, decision.overlap.shared) - {SOURCE_COLUMN}
        return narrowed(Reading(decision.left, schema), wanted)

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        if not split.detail:
            return
        decision, detail = _decode(reading.decision), msgspec.msgpack.decode(split.detail, type=InnerSplit)
        if via(file).side:
            own = narrowed(Reading(decision.right.decision, detail.schema), ())
        else:
            own = self._left_reading(decision, in_types_of(reading, detail.schema), reading.columns)
        items = self.read_side(file, detail.split, own)
        if via(file).side:
            yield from (item for item in items if isinstance(item, Constant))
            return
        matcher = self._matcher(decision)
        for item in items if matcher.lookup.is_resident else joined_batches(items, GATHERED_BYTES // 2):
            if isinstance(item, Constant) or not len(item.batch):
                yield item
                continue
            _, matches = matcher.find(item)
            self._workspace.unmatched[decision.right.label] += int((matches.counts == 0).sum())
            for rows in matcher.joined(item, matches, reading.columns, file.name):
                yield from [rows] if matcher.lookup.is_resident else copied_pieces(rows, reading.batch_bytes)
