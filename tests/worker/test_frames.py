import pytest

from support.chains import random_chain
from support.servers import PATIENCE


@pytest.mark.parametrize("seed", range(15, 18))
def test_workers_give_the_rows_of_a_random_chain_of_steps(shared, tmp_path, out, seed):
    frame, rows = random_chain(tmp_path, seed)
    assert frame.submit(out, redis=shared.url, shard_size=1000).wait(PATIENCE).to_arrow().to_pylist() == rows
