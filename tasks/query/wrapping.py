"""The base of the readers that change the rows of one other reader."""

from shardmill.storage.columns.types import Schema, Type
from shardmill.storage.inputs import InputFile
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.readers.base import Probe, Reader


class WrappingReader(Reader):
    """Leaves to the inner reader all that depends on the files' format."""

    def __init__(self, inner: Reader) -> None:
        super().__init__(ReadOptions(), reference=inner.reference)
        self._inner = inner

    def probe(self, file: InputFile, section: bytes | None = None) -> Probe:
        return self._inner.probe(file, section)

    def settle(self, types: frozenset[Type]) -> Type | None:
        return self._inner.settle(types)

    def check_append(self, stored: Schema, wider: Schema) -> None:
        self._inner.check_append(stored, wider)
