"""What format 2 records of a part: the order of its sources, its gaps, and the bounds of its columns."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pytest

import shardmill as sm
from shardmill.outcomes import raise_if_failed
from shardmill.storage.columns.arrays import wrap
from shardmill.storage.columns.conform import schema_of
from shardmill.storage.dataset.gaps import read_gaps
from shardmill.storage.stores import open_store
from shardmill.tasks.formats import FORMATS
from shardmill.tasks.readers.base import Constant, Cut, Layout, Probe, Reader, Rows, Split
from shardmill.tasks.readers.format import Format
from support import convert, merge, run, verify, write_numbered
from support.datasets import catalog


class LetterReader(Reader):
    """A row for each letter of a file, whose source is that letter."""

    def probe(self, file, section=None):
        with file.open() as blob:
            return Probe(file.size, bytes(blob.read(0, blob.size)))

    def arrange(self, files, earlier):
        return Layout("A row is a letter.")

    def cut(self, probed, decision, size):
        letters = probed.probes[0].detail
        sources = [f"{probed.file.name}::{letter}" for letter in sorted(set(letters.decode()))]
        return Cut(schema_of(self.batch(b"a")), [Split(sources, len(letters), len(letters), 0, letters)])

    def batch(self, letters):
        return pa.record_batch({"n": wrap(np.frombuffer(letters, np.uint8))})

    def read(self, file, split, reading):
        yield from (Constant(source, "code", pa.array([ord(source[-1])])) for source in split.sources)
        yield Rows(self.batch(split.detail), [(f"{file.name}::{each}", 1) for each in split.detail.decode()])


@pytest.fixture
def letters(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "letters", Format(f"{__name__}:LetterReader", (".letters",)))

    def write(folder="in", **texts):
        (tmp_path / folder).mkdir(exist_ok=True)
        for name, text in texts.items():
            (tmp_path / folder / f"{name}.letters").write_text(text)
        return tmp_path / folder

    return write


def assert_letters(out, expected, *, sources=True):
    dataset = sm.open(out)
    found = list(dataset["_source"])
    stored = pyarrow.dataset.dataset(out / "data", format=next((out / "data").iterdir()).suffix[1:])
    assert found == stored.to_table()["_source"].to_pylist()
    assert "".join(source[-1] for source in found) == bytes(dataset["n"]).decode() == expected
    assert all(dataset.constants(source)["code"] == ord(source[-1]) for source in dataset.sources)
    assert verify(out, sources) == []


def run_frame(frame, out, **options):
    raise_if_failed(run(frame._spec(out, options)))
    return out


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_large_datasets_interleaved_sources_are_read_with_their_rows(letters, out, monkeypatch, format):
    """Listing them first would read every block before the first batch."""
    monkeypatch.setattr("shardmill.dataset.table._MOST_LISTED_ROWS", 0)
    ds = convert(letters(one="abcab" * 4, two="xyx" * 4), out, format=format, shard_size=1)
    for batch in [ds[[5, 30, 2]], ds[3:28], *ds.batches(7), *ds.batches(7, shuffle=True)]:
        assert "".join(source[-1] for source in batch["_source"]) == bytes(batch["n"]).decode()
    assert "sources" not in vars(ds._fetcher.table)


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_interleaved_sources_keep_their_order_through_a_sync(letters, out, format):
    convert(letters(one="abab", two="ba", three="cd"), out, format=format)
    assert_letters(out, "ababcdba")
    convert(letters(three="dcd"), out, mode="sync")
    assert_letters(out, "ababdcdba")


@pytest.mark.parametrize("shard_size", [None, 300])
@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_interleaved_sources_keep_their_order_through_merges_and_frames(
    letters, tmp_path, format, shard_size
):
    texts = {"x": "abcabcabcabc", "y": "zyzyzyzy"}
    both = [tmp_path / f"{name}.out" for name in texts]
    for (name, text), out in zip(texts.items(), both, strict=True):
        convert(letters(name, same=text), out)
    merge(both, tmp_path / "once", format=format, shard_size=shard_size)
    merge(tmp_path / "once", tmp_path / "twice", shard_size=10_000)
    for name in ("once", "twice"):
        assert_letters(tmp_path / name, "".join(texts.values()), sources=False)
    frame = sm.read(tmp_path / "twice").filter("n != 98")
    assert_letters(run_frame(frame, tmp_path / "kept", shard_size=shard_size), "acacacaczyzyzyzy")


def test_verify_finds_a_catalog_that_misstates_the_order_of_sources(letters, out):
    convert(letters(one="abab"), out)
    (path,) = (out / "__shardmill__/catalogs").iterdir()
    record = json.loads(path.read_text())
    del record["parts"][0]["is_interleaved"]
    path.write_text(json.dumps(record))
    assert "other sources" in verify(out, sources=False)[0]


def gaps_of(out):
    found, first = set(), 0
    for part in catalog(out).parts:
        found.update((read_gaps(open_store(str(out)), part) + first).tolist())
        first += part.file.rows
    return sorted(found)


@pytest.mark.parametrize("seed", range(6))
def test_gaps_lie_where_rows_were_dropped_whatever_the_sharding(tmp_path, seed):
    random = np.random.default_rng(seed)
    inputs = write_numbered(tmp_path / "in", [40, 3, 57])
    frame, kept = sm.read(inputs), np.arange(100)
    for number in range(2):
        dropped = np.concatenate(
            [start + np.arange(random.integers(12)) for start in random.integers(100, size=5)]
        )
        kept = np.setdiff1d(kept, dropped)
        out = tmp_path / f"out{number}"
        run_frame(frame[~frame.n.isin(dropped)], out, shard_size=int(random.integers(200, 3000)))
        merge(out, out, mode="overwrite", shard_size=int(random.integers(500, 5000)))
        assert sm.open(out)["n"].tolist() == kept.tolist()
        assert gaps_of(out) == np.flatnonzero(np.diff(kept, prepend=-1, append=100) != 1).tolist()
        frame = sm.read(out)


def test_a_part_records_the_bounds_of_its_scalar_columns(out):
    table = {
        "big": pa.array([2**64 - 1, 5, 7], pa.uint64()),
        "holes": pa.array([None, -3, 4], pa.int8()),
        "nan": pa.array([np.nan, 0.5, 0.25], pa.float32()),
        "flag": [True, True, True],
        "day": pa.array([3, 1, 2], pa.date32()),
        "endless": [1.0, np.inf, 2.0],
        "void": pa.array([None] * 3, pa.int8()),
        "text": ["a", "b", "c"],
    }
    sm.write(pa.table(table), out)
    assert {
        name: (at.least, at.greatest, at.has_missing) for name, at in catalog(out).parts[0].bounds.items()
    } == {
        "big": (5, 2**64 - 1, False),
        "holes": (-3, 4, True),
        "nan": (0.25, 0.5, True),
        "flag": (1, 1, False),
        "day": (1, 3, False),
    }
