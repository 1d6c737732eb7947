"""Find the inputs of a query, and build the one reader that gives its rows.

A plain scan needs none of the modules that run steps, so they are imported only for a query that does.
"""

import functools
from collections.abc import Iterable

from shardmill.storage.inputs import InputFile
from shardmill.tasks.formats import open_reader
from shardmill.tasks.inputs.finding import Choice, find_inputs
from shardmill.tasks.jobs.expansions import Windows
from shardmill.tasks.jobs.query import (
    Concat,
    Expand,
    Join,
    Query,
    Scan,
    Steps,
    Zip,
    base_of,
    reader_name,
    with_steps,
)
from shardmill.tasks.jobs.steps import Exchanging, Step, calls
from shardmill.tasks.query.workspace import Workspace
from shardmill.tasks.readers.base import Reader


def find_query_inputs(
    query: Query, output: str, known: Iterable[InputFile] = (), mode: str = "create"
) -> Choice:
    """List the query's inputs in order. `known` are those of the dataset that it extends in `mode`."""
    base = base_of(query)
    if isinstance(base, Scan):
        return find_inputs(base.inputs, output, base.read, known, mode)
    from shardmill.tasks.query.combining.sides import check_right_side, combined_choice

    held = [file.via for file in known if file.via]
    choices = [
        find_query_inputs(side, output, [via.file for via in held if via.side == number], mode)
        for number, side in enumerate(base.sides)
    ]
    if isinstance(base, Join) and held:
        check_right_side([via.file for via in held if via.side], choices[1].files)
    return combined_choice(reader_name(base), choices, keeps_names=isinstance(base, Join))


def open_query(
    query: Query, *, reference: bool = False, workspace: Workspace | None = None, trial: bool = False
) -> Reader:
    """Return the query's reader. With `reference`, it reads through each format's own library alone.

    A `trial` gives the right columns at little cost: it leaves out any shuffle, sort, unique or sample
    whose rows no other frame is combined with.
    """
    workspace = workspace or Workspace()
    open_inner = functools.partial(open_query, workspace=workspace)
    match query:
        case Scan():
            return open_reader(query.read, reference=reference)
        case Steps() if any(isinstance(step, Exchanging) for step in query.steps):
            return _open_exchanging(query, workspace, reference=reference, trial=trial)
        case Steps():
            return _with_steps(open_inner(query.query, reference=reference), query.steps, workspace)
        case Expand():
            from shardmill.tasks.query.expansion.opening import open_expansion

            trial = trial and not isinstance(query.how, Windows)  # Which rows are neighbours matters to them.
            return open_expansion(open_inner(query.query, reference=reference, trial=trial), query, workspace)
        case Concat():
            from shardmill.tasks.query.combining.concat import ConcatReader

            return ConcatReader(query.sides, open_inner, reference=reference)
        case Zip():
            from shardmill.tasks.query.combining.zip import ZipReader

            return ZipReader(query, open_inner, reference=reference)
        case Join():
            from shardmill.tasks.query.joining.reader import JoinReader

            return JoinReader(query, open_inner, workspace, reference=reference)


def _with_steps(inner: Reader, steps: tuple[Step, ...], workspace: Workspace) -> Reader:
    from shardmill.tasks.query.steps.reader import FrameReader

    if calls("load", steps):
        from shardmill.tasks.query.loading.reader import LoadingTableReader

        table = LoadingTableReader(inner, steps, workspace)
        return FrameReader(table, steps, table.loader.load)
    return FrameReader(inner, steps) if steps else inner


def _open_exchanging(query: Steps, workspace: Workspace, *, reference: bool, trial: bool) -> Reader:
    from shardmill.tasks.query.reordering.readers import open_step
    from shardmill.tasks.query.reordering.steps import around_last_exchange

    before, step, after = around_last_exchange(query.steps)
    given = with_steps(query.query, before)
    inner = open_query(given, reference=reference, workspace=workspace, trial=trial)
    return _with_steps(open_step(step, given, inner, workspace, trial=trial), after, workspace)
