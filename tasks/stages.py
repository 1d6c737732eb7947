"""The table of stages. A run alternates between one serial stage and a round of a parallel stage's units.

A serial stage ends the run, or stores the next round with the name of the serial stage that follows it. So a
unit may read what every unit of an earlier round wrote, which is all that an all-to-all exchange needs.
"""

import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

from shardmill.tasks import conversion
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.spec import Action
from shardmill.tasks.jobs.state import Round, RunState
from shardmill.tasks.jobs.units import Outcome, StageName, Unit
from shardmill.tasks.planning.probe import probe_files
from shardmill.tasks.sinks.convert import convert_shard


class ParallelStage(NamedTuple):
    run: Callable[[RunState, Unit, Watcher], None]
    # The folders in which a record under a unit's id shows that the unit has ended.
    results: Callable[[RunState], list[str]]


def _on_demand(name: str) -> Callable[..., Any]:
    """A function of this package that is imported when it is called, as most jobs never call it."""
    return lambda *arguments: pkgutil.resolve_name(f"{__package__}.{name}")(*arguments)


_EXCHANGE = ParallelStage(
    _on_demand("exchange.running:run_unit"),
    lambda job: [f"{job.workspace_key}/receipts", job.own("failures")],
)

# What the stage "list" does, with which every run begins.
FIRST_STAGES: dict[Action, Callable[[RunState], Outcome | None]] = {
    "convert": conversion.list_inputs,
    "export": conversion.list_inputs,
    "inspect": conversion.list_inputs,
    "merge": conversion.list_inputs,
    "verify": _on_demand("verify.stages:list_checks"),
}

SERIAL_STAGES: dict[StageName, Callable[[RunState, Round], Outcome | None]] = {
    "plan": conversion.plan,
    "commit": conversion.commit,
    "compare": _on_demand("verify.stages:plan_comparison"),
    "report": _on_demand("verify.stages:report"),
}

PARALLEL_STAGES: dict[StageName, ParallelStage] = {
    "probe": ParallelStage(probe_files, lambda job: [job.staged("probes")]),
    "count": _EXCHANGE,
    "spill": _EXCHANGE,
    "combine": _EXCHANGE,
    "sift": _EXCHANGE,
    "convert": ParallelStage(convert_shard, lambda job: [job.staged("receipts"), job.own("failures")]),
    "check": ParallelStage(_on_demand("verify.stages:run_check"), lambda job: [job.own("failures")]),
}
