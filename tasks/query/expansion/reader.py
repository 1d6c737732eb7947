"""What the readers share that make new rows out of those of another reader."""

import contextlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from msgspec.structs import replace

from shardmill.storage.columns.types import Schema, Type
from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.inputs import InputFile, some_of
from shardmill.tasks.jobs.expansions import Expansion
from shardmill.tasks.query.columns import subset
from shardmill.tasks.query.errors import StepError
from shardmill.tasks.query.expansion.arguments import describe_expansion
from shardmill.tasks.query.wrapping import WrappingReader, has_rows
from shardmill.tasks.readers.base import (
    Cut,
    Layout,
    Probed,
    Reader,
    Reading,
)

How = TypeVar("How", bound=Expansion)

_TRIAL_BYTES = 64 << 20


class ExpandingReader(WrappingReader, Generic[How]):
    """Makes new rows out of those of another reader, whose probes and decision it keeps."""

    def __init__(self, inner: Reader, how: How) -> None:
        super().__init__(inner)
        self._how = how

    @property
    @abstractmethod
    def _named(self) -> tuple[str, ...]:
        """The columns that a file must have."""

    @abstractmethod
    def _check_types(self, kinds: dict[str, Type]) -> None:
        """Raise `StepError` if a file's columns do not suit."""

    def _try_on(self, files: Sequence[tuple[InputFile, Cut]], decision: bytes) -> None:
        """Raise `UsageError` if these files, whose columns suit, cannot be what the user meant."""

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        note = f"Then: {describe_expansion(self._how)}."
        if earlier:
            earlier = replace(earlier, notes=tuple(other for other in earlier.notes if other != note))
        layout = self._inner.arrange(files, earlier)
        if not earlier:
            self._check(files, layout.decision)
        return replace(layout, notes=(*layout.notes, note))

    def _check(self, files: Sequence[Probed], decision: bytes) -> None:
        """What fits no file is a wrong call. If it fits some, the plan fails the others by name."""
        faults, fitting = [], []
        for probed in files:
            with contextlib.suppress(InputError):
                cut = self._inner.cut(probed, decision, _TRIAL_BYTES)
                try:
                    fitting += [(probed.file, cut)] * (has_rows(cut) and self._fits(cut))
                except StepError as error:
                    faults.append(f"{error} (in {probed.file.name})")
        if fitting:
            with contextlib.suppress(InputError):
                self._try_on(fitting, decision)
        elif faults:
            raise UsageError(faults[0])

    def _fits(self, cut: Cut) -> bool:
        """Tell whether a file's columns suit. If they do not and it has rows, raise `StepError`."""
        kinds = dict(cut.schema.fields)
        try:
            if lacking := [name for name in self._named if name not in kinds]:
                raise StepError(
                    f"there is no column {lacking[0]!r} for `{describe_expansion(self._how)}`: "
                    f"choose from {some_of(kinds, 20)}"
                )
            self._check_types(kinds)
        except StepError:
            if has_rows(cut):
                raise
            return False
        return True

    def _narrowed(self, reading: Reading, schema: Schema) -> Reading:
        """Ask the inner reader for those of a file's columns that are wanted, in the types of `schema`."""
        if reading.columns is None:
            return reading._replace(schema=schema)
        names = reading.columns.union(self._named)
        schema = subset(schema, names)
        return reading._replace(schema=schema, columns=names.union(schema.names))
