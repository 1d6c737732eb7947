"""The serial stages of a job that writes rows. Each stores the next round, or ends the run."""

import contextlib
import gc
from collections import Counter
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from shardmill.storage import records
from shardmill.storage.dataset.manifest import Origin, Part
from shardmill.storage.dataset.receipts import Receipt
from shardmill.storage.errors import TransientError
from shardmill.storage.inputs import Failure, natural_order
from shardmill.tasks.jobs.query import exchanges_rows
from shardmill.tasks.jobs.state import CommitGoal, Round, RunState
from shardmill.tasks.jobs.units import Outcome, PlanSummary
from shardmill.tasks.planning import probe
from shardmill.tasks.planning.dependencies import changed_since_probed
from shardmill.tasks.planning.listing import Listing
from shardmill.tasks.planning.plan import Plan, settle_and_plan
from shardmill.tasks.planning.shards import ShardPlan
from shardmill.tasks.readers.base import Probed
from shardmill.tasks.sinks.base import Commit
from shardmill.tasks.sinks.registry import open_sink


class CommitPlan(msgspec.Struct, frozen=True):
    """What the commit needs from the plan."""

    origin: Origin | None
    order: list[Part | str]
    failures: list[Failure]
    listing: Listing  # As the probes completed it.
    unmatched: dict[str, int] = {}  # In joins whose rows have been exchanged already.


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the garbage collector, whose search of the records of each file takes a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def list_inputs(job: RunState) -> Outcome | None:
    """Decide what to read, and start the round that probes it."""
    listing = open_sink(job).compare()
    if isinstance(listing, Outcome):
        return listing
    job.begin(CommitGoal(listing.generation, listing.change))
    if job.generation == listing.generation:
        if not records.save(job.store, job.own("listing"), listing):
            listing = _listing(job)
        work = probe.first_probes(job, listing.fresh, listing.query)
        probe.forget_stale_probes(job, work)
        job.add_round(1, work, listing.query, "plan")
    return None


def _listing(job: RunState) -> Listing:
    return records.load(job.store, job.own("listing"), Listing)


@_without_collection()
def plan(job: RunState, last: Round) -> Outcome | None:
    """Start the round that converts the shards, or first one that probes sections or exchanges rows."""
    listing = _listing(job)
    found: dict[str, Probed] = {}
    probe.collect(job, probe.first_probes(job, listing.fresh, listing.query), found)
    sections = probe.section_probes(job, list(found.values()), listing.query)
    if sections and last.number == 1:
        job.add_round(2, sections, listing.query, "plan")
        return None
    probe.collect(job, sections, found)
    if not exchanges_rows(listing.query):
        return _start_converting(job, last, *settle_and_plan(job, listing, list(found.values())))
    from shardmill.tasks.exchange.running import JobExchanges

    # The other inputs' rows are spilled, but their order would change with a repair, so no part is written.
    must_stop = job.spec.options.on_error == "fail" and job.spec.action != "inspect"
    exchanges = JobExchanges(job, listing.fresh)
    planned = exchanges.attempt(
        lambda: settle_and_plan(job, listing, list(found.values()), exchanges), last.number + 1, "plan"
    )
    if planned and must_stop and (failed := job.failures()):
        return _failed(_in_order(failed), len(listing.fresh), planned[1].summary)
    return planned and _start_converting(job, last, *planned, exchanges.unmatched)


def _start_converting(
    job: RunState, last: Round, listing: Listing, made: Plan, unmatched: dict[str, int] | None = None
) -> Outcome | None:
    open_sink(job).check(listing, made.shard_plan.schema)
    notes = open_sink(job).notes(made.shard_plan.schema, made.summary)
    summary = replace(made.summary, notes=[*made.summary.notes, *notes])
    if job.spec.action == "inspect":
        return Outcome(
            "inspected", exit_status=int(bool(summary.failures)), failures=summary.failures, plan=summary
        )
    commit_plan = CommitPlan(made.origin, made.order, summary.failures, listing, unmatched or {})
    job.add_round(last.number + 1, made.work, made.shard_plan, "commit", summary, commit_plan)
    return None


def commit(job: RunState, last: Round) -> Outcome | None:
    """Commit the shards if each has a receipt that holds and a part in place. Otherwise plan again."""
    sink, shard_plan = open_sink(job), job.shared(last.table, ShardPlan)
    planned = records.load(job.store, f"{last.table}.then", CommitPlan)
    # The plan's own list counts, since this machine may not see the records behind it yet.
    failed = {failure.file: failure.cause for failure in planned.failures}
    if job.failures().keys() - failed.keys():
        return plan(job, last)
    keys = {unit.id: job.staged(f"receipts/{unit.id}.json") for unit in last.units}
    try:
        receipts = dict(zip(keys, records.load_all(job.store, list(keys.values()), Receipt), strict=True))
    except FileNotFoundError as error:
        if sink.is_decided():
            return sink.finish()
        raise TransientError(f"neither the receipt nor the failure of a shard is in sight: {error}") from None
    if any(receipt.schema != shard_plan.schema for receipt in receipts.values()):
        return plan(job, last)
    if lost := {part.file for part in sink.lost([receipt.part for receipt in receipts.values()])}:
        if sink.is_decided():  # Then its files are on their way, not lost.
            return replace(sink.finish(), plan=last.plan)
        job.store.delete(keys[shard] for shard, receipt in receipts.items() if receipt.part.file in lost)
        return plan(job, last)
    listing = planned.listing
    if changed := changed_since_probed(listing.fresh, failed):
        job.record_failures("plan", changed)
        return plan(job, last)
    failures = _in_order(failed)
    is_all_lost = not listing.carried and not planned.order
    if failures and (job.spec.options.on_error == "fail" or is_all_lost):
        return _failed(failures, len(listing.fresh), last.plan)
    parts = [entry if isinstance(entry, Part) else receipts[entry].part for entry in planned.order]
    outcome = sink.commit(Commit(listing, shard_plan.schema, planned.origin, parts, failed))
    unmatched = Counter(planned.unmatched)
    for receipt in receipts.values():
        unmatched.update(receipt.unmatched)
    return (
        replace(outcome, failures=failures)
        if outcome.state == "unchanged"
        else replace(outcome, plan=last.plan, unmatched=dict(unmatched))
    )


def _in_order(failed: dict[str, str]) -> list[Failure]:
    return [Failure(file, failed[file]) for file in sorted(failed, key=natural_order)]


def _failed(failures: list[Failure], files: int, summary: PlanSummary | None) -> Outcome:
    message = f"{len(failures):,} of {files:,} files failed, so nothing was committed."
    if len(failures) < files:
        message += " The others' work is kept: run again after a repair, or with --on-error skip."
    return Outcome("failed", message, 1, failures, plan=summary)
