"""The ledger's rules, on fakeredis. Tests of delivery, leases that run out and outages use a real server."""

import fakeredis
import pytest

from shardmill.storage.inputs import Failure
from shardmill.tasks.jobs.units import Due, Outcome, Unit
from shardmill.worker.queue.ledger.changes import Lease, add_job, cancel_job, restore_job
from shardmill.worker.queue.ledger.monitor import Monitor
from shardmill.worker.queue.ledger.records import Submission
from shardmill.worker.queue.ledger.server import Server
from shardmill.worker.retry import Attempt

ID = "0123456789ab"
SHARDS = [Unit("convert", str(number), f"f{number}.h5", nbytes=100) for number in range(5)]
CANCELLED = Outcome("cancelled", "it was cancelled", 1)


def submission(run="1"):
    return Submission(id=ID, run=run, action="convert", inputs="in", output="out", queue="default")


@pytest.fixture
def server(monkeypatch):
    """A ledger with one job, which no worker has begun."""
    monkeypatch.setattr("redis.Redis.from_pool", lambda _: fakeredis.FakeRedis(server=fakeredis.FakeServer()))
    server = Server("redis://127.0.0.1:1")
    add_job(server, submission())
    return server


def claim(server, unit):
    return Lease.claim(server, ID, unit, "worker", 60)


def test_a_duplicate_message_claims_nothing(server):
    assert Monitor(server).job(ID).state == "queued"
    assert claim(server, "advance").job.output == "out"
    assert claim(server, "advance") is None
    assert Monitor(server).job(ID).state == "running"


def test_units_are_sent_a_window_at_a_time_and_then_storage_is_asked_again(server):
    claim(server, "advance").begin(Due(SHARDS[1:], SHARDS[:1]))
    assert claim(server, "3") is None
    for shard in SHARDS[1:]:
        assert claim(server, "advance") is None
        claim(server, shard.id).finish(10, [])
    job = Monitor(server).job(ID)
    assert (job.units_done, job.rows, job.nbytes) == (5, 40, 500)
    assert claim(server, "advance")


def test_a_lease_that_was_handed_back_changes_nothing(server):
    claim(server, "advance").begin(Due(SHARDS))
    old = claim(server, "0")
    old.retry(Attempt(old.unit, failed=1), "it crashed")
    new = claim(server, "0")
    old.finish(10, [Failure("f0.h5", "it is damaged")])
    job = Monitor(server).job(ID)
    assert (job.units_done, job.failed_files, job.message, new.ticket.attempts) == (0, 0, "it crashed", 1)


def test_a_file_that_fails_twice_counts_once(server):
    claim(server, "advance").begin(Due(SHARDS))
    claim(server, "0").finish(0, [Failure("a.h5", "damaged"), Failure("b.h5", "damaged")])
    claim(server, "1").finish(0, [Failure("a.h5", "damaged")])
    (cause,) = Monitor(server).causes(ID)
    assert (cause.count, cause.files, Monitor(server).figures(ID).unit_states) == (
        2,
        ["a.h5", "b.h5"],
        "ffwww",
    )


def test_cancelling_stops_the_running_units_and_the_queued_ones(server):
    claim(server, "advance").begin(Due(SHARDS))
    lease = claim(server, "0")
    assert lease.renew(1, 1)
    assert cancel_job(server, ID, CANCELLED)
    assert (lease.renew(2, 2), claim(server, "1"), Monitor(server).outcome(ID)) == (False, None, CANCELLED)


def test_a_new_run_takes_over_from_the_old(server):
    lease = claim(server, "advance")
    add_job(server, submission(run="2"))
    assert not lease.renew(0, 0)
    assert claim(server, "advance").job.run == "2"


def test_only_a_later_run_is_restored_and_only_over_an_ended_one(server):
    assert not restore_job(server, submission(run="2"))
    cancel_job(server, ID, CANCELLED)
    assert not restore_job(server, submission(run="1"))
    assert restore_job(server, submission(run="2"))
