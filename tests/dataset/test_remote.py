"""What an epoch fetches from an object store, and the cache that spares it."""

import multiprocessing
import os
import resource
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from torch.utils.data import DataLoader

import shardmill as sm
from shardmill.dataset.cache import Cache
from support.s3 import upload
from support.stored import store_columns

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
VALUES = np.random.default_rng(0).random((1024, 2048), "f4")


def uploaded(out, bucket, encoding="arrow"):
    store_columns(out, {"n": np.arange(1024), "x": VALUES}, [[32] * 16] * 2, encoding)
    return upload(out, bucket)


def checked_rows(batches):
    seen = []
    for batch in batches:
        seen += batch["n"].tolist()
        assert (np.asarray(batch["x"]) == VALUES[seen[-len(batch["n"]) :]]).all()
    return seen


def held(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.entry"))


@pytest.mark.parametrize("encoding", ["arrow", "parquet"])
def test_ranks_and_workers_fetch_the_dataset_about_once_between_them(out, bucket, s3_server, encoding):
    ds, seen = sm.open(uploaded(out, bucket, encoding)), []
    s3_server.control()
    for rank in range(2):
        batches = ds.to_torch(24, shuffle=True, seed=0, rank=rank, world_size=2)
        seen += checked_rows(
            DataLoader(batches, batch_size=None, num_workers=2, multiprocessing_context="fork")
        )
    assert sorted(seen) == list(range(1024))
    assert s3_server.control()["bytes"] < 1.2 * sum(path.stat().st_size for path in (out / "data").iterdir())


def test_a_block_costs_one_request_and_other_columns_are_not_fetched(out, bucket, s3_server):
    ds = sm.open(uploaded(out, bucket))
    s3_server.control()
    checked_rows(ds.batches(100, shuffle=True))
    assert s3_server.control()["requests"] <= 32 + 2 * 2 + 1  # Each part's two ends, and the catalog.
    assert ds["n"].tolist() == list(range(1024))
    assert s3_server.control()["bytes"] < VALUES.nbytes / 20


@pytest.mark.parametrize("encoding", ["arrow", "parquet"])
def test_with_a_cache_only_what_is_damaged_is_fetched_again(tmp_path, out, bucket, s3_server, encoding):
    def requests(epoch):
        ds = sm.open(bucket, cache=tmp_path / "cache")
        s3_server.control()
        assert sorted(checked_rows(ds.batches(100, shuffle=True, seed=0, epoch=epoch))) == list(range(1024))
        return s3_server.control()["bytes"]

    uploaded(out, bucket, encoding)
    whole = requests(0)
    assert requests(1) == 0
    cut, flipped, swapped, other = sorted((tmp_path / "cache").rglob("*.entry"), key=os.path.getsize)[-4:]
    os.truncate(cut, 1000)
    flipped.write_bytes(flipped.read_bytes()[:-9] + b"different")
    swapped.write_bytes(other.read_bytes())
    assert 2.5 < requests(2) / (whole / 32) < 3.5


def test_a_cache_keeps_to_its_size_and_never_serves_a_replaced_dataset(tmp_path, out, bucket):
    cache = tmp_path / "cache"
    cache.mkdir()
    (cache / "mine.entry").write_bytes(b"kept")
    for _ in sm.open(uploaded(out, bucket), cache=cache, cache_size="1MB").batches(100, prefetch=0):
        assert 0 < held(cache) <= 10**6 + 4
    assert (cache / "mine.entry").read_bytes() == b"kept"
    for first in (0, 5):
        sm.write({"n": np.arange(first, first + 3)}, f"{bucket}/small", mode="overwrite")
        assert sm.open(f"{bucket}/small", cache=cache)["n"].tolist() == [first, first + 1, first + 2]


def _read_many(folder, most_bytes):
    cache, made = Cache(folder, most_bytes), []
    for key in range(100):
        data = cache.get((key,), lambda key=key: made.append(key) or bytes([key]) * 1000)
        assert data == bytes([key]) * 1000
    return made


@pytest.mark.parametrize("most_bytes", [10**6, 9000, 10])
def test_processes_share_a_cache_and_make_each_entry_once_if_it_fits(tmp_path, most_bytes):
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        made = [key for keys in pool.map(_read_many, [tmp_path] * 3, [most_bytes] * 3) for key in keys]
    assert held(tmp_path) <= most_bytes
    assert sorted(made if most_bytes == 10**6 else set(made)) == list(range(100))


def test_a_disk_without_room_costs_only_the_caching(tmp_path):
    limit = (resource.RLIMIT_FSIZE, (500, 500))
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), resource.setrlimit, limit) as pool:
        assert len(pool.submit(_read_many, tmp_path, 10**6).result()) == 100
    assert held(tmp_path) == 0


def test_wrong_cache_options_are_refused(tmp_path, bucket):
    (tmp_path / "file").touch()
    for options, message in [
        ({"cache_size": "1GB"}, "give cache=FOLDER"),
        ({"cache": tmp_path, "cache_size": 0}, "at least 1"),
        ({"cache": tmp_path / "file"}, "no cache can be kept"),
        ({"cache": bucket}, "local folder"),
    ]:
        with pytest.raises(sm.UsageError, match=message):
            sm.open(bucket, **options)
