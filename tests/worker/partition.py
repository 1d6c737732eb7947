"""Two workers in network namespaces of their own, of which one loses Redis for a minute. On Linux, run:

unshare --map-root-user --net pytest tests/queue/partition.py
"""

import contextlib
import os
import socket
import subprocess
import time

import shardmill as sm
from support.servers import PATIENCE, RedisServer, Worker, shards_done, until
from support.traps import ONE_FILE, Inputs, hold

REDIS_ADDRESS = "10.99.0.1"
OUTAGE_SECONDS = 60


def ip(*commands, prefix=()):
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@contextlib.contextmanager
def namespace(number):
    """Joined to ours by the link `link<number>`. Yields what to put before a command to run it there."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        prefix, link = ["nsenter", f"--target={holder.pid}", "--net"], f"link{number}"
        ip(f"link add {link} type veth peer name eth0 netns {holder.pid}")
        ip(f"address add 10.99.{number}.1/24 dev {link}", f"link set {link} up")
        ip(f"address add 10.99.{number}.2/24 dev eth0", "link set eth0 up", prefix=prefix)
        ip(f"route add default via 10.99.{number}.1", prefix=prefix)
        yield prefix


def test_a_job_ends_right_and_a_worker_rejoins_after_a_minute_without_redis(tmp_path, out):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under unshare: it adds links"
    ip("link set lo up", f"address add {REDIS_ADDRESS}/32 dev lo")
    inputs, later = Inputs(tmp_path / "in", files=12), Inputs(tmp_path / "later")
    with contextlib.ExitStack() as stack:
        settings, url = (
            ["--bind", REDIS_ADDRESS, "--protected-mode", "no"],
            f"redis://{REDIS_ADDRESS}:{{port}}",
        )
        redis = stack.enter_context(RedisServer(tmp_path, *settings, url=url))

        def start_worker(number):
            prefix = stack.enter_context(namespace(number))
            worker = Worker(redis.url, tmp_path, "--import=support.trapped", prefix=prefix, slots=3)
            return stack.enter_context(worker).ready()

        # When the link goes, one slot is idle, one is about to finish a unit, and one is in a long unit.
        cut_off = start_worker(1)
        for file in ("f1.h5", "f2.h5"):
            inputs.trap(file, hold)
        job = sm.submit(inputs, out, redis=redis.url, shard_size=ONE_FILE)
        until(lambda: shards_done(job.status()) == 10)
        other = start_worker(2)
        ip("link set link1 down")
        went = time.monotonic()
        inputs.release("f1.h5")
        until(lambda: len(inputs.readers("f2.h5")) == 2, patience=20)
        print(f"the long unit ran again after {time.monotonic() - went:.1f} s")
        time.sleep(went + OUTAGE_SECONDS - time.monotonic())
        assert [worker.name for worker in redis.monitor.workers()] == [other.name]
        ip("link set link1 up")
        inputs.release("f2.h5")
        job.wait(PATIENCE)
        inputs.assert_converted(out)
        assert len(inputs.readers("f1.h5")) == 1

        other.process.terminate()
        other.process.wait(PATIENCE)
        for index in range(3):
            later.trap(f"f{index}.h5", hold)
        job = sm.submit(later, tmp_path / "second", redis=redis.url, shard_size=ONE_FILE)
        until(lambda: len(later.read_counts()) == 3)
        print(f"all slots worked again {time.monotonic() - went - OUTAGE_SECONDS:.1f} s after the outage")
        assert {unit.worker for unit in redis.monitor.running()} == {cut_off.name}
        for index in range(3):
            later.release(f"f{index}.h5")
        job.wait(PATIENCE)
        later.assert_converted(tmp_path / "second")
