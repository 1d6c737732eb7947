"""Find in storage the work that a job did before its present round, so that its figures are of the whole."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shardmill.storage import records
from shardmill.storage.dataset.manifest import Part, PartFile
from shardmill.storage.dataset.receipts import Receipt
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import Due, StageName, Unit
from shardmill.tasks.planning.listing import ExportGoal
from shardmill.tasks.sinks.export.publications import Written, latest_publication
from shardmill.tasks.sinks.export.resuming import open_journal
from shardmill.worker.queue.ledger.changes import misses_round
from shardmill.worker.queue.ledger.records import NOTHING_KEPT, Kept


class NextStage(NamedTuple):
    """The units that are due, and the parts that the output keeps."""

    due: Due
    kept: Kept = NOTHING_KEPT


class _Listed(msgspec.Struct):
    export: ExportGoal | None = None


class _Planned(msgspec.Struct):
    """The fields of a `CommitPlan` that are needed here. The others may be large."""

    order: list[Part | str]
    listing: _Listed


def add_earlier_work(job: RunState, due: Due, stage: StageName) -> NextStage:
    """Complete what is due with the finished shards, their rows, and the parts that the output keeps.

    `stage` is the latest that the job has begun.
    """
    if not due.plan:
        return NextStage(due)
    table, finished = due.units[0].table, due.finished
    if misses_round(stage, due) and (last := job.last_round()):
        table, finished = last.table, last.units
    if due.plan.rows is None:
        finished = job.store.for_each(lambda unit: _with_rows(job, unit), finished)
    return NextStage(replace(due, finished=finished), _kept(job, table))


def _with_rows(job: RunState, unit: Unit) -> Unit:
    """Give a finished unit the rows that its receipt counts."""
    receipt = records.find(job.store, job.staged(f"receipts/{unit.id}.json"), Receipt)
    return replace(unit, rows=receipt.part.file.rows) if receipt else unit


def _kept(job: RunState, table: str) -> Kept:
    """Count the parts of the output that the plan in this table leaves as they are."""
    planned = records.find(job.store, f"{table}.then", _Planned) if table and job.generation > 1 else None
    if planned is None:
        return NOTHING_KEPT
    files: Sequence[PartFile | Written] = [entry.file for entry in planned.order if isinstance(entry, Part)]
    if (goal := planned.listing.export) and goal.schema and (latest := latest_publication(open_journal(job))):
        files = latest.contents.shards
    return Kept(len(files), sum(file.rows for file in files), sum(file.nbytes for file in files))
