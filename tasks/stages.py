"""What each stage does. A run alternates between one serial stage and a round of a parallel stage's units.

A serial stage ends the run, or stores the next round with the name of the serial stage that follows it. So a
unit may read what every unit of an earlier round wrote, which is all that an all-to-all exchange needs.

Verification and exchanges are imported when they are called, as most jobs need neither.
"""

from shardmill.tasks import conversion
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.state import Round, RunState
from shardmill.tasks.jobs.units import Outcome, StageName, Unit
from shardmill.tasks.planning.probe import probe_files
from shardmill.tasks.sinks.convert import convert_shard


def run_serial(job: RunState, last: Round | None) -> Outcome | None:
    """Run the serial stage that follows a round or, with none, the stage "list" that begins every run."""
    if job.spec.action == "verify":
        from shardmill.tasks.verify.stages import list_checks, plan_comparison, report

        if last is None:
            list_checks(job)
        elif last.then == "compare":
            plan_comparison(job, last)
        else:
            return report(job, last)
        return None
    if last is None:
        return conversion.list_inputs(job)
    return conversion.plan(job, last) if last.then == "plan" else conversion.commit(job, last)


def run_parallel(job: RunState, unit: Unit, watcher: Watcher) -> None:
    """Run one unit of a round."""
    match unit.kind:
        case "probe":
            probe_files(job, unit, watcher)
        case "convert":
            convert_shard(job, unit, watcher)
        case "check":
            from shardmill.tasks.verify.stages import run_check

            run_check(job, unit, watcher)
        case _:
            from shardmill.tasks.exchange.running import run_unit

            run_unit(job, unit, watcher)


def result_folders(job: RunState, stage: StageName) -> list[str]:
    """Return the folders in which a record under a unit's id shows that a unit of this stage has ended."""
    match stage:
        case "probe":
            return [job.staged("probes")]
        case "convert":
            return [job.staged("receipts"), job.own("failures")]
        case "check":
            return [job.own("failures")]
        case _:
            return [f"{job.workspace_key}/receipts", job.own("failures")]
