"""Run the batch script, with stand-ins for Slurm's commands that start and signal real workers."""

import re
import socket

import psutil
import pytest
from deploy.files import DEPLOY

from support import traps
from support.servers import PATIENCE, until

# One task for each node, in a session of their own, as slurmd starts them.
SRUN = """
while case $1 in --*) true ;; *) false ;; esac; do shift; done
: >tasks
for node in $(seq "$SLURM_JOB_NUM_NODES"); do
    setsid "$@" --concurrency=1 &
    echo $! >>tasks
done
wait
"""
SCANCEL = 'kill -s "${1#--signal=}" $(cat tasks)'


@pytest.fixture
def sbatch(site, inputs, out):
    site.install("srun", SRUN)
    site.install("scancel", SCANCEL)
    site.install("hostname", "echo 127.0.0.1")

    def start(nodes=1):
        environment = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": str(nodes)}
        environment["REDIS_PORT"] = str(site.redis_port)
        command = [DEPLOY / "slurm.sh", inputs.folder / "*.h5", "-o", out, f"--shard-size={traps.ONE_FILE}"]
        return site.start(command, environment)

    return start


def hold_a_file(sbatch, inputs, nodes=1):
    inputs.trap("f2.h5", traps.hold)
    script = sbatch(nodes)
    until(lambda: inputs.readers("f2.h5") or script.poll() is not None)
    assert script.returncode is None
    return script


def test_every_node_works_and_nothing_is_left_running(site, sbatch, inputs, out):
    script = hold_a_file(sbatch, inputs, nodes=2)
    until(lambda: inputs.readers("f5.h5"))  # By the other node.
    processes = site.running()
    url = psutil.Process(inputs.readers("f2.h5")[0]).environ()["SHARDMILL_REDIS"]
    assert re.fullmatch(r"redis://:(\w{48})@.*", url)[1] not in site.public_text()
    inputs.release("f2.h5")
    assert script.wait(PATIENCE) == 0
    inputs.assert_converted(out)
    assert psutil.wait_procs(processes, PATIENCE)[1] == []


def test_units_finish_before_the_time_limit_and_the_next_allocation_goes_on(site, sbatch, inputs, out):
    script = hold_a_file(sbatch, inputs)
    (warning,) = re.findall(r"^#SBATCH (--signal=\w+)@\d+$", (DEPLOY / "slurm.sh").read_text(), re.MULTILINE)
    site.start(["scancel", warning], {}).wait()
    until(lambda: "stopping" in site.log)
    inputs.release("f2.h5")
    assert script.wait(PATIENCE) == 1
    assert "Run the same sbatch command" in site.log

    assert sbatch().wait(PATIENCE) == 0
    inputs.assert_converted(out)
    assert set(inputs.read_counts().values()) == {1}


def test_a_failed_job_fails_the_script(site, sbatch, inputs):
    (inputs.folder / "f1.h5").write_bytes(b"")
    assert (sbatch().wait(PATIENCE), "1 of 6 files failed" in site.log) == (1, True)


def test_no_worker_starts_when_the_port_is_taken(site, sbatch):
    with socket.create_server(("127.0.0.1", site.redis_port)):
        assert sbatch().wait(PATIENCE) == 1
    assert "REDIS_PORT" in site.log
    assert not (site.folder / "tasks").exists()
