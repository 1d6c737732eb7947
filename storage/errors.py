"""Every error that shardmill raises on purpose. Messages name the cause and the remedy."""


class ShardmillError(Exception):
    """The root of shardmill's errors."""

    exit_status = 1


class UsageError(ShardmillError, ValueError):
    """The call was wrong or ambiguous, so nothing was converted."""

    exit_status = 2


class InputError(ShardmillError):
    """One file cannot be converted, and trying again will not help.

    Whoever catches it adds the file's name, so that failures can be grouped by their message.
    """


class StorageError(ShardmillError):
    """The output cannot be read or written until someone acts: a full disk, a damaged manifest."""


class SnapshotLost(StorageError):
    """The version that a job pinned can no longer be read. The job starts again, and skips no input."""


class TransientError(ShardmillError):
    """An I/O failure that may pass if tried again."""


class MissingExtraError(InputError):
    """An optional dependency is needed."""

    def __init__(self, purpose: str, extra: str) -> None:
        super().__init__(
            f"{purpose} needs the '{extra}' extra: run pip install '.[{extra}]' in shardmill's folder"
        )
