"""Faults at seeded moments, all through a job. `CHAOS_SEEDS=50` runs fifty in place of three."""

import contextlib
import os
import random
import signal
import time

import psutil
import pytest

import shardmill as sm
from shardmill.storage.records import staging_folder
from shardmill.storage.stores import open_store
from shardmill.tasks.query.reordering.orders import random_keys
from support.servers import PATIENCE, until
from support.traps import Inputs, dawdle

QUEUE = "shardmill:queue.default"
LEASE = 1
FILES = 24


class Chaos:
    def __init__(self, fleet, seed):
        self._fleet, self._random, self._client = fleet, random.Random(seed), fleet.redis.client
        self._workers = [fleet.start_worker(lease=LEASE) for _ in range(2)]
        # A unit whose child is killed three times has rightly failed.
        self._faults = [self.kill_child] * 2 + 3 * [
            *(self.kill_slot, self.kill_worker, self.stop_worker, self.freeze_worker, self.restart_redis),
            *(self._client.flushall, self.repeat_messages, self.lose_message),
        ]
        self._random.shuffle(self._faults)

    def strike(self):
        fault = self._faults.pop()
        print(fault.__name__)
        fault()

    def kill_child(self):
        self._kill_one(lambda slot: slot.children())

    def kill_slot(self):
        self._kill_one(lambda slot: [slot])

    def _kill_one(self, victims_of):
        with contextlib.suppress(psutil.NoSuchProcess):
            slots = psutil.Process(self._random.choice(self._workers).process.pid).children()
            if victims := [victim for slot in slots for victim in victims_of(slot)]:
                self._random.choice(victims).kill()

    def kill_worker(self):
        self._replace_worker().kill()

    def stop_worker(self):
        self._replace_worker().process.terminate()

    def _replace_worker(self):
        self._workers.append(self._fleet.start_worker(lease=LEASE, is_awaited=False))
        return self._workers.pop(0)

    def freeze_worker(self):
        worker = self._random.choice(self._workers)
        worker.signal_all(signal.SIGSTOP)
        time.sleep(LEASE * 1.5)
        worker.signal_all(signal.SIGCONT)

    def restart_redis(self):
        self._fleet.redis.stop()
        self._fleet.redis.start()

    def repeat_messages(self):
        for message in self._client.lrange(QUEUE, 0, -1):
            self._client.lpush(QUEUE, message)

    def lose_message(self):
        self._client.rpop(QUEUE)


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_SEEDS", 3))))
def test_a_job_ends_with_exactly_its_rows_through_mixed_faults(fleet, tmp_path, out, seed):
    inputs, chance = Inputs(tmp_path / "in", FILES), random.Random(seed)
    for index in range(FILES):
        inputs.trap(f"f{index}.h5", dawdle)
    inputs.trap("f0.h5", dawdle, "probe")
    inputs.trap("commit", dawdle, "publish")
    chaos, job = Chaos(fleet, seed), fleet.submit(inputs, out)
    statuses = job.statuses(2 * PATIENCE)  # A waiting producer, for when no worker knows the job.
    # Each fault waits for its own point of progress, so that a slow machine meets as many as a fast one.
    moments = [0, *sorted(chance.sample(range(1, FILES), 4))]
    for moment in moments:
        until(lambda moment=moment: next(statuses, None) is None or len(inputs.read_counts()) >= moment)
        chaos.strike()
    until(lambda: inputs.readers("commit") or next(statuses, None) is None)
    chaos.strike()
    job.wait(PATIENCE)
    inputs.assert_converted(out)


@pytest.mark.parametrize("is_remote", [False, True], ids=["disk", "s3"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_SEEDS", 1))))
def test_a_shuffle_ends_with_exactly_its_rows_through_mixed_faults(fleet, tmp_path, request, seed, is_remote):
    out = f"{request.getfixturevalue('bucket') if is_remote else tmp_path}/out"
    inputs = Inputs(tmp_path / "in", FILES // 2)
    for index in range(FILES // 2):
        inputs.trap(f"f{index}.h5", dawdle)
    chaos, store = Chaos(fleet, seed + 10 * is_remote), open_store(out)
    job = fleet.submit(inputs, out, unique="n", shuffle=seed)
    statuses = job.statuses(2 * PATIENCE)
    # While keys are spilled, rows are counted, rows are spilled, and parts are written.
    moments = [lambda reads=reads: inputs.read_counts().total() >= reads for reads in (4, 16, 30)]
    for has_come in [*moments, lambda: store.names(f"{staging_folder(1)}/receipts")]:
        until(lambda has_come=has_come: next(statuses, None) is None or has_come())
        chaos.strike()
    rows, order = job.wait(PATIENCE)[:], random_keys(seed, 0, FILES // 2 * 5).argsort().tolist()
    assert (rows["n"].tolist(), rows["x"].tolist()) == (order, [[n] * 8 for n in order])
    assert list(rows["_source"]) == [f"f{n // 5}.h5" for n in order]
    for index in range(FILES // 2):
        inputs.release(f"f{index}.h5")
    assert sm.verify(out, sources=True, queue="default", redis=fleet.url).files == FILES // 2
