"""Notice a column of a text file that changes type part-way, where that would change what steps compute.

A column that the frame keeps widens the job's schema, and its rows are read again. Nothing does that for one
that is only computed on, so `astype(str)` would give "1" for some rows and "1.0" for others.
"""

from collections.abc import Sequence

import pyarrow as pa

from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.types import TEXT, Scalar, Schema, innermost, is_number
from shardmill.storage.errors import InputError
from shardmill.tasks.jobs.steps import Step, calls_in
from shardmill.tasks.query.steps.analysis import Needs

_TELL_INTEGERS_FROM_FLOATS = ("floor_divide", "remainder")  # By what they give for a zero.


class DriftCheck:
    def __init__(self, steps: Sequence[Step], needs: Needs, elsewhere: Schema | None) -> None:
        """Watch one split. `elsewhere` has the types that the file's other splits assume, if it has any."""
        self._watched = needs.columns(None) - set(needs.copies.values())
        self._minds_numbers = any(
            call.function in _TELL_INTEGERS_FROM_FLOATS or call.options.get("dtype") == "str"
            for call in calls_in(steps)
        )
        self._first: dict[str, Scalar] = {}
        if elsewhere:
            self._note(elsewhere)

    def see(self, batch: pa.RecordBatch) -> None:
        if self._watched:
            self._note(schema_of(batch))

    def _note(self, schema: Schema) -> None:
        for name, kind in schema.fields:
            cell = innermost(kind)
            if name in self._watched and isinstance(cell, Scalar) and (cell == TEXT or is_number(cell.arrow)):
                first = self._first.setdefault(name, cell)
                if first != cell and (self._minds_numbers or TEXT in (first, cell)):
                    raise InputError(
                        f"its column {name!r} is {first} in some rows and {cell} in others, which the steps "
                        "would treat differently: convert the file as it is, and read that dataset"
                    )
