"""Tell apart what goes wrong while a file is read: the file, the moment, or the whole job."""

import contextlib
import errno
import logging
import os
from collections.abc import Iterator

from shardmill.storage.errors import InputError, ShardmillError, TransientError
from shardmill.storage.inputs import Failure, InputFile
from shardmill.storage.stores import is_url

log = logging.getLogger(__name__)

_PASSING = {
    errno.EIO,
    errno.ESTALE,
    errno.EAGAIN,
    errno.ETIMEDOUT,
    errno.ECONNRESET,
    errno.EMFILE,
    errno.ENFILE,
}
_CHANGED = "it changed or vanished while it was being read: run again once it is complete"


def is_transient(error: BaseException) -> bool:
    """Whether trying again may help."""
    return isinstance(error, TransientError | MemoryError) or getattr(error, "errno", None) in _PASSING


@contextlib.contextmanager
def blame(file: InputFile, failures: list[Failure]) -> Iterator[None]:
    """Record a fault of this file, or a change to it, and carry on with the next."""
    cause = None
    try:
        yield
    except InputError as error:
        cause = str(error)
    except Exception as error:
        if isinstance(error, ShardmillError) or is_transient(error):
            raise
        # Libraries raise errors of every kind for a damaged file.
        log.debug("reading %s failed", file.name, exc_info=True)
        detail = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        cause = f"it cannot be read ({detail}): check that it is whole and readable"
    # Also after a probe, which is kept under the file's fingerprint and must not describe another version.
    if file.has_changed():
        _check_mounted((file.via.file if file.via else file).root)
        cause = _CHANGED if file.stamp else "it is a link to a file that does not exist: repair or remove it"
    if cause:
        failures.append(Failure(file.name, cause))


def _check_mounted(folder: str) -> None:
    """Stop the job if an input folder is gone or empty, so that none of its files is skipped for that."""
    if not is_url(folder) and _is_bare(folder):
        raise TransientError(f"{os.uname().nodename} cannot see the input folder {folder}: is it mounted?")


def _is_bare(folder: str) -> bool:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        return not any(entries)
    return True


class Watcher:
    """Hears how a running unit is getting on."""

    def reading(self, file: str) -> None:
        """A file is about to be read."""

    def wrote(self, rows: int, nbytes: int) -> None:
        """The totals of this attempt so far."""
