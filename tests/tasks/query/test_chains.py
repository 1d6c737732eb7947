"""Joins, loads, expansions and reorderings, in any order, give the rows that plain Python does."""

import pytest

from support import verify
from support.chains import random_chain
from support.frames import convert_frame


@pytest.mark.parametrize("seed", range(12))
def test_in_this_process(tmp_path, out, seed):
    frame, rows = random_chain(tmp_path, seed)
    dataset = convert_frame(frame, out, shard_size=[None, 400][seed % 2])
    assert dataset.to_arrow().to_pylist() == rows
    assert verify(out) == []


@pytest.mark.parametrize("seed", range(12, 15))
def test_in_the_local_pool(tmp_path, out, seed):
    frame, rows = random_chain(tmp_path, seed)
    assert frame.convert(out, shard_size=1000, workers=2, progress=False).to_arrow().to_pylist() == rows
