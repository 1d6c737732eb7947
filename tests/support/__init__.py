"""Helpers for all tests. `convert`, `merge`, `inspect` and `verify` run in this process, which is quick."""

import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.outcomes import raise_if_failed
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import Due
from shardmill.tasks.jobs.verdict import VerifyRequest
from shardmill.tasks.schedule import advance, perform
from shardmill.tasks.verify.checks import plan_checks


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


def inspect(inputs, **options):
    with tempfile.TemporaryDirectory() as scratch:
        return raise_if_failed(run(make_spec("inspect", inputs, scratch, **options))).plan


def verify(dataset, sources=True):
    """The problems found."""
    verdict, checks = plan_checks(VerifyRequest(str(dataset), sources, None), workers=2)
    return [*verdict.problems, *(problem for check in checks for problem in check.run())]


def cli(*arguments, **keywords):
    command = [sys.executable, "-m", "shardmill", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **keywords)


def write_h5(path, datasets, attributes=None, **keywords):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **keywords)
        file.attrs.update(attributes or {})
    return path


def write_numbered(folder, counts, width=8, first=0):
    """Files `f0.h5`, `f1.h5`… whose column `n` numbers the rows of all, and whose `x` repeats it."""
    for index, count in enumerate(counts):
        numbers = np.arange(first, first := first + count)
        wide = np.repeat(numbers.astype("f4")[:, None], width, axis=1)
        write_h5(Path(folder, f"f{index}.h5"), {"n": numbers, "x": wide}, {"index": index})
    return Path(folder)
