"""The ledger as Prometheus gauges, read afresh at each scrape."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from shardmill.worker.queue.ledger.monitor import Monitor
from shardmill.worker.queue.ledger.server import QueueError

# By metric: the record's field, and what it means.
_JOB = {
    "job_units": ("units", "An active job's shards, or the units of its present pass over the data."),
    "job_units_done": ("units_done", "Those of them that have ended."),
    "job_rows": ("rows", "Rows that an active job has converted."),
    "job_done_bytes": ("nbytes", "Bytes that an active job has converted."),
    "job_planned_bytes": ("total_bytes", "Bytes that an active job expects to convert."),
    "job_bytes_per_second": ("rate", "An active job's recent rate."),
    "job_failed_files": ("failed_files", "Files of an active job that have failed."),
}
_QUEUE = {
    "queue_jobs": ("jobs", "Active jobs on a queue."),
    "queue_backlog_units": ("units", "Known units that are neither running nor done."),
    "queue_backlog_bytes": ("nbytes", "Planned bytes that are not converted yet."),
    "queue_workers": ("workers", "Live workers that serve a queue."),
    "queue_slots": ("slots", "Their slots."),
}
_WORKER = {
    "worker_slots": ("slots", "Units that a worker can run at once."),
    "worker_memory_bytes": ("memory", "Memory of all a worker's processes."),
}


class LedgerCollector(Collector):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            gauges = list(self._read())
        except QueueError:
            gauges = []
        yield GaugeMetricFamily("shardmill_redis_up", "Whether Redis answers.", bool(gauges))
        yield from gauges

    def _read(self) -> Iterator[GaugeMetricFamily]:
        monitor = self._monitor
        active, workers = monitor.active_jobs(), monitor.workers()
        yield _gauge(
            "jobs", "Active jobs, and those of the last week.", "state", monitor.jobs(limit=0).counts
        )
        yield GaugeMetricFamily("shardmill_workers", "Live workers.", len(workers))
        lost = len(monitor.lost_workers())
        yield GaugeMetricFamily(
            "shardmill_workers_lost", "Workers that stopped answering in the last day.", lost
        )
        busy = Counter(activity.worker for activity in monitor.running())
        running = {worker.name: busy[worker.name] for worker in workers}
        yield _gauge("worker_busy_slots", "Units that a worker is running.", "worker", running)
        yield from _gauges(_WORKER, "worker", {worker.name: worker for worker in workers})
        yield from _gauges(_QUEUE, "queue", {backlog.queue: backlog for backlog in monitor.backlogs()})
        # Prometheus keeps the label `job` for itself.
        yield from _gauges(_JOB, "job_id", {job.id: job for job in active})


def _gauges(
    metrics: Mapping[str, tuple[str, str]], label: str, records: Mapping[str, Any]
) -> Iterable[GaugeMetricFamily]:
    for name, (field, meaning) in metrics.items():
        yield _gauge(name, meaning, label, {key: getattr(record, field) for key, record in records.items()})


def _gauge(name: str, meaning: str, label: str, values: Mapping[Any, float]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"shardmill_{name}", meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
