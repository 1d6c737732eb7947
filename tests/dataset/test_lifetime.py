"""Datasets that are sent to other processes, changed underneath, damaged, remote or in very many parts."""

import json
import os
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import msgspec
import numpy as np
import pytest

import shardmill as sm
from shardmill.dataset import fetching
from shardmill.dataset.maps import Maps
from support import convert, write_h5, write_numbered
from support.s3 import upload
from support.stored import ROWS, assert_same, commit, every_kind, indexed, store_columns


def sent(dataset):
    """As a spawned worker receives it."""
    return ForkingPickler.loads(ForkingPickler.dumps(dataset))


def test_it_travels_without_its_caches(stored, expected):
    ds = stored["arrow"]
    ds[::-1]
    assert len(ForkingPickler.dumps(ds)) < 4000
    assert_same(sent(ds)[::-1], indexed(expected, slice(None, None, -1)))


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_it_keeps_its_rows_through_an_append(tmp_path, out, format):
    folder = write_numbered(tmp_path / "in", [3, 2])
    before = convert(folder, out, format=format)
    write_h5(folder / "f9.h5", {"n": [5], "x": np.ones((1, 8), "f4")})
    assert len(convert(folder, out, mode="append")) == 6
    for ds in (sent(before), before):
        assert (ds["n"].tolist(), ds.sources) == ([0, 1, 2, 3, 4], ["f0.h5", "f1.h5"])
        assert ds.constants("f1.h5") == {"@index": 1}


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_after_an_overwrite_it_has_its_old_rows_or_says_so(tmp_path, out, format):
    unread = convert(write_numbered(tmp_path / "in", [3]), out, format=format)
    listed, read = sm.open(out), sm.open(out)
    assert (listed.sources, read[0]["n"]) == (["f0.h5"], 0)
    convert(write_numbered(tmp_path / "new", [3], first=50), out, mode="overwrite")
    assert read[2]["n"] == 2
    for ds in (unread, listed, sent(read)):
        with pytest.raises(sm.StorageError, match="has changed since it was opened"):
            next(ds.batches(2))


@pytest.mark.parametrize("encoding", ["arrow", "parquet"])
@pytest.mark.parametrize("fault", ["missing", "cut", "zeroed", "swapped"])
def test_a_bad_part_is_named(out, encoding, fault):
    ds = store_columns(out, {"n": np.arange(ROWS)}, [[16], [15], [9]], encoding)
    first, part, _ = sorted((out / "data").iterdir())
    data = part.read_bytes()
    part.unlink()
    if fault != "missing":
        part.write_bytes(
            {"cut": data[:-20], "zeroed": bytes(len(data)), "swapped": first.read_bytes()}[fault]
        )
    assert ds[0]["n"] == 0
    with pytest.raises(sm.StorageError, match=f"{part.name} is (missing|damaged)"):
        list(ds.batches(8, shuffle=True))


def test_threads_can_read_while_maps_come_and_go(out, monkeypatch):
    monkeypatch.setattr(fetching, "_MOST_MAPS", 2)
    ds = store_columns(out, {"n": np.arange(ROWS)}, [[2, 2]] * 10)
    picks = np.random.default_rng(0).integers(ROWS, size=(500, 3))
    with ThreadPoolExecutor(4) as pool:
        assert_same(np.array(list(pool.map(lambda rows: ds[rows]["n"], picks))), picks)


def test_a_read_of_more_parts_than_can_be_mapped_lets_each_go(out, monkeypatch):
    monkeypatch.setattr(fetching, "_MOST_MAPS", 2)
    monkeypatch.setattr(fetching, "_MOST_MAPS_AT_ONCE", 4)
    live, counts, memory = weakref.WeakSet(), [], Maps.memory

    def counted(maps, part):
        live.add(maps)
        counts.append(sum(len(each._memory) for each in live))
        return memory(maps, part)

    monkeypatch.setattr(Maps, "memory", counted)
    ds = store_columns(out, {"n": np.arange(ROWS)}, [[2]] * 20)
    assert ds["n"].tolist() == ds[::-1]["n"].tolist()[::-1] == list(range(ROWS))
    assert max(counts) <= 4
    table = ds.to_arrow()
    assert table["n"].to_pylist() == list(range(ROWS))
    assert all(chunk.buffers()[1].is_mutable for chunk in table["n"].chunks)  # A map is read-only.


@pytest.mark.parametrize("encoding", ["arrow", "parquet"])
def test_s3_gives_the_same_rows_and_opens_with_the_manifest_alone(out, bucket, s3_server, encoding):
    written, expected = every_kind()
    store_columns(out, written, encoding=encoding)
    upload(out, bucket)
    s3_server.control()
    ds = sm.open(bucket)
    assert (len(ds), ds.schema.names) == (ROWS, list(expected))
    assert s3_server.control()["requests"] == 3  # Listings of commits and of manifests, and the manifest.
    for index in (17, slice(3, 30), [39, 0, 16]):
        assert_same(sent(ds)[index], indexed(expected, index))
    batches = list(ds.batches(16, shuffle=True))
    assert sorted(n for batch in batches for n in batch["n"]) == list(range(ROWS))
    assert_same(batches[0], indexed(expected, batches[0]["n"]))


_READ_MANY = """
import json, resource, sys, psutil, shardmill as sm
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
ds, memory, total = sm.open(sys.argv[1]), [], 0
for batch in ds.batches(200):
    total += int(batch["x"].sum())
    memory.append(psutil.Process().memory_info().rss)
shuffled = sum(int(batch["x"].sum()) for batch in ds.batches(200, shuffle=True))
print(json.dumps([total, shuffled, max(memory) - memory[5]]))
"""


def test_ten_thousand_parts_need_few_open_files_and_flat_memory(tmp_path, out):
    (snapshot,) = store_columns(out, {"x": np.ones((1, 2048))}, [[1]])._fetcher.table.snapshots
    (part,), parts = snapshot.catalog.parts, []
    for number in range(10_000):
        file = msgspec.structs.replace(part.file, path=f"data/part-{number:08}-1.arrow")
        os.link(out / part.file.path, out / file.path)
        parts.append(msgspec.structs.replace(part, file=file))
    shutil.rmtree(out / "__shardmill__")
    commit(snapshot.store, parts, snapshot.schema, snapshot.encoding)
    total, shuffled, growth = json.loads(subprocess.check_output([sys.executable, "-c", _READ_MANY, out]))
    assert total == shuffled == 10_000 * 2048
    assert growth < 40e6  # Of 164 MB read.
