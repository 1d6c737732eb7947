"""The single steps between a run's parallel rounds. Each stores the next round, or ends the run."""

import shutil

import msgspec

from shardmill.storage import records
from shardmill.storage.commit import clear_staging, recover
from shardmill.storage.errors import StorageError
from shardmill.storage.files import Failure, natural_order
from shardmill.storage.manifest import Manifest, Origin, Part, load_catalog
from shardmill.storage.receipts import Receipt
from shardmill.storage.stores import is_url
from shardmill.tasks import probe
from shardmill.tasks.carry import catalog_files
from shardmill.tasks.job import Job, Round
from shardmill.tasks.listing import Listing, make_listing
from shardmill.tasks.merge import commit_parts
from shardmill.tasks.plan import Plan, make_plan
from shardmill.tasks.progress import Outcome, PlanSummary
from shardmill.tasks.shards import Recipe
from shardmill.tasks.sources.base import Probed


class Assembly(msgspec.Struct, frozen=True):
    """What the merge needs from the plan."""

    origin: Origin | None
    order: list[Part | str]
    failures: int


def list_inputs(job: Job) -> Outcome | None:
    listing = make_listing(job.spec, job.store)
    if isinstance(listing, Manifest):
        return _unchanged(listing)
    job.begin(listing.generation)
    if job.generation == listing.generation:
        if not records.save(job.store, job.own("listing"), listing):
            listing = _listing(job)
        job.add_round(1, probe.first_probes(job, listing.fresh, listing.read), listing.read, "plan")
    return None


def _listing(job: Job) -> Listing:
    return records.load(job.store, job.own("listing"), Listing)


def plan(job: Job, last: Round) -> Outcome | None:
    listing = _listing(job)
    found: dict[str, Probed] = {}
    probe.collect(job, probe.first_probes(job, listing.fresh, listing.read), found)
    sections = probe.section_probes(job, list(found.values()), listing.read)
    if sections and last.number == 1:
        job.add_round(2, sections, listing.read, "plan")
        return None
    probe.collect(job, sections, found)
    made = make_plan(job, listing, list(found.values()))
    summary = made.summary
    if job.spec.action == "inspect":
        return Outcome(
            "inspected", exit_status=int(bool(summary.failures)), failures=summary.failures, plan=summary
        )
    _check_free_space(job, made)
    assembly = Assembly(made.origin, made.order, len(summary.failures))
    job.add_round(last.number + 1, made.work, made.recipe, "merge", summary, assembly)
    return None


def _check_free_space(job: Job, made: Plan) -> None:
    """A small file can declare terabytes of unwritten chunks. Compressed output has no size to check."""
    if is_url(job.spec.output) or made.recipe.encoding.compression != "none":
        return
    done = set(job.store.names(job.staged("receipts")))
    needed = sum(unit.nbytes for unit, _ in made.work if f"{unit.id}.json" not in done)
    if needed > (free := shutil.disk_usage(job.spec.output).free):
        raise StorageError(
            f"the output needs about {needed / 1e6:,.0f} MB, but the disk of {job.spec.output} has "
            f"{free / 1e6:,.0f} MB free: make room, or use --compression zstd"
        )


def merge(job: Job, last: Round) -> Outcome | None:
    recipe = job.shared(last.table, Recipe)
    assembly = records.load(job.store, f"{last.table}.then", Assembly)
    failures = _failures(job)
    if len(failures) > assembly.failures:
        return plan(job, last)
    receipts = {
        unit.id: records.load(job.store, job.staged(f"receipts/{unit.id}.json"), Receipt)
        for unit in last.units
    }
    if any(receipt.schema != recipe.schema for receipt in receipts.values()):
        return plan(job, last)
    listing = _listing(job)
    is_all_lost = not listing.carried and not assembly.order
    if failures and (job.spec.options.on_error == "fail" or is_all_lost):
        return _failed(failures, len(listing.fresh), last.plan)
    if not last.units and len(listing.carried) == 1:
        kept = listing.carried[0]
        if catalog_files(listing, job.failures()) == (kept.catalog.files, kept.catalog.skipped):
            return msgspec.structs.replace(_unchanged(kept.manifest), failures=failures)
    parts = [entry if isinstance(entry, Part) else receipts[entry].part for entry in assembly.order]
    commit_parts(job, listing, recipe, assembly.origin, parts)
    return after_commit(job, last.plan)


def _failures(job: Job) -> list[Failure]:
    failed = job.failures()
    return [Failure(file, failed[file]) for file in sorted(failed, key=natural_order)]


def _failed(failures: list[Failure], files: int, summary: PlanSummary | None) -> Outcome:
    message = f"{len(failures):,} of {files:,} files failed, so nothing was committed."
    if len(failures) < files:
        message += " The others' work is kept: run again after a repair, or with --on-error skip."
    return Outcome("failed", message, 1, failures, plan=summary)


def _unchanged(manifest: Manifest) -> Outcome:
    return Outcome("unchanged", rows=manifest.rows, parts=len(manifest.parts), nbytes=manifest.nbytes)


def after_commit(job: Job, summary: PlanSummary | None = None) -> Outcome:
    """How the run ends, now that some writer has won its generation."""
    manifest = recover(job.store)
    clear_staging(job.store, job.generation)
    if manifest is None or manifest.job != job.spec.id:
        message = (
            f"another job committed to {job.spec.output} first, so this one changed nothing: run it again"
        )
        return Outcome("failed", message, 1)
    skipped = [Failure(entry.file.name, entry.cause) for entry in load_catalog(job.store, manifest).skipped]
    return msgspec.structs.replace(_unchanged(manifest), state="committed", failures=skipped, plan=summary)
