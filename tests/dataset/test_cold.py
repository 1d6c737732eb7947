"""Reads from a cold disk ask for their rows' own bytes, and for little else."""

import mmap
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill as sm
from shardmill.dataset import paging
from shardmill.dataset.addresses import Runs, addresses_of
from shardmill.dataset.offsets import index_buffers
from shardmill.storage.columns.compare import identical
from shardmill.storage.columns.conform import type_of
from shardmill.storage.columns.decode import object_array
from support.stored import store_columns

COUNT = 600
RANDOM = np.random.default_rng(0)
COLUMNS = {
    "fixed": RANDOM.random((COUNT, 2048), "f4"),
    "complex": RANDOM.random((COUNT, 4096), "f4").view("c8"),
    "ragged": object_array(RANDOM.random(RANDOM.integers(1500, 2500), "f4") for _ in range(COUNT)),
    "bytes": object_array(RANDOM.bytes(8000) for _ in range(COUNT)),
    "nulls": np.ma.masked_less(RANDOM.random((COUNT, 2048), "f4"), 0.01),
}
PICKS = RANDOM.choice(COUNT - 2, 40, replace=False)


@pytest.fixture(scope="module")
def location(tmp_path_factory):
    store_columns(folder := tmp_path_factory.mktemp("cold"), COLUMNS, [[100] * 3] * 2)
    return folder


@pytest.fixture
def advised(monkeypatch):
    """The pages that the system is asked for, on a machine whose disk is always busy."""
    pages, madvise = {}, paging._madvise

    def noted(address, size, advice):
        assert madvise(address, size, advice) == 0
        for page in range(address, address + size, mmap.PAGESIZE):
            pages[page] = pa.foreign_buffer(page, mmap.PAGESIZE).to_pybytes()

    monkeypatch.setattr(paging, "_madvise", noted)
    monkeypatch.setattr(paging.DiskWatch, "is_cold", lambda self: True)
    return pages


def stored_bytes(row):
    if isinstance(row, bytes):
        return [row]
    return (
        [row.real.tobytes(), row.imag.tobytes()]
        if row.dtype.kind == "c"
        else [np.ma.filled(row, 0).tobytes()]
    )


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("way", ["list", "single", "loader", "arrow", "windows"])
def test_scattered_rows_are_asked_for_and_little_else(location, advised, name, way):
    ds = sm.open(location).select(name)
    read = {
        "list": lambda: ds[PICKS],
        "single": lambda: [ds[int(row)] for row in np.sort(PICKS)[::-1]],
        "loader": lambda: ds.__getitems__(PICKS),
        "arrow": lambda: list(ds.subset(PICKS).batches(8, shuffle=True, format="arrow", prefetch=0)),
        "windows": lambda: ds.subset(np.ravel([PICKS, PICKS + 1], "F")).windows(2, stride=2)[:],
    }
    read[way]()
    rows = PICKS if way != "windows" else [row + step for row in PICKS if row != 299 for step in (0, 1)]
    wanted = [piece for row in rows for piece in stored_bytes(COLUMNS[name][row])]
    found = b"".join(advised[page] for page in sorted(advised))
    assert all(piece in found for piece in wanted)
    assert len(advised) <= sum(len(piece) // mmap.PAGESIZE + 3 for piece in wanted) + 30  # And headers.


def test_a_shuffle_by_blocks_asks_for_whole_blocks_of_the_chosen_columns(location, advised):
    next(sm.open(location).batches(4, shuffle="blocks", columns=["fixed"], prefetch=0))
    assert 1 <= len(advised) * mmap.PAGESIZE / COLUMNS["fixed"].nbytes < 1.1


def test_rows_in_order_are_left_to_the_systems_own_read_ahead(location, advised):
    ds = sm.open(location).select("fixed")
    list(ds.batches(8)), list(ds), ds[:]
    assert len(advised) < 10


def test_advice_stops_while_the_disk_is_idle_and_returns_when_it_is_not(monkeypatch):
    usage = paging.resource.getrusage(paging.resource.RUSAGE_SELF)
    monkeypatch.setattr(paging.resource, "getrusage", lambda _: usage)
    watch = paging.DiskWatch()
    assert [watch.is_cold() for _ in range(20)] == [True] * 8 + [False] * 12
    usage = type(usage)(figure + 1 for figure in usage)
    assert watch.is_cold()


@given(st.integers(0, 10), st.integers(1, 3))
def test_the_extents_of_some_rows_are_enough_to_read_every_kind_of_column(stored, start, count):
    """All other bytes of the values are blanked."""
    part = bytearray(sorted(Path(stored["arrow"]).glob("data/*"))[1].read_bytes())
    batch = pa.ipc.open_file(memory := pa.py_buffer(part)).get_batch(0)
    rows = np.arange(start, min(len(batch), start + count))
    expected = pa.ipc.open_file(bytes(part)).get_batch(0).take(rows)
    kept = np.ones(len(part), bool)
    for buffer in filter(None, (buffer for column in batch.columns for buffer in column.buffers())):
        kept[buffer.address - memory.address :][: buffer.size] = False
    runs = Runs(np.array([0]), np.array([start]), len(rows))
    for column in batch.columns:
        extents = [(first.item(), last.item()) for first, last in addresses_of([column]).extents(runs)]
        indices = index_buffers(column.type, iter(column.buffers()))
        for first, last in extents + [(each.address, each.address + each.size) for each in indices]:
            kept[max(0, first - memory.address) : max(0, last - memory.address)] = True
    assert kept.mean() < 0.9
    np.frombuffer(part, "u1")[~kept] = 0
    for name in batch.schema.names:
        assert identical(batch[name].take(rows), expected[name], type_of(expected[name])), name


def test_the_entries_of_a_map_are_asked_for(tmp_path, advised):
    maps = pa.array([[], [("first", 1)], None, [("last", 2)]], pa.map_(pa.string(), pa.int8()))
    assert sm.write({"m": maps}, tmp_path)[[3, 0]]["m"].tolist() == [[("last", 2)], []]
    assert b"last" in b"".join(advised.values())
