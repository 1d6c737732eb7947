"""The base of readers whose inputs are not plain files: tables, databases and streams."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardmill.storage.errors import (
    InputError,
    ShardmillError,
    SnapshotLost,
    StorageError,
    TransientError,
    UsageError,
)
from shardmill.storage.inputs import InputFile
from shardmill.storage.secrets import redact
from shardmill.tasks.jobs.faults import is_transient
from shardmill.tasks.readers.base import Constant, Probe, Reading, Rows, Split
from shardmill.tasks.readers.stream import StreamReader


class ListedInput(NamedTuple):
    """One piece of a table or stream that can be read alone: a data file, a fragment, a range of keys."""

    name: str  # The `_source` of its rows, unless the dataset has one of that name. Begin with the table's.
    stamp: str  # Changes when its rows do, so it covers all that they depend on, such as deletion files.
    pin: bytes = b""  # What to read, and at which version. It is stored, so it may hold no secret.
    size: int = 0  # Stored bytes, if known. Another size counts as a change.


class ListingRequest(NamedTuple):
    address: str  # The table's folder, or its URL without secrets: see `secrets_of`.
    mode: str  # The save mode, or "peek" if only the first rows are wanted, and none will be stored.
    held: Sequence[ListedInput]  # What the dataset already has from this address.


class ListingReader(StreamReader):
    """A reader that lists its own inputs, all at one pinned version.

    Write `list_inputs` and `batches`. The other methods get each input as an `InputFile`, with its `address`
    and `pin`. Raise `InputError` for a fault of one input, which the user may skip, and `TransientError` for
    one that may pass. Any other error stops the job. Secrets are blanked out of them all.
    """

    allows_no_bytes = True

    @abstractmethod
    def list_inputs(self, request: ListingRequest) -> Sequence[ListedInput]:
        """Pin the present version, and return all of its inputs in row order. There must be at least one.

        Include those of `request.held` that still stand, with their stamps unchanged. `sync` drops the rows
        of any that is left out, and `append` refuses.
        """

    def has_changed(self, file: InputFile) -> bool:
        """Whether the input's pinned version can no longer be read. It is asked after each probe and read."""
        return False

    def find(self, address: str, mode: str, known: Sequence[InputFile]) -> list[InputFile]:
        """List the inputs at an address, as jobs record them. `known` are a dataset's own."""
        own = [file for file in known if file.address == address]
        held = [ListedInput(file.path or file.name, file.stamp, file.pin, file.size) for file in own]
        with _client_errors(address):
            listed = self.list_inputs(ListingRequest(address, mode, held))
        if not listed:
            raise UsageError(f"{address} holds nothing to read: check the address")
        return [
            InputFile(address, name, size, stamp, address=address, pin=pin)
            for name, stamp, pin, size in listed
        ]

    def probe(self, file: InputFile, section: bytes | None = None) -> Probe:
        with self._pinned(file):
            return super().probe(file, section)

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        with self._pinned(file):
            yield from super().read(file, split, reading)

    @contextlib.contextmanager
    def _pinned(self, file: InputFile) -> Iterator[None]:
        if not file.address:
            raise InputError(f"it is a plain file, which the {self.options.reader} reader does not read")
        with _client_errors(file.address):
            try:
                yield
            except Exception:
                self._check_pin(file)  # A lost version is the better explanation of any error.
                raise
            self._check_pin(file)

    def _check_pin(self, file: InputFile) -> None:
        if self.has_changed(file):
            raise SnapshotLost(
                f"the version of {file.address} that was being read is gone: run again to read the new one"
            )


@contextlib.contextmanager
def _client_errors(address: str) -> Iterator[None]:
    """Raise any error as one of ours, with no secret in its message or its traceback."""
    try:
        yield
    except ShardmillError as error:
        error.args = (redact(str(error)),)
        raise error from None
    except Exception as error:
        kind = TransientError if is_transient(error) or isinstance(error, ConnectionError) else StorageError
        raise kind(f"cannot read {address} ({type(error).__name__}: {redact(str(error))})") from None
