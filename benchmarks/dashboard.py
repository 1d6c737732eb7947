"""The dashboard's pages beside a job of many shards and 1,000 past jobs, before and after a restart."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.queue_scale import submit_shards
from shardmill.tasks.jobs.units import Outcome
from shardmill.worker.queue.ledger.changes import add_job, cancel_job
from shardmill.worker.queue.ledger.records import Submission
from shardmill.worker.queue.ledger.server import Server
from tests.support.dashboard import Dashboard
from tests.support.servers import RedisServer, Worker, until

_PAST_JOBS = 1000
_REPEATS = 20
_PATIENCE_SECONDS = 3600
_JOB_PAGES = [
    "/",
    "/?offset=990",
    "/?q=run-7+arrow",
    "/?state=cancelled",
    "/api/jobs?q=run&state=cancelled&limit=1000",
    "/jobs/ID",
    "/api/jobs",
    "/api/jobs/ID",
    "/metrics",
]
_DATASET_PAGES = [f"/jobs/ID/dataset{section}" for section in ("", "/rows", "/statistics", "/constants")]


def add_past_jobs(url: str) -> None:
    server = Server(url)
    for number in range(_PAST_JOBS):
        places = {"inputs": f"/lab/run-{number}/raw", "output": f"/lab/run-{number}/arrow"}
        job = Submission(id=f"{number:012x}", run="0", action="convert", queue="past", **places)
        add_job(server, job)
        cancel_job(server, job.id, Outcome("cancelled", exit_status=1))


def report(dashboard: Dashboard, pages: list[str], job_id: str, when: str) -> None:
    for page in pages:
        times = []
        for _ in range(_REPEATS):
            started = time.perf_counter()
            answer = dashboard.get(page.replace("ID", job_id))
            times.append((time.perf_counter() - started) * 1000)
            assert answer.status == 200, answer.text
        figures = " | ".join(f"{ms:,.0f}" for ms in (times[0], statistics.median(times), max(times[1:])))
        print(f"| `{page}` | {when} | {figures} | {len(answer.text) / 1000:,.0f} |", flush=True)


def contents(dashboard: Dashboard, pages: list[str], job_id: str) -> list[str]:
    return [dashboard.get(page.replace("ID", job_id)).text for page in pages]


def run(folder: Path, shards: int, finishes: bool) -> None:
    pages = _JOB_PAGES + _DATASET_PAGES * finishes
    with RedisServer(folder) as redis:
        add_past_jobs(redis.url)
        with Dashboard("--redis", redis.url) as dashboard:
            with Worker(redis.url, folder, slots=1).ready():
                job = submit_shards(folder, shards, redis.url)
                until(lambda: job.status().stage == "convert" and job.status().rows, _PATIENCE_SECONDS)
                assert job.status().units == shards
                print("| Page | The job | First, ms | Median, ms | Slowest after the first, ms | kB |")
                print("|---" * 6 + "|")
                report(dashboard, _JOB_PAGES, job.id, "running")
                if finishes:
                    job.wait(progress=False)
                state = job.cancel().state
            until(lambda: not redis.monitor.workers())  # Their memory would differ between two looks.
            before = contents(dashboard, pages, job.id)
        with Dashboard("--redis", redis.url) as dashboard:
            report(dashboard, pages, job.id, f"{state}, after a restart")
            assert contents(dashboard, pages, job.id) == before
    print(f"\nAll {len(pages)} pages are the same after the restart, byte for byte.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", nargs="?", type=int, default=100_000)
    parser.add_argument("--finish", action="store_true", help="let the job commit, and time its dataset too")
    parser.add_argument("--folder", type=Path, help="for the job's files: /dev/shm is quickest")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        run(Path(folder), options.shards, options.finish)


if __name__ == "__main__":
    main()
