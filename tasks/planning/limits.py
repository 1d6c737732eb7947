"""Refuse a job that cannot fit, before it is cut up. A small file can declare petabytes."""

import shutil

from shardmill.storage.errors import StorageError, UsageError
from shardmill.storage.stores import is_url

MAX_SHARDS = 2_000_000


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
