"""The registry of sinks. Code is named, not imported, so a job loads only its own sink's library."""

from __future__ import annotations

import functools
import pkgutil
from typing import TYPE_CHECKING

from shardmill.storage.errors import UsageError

if TYPE_CHECKING:
    from shardmill.tasks.jobs.state import RunState
    from shardmill.tasks.sinks.base import Sink
    from shardmill.tasks.sinks.export.sink import ExportSink

ENTRY_POINTS = "shardmill.sinks"

# By the name that `--to` takes.
SINKS = {
    "lance": "shardmill.tasks.sinks.lakes.lance:LanceSink",
    "delta": "shardmill.tasks.sinks.lakes.delta:DeltaSink",
    "iceberg": "shardmill.tasks.sinks.lakes.iceberg:IcebergSink",
    "huggingface": "shardmill.tasks.sinks.huggingface:HuggingFaceSink",
    "lerobot": "shardmill.tasks.sinks.lerobot:LeRobotSink",
    "hdf5": "shardmill.tasks.sinks.hdf5:Hdf5Sink",
    "webdataset": "shardmill.tasks.sinks.webdataset:WebDatasetSink",
    "sql": "shardmill.tasks.sinks.sql.sink:SqlSink",
}


@functools.cache
def sink_named(name: str) -> type[ExportSink]:
    """Return one of our sinks, or one that an installed package has registered."""
    if name in SINKS:
        return pkgutil.resolve_name(SINKS[name])
    from importlib.metadata import entry_points

    points = entry_points(group=ENTRY_POINTS)
    if name not in points.names:
        hint = f", or run convert --format {name}" * (name in ("arrow", "parquet"))
        raise UsageError(
            f"there is no sink {name!r}: choose from {', '.join(sorted({*SINKS, *points.names}))}{hint}"
        )
    try:
        return points[name].load()
    except Exception as error:
        raise UsageError(
            f"the sink {name!r} ({points[name].value}) cannot be loaded ({error}): "
            "repair or uninstall its package"
        ) from error


def open_sink(job: RunState) -> Sink:
    if job.spec.export:
        return sink_named(job.spec.export.sink)(job)
    from shardmill.tasks.sinks.dataset import DatasetSink

    return DatasetSink(job)
