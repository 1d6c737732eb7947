"""The options of a job, each defined once: its type, its default and its help.

The command line and `help()` show every field that has a `Help`.
After a change, run `make keywords`, which rewrites the types that editors see.
"""

import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from shardmill.storage.errors import UsageError
from shardmill.storage.secrets import is_secret


class Help(NamedTuple):
    """How an option is shown to users."""

    text: str
    metavar: str = ""  # What stands for its value on the command line. A SIZE may be written as `64MB`.
    default: str = ""  # What happens without it, if the field's own default does not say.
    flag: str = ""  # On the command line, if that is not the field's name.


POSITIVE = msgspec.Meta(gt=0)


class ReadOptions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    reader: Annotated[str | None, Help("The files' format.", "NAME", "from extension or signature")] = None
    rows: Annotated[
        Literal["auto", "slices", "whole"], Help("A row is a slice along axis 0, or a whole item.")
    ] = "auto"
    axis: Annotated[
        int | str | None,
        Help("Cut rows along this axis or named dimension.", "N|NAME", "the first, or a convention's"),
    ] = None
    groups: Annotated[
        str | None, Help("Make each matching group or dataset an item, not each file.", "PATTERN")
    ] = None
    include: Annotated[tuple[str, ...], Help("Keep only what matches.", "GLOB")] = ()
    exclude: Annotated[tuple[str, ...], Help("Leave out what matches.", "GLOB")] = ()
    constant: Annotated[
        tuple[str, ...], Help("Store what matches once for its item, not as a column.", "GLOB")
    ] = ()
    attach: Annotated[tuple[str, ...], Help("Repeat matching constants onto every row.", "GLOB")] = ()
    align: Annotated[
        Literal["outer", "inner", "none"] | None,
        Help("If files label an axis differently: all the labels, the shared ones, or by position."),
    ] = None
    nest: Annotated[bool, Help("Store obs/qpos as the field qpos of a struct obs.")] = False
    raw: Annotated[bool, Help("Apply no convention: keep every dataset as stored.")] = False
    reader_options: Annotated[
        dict[str, str],
        Help("The reader's own settings, such as a CSV delimiter.", "NAME=VALUE", flag="--reader-option"),
    ] = {}
    # The stored format version whose rules read the files. A dataset keeps the one that it began with.
    revision: int = 2  # Stored queries leave out a default, so this one must never change.

    def __post_init__(self) -> None:
        # msgspec leaves out a default only if it is that very object, and equal options must have one digest.
        msgspec.structs.force_setattr(self, "rows", sys.intern(self.rows))


class WriteOptions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How the parts are encoded. None stands for the default, or for an existing dataset's own."""

    format: Annotated[
        Literal["arrow", "parquet"] | None, Help("The format of the parts.", default="arrow")
    ] = None
    compression: Annotated[
        Literal["none", "lz4", "zstd", "snappy", "gzip", "brotli"] | None,
        Help("The codec of the parts.", default="none for Arrow, zstd for Parquet"),
    ] = None
    tensors: Annotated[
        Literal["arrow", "lists"] | None, Help("Arrow's tensor type, or nested lists.", default="arrow")
    ] = None


class RunOptions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Settings that leave the rows as they are, and so are no part of a job's identity."""

    mode: Annotated[
        Literal["create", "append", "sync", "overwrite", "ignore"],
        Help("What to do if the output holds a dataset."),
    ] = "create"
    delete: Annotated[bool, Help("Let sync drop rows even where that looks like an absent disk.")] = False
    on_error: Annotated[Literal["fail", "skip"], Help("Whether to leave out files that fail.")] = "fail"
    shard_size: Annotated[
        Annotated[int, POSITIVE] | None, Help("Most data in one part.", "SIZE", "up to 256MiB")
    ] = None
    workers: Annotated[Annotated[int, POSITIVE] | None, Help("Processes to use.", "N", "one per core")] = None
    queue: Annotated[str | None, Help("The queue whose workers are to run it.", "NAME")] = None
    time_limit: Annotated[
        Annotated[float, POSITIVE] | None,
        Help("Seconds allowed for one probe or shard.", "SECONDS", "300, plus 1 per MB"),
    ] = None


class ExportOptions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    sink_options: Annotated[
        dict[str, str],
        Help("The sink's own settings, such as a table's name.", "NAME=VALUE", flag="--sink-option"),
    ] = {}
    state: Annotated[
        str | None, Help("The folder or URL for the job's own records.", "PLACE", "the output, if a folder")
    ] = None


def _as_text(value: object) -> str:
    """Return the value of a reader's or a sink's option as the text that the command line would give."""
    return value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=str).decode()


def as_settings(option: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a reader's or a sink's settings as a job stores them. Raises `UsageError` if one is a secret."""
    if secret := next(filter(is_secret, map(str, given)), None):
        raise UsageError(f"{option} are stored, so {secret} cannot be one of them: use the environment")
    return {str(name): _as_text(value) for name, value in given.items()}
