"""Say what is wrong with a file in a few words, with a remedy."""

from shardmill.storage.errors import InputError, ShardmillError

# h5py maps HDF5's failures onto these.
_LIBRARY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)
_NOT_DAMAGE = {
    "already open for write": "a program is writing the file; if none is, run h5clear -s on it",
    "no write intent": "HDF5 cannot fill unwritten chunks with a variable-length value unless it may write "
    "to the file; write the missing rows, or leave the dataset out with --exclude",
}


class NoSuchPath(InputError, KeyError):
    """The file has no object at a path.

    It is also a `KeyError`, for callers that expect some to be absent.
    """

    def __str__(self) -> str:
        return f"the file has no object named {self.args[0]}, so it may be damaged; restore it from a copy"


class Unexpected(Exception):
    """A fast path has met something that it does not cover, so h5py takes over.

    The message, if any, says what is damaged should h5py fail too.
    """


class Corrupt(Exception):
    """Damage that h5py must not be shown, since it might hang, crash or read stray memory."""


def truncated(detail: str) -> InputError:
    return InputError(f"the file is truncated ({detail}); copy it again, or wait until it is fully written")


def damaged(detail: str) -> InputError:
    return InputError(f"the file is damaged ({detail}); restore it from a copy")


class Explained:
    """Turns what h5py and direct reads raise for a bad file into an `InputError`.

    `label` names what is being read, and `suspicion` is a better account of any damage than h5py's.
    """

    def __init__(self, label: str = "", suspicion: str = "") -> None:
        self._label, self._suspicion = label, suspicion

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, EOFError):
            raise truncated(self._about(str(error))) from None
        if isinstance(error, Corrupt):
            raise damaged(self._about(str(error))) from None
        # An error with a number comes from the system, and may pass.
        is_known = isinstance(error, ShardmillError) or getattr(error, "errno", None)
        if isinstance(error, _LIBRARY_ERRORS) and not is_known:
            message = str(error.args[0]) if error.args else type(error).__name__
            for symptom, explanation in _NOT_DAMAGE.items():
                if symptom in message:
                    raise InputError(self._about(explanation)) from None
            detail = message.partition("(")[2].removesuffix(")") or message
            if "filter returned failure" in detail:
                detail = "a chunk cannot be decompressed or fails its checksum"
            raise damaged(self._about(self._suspicion or detail)) from None

    def _about(self, detail: str) -> str:
        return f"{self._label}: {detail}" if self._label else detail
