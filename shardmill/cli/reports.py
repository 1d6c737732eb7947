"""What `shardmill status` prints."""

from collections import Counter

import msgspec

from shardmill.cli.output import print_json, print_lines
from shardmill.job import Job, as_status, hindrance, no_worker
from shardmill.report.outcomes import count, failure_lines, size, success_line, table_lines
from shardmill.report.progress import describe
from shardmill.storage.inputs import Failure
from shardmill.worker.queue.ledger.monitor import Monitor
from shardmill.worker.queue.ledger.records import Activity, JobStatus
from shardmill.worker.queue.ledger.server import Server

_MOST_LINES = 20


def print_overview(server: Server, *, as_json: bool) -> None:
    monitor = Monitor(server)
    page = monitor.jobs(limit=1000 if as_json else _MOST_LINES)
    workers, queues = monitor.workers(), monitor.backlogs()
    if as_json:
        return print_json({**msgspec.structs.asdict(page), "workers": workers, "queues": queues})
    busy = Counter(activity.worker for activity in monitor.running())
    job_rows = [(job.id, job.state, job.queue, job.place, _progress(job)) for job in page.jobs]
    worker_rows = [
        (each.name, ", ".join(each.queues), f"{busy[each.name]} of {each.slots} busy", size(each.memory))
        for each in workers
    ]
    return print_lines(
        [
            f"{count(page.total, 'job')}, {page.active:,} active",
            *table_lines(job_rows),
            count(len(workers), "worker"),
            *table_lines(worker_rows),
            *(no_worker(queue.queue) for queue in queues if not queue.workers),
        ]
    )


def print_job(name: str, server: Server, *, as_json: bool) -> None:
    job, monitor = Job(name, redis=server), Monitor(server)
    status, outcome = job.status(), job.outcome()
    running, failures = [], outcome.failures if outcome else []
    if status.is_active:
        running = monitor.running(job.id)
        failures = [Failure(file, found.cause) for found in monitor.causes(job.id) for file in found.files]
    if as_json:
        return print_json({**msgspec.structs.asdict(status), "running_units": running, "failures": failures})
    lines = [f"Job {job.id}: {status.state}", f"  {status.inputs} -> {job.output}"]
    if outcome:
        lines.append(outcome.message or success_line(outcome, job.output))
    elif status.is_active:
        lines += [_progress(status), *table_lines([_activity(each) for each in running[:_MOST_LINES]])]
        lines += filter(None, [hindrance(status, is_unserved=job.is_unserved())])
    else:
        lines.append(
            f"It is not on the queue. Unless `convert` is at work on it, run `shardmill resume {job.output}`."
        )
    if failures:
        lines += [f"{count(status.failed_files, 'file')} failed:", *failure_lines(failures)]
    return print_lines(lines)


def _progress(job: JobStatus) -> str:
    if job.state == "running":
        return describe(as_status(job), job.rate)
    failed = f", {count(job.failed_files, 'file')} failed" if job.failed_files else ""
    return "" if job.state == "queued" else f"{count(job.rows, 'row')}, {size(job.nbytes)}{failed}"


def _activity(unit: Activity) -> tuple[str, ...]:
    done = f"{size(unit.nbytes)} of {size(unit.total_bytes)}" if unit.task == "convert" else ""
    return unit.task, unit.label, done, f"{unit.seconds:.0f} s", unit.worker
