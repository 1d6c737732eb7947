"""Run what the Compose file, the manifests and the systemd unit say to run."""

import os
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import redis
from deploy.files import PASSWORD, TOKEN, compose, kubernetes, systemd

import shardmill as sm
from shardmill.worker.queue.ledger.server import TIMEOUTS
from shardmill.worker.queue.supervisor import _HAND_BACK_SECONDS
from support import traps
from support.servers import PATIENCE, until

in_containers = pytest.mark.parametrize("platform", [compose, kubernetes])
everywhere = pytest.mark.parametrize("platform", [compose, kubernetes, systemd])


def start(site, service):
    process = site.start(service.command, service.environment)
    until(lambda: process.poll() is not None or False not in site.passes(service))
    assert process.returncode is None
    return process


def start_redis(site, services):
    site.moves[services["redis"].address] = f"127.0.0.1:{site.redis_port}"
    return start(site, services["redis"])


def stop(process):
    process.terminate()
    assert process.wait(PATIENCE) == 0


@everywhere
def test_a_job_outlives_a_restart_of_everything_and_repeats_no_work(platform, site, inputs, out):
    services = platform()
    server, worker = start_redis(site, services), start(site, services["worker"])
    inputs.trap("f2.h5", traps.hold)
    job = sm.submit(inputs, out, shard_size=traps.ONE_FILE, redis=site.moved(redis_url(services)))
    until(lambda: inputs.readers("f2.h5"))
    assert PASSWORD not in site.public_text()

    worker.terminate()
    until(lambda: "stopping" in site.log)
    inputs.release("f2.h5")
    assert worker.wait(PATIENCE) == 0
    stop(server)

    # No worker or producer lives to restore the job, so only Redis's own files can.
    start_redis(site, services)
    assert job.status().state == "running"
    start(site, services["worker"])
    job.wait(PATIENCE, progress=False)
    inputs.assert_converted(out)
    assert set(inputs.read_counts().values()) == {1}


def redis_url(services):
    return services["worker"].environment["SHARDMILL_REDIS"]


@everywhere
def test_a_worker_has_time_to_hand_its_units_back(platform):
    worker = platform()["worker"]
    (grace,) = [int(word.removeprefix("--grace=")) for word in worker.command if word.startswith("--grace=")]
    assert worker.stop_seconds > grace + _HAND_BACK_SECONDS + TIMEOUTS["socket_timeout"]


@in_containers
def test_redis_needs_a_password(platform, site):
    services = platform()
    assert site.start(services["redis"].command, {"REDISCLI_AUTH": ""}).wait(PATIENCE) != 0
    assert site.passes(services["redis"]) == {False}
    start_redis(site, services)
    with pytest.raises(redis.AuthenticationError), redis.Redis("127.0.0.1", site.redis_port) as client:
        client.ping()


@in_containers
def test_a_workers_probes_fail_when_it_is_frozen_but_not_when_redis_is_away(platform, site):
    services = platform()
    service = services["worker"]
    heartbeat = Path(site.moved(service.environment["SHARDMILL_HEARTBEAT"]))
    assert site.passes(service) == {False}
    server = start_redis(site, services)
    start(site, service)

    stop(server)
    until(lambda: "cannot reach Redis" in site.log)
    os.utime(heartbeat, (0, 0))
    until(lambda: site.passes(service) == {True})

    for process in site.running():
        process.suspend()
    until(lambda: all(process.status() == "stopped" for process in site.running()))
    os.utime(heartbeat, (0, 0))
    assert site.passes(service) == {False}


@in_containers
def test_the_dashboard_shows_jobs_only_for_its_token(platform, site, inputs, out):
    services = platform()
    service = services["dashboard"]
    assert site.passes(service) == {False}
    server, dashboard = start_redis(site, services), start(site, service)
    job = sm.submit(inputs, out, redis=site.moved(redis_url(services)))

    def get_jobs(token):
        headers = {"Authorization": f"Bearer {token}", "Host": service.address.partition(":")[0]}
        request = urllib.request.Request(f"http://127.0.0.1:{site.dashboard_port}/api/jobs", headers=headers)
        with urllib.request.urlopen(request) as response:
            return response.read().decode()

    assert job.id in get_jobs(TOKEN)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        get_jobs(PASSWORD)
    assert not [secret for secret in (PASSWORD, TOKEN) if secret in site.public_text()]
    stop(server)
    assert site.passes(service) == {True}
    stop(dashboard)
