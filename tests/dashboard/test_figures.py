"""A job's figures agree with its plan, its files and its dataset, whatever is done to it and when."""

import json
import os

import h5py
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import shardmill as sm
from shardmill.dashboard.formatting import share
from shardmill.dashboard.jobs import Jobs
from shardmill.worker.queue.child import UnitRequest, serve
from shardmill.worker.queue.ledger.server import Server
from shardmill.worker.queue.slot import Slot, Timing
from support import write_h5
from support.servers import PATIENCE, RedisServer
from support.traps import ONE_FILE

ROWS = 50
TO_THE_END = 1000


class SlotInThisProcess(Slot):
    def _supervise(self, lease, attempt):
        return serve(UnitRequest(lease.job, attempt, lease.slots, lease.stage), lambda _: None)


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as redis:
        yield redis


def write_input(path, health):
    """An "unreadable" file fails at its probe, and a "torn" one only when its rows are read."""
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".csv":  # Its rows are not counted beforehand.
        path.write_text("n,m\n" + "1,2\n" * ROWS + "1,2,3\n" * (health != "whole"))
    elif health == "unreadable":
        path.write_bytes(b"damaged")
    else:
        write_h5(path, {"n": np.arange(ROWS)}, compression="gzip")
        with h5py.File(path) as file:
            offset = file["n"].id.get_chunk_info(0).byte_offset
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), b"\xff" * 8 * (health == "torn"), offset)


def check(report, files):
    letters, plan = report.unit_states, report.plan
    assert (len(letters), letters.count("d") + letters.count("f")) == (report.units, report.units_done)
    assert report.rows == ROWS * letters.count("d")  # Each file is one shard, and one part.
    assert 0 <= share(report) <= 1
    assert report.units == (plan.shards if plan else 0) <= files
    if plan and plan.rows is not None:
        assert plan.rows == ROWS * plan.shards
        assert (share(report) == 1) == (report.rows == plan.rows > 0)
    if report.has_succeeded:
        assert report.rows == len(sm.open(report.output)) == ROWS * (files - report.failed_files)
    elif report.state == "failed":
        assert report.rows == ROWS * (files - report.failed_files)


@settings(max_examples=8)
@example(".h5", ["whole", "torn", "unreadable"], [(TO_THE_END, step) for step in ("retry", "skip", "retry")])
@example(
    ".h5", ["whole", "torn"], [(TO_THE_END, "skip"), (TO_THE_END, "retry"), (2, "cancel"), (0, "repair")]
)
@example(".csv", ["whole", "whole", "torn"], [(7, "cancel"), (0, "retry"), (TO_THE_END, "retry")])
@given(
    st.sampled_from([".h5", ".csv"]),
    st.lists(st.sampled_from(["whole", "whole", "torn", "unreadable"]), min_size=1, max_size=4),
    st.lists(
        st.tuples(
            st.integers(0, 12) | st.just(TO_THE_END), st.sampled_from(["retry", "skip", "cancel", "repair"])
        ),
        max_size=5,
    ),
)
def test_figures_hold_through_retries_skips_and_cancels(redis, tmp_path_factory, suffix, healths, steps):
    folder, server = tmp_path_factory.mktemp("job"), Server(redis.url)
    files = {folder / "in" / f"f{index}{suffix}": health for index, health in enumerate(healths)}
    for path, health in files.items():
        write_input(path, health)
    job = sm.submit(folder / "in", folder / "out", redis=redis.url, shard_size=ONE_FILE)
    jobs = Jobs(server, is_read_only=False)
    slot = SlotInThisProcess(server, "me", Timing(PATIENCE, 0), lambda _: None)

    def run(units):
        """Run up to this many units, check the figures after each, and return the last."""
        while True:
            check(report := jobs.report(job.id), len(files))
            if not units or not (message := redis.client.rpop("shardmill:queue.default")):
                return report
            slot.run(*json.loads(json.loads(message)["body"])[0])
            units -= 1

    for units, step in steps:
        before = run(units)
        if step in before.actions:
            jobs.act(job.id, step, "here")
            assert run(0).rows == before.rows
        elif step == "repair" and not before.is_active:
            for path in [path for path in files if files[path] != "whole"]:
                files[path] = "whole"
                write_input(path, "whole")
    if "retry" in (ended := run(TO_THE_END)).actions:
        jobs.act(job.id, "retry", "here")
        again = run(TO_THE_END)
        assert (again.rate > 0) == (again.rows > ended.rows)  # A run that converts nothing has no rate.
        ended = again
    assert ended.rows == ROWS * list(files.values()).count("whole")
