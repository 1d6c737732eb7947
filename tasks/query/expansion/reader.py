"""The base of the readers that make new rows."""

import contextlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from msgspec.structs import replace

from shardmill.storage.columns.types import Schema, Type
from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.jobs.expansions import Expansion
from shardmill.tasks.query.errors import StepError, no_such_column
from shardmill.tasks.query.expansion.arguments import describe_expansion
from shardmill.tasks.query.wrapping import WrappingReader, has_rows, narrowed, trial_cuts
from shardmill.tasks.readers.base import (
    Cut,
    Layout,
    Probed,
    Reader,
    Reading,
)

How = TypeVar("How", bound=Expansion)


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
        """Raise `UsageError` if the expansion fits no file. If it fits some, the others will fail by name."""
        faults, fitting = [], []
        for file, cut in trial_cuts(self._inner.cut, files, decision):
            try:
                if has_rows(cut) and self._fits(cut):
                    fitting.append((file, cut))
            except StepError as error:
                faults.append(f"{error} (in {file.name})")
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
                raise StepError(no_such_column(lacking[0], f"`{describe_expansion(self._how)}`", kinds))
            self._check_types(kinds)
        except StepError:
            if has_rows(cut):
                raise
            return False
        return True

    def _narrowed(self, reading: Reading, schema: Schema) -> Reading:
        """Ask the inner reader for those of a file's columns that are wanted, in the types of `schema`."""
        names = None if reading.columns is None else reading.columns.union(self._named)
        return narrowed(reading._replace(schema=schema), names)
