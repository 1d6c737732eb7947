"""Whatever dies, the job ends with exactly the right rows."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import shardmill as sm
from support import cli
from support.datasets import catalog
from support.servers import PATIENCE, SHORT_LEASE, is_alive, shards_done, until
from support.traps import hold, kill_slot

QUEUE = "shardmill:queue.default"


def submit_and_hold(fleet, inputs, out, file="f2.h5"):
    inputs.trap(file, hold)
    job = fleet.submit(inputs, out)
    until(lambda: inputs.readers(file))
    return job


def finish(job, inputs, out):
    """Without `wait`, which would itself restore a lost job."""
    until(job.outcome)
    assert job.status().state == "committed"
    inputs.assert_converted(out)


def others_were_read_once(inputs, file="f2.h5"):
    return {count for name, count in inputs.read_counts().items() if name not in (file, "commit")} == {1}


@pytest.mark.parametrize("victim", ["child", "slot"])
def test_a_killed_process_of_a_worker_is_replaced(fleet, inputs, out, victim):
    fleet.start_worker(slots=1)
    job = submit_and_hold(fleet, inputs, out)
    child = psutil.Process(inputs.readers("f2.h5")[0])
    (child if victim == "child" else child.parent()).kill()
    until(lambda: len(inputs.readers("f2.h5")) == 2)
    inputs.release("f2.h5")
    finish(job, inputs, out)
    assert others_were_read_once(inputs)


def test_a_killed_workers_unit_runs_again_within_twenty_seconds_by_default(fleet, inputs, out):
    doomed = fleet.start_worker(slots=1, lease=None)
    job = submit_and_hold(fleet, inputs, out)
    fleet.start_worker(slots=1, lease=None)
    doomed.kill()
    until(lambda: len(inputs.readers("f2.h5")) == 2, patience=20)
    inputs.release("f2.h5")
    finish(job, inputs, out)
    assert others_were_read_once(inputs)
    until(lambda: len(fleet.monitor.workers()) == 1)


@pytest.mark.parametrize("wakes", ["before the commit", "after the commit"])
def test_a_worker_frozen_past_its_lease_does_no_harm_when_it_wakes(fleet, inputs, out, wakes):
    sleeper = fleet.start_worker(slots=1)
    inputs.trap("f5.h5", hold)
    job = submit_and_hold(fleet, inputs, out)
    sleeper.signal_all(signal.SIGSTOP)
    inputs.release("f2.h5")
    fleet.start_worker()
    until(lambda: shards_done(job.status()) == 5)
    if wakes == "after the commit":
        inputs.release("f5.h5")
        until(job.outcome)
    sleeper.signal_all(signal.SIGCONT)
    until(lambda: "file='f2.h5' " in sleeper.log or "job committed" in sleeper.log)
    if wakes == "before the commit":
        assert job.status().units_done == 5
        inputs.release("f5.h5")
    finish(job, inputs, out)
    assert len(inputs.readers("f2.h5")) == 2
    assert not list(out.glob("__shardmill__/staging/*/parts/*"))


@pytest.mark.parametrize("loss", ["restart", "flush"])
def test_a_worker_restores_a_job_that_redis_has_lost(fleet, inputs, out, loss):
    worker = fleet.start_worker()
    job = submit_and_hold(fleet, inputs, out)
    until(lambda: shards_done(job.status()) == 5)
    if loss == "restart":
        fleet.redis.stop()
        until(lambda: "cannot reach Redis" in worker.log)
        fleet.redis.start()
    else:
        fleet.redis.client.flushall()
    until(lambda: shards_done(job.status()) == 5)
    inputs.release("f2.h5")
    finish(job, inputs, out)
    assert others_were_read_once(inputs)
    assert "Traceback" not in worker.log


def test_units_that_end_during_an_outage_are_not_done_again(fleet, inputs, out):
    worker = fleet.start_worker(slots=1)
    job = submit_and_hold(fleet, inputs, out)
    fleet.redis.stop()
    inputs.release("f2.h5")
    until(lambda: "will be sent again" in worker.log)
    fleet.redis.start()
    finish(job, inputs, out)
    assert others_were_read_once(inputs, file=None)


def test_leases_outlive_a_pause_of_redis_itself(fleet, inputs, out):
    fleet.start_worker()
    job = submit_and_hold(fleet, inputs, out)
    fleet.redis.process.send_signal(signal.SIGSTOP)
    time.sleep(SHORT_LEASE * 1.2)
    fleet.redis.process.send_signal(signal.SIGCONT)
    time.sleep(SHORT_LEASE / 2)
    inputs.release("f2.h5")
    finish(job, inputs, out)
    assert others_were_read_once(inputs, file=None)


def test_a_waiting_producer_restores_a_job_that_no_worker_knew(fleet, inputs, out):
    job = fleet.submit(inputs, out)
    statuses = job.statuses(PATIENCE)
    next(statuses)
    fleet.redis.stop()
    assert "cannot reach Redis" in next(statuses).notice
    fleet.redis.start()
    fleet.start_worker()
    assert [*statuses][-1].outcome.state == "committed"
    inputs.assert_converted(out)


def test_resume_restores_a_job_that_everyone_has_forgotten(fleet, inputs, out):
    worker = fleet.start_worker()
    job = submit_and_hold(fleet, inputs, out)
    until(lambda: shards_done(job.status()) == 5)
    worker.kill()
    fleet.redis.client.flushall()
    inputs.release("f2.h5")
    assert "interrupted" in cli("status", out, "--redis", fleet.url).stdout
    with pytest.raises(sm.UsageError, match="name it by its output"):
        sm.Job(job.id, redis=fleet.url)
    assert cli("resume", out, "--redis", fleet.url).stdout.strip() == job.id
    fleet.start_worker()
    finish(job, inputs, out)
    assert others_were_read_once(inputs)


def relay(fleet, job, deliver):
    """Carry messages from a queue that no worker serves to one that has a worker, until the job ends."""
    client = fleet.redis.client

    def carry():
        while message := client.rpop("shardmill:queue.relayed"):
            for copy in deliver(message):
                client.lpush(QUEUE, copy)
        return job.outcome()

    until(carry)


def test_every_message_delivered_twice_runs_once(shared, inputs, out):
    job = shared.submit(inputs, out, queue="relayed")
    relay(shared, job, lambda message: [message, message])
    finish(job, inputs, out)
    assert set(inputs.read_counts().values()) == {1}


def test_a_lost_message_of_each_kind_is_sent_again(shared, inputs, out):
    to_lose = {"advance", "list", "probe", "plan", "convert", "commit"}

    def deliver(message):
        kinds = {kind for kind in to_lose if f'"shardmill.{kind}"'.encode() in message}
        to_lose.difference_update(kinds)
        return [] if kinds else [message]

    job = shared.submit(inputs, out, queue="relayed")
    relay(shared, job, deliver)
    finish(job, inputs, out)
    assert not to_lose
    assert set(inputs.read_counts().values()) == {1}


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_the_job_outlives_its_producer(shared, inputs, out, stop):
    inputs.trap("f2.h5", hold)
    command = [
        sys.executable,
        "-m",
        "shardmill",
        "submit",
        inputs,
        "-o",
        out,
        "--wait",
        "--redis",
        shared.url,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as producer:
        assert any("Columns:" in line for line in producer.stderr)
        producer.send_signal(stop)
        assert ("The job goes on" in producer.stderr.read()) == (stop == signal.SIGINT)
    inputs.release("f2.h5")
    finish(sm.Job(out, redis=shared.url), inputs, out)


def test_a_commit_that_is_cut_short_by_a_kill_is_completed(fleet, inputs, out):
    doomed = fleet.start_worker(slots=1)
    inputs.trap("commit", hold, "publish")
    job = fleet.submit(inputs, out)
    until(lambda: inputs.readers("commit"))
    doomed.kill()
    with pytest.raises(sm.ShardmillError):
        catalog(out)  # `sm.open` would complete the commit itself.
    inputs.release("commit", "publish")
    fleet.start_worker(slots=1)
    finish(job, inputs, out)
    assert others_were_read_once(inputs, file=None)


def test_cancel_completes_a_commit_whose_worker_has_died(fleet, inputs, out):
    doomed = fleet.start_worker(slots=1)
    inputs.trap("commit", hold, "publish")
    job = fleet.submit(inputs, out)
    until(lambda: inputs.readers("commit"))
    doomed.kill()
    assert job.cancel().state == "committed"
    inputs.assert_converted(out)


def test_a_run_is_restored_over_an_earlier_one_that_redis_remembers(fleet, inputs, out):
    """As when Redis comes back from an old snapshot."""
    first, client = fleet.submit(inputs, out), fleet.redis.client
    first.cancel()
    snapshot = {key: client.dump(key) for key in client.scan_iter()}
    fleet.submit(inputs, out)
    client.flushall()
    for key, value in snapshot.items():
        client.restore(key, 0, value)
    assert sm.Job(out, redis=fleet.url).resume().status().state == "queued"


def test_a_healthy_unit_that_outlasts_several_leases_runs_once(shared, inputs, out):
    job = submit_and_hold(shared, inputs, out)
    time.sleep(3 * SHORT_LEASE)
    inputs.release("f2.h5")
    finish(job, inputs, out)
    assert set(inputs.read_counts().values()) == {1}


def test_a_file_that_keeps_killing_whole_slots_fails_by_name_in_the_end(fleet, inputs, out):
    fleet.start_worker(lease=0.6)
    inputs.trap("f2.h5", kill_slot)
    job = fleet.submit(inputs, out, shard_size="1MB", on_error="skip")
    job.wait(PATIENCE)
    assert [(failure.file, "died" in failure.cause) for failure in job.outcome().failures] == [
        ("f2.h5", True)
    ]
    inputs.assert_converted(out, without=["f2.h5"])


def test_sigterm_lets_a_running_unit_finish(fleet, inputs, out):
    worker = fleet.start_worker("--grace=100", slots=1)
    job = submit_and_hold(fleet, inputs, out)
    worker.signal_all(signal.SIGTERM)  # As systemd sends it.
    until(lambda: "stopping" in worker.log)
    inputs.release("f2.h5")
    assert worker.process.wait(PATIENCE) == 0
    assert (job.status().units_done, fleet.monitor.workers()) == (3, [])


def test_a_worker_shows_life_and_stops_cleanly_while_redis_is_away(fleet, tmp_path):
    heartbeat = tmp_path / "heartbeat"
    worker = fleet.start_worker("--grace=1000", f"--heartbeat={heartbeat}")
    fleet.redis.stop()
    until(lambda: "cannot reach Redis" in worker.log)
    heartbeat.unlink()
    until(heartbeat.exists)
    worker.process.terminate()
    assert (worker.process.wait(PATIENCE), "Traceback" in worker.log) == (0, False)


@pytest.mark.parametrize(("grace", "signals"), [(0.2, 1), (100, 2)])
def test_a_unit_that_outlasts_the_grace_is_handed_back_at_once(fleet, inputs, out, grace, signals):
    worker = fleet.start_worker(f"--grace={grace}", slots=1, lease=1000)
    job = submit_and_hold(fleet, inputs, out)
    processes = worker.descendants()
    for _ in range(signals):
        worker.process.send_signal(signal.SIGINT)
        until(lambda: "stopping" in worker.log)
    assert worker.process.wait(PATIENCE) == 0
    assert not any(process.is_running() for process in processes)
    inputs.release("f2.h5")
    fleet.start_worker(slots=1)
    finish(job, inputs, out)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a process when its parent dies")
def test_no_process_outlives_a_killed_supervisor(fleet, inputs, out):
    worker = fleet.start_worker()
    submit_and_hold(fleet, inputs, out)
    processes = worker.descendants()
    os.kill(worker.process.pid, signal.SIGKILL)
    worker.process.wait()
    until(lambda: not any(map(is_alive, processes)))


def test_a_worker_whose_slots_cannot_start_exits_and_says_so(fleet):
    worker = fleet.start_worker("--import=support.broken_transport", is_awaited=False)
    assert worker.process.wait(PATIENCE) == 1
    assert "slots keep failing as they start" in worker.log
    assert fleet.monitor.workers() == []
