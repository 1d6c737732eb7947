"""The settings of a job."""

import sys
from typing import Annotated, Literal

import msgspec

from shardmill.storage.records import FORMAT_VERSION


class ReadOptions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    reader: str | None = None  # None: chosen from the files' extensions and signatures.
    rows: Literal["auto", "slices", "whole"] = "auto"
    axis: int | str | None = None  # A number or a dimension's name. None: the first, or a convention's.
    groups: str | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    constant: tuple[str, ...] = ()
    attach: tuple[str, ...] = ()
    nest: bool = False
    raw: bool = False
    reader_options: dict[str, str] = {}  # One reader's own, such as a CSV delimiter.
    # The stored format version whose rules read the files. A dataset keeps the one that it began with.
    revision: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        # msgspec leaves out a default only if it is that very object, and equal options must have one digest.
        msgspec.structs.force_setattr(self, "rows", sys.intern(self.rows))


class WriteOptions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """None stands for the default, or for the dataset's own setting when one is being extended."""

    format: Literal["arrow", "parquet"] | None = None
    compression: Literal["none", "lz4", "zstd", "snappy", "gzip", "brotli"] | None = None
    tensors: Literal["arrow", "lists"] | None = None


class RunOptions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Settings that leave the rows as they are, and so are no part of a job's identity."""

    mode: Literal["create", "append", "sync", "overwrite", "ignore"] = "create"
    on_error: Literal["fail", "skip"] = "fail"
    shard_size: Annotated[int, msgspec.Meta(gt=0)] | None = None
    workers: Annotated[int, msgspec.Meta(gt=0)] | None = None  # How many processes to plan for.
    queue: str | None = None
    time_limit: Annotated[float, msgspec.Meta(gt=0)] | None = None  # Seconds for one probe or shard.
