"""The options' types, for editors. `make keywords` writes this from tasks/jobs/options.py."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from shardmill.tasks.query.expressions.expr import Expr


class ReadKeywords(TypedDict, total=False):
    reader: str | None
    """The files' format.  [default: from extension or signature]"""
    rows: Literal["auto", "slices", "whole"] | None
    """A row is a slice along axis 0, or a whole item.  [default: auto]"""
    axis: int | str | None
    """Cut rows along this axis or named dimension.  [default: the first, or a convention's]"""
    groups: str | None
    """Make each matching group or dataset an item, not each file."""
    include: str | Sequence[str] | None
    """Keep only what matches."""
    exclude: str | Sequence[str] | None
    """Leave out what matches."""
    constant: str | Sequence[str] | None
    """Store what matches once for its item, not as a column."""
    attach: str | Sequence[str] | None
    """Repeat matching constants onto every row."""
    align: Literal["outer", "inner", "none"] | None
    """If files label an axis differently: all the labels, the shared ones, or by position."""
    nest: bool | None
    """Store obs/qpos as the field qpos of a struct obs."""
    raw: bool | None
    """Apply no convention: keep every dataset as stored."""
    reader_options: dict[str, Any] | None
    """The reader's own settings, such as a CSV delimiter."""
    set: str | Sequence[str] | Mapping[str, Any] | None
    """Add or replace a column."""
    where: str | Expr | Sequence[str | Expr] | None
    """Keep only the rows for which this is true."""
    join: str | PathLike[str] | None
    """Add the columns of the row of this table that has the same key."""
    on: str | Sequence[str] | Mapping[str, str] | None
    """A key of the join: a column's name, or OURS=THEIRS."""
    join_options: dict[str, Any] | None
    """The settings of that table's reader, such as a database's table."""
    unique: str | Sequence[str] | None
    """Keep the first row of each value of these columns."""
    sort: str | Sequence[str] | None
    """Put the rows in the order of these columns."""
    shuffle: int | None
    """Put the rows in the random order that this seed gives."""


class WriteKeywords(TypedDict, total=False):
    format: Literal["arrow", "parquet"] | None
    """The format of the parts.  [default: arrow]"""
    compression: Literal["none", "lz4", "zstd", "snappy", "gzip", "brotli"] | None
    """The codec of the parts.  [default: none for Arrow, zstd for Parquet]"""
    tensors: Literal["arrow", "lists"] | None
    """Arrow's tensor type, or nested lists.  [default: arrow]"""
    mode: Literal["create", "append", "sync", "overwrite", "ignore"] | None
    """What to do if the output holds a dataset.  [default: create]"""
    delete: bool | None
    """Let sync drop rows even where that looks like an absent disk."""
    on_error: Literal["fail", "skip"] | None
    """Whether to leave out files that fail.  [default: fail]"""
    shard_size: int | str | None
    """Most data in one part.  [default: up to 256MiB]"""
    workers: int | None
    """Processes to use.  [default: one per core]"""
    queue: str | None
    """The queue whose workers are to run it."""
    time_limit: float | None
    """Seconds allowed for one probe or shard.  [default: 300, plus 1 per MB]"""


class ConvertKeywords(ReadKeywords, WriteKeywords, total=False):
    pass


class InspectKeywords(ReadKeywords, total=False):
    shard_size: int | str | None
    """Most data in one part.  [default: up to 256MiB]"""
    workers: int | None
    """Processes to use.  [default: one per core]"""


class StoreKeywords(TypedDict, total=False):
    format: Literal["arrow", "parquet"] | None
    """The format of the parts.  [default: arrow]"""
    compression: Literal["none", "lz4", "zstd", "snappy", "gzip", "brotli"] | None
    """The codec of the parts.  [default: none for Arrow, zstd for Parquet]"""
    tensors: Literal["arrow", "lists"] | None
    """Arrow's tensor type, or nested lists.  [default: arrow]"""
    mode: Literal["create", "append", "sync", "overwrite", "ignore"] | None
    """What to do if the output holds a dataset.  [default: create]"""
    shard_size: int | str | None
    """Most data in one part.  [default: up to 256MiB]"""


class ExportKeywords(ReadKeywords, InspectKeywords, total=False):
    sink_options: dict[str, Any] | None
    """The sink's own settings, such as a table's name."""
    state: str | None
    """The folder or URL for the job's own records.  [default: the output, if a folder]"""
    mode: Literal["create", "append", "sync", "overwrite", "ignore"] | None
    """What to do if the output holds a dataset.  [default: create]"""
    on_error: Literal["fail", "skip"] | None
    """Whether to leave out files that fail.  [default: fail]"""
    queue: str | None
    """The queue whose workers are to run it."""
    time_limit: float | None
    """Seconds allowed for one probe or shard.  [default: 300, plus 1 per MB]"""
