"""The share of a core that Redis spends on a busy fleet's leases and reconciling, apart from its units.

One process makes the calls that the slots and their supervisors would, against a real server.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

from shardmill.tasks.jobs.units import Due, Unit
from shardmill.worker.queue.ledger.changes import Lease, add_job
from shardmill.worker.queue.ledger.records import Submission, WorkerStatus
from shardmill.worker.queue.ledger.server import Server
from shardmill.worker.queue.slot import Timing
from shardmill.worker.retry import ADVANCE
from tests.support.servers import RedisServer

FLEETS = [(256, 1), (1024, 1), (4096, 1), (1024, 100), (1024, 1000)]  # Slots, and active jobs.
_SLOTS_IN_A_WORKER = 16
_TIMING = Timing(lease=3600, grace=0)  # The usual tick, and no lease lapses while one process plays all.
_TICKS = 5


def tick(server: Server, worker: WorkerStatus, *, reconciles: bool) -> None:
    server.call("tick", worker=worker, lease=_TIMING.lease, interval=0 if reconciles else _TIMING.lease)


def occupy(server: Server, slots: int) -> list[Lease]:
    """Give every slot a unit of one job, with as many more in the queue."""
    job = add_numbered(server, 0)
    units = [Unit("convert", f"{number:020x}", f"scan-{number}.h5", 1 << 28) for number in range(3 * slots)]
    Lease.claim(server, job, ADVANCE.id, "0", _TIMING.lease).begin(Due(units))
    leases = [Lease.claim(server, job, unit.id, "0", _TIMING.lease) for unit in units[:slots]]
    assert all(leases)
    return leases


def add_numbered(server: Server, number: int) -> str:
    job = Submission(id=f"{number:012x}", run="0", action="convert", inputs="in", output="out", queue="q")
    add_job(server, job)
    return job.id


def cpu_seconds(redis: RedisServer, calls: Callable[[], object]) -> float:
    before = redis.client.info("cpu")
    for _ in range(_TICKS):
        calls()
    after = redis.client.info("cpu")
    return sum(after[kind] - before[kind] for kind in ("used_cpu_user", "used_cpu_sys")) / _TICKS


def run(redis: RedisServer, slots: int, jobs: int) -> list[str]:
    server, names = Server(redis.url), map(str, range(slots // _SLOTS_IN_A_WORKER))
    workers = [WorkerStatus(name, ["q"], _SLOTS_IN_A_WORKER, 0, 0) for name in names]
    for worker in workers:
        tick(server, worker, reconciles=False)
    leases = occupy(server, slots)
    for number in range(1, jobs):
        add_numbered(server, number)
    costs = [
        cpu_seconds(redis, lambda: [lease.renew(1, 1) for lease in leases]),
        cpu_seconds(redis, lambda: [tick(server, worker, reconciles=False) for worker in workers]),
        cpu_seconds(redis, lambda: tick(server, workers[0], reconciles=True)),
    ]
    assert len(redis.monitor.running()) == slots
    return [f"{seconds / _TIMING.tick:.1%}" for seconds in (*costs, sum(costs))]


def main() -> None:
    print(f"| Busy slots | Active jobs | Leases | Workers' reports | Reconciler | All |\n{'|---' * 6}|")
    for slots, jobs in FLEETS:
        with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder)) as redis:
            print(f"| {slots:,} | {jobs:,} | {' | '.join(run(redis, slots, jobs))} |", flush=True)


if __name__ == "__main__":
    main()
