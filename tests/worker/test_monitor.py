"""What the ledger tells of jobs, workers and queues. For exact figures, the test plays the worker."""

import time

import pytest

from shardmill.storage.inputs import Failure
from shardmill.tasks.jobs.units import Due, Outcome, Unit
from shardmill.worker.queue.ledger.changes import Lease, add_job, cancel_job
from shardmill.worker.queue.ledger.records import Backlog, Submission, WorkerStatus
from shardmill.worker.queue.ledger.server import Server
from support.servers import PATIENCE, shards_done, until
from support.traps import hold

CANCELLED = Outcome("cancelled", "cancelled", 1)


@pytest.fixture
def server(fleet):
    return Server(fleet.url)


def add(server, job_id, queue="default"):
    add_job(server, Submission(id=job_id, run="1", action="convert", inputs="in", output="out", queue=queue))


def claim(server, unit_id, seconds=PATIENCE):
    return Lease.claim(server, "a", unit_id, "me", seconds)


def tick(server, slots=2):
    time.sleep(0.002)  # The ledger counts milliseconds, and samples nothing until one has passed.
    server.call("tick", worker=WorkerStatus("me", ["default"], slots, 0, 0), lease=PATIENCE, interval=0)


def start_converting(server, units, finished=0):
    add(server, "a")
    every = [Unit("convert", f"u{index}", f"f{index}.h5", 100, 10) for index in range(units)]
    claim(server, "advance").begin(Due(every[finished:], every[:finished]))


def test_progress_counts_finished_units_and_what_running_ones_have_written(fleet, server):
    start_converting(server, 6, finished=1)
    claim(server, "u1").finish(10, [])
    claim(server, "u2").finish(10, [Failure("f2.h5", "torn")])
    claim(server, "u3").renew(4, 40)
    job = fleet.monitor.job("a")
    assert (job.units, job.units_done, job.running, job.failed_files) == (6, 3, 1, 1)
    assert (job.rows, job.nbytes, job.total_bytes) == (24, 240, 600)  # A failed shard wrote nothing.
    assert fleet.monitor.figures("a").unit_states == "ddfrww"
    (running,) = fleet.monitor.running()
    assert (running.label, running.worker, running.nbytes, running.total_bytes) == ("f3.h5", "me", 40, 100)
    assert {unit.label for unit in fleet.monitor.slowest("a")} == {"f1.h5", "f2.h5"}
    add(server, "b", queue="gpu")
    tick(server)
    assert fleet.monitor.backlogs() == [Backlog("default", 1, 2, 360, 1, 2), Backlog("gpu", 1, 1, 0, 0, 0)]
    assert [sample.nbytes for sample in fleet.monitor.samples("a")] == [240]
    assert fleet.monitor.job("a").seconds_left > 0


def test_a_lapsed_lease_changes_nothing(fleet, server):
    start_converting(server, 2)
    tick(server)
    lapsed = claim(server, "u0", seconds=0)
    tick(server)
    holder = claim(server, "u0")
    lapsed.finish(10, [])
    lapsed.conclude(CANCELLED)
    assert (fleet.monitor.job("a").state, fleet.monitor.figures("a").unit_states) == ("running", "rw")
    holder.finish(10, [])
    holder.finish(10, [])
    assert fleet.monitor.job("a").units_done == 1


def test_the_jobs_of_a_queue_share_one_message_for_each_slot(fleet, server):
    start_converting(server, 5000)
    add(server, "b")
    tick(server, slots=100)
    assert fleet.redis.client.llen("shardmill:queue.default") == 50 + 2  # And each job's first advance.


def test_failures_are_counted_once_and_grouped_with_a_few_names(fleet, server):
    start_converting(server, 2)
    failures = [Failure(f"é/{index}\n", "torn" if index else "empty") for index in range(2500)]
    claim(server, "u0").finish(0, failures)
    claim(server, "u1").conclude(Outcome("failed", "2,500 files failed", 1, failures))
    torn, empty = fleet.monitor.causes("a")
    assert (torn.cause, torn.count, len(torn.files), empty.files) == ("torn", 2499, 20, ["é/0\n"])
    assert (fleet.monitor.job("a").failed_files, fleet.monitor.outcome("a").failures) == (2500, failures)


def test_figures_of_petabytes_are_kept(fleet, server):
    add(server, "a")
    units = [Unit("convert", f"u{index}", "", 3 * 10**15 + 7, 10**14 + 1) for index in range(2)]
    claim(server, "advance").begin(Due(units))
    claim(server, "u0").finish(units[0].rows, [])
    tick(server)
    job = fleet.monitor.job("a")
    assert (job.rows, job.nbytes) == pytest.approx((10**14, 3 * 10**15))
    assert fleet.monitor.samples("a")[0].nbytes == fleet.monitor.slowest("a")[0].nbytes == job.nbytes


def test_pages_list_active_jobs_and_then_ended_ones(fleet, server):
    for job_id in "abcde":
        add(server, job_id)
    for job_id in "bde":
        cancel_job(server, job_id, CANCELLED)
    pages = [fleet.monitor.jobs(offset, 3) for offset in (0, 3, 6)]
    assert [[job.id for job in page.jobs] for page in pages] == [["c", "a", "e"], ["d", "b"], []]
    assert (pages[0].active, pages[0].total) == (2, 5)


def test_an_unknown_job_gives_nothing(fleet):
    for view in ("job", "plan", "outcome", "figures", "samples", "slowest", "running", "causes"):
        assert not getattr(fleet.monitor, view)("0123456789ab")


def test_a_real_worker_shows_its_slots_memory_and_unit(shared, inputs, out):
    inputs.trap("f2.h5", hold)
    job = shared.submit(inputs, out)
    until(lambda: shards_done(job.status()) == 5 and shared.monitor.samples(job.id))
    ((worker,), (unit,)) = shared.monitor.workers(), shared.monitor.running(job.id)
    assert (worker.slots, worker.queues, unit.worker, unit.label) == (2, ["default"], worker.name, "f2.h5")
    assert 10e6 < worker.memory < 2e9
    assert shared.monitor.plan(job.id).shards == 6
    inputs.release("f2.h5")
    job.wait(PATIENCE)
    assert shared.monitor.figures(job.id).unit_states == "dddddd"
