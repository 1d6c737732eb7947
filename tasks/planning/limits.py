"""Refuse a job that cannot fit, before it is cut up. A small file can declare petabytes."""

import shutil
from collections.abc import Sequence

from shardmill.storage.errors import StorageError, UsageError
from shardmill.storage.inputs import InputFile, some_of
from shardmill.storage.stores import is_url
from shardmill.tasks.jobs.query import Query, scans_in
from shardmill.tasks.readers.settings import Settings, parse_settings

MAX_SHARDS = 2_000_000
FREE_DECLARED_BYTES = 64 << 30  # No smaller job is refused for its expansion.
MAX_EXPANSION = 100_000  # As for video, which compresses best.


def check_shard_count(nbytes: int, shard_size: int) -> None:
    if nbytes > shard_size * MAX_SHARDS:
        raise UsageError(
            f"the inputs declare {nbytes / 1e9:,.0f} GB, past the limit of {MAX_SHARDS:,} shards: "
            "raise --shard-size, or convert fewer at a time"
        )


def check_free_space(output: str, nbytes: int) -> None:
    if not is_url(output) and nbytes > (free := shutil.disk_usage(output).free):
        raise StorageError(
            f"the output needs about {nbytes / 1e6:,.0f} MB, but the disk of {output} has "
            f"{free / 1e6:,.0f} MB free: make room, or use --compression zstd"
        )


def check_expansion(query: Query, files: Sequence[InputFile], nbytes: int) -> None:
    """Refuse files that declare far more than they can hold, for outputs that have no free space to check."""
    if nbytes <= FREE_DECLARED_BYTES or any(file.own.address for file in files):
        return
    stored = sum(each.size for file in files for each in (file.own, *file.own.needed_files()))
    asked = [
        parse_settings(Settings, {name: text}, None).max_expansion
        for scan in scans_in(query)
        for name, text in scan.read.reader_options.items()
        if name.replace("-", "_") == "max_expansion"
    ]
    if nbytes > stored * (limit := max([MAX_EXPANSION, *asked])):
        names = some_of([file.name for file in files])
        raise UsageError(
            f"the inputs declare {nbytes / 1e9:,.0f} GB, over {limit:,} times their stored size, which is "
            f"the limit: check {names}, or raise --reader-option max_expansion"
        )
