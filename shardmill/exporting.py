"""`shardmill.export`: run a job whose rows go into another program's format."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack

import msgspec

from shardmill.arguments import (
    Inputs,
    Location,
    check_storable,
    locate,
    not_empty,
    parse_group,
    parse_options,
)
from shardmill.options import takes_options
from shardmill.storage.errors import UsageError
from shardmill.storage.records import digest
from shardmill.storage.secrets import remove_secrets
from shardmill.storage.stores import absolute
from shardmill.tasks.jobs.options import ExportOptions, ReadOptions, WriteOptions
from shardmill.tasks.jobs.query import Concat, Query, Scan, inputs_of, with_steps
from shardmill.tasks.jobs.spec import Export, JobSpec, check_name, new_run
from shardmill.tasks.jobs.units import Outcome
from shardmill.tasks.readers.settings import parse_settings
from shardmill.tasks.sinks.registry import sink_named

if TYPE_CHECKING:
    from shardmill.dataset import Dataset
    from shardmill.frame import Frame
    from shardmill.keywords import ExportKeywords

Data: TypeAlias = "Inputs | Dataset | Frame"


@takes_options("export")
def export(
    data: Data | Mapping[str, Data],
    out: Location,
    to: str = "lance",
    *,
    progress: bool = True,
    redis: str | None = None,
    **options: Unpack[ExportKeywords],
) -> Outcome:
    """Write rows in another program's format, on every core or on a `queue`, and return the job's outcome.

    Calling it again resumes an interrupted export, and does nothing to a finished one. The outcome has the
    `state`, the `rows` that have been exported, and any `failures` that were skipped.

    Args:
        data: Inputs as `convert` takes them, a `Dataset` or a `Frame`; or a dict of them by split.
        out: The output's folder or URL.
        to: The sink, such as "lance", "delta" or "hdf5".
        progress: Whether to show the plan and the progress on standard error.
        redis: The URL of the queue's Redis, if a `queue` is named.

    Raises:
        UsageError: The call is wrong, or the format has no exact form for a column. Nothing was exported.
        JobError: The work failed. Its `failures` name each file and the cause.

    Example:
        print(sm.export("samples", "shards", to="hdf5", exclude="image").rows)
    """
    from shardmill.api import run_to_end

    return run_to_end(export_spec(data, out, to, **options), progress=progress, redis=redis)


def export_spec(data: Data | Mapping[str, Data], out: Location, to: str, **keywords: Any) -> JobSpec:
    """Check the arguments of an export, and make the spec of a new run."""
    own = parse_group(
        ExportOptions, {name: keywords.pop(name, None) for name in ExportOptions.__struct_fields__}
    )
    read, steps, write, options = parse_options(keywords)
    sink = sink_named(to)
    if write != WriteOptions():
        raise UsageError("format, compression and tensors are for convert: give a sink's own as sink options")
    if options.mode not in sink.modes:
        raise UsageError(f"an export to {to} has no mode {options.mode}: use {', '.join(sink.modes)}")
    by_split = data if isinstance(data, Mapping) else {"": data}
    splits = _split_names(data) if isinstance(data, Mapping) else ()
    queries = tuple(with_steps(_query(each, read), steps) for each in by_split.values())
    query = Concat(queries) if len(queries) > 1 else queries[0]

    given = os.fspath(not_empty(out, "the output"))
    is_service = given.lower().startswith(tuple(f"{scheme}://" for scheme in sink.schemes))
    check_name(location := sink.locate(remove_secrets(given) if is_service else absolute(given)))
    if inside := [at for at in inputs_of(query) if f"{at}/".startswith(f"{location}/")]:
        raise UsageError(f"the input {inside[0]} is, or is within, the output: export to another place")
    target = Export(to, location, own.sink_options, splits)
    check_storable(query, target, options)
    settings = parse_settings(sink.settings_type, target.options, to, "sink")
    if own.state:
        state = absolute(own.state)
    elif location.partition("://")[0] in sink.schemes:  # Such an output has no room for the state.
        home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        state = absolute(f"{home}/shardmill/{digest(location, getattr(settings, 'table', ''))}")
    else:
        state = f"{location}/{sink.state_folder}" if sink.state_folder else location
    return JobSpec(
        id=digest("export", query, target)[:12],
        run=new_run(),
        action="export",
        query=query,
        output=state,
        write=write,
        options=options,
        export=target,
    )


def _split_names(data: Mapping[str, Data]) -> tuple[str, ...]:
    if not data:
        raise UsageError("the dict of splits is empty")
    for name in data:
        if not isinstance(name, str) or not re.fullmatch(r"[^\W_]\w*", name):
            raise UsageError(f"{name!r} cannot name a split: use letters, digits and underscores")
    return tuple(data)


def _query(data: Any, read: ReadOptions) -> Query:
    """Return the query for inputs, a dataset or a frame. Only the last two load the module of frames."""
    if not hasattr(type(data), "filter") and not hasattr(type(data), "subset"):
        return Scan(locate(data), read)
    from shardmill import frame

    if not isinstance(data, frame.Frame):
        data = frame.read(data, **msgspec.to_builtins(read))
    elif read != ReadOptions():
        raise UsageError("a frame takes no read options here: give them to shardmill.read")
    return data._recording.query()
