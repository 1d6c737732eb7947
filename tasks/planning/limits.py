"""Refuse a job that cannot fit, before it is cut up. A small file can declare petabytes."""

import shutil
from collections.abc import Sequence

from shardmill.storage.dataset.receipts import Receipt
from shardmill.storage.errors import StorageError, UsageError
from shardmill.storage.inputs import InputFile, some_of
from shardmill.storage.stores import is_url
from shardmill.tasks.jobs.query import Query, Scan, scans_in
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.planning.listing import Listing
from shardmill.tasks.readers.settings import common_settings

MAX_SHARDS = 2_000_000
FREE_DECLARED_BYTES = 64 << 30  # No smaller job is refused for its expansion.
MAX_EXPANSION = 100_000  # As for video, which compresses best.


def check_size(
    spec: JobSpec, listing: Listing, nbytes: int, receipts: list[Receipt], shard_size: int = 0
) -> None:
    """Refuse a job that would write about `nbytes`, with what its `receipts` cover, if that is too much."""
    writes = spec.action != "inspect"
    # Compression, a step that filters, or a store leaves the output's size or the room for it unknown.
    is_plain = listing.encoding.compression == "none" and isinstance(listing.query, Scan)
    is_measurable = is_plain and not listing.export and not is_url(spec.output)
    if writes and is_measurable:
        _check_free_space(spec.output, nbytes - sum(receipt.part.file.nbytes for receipt in receipts))
    if shard_size and nbytes > shard_size * MAX_SHARDS:
        raise UsageError(
            f"the inputs declare {nbytes / 1e9:,.0f} GB, past the limit of {MAX_SHARDS:,} shards: "
            "raise --shard-size, or convert fewer at a time"
        )
    if writes and listing.fresh and not is_measurable:
        _check_expansion(listing.query, listing.fresh, nbytes)


def _check_free_space(output: str, nbytes: int) -> None:
    if nbytes > (free := shutil.disk_usage(output).free):
        raise StorageError(
            f"the output needs about {nbytes / 1e6:,.0f} MB, but the disk of {output} has "
            f"{free / 1e6:,.0f} MB free: make room, or use --compression zstd"
        )


def _check_expansion(query: Query, files: Sequence[InputFile], nbytes: int) -> None:
    """Refuse files that declare far more than they can hold."""
    if nbytes <= FREE_DECLARED_BYTES or any(file.own.address for file in files):
        return
    stored = sum(each.size for file in files for each in (file.own, *file.own.needed_files()))
    asked = [common_settings(scan.read).max_expansion for scan in scans_in(query)]
    if nbytes > stored * (limit := max([MAX_EXPANSION, *asked])):
        names = some_of([file.name for file in files])
        raise UsageError(
            f"the inputs declare {nbytes / 1e9:,.0f} GB, over {limit:,} times their stored size, which is "
            f"the limit: check {names}, or raise --reader-option max_expansion"
        )
