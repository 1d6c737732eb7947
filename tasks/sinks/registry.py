"""Choose the sink of a job."""

from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.sinks.base import Sink
from shardmill.tasks.sinks.dataset import DatasetSink


def open_sink(job: RunState) -> Sink:
    return DatasetSink(job)
