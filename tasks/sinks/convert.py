"""The convert stage: hand one shard to the job's sink, and store its receipt."""

import os
import time

from shardmill.storage import records
from shardmill.storage.dataset.receipts import Receipt
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import Unit
from shardmill.tasks.planning.shards import ShardPlan, ShardSplit
from shardmill.tasks.sinks.registry import open_sink
from shardmill.tasks.sinks.shard_rows import Abandoned, ShardRows


def convert_shard(job: RunState, unit: Unit, watcher: Watcher) -> None:
    """Write a shard, again if its rows need a wider schema, and store its receipt or its failures."""
    started = time.monotonic()
    receipt_key = job.staged(f"receipts/{unit.id}.json")
    if job.store.stat(receipt_key):
        return None
    shard_plan, splits = job.shared(unit.table, ShardPlan), job.instructions(unit, list[ShardSplit])
    sink, schema, widened_by = open_sink(job), shard_plan.schema, None
    notes: list[str] = []
    while True:
        shard = ShardRows(shard_plan, splits, schema, watcher)
        try:
            part = sink.write(f"{unit.id}-{os.urandom(4).hex()}", shard)
            break
        except Abandoned:
            if shard.failures:
                return job.record_failures(unit.id, shard.failures)
            schema, widened_by, notes = shard.schema, shard.widened_by, notes + shard.notes
    ids = [records.digest(split) for split in splits]
    seconds, unmatched = time.monotonic() - started, dict(shard.workspace.unmatched)
    receipt = Receipt(unit.id, shard_plan.basis, ids, part, schema, widened_by, seconds, unmatched, notes)
    if not records.save(job.store, receipt_key, receipt):
        sink.discard(part)
    return None
