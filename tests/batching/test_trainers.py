"""Two real ranks on loopback, under each trainer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.servers import free_port
from support.stored import store_columns

ROWS = 53  # Six whole steps of 8, a short one, and a row that two ranks cannot share.


def run_two_ranks(trainer, folder):
    settings = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, Path(__file__).with_name("train_on_two_ranks.py"), trainer, folder]
    ranks = [
        subprocess.Popen(command, env=os.environ | settings | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize(
    "trainer",
    ["ddp", *(pytest.param(name, marks=pytest.mark.services) for name in ("lightning", "accelerate"))],
)
def test_each_row_comes_once_an_epoch_in_a_new_order_and_a_run_resumes_exactly(tmp_path, out, trainer):
    ds = store_columns(out, {"n": np.arange(ROWS)}, [[20, 33]])
    orders = [next(ds.batches(ROWS, shuffle=True, seed=0, epoch=epoch))["n"].tolist() for epoch in range(3)]
    assert len(set(map(tuple, orders))) == 3
    assert all(sorted(order) == list(range(ROWS)) for order in orders)
    first, second = run_two_ranks(trainer, tmp_path)
    seen = {
        way: [[row for a, b in zip(*ranks, strict=True) for row in a + b] for ranks in epochs]
        for way in first
        for epochs in [zip(first[way], second[way], strict=True)]
    }
    assert "plain" in seen
    assert seen == {way: [order[:-1] for order in orders] for way in seen}
