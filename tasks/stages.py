"""The single steps between a run's parallel rounds. Each stores the next round, or ends the run."""

import contextlib
import gc
from collections.abc import Iterator

import msgspec

from shardmill.storage import records
from shardmill.storage.dataset.commit import is_decided
from shardmill.storage.dataset.manifest import Manifest, Origin, Part
from shardmill.storage.dataset.receipts import Receipt
from shardmill.storage.inputs import Failure, natural_order
from shardmill.tasks.jobs.state import CommitGoal, Round, RunState
from shardmill.tasks.jobs.units import Outcome, PlanSummary
from shardmill.tasks.planning import probe
from shardmill.tasks.planning.kept_rows import catalog_files
from shardmill.tasks.planning.listing import Listing
from shardmill.tasks.planning.modes import make_listing
from shardmill.tasks.planning.plan import make_plan
from shardmill.tasks.planning.shards import ShardPlan
from shardmill.tasks.readers.base import Probed
from shardmill.tasks.sinks.publish import after_commit, commit_parts, unchanged


class Assembly(msgspec.Struct, frozen=True):
    """What the merge needs from the plan."""

    origin: Origin | None
    order: list[Part | str]
    failures: int


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """A step keeps records for each file. Searching them for cycles would be a quarter of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def list_inputs(job: RunState) -> Outcome | None:
    listing = make_listing(job.spec, job.store)
    if isinstance(listing, Manifest):
        return unchanged(listing)
    job.begin(CommitGoal(listing.generation, listing.change))
    if job.generation == listing.generation:
        if not records.save(job.store, job.own("listing"), listing):
            listing = _listing(job)
        job.add_round(1, probe.first_probes(job, listing.fresh, listing.query), listing.query, "plan")
    return None


def _listing(job: RunState) -> Listing:
    return records.load(job.store, job.own("listing"), Listing)


@_without_collection()
def plan(job: RunState, last: Round) -> Outcome | None:
    listing = _listing(job)
    found: dict[str, Probed] = {}
    probe.collect(job, probe.first_probes(job, listing.fresh, listing.query), found)
    sections = probe.section_probes(job, list(found.values()), listing.query)
    if sections and last.number == 1:
        job.add_round(2, sections, listing.query, "plan")
        return None
    probe.collect(job, sections, found)
    made = make_plan(job, listing, list(found.values()))
    summary = made.summary
    if job.spec.action == "inspect":
        return Outcome(
            "inspected", exit_status=int(bool(summary.failures)), failures=summary.failures, plan=summary
        )
    assembly = Assembly(made.origin, made.order, len(summary.failures))
    job.add_round(last.number + 1, made.work, made.shard_plan, "merge", summary, assembly)
    return None


def merge(job: RunState, last: Round) -> Outcome | None:
    shard_plan = job.shared(last.table, ShardPlan)
    assembly = records.load(job.store, f"{last.table}.then", Assembly)
    failures = _failures(job)
    if len(failures) > assembly.failures:
        return plan(job, last)
    keys = [job.staged(f"receipts/{unit.id}.json") for unit in last.units]
    receipts = {receipt.shard: receipt for receipt in records.load_all(job.store, keys, Receipt)}
    if any(receipt.schema != shard_plan.schema for receipt in receipts.values()):
        return plan(job, last)
    if _drop_lost(job, receipts):
        # The files of a commit that has just been decided are on their way, not lost.
        return after_commit(job, last.plan) if is_decided(job.store, job.generation) else plan(job, last)
    listing = _listing(job)
    is_all_lost = not listing.carried and not assembly.order
    if failures and (job.spec.options.on_error == "fail" or is_all_lost):
        return _failed(failures, len(listing.fresh), last.plan)
    if not last.units and listing.carried and job.spec.action != "merge":
        kept = listing.carried[0]
        if catalog_files(listing, job.failures()) == (kept.catalog.files, kept.catalog.skipped):
            return msgspec.structs.replace(unchanged(kept.manifest), failures=failures)
    parts = [entry if isinstance(entry, Part) else receipts[entry].part for entry in assembly.order]
    commit_parts(job, listing, shard_plan, assembly.origin, parts)
    return after_commit(job, last.plan)


def _drop_lost(job: RunState, receipts: dict[str, Receipt]) -> bool:
    """Withdraw the receipts of staged files that were deleted or cut short: a commit cannot be undone."""
    entries = (entry for folder in ("parts", "constants") for entry in job.store.walk(job.staged(folder)))
    sizes = {entry.key: entry.size for entry in entries}
    lost = [
        job.staged(f"receipts/{shard}.json")
        for shard, receipt in receipts.items()
        for file in filter(None, (receipt.part.file, receipt.part.constants))
        # On NFS a listing may lack a fresh file that can be opened by name.
        if sizes.get(file.path) != file.nbytes and _size(job, file.path) != file.nbytes
    ]
    job.store.delete(lost)
    return bool(lost)


def _size(job: RunState, key: str) -> int | None:
    entry = job.store.stat(key)
    return entry.size if entry else None


def _failures(job: RunState) -> list[Failure]:
    failed = job.failures()
    return [Failure(file, failed[file]) for file in sorted(failed, key=natural_order)]


def _failed(failures: list[Failure], files: int, summary: PlanSummary | None) -> Outcome:
    message = f"{len(failures):,} of {files:,} files failed, so nothing was committed."
    if len(failures) < files:
        message += " The others' work is kept: run again after a repair, or with --on-error skip."
    return Outcome("failed", message, 1, failures, plan=summary)
