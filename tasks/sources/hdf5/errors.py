"""Say what is wrong with a file in a few words, with a remedy."""

import contextlib
from collections.abc import Iterator

from shardmill.storage.errors import InputError, ShardmillError

# h5py maps HDF5's failures onto these.
LIBRARY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)


class NoSuchPath(KeyError):
    """The caller asked for a path that the file does not have."""


def truncated(detail: str) -> InputError:
    return InputError(f"the file is truncated ({detail}); copy it again, or wait until it is fully written")


def damaged(detail: object) -> InputError:
    return InputError(f"the file is damaged ({detail}); restore it from a copy")


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn what h5py and direct reads raise for a bad file into an `InputError`."""
    try:
        yield
    except EOFError as error:
        raise truncated(str(error)) from None
    except LIBRARY_ERRORS as error:
        # An error with a number comes from the system, and may pass.
        if isinstance(error, ShardmillError | NoSuchPath) or getattr(error, "errno", None):
            raise
        message = str(error.args[0]) if error.args else type(error).__name__
        if "already open for write" in message:
            raise InputError("a program is writing the file; if none is, run h5clear -s on it") from None
        raise damaged(message.partition("(")[2].removesuffix(")") or message) from None
