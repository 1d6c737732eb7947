# mypy: allow-untyped-defs
"""Run jobs in the calling process, one unit at a time. That is quick, and a debugger can follow it."""

import tempfile

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.exporting import export_spec
from shardmill.outcomes import raise_if_failed
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import Due
from shardmill.tasks.schedule import advance, perform
from shardmill.verification import Verdict, verification_spec


def run(spec, performed=None):
    """Perform a job's units one by one, adding each to `performed`, and return its outcome."""
    job = RunState(spec)
    while isinstance(due := advance(job), Due):
        for unit in due.units:
            if performed is not None:
                performed.append(unit)
            if outcome := perform(job, unit, Watcher()):
                return outcome
    return due


def convert(inputs, output, performed=None, **options):
    raise_if_failed(run(make_spec("convert", inputs, output, **options), performed))
    return sm.open(output)


def merge(datasets, output, performed=None, **options):
    raise_if_failed(run(make_spec("merge", datasets, output, **options), performed))
    return sm.open(output)


def export(data, output, to, performed=None, **options):
    return raise_if_failed(run(export_spec(data, output, to, **options), performed))


def inspect(inputs, **options):
    with tempfile.TemporaryDirectory() as scratch:
        return raise_if_failed(run(make_spec("inspect", inputs, scratch, **options))).plan


def verify(dataset, sources=True):
    """Return the problems that verification finds."""
    with verification_spec(dataset, sources, workers=2) as spec:
        return Verdict.of(run(spec)).problems
