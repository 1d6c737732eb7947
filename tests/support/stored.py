"""Datasets with parts and blocks of chosen sizes, and NumPy as the oracle for reading them."""

import itertools
import os

import numpy as np
import pyarrow as pa

import shardmill as sm
from shardmill.storage import records
from shardmill.storage.columns import arrays
from shardmill.storage.columns.conform import conform_batch, schema_of
from shardmill.storage.columns.decode import object_array
from shardmill.storage.columns.encode import from_numpy
from shardmill.storage.columns.types import part_schema
from shardmill.storage.dataset.manifest import (
    MANIFESTS,
    Catalog,
    Encoding,
    Manifest,
    Part,
    Span,
    generation_key,
)
from shardmill.storage.dataset.parts import PartWriter
from shardmill.storage.stores import open_store

ENCODINGS = {
    "arrow": Encoding("arrow", "none", "arrow"),
    "lists": Encoding("arrow", "none", "lists"),
    "lz4": Encoding("arrow", "lz4", "arrow"),
    "parquet": Encoding("parquet", "zstd", "arrow"),
}
PARTS = [[5, 1, 9], [11], [3, 3, 8]]
ROWS = 40


def write_part(store, number, batch, sizes, schema, encoding):
    """Its rows come from one source, `f0` for part 0."""
    stored = part_schema(schema, encoding.tensors)
    with PartWriter(store, f"data/part-{number:08}-0.{encoding.format}", stored, encoding) as writer:
        for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
            codes = arrays.wrap(np.zeros(stop - start, np.int32))
            origin = pa.DictionaryArray.from_arrays(codes, arrays.labels((f"f{number}",)))
            columns = conform_batch(batch[start:stop], schema, encoding.tensors).columns
            writer.write(pa.RecordBatch.from_arrays([*columns, origin], schema=stored))
    return Part(writer.file, writer.batch_rows, [Span(f"f{number}", f"f{number}", sum(sizes))], None)


def commit(store, parts, schema, encoding):
    catalog = f"{records.BOOKKEEPING}/catalogs/{os.urandom(4).hex()}"
    records.save(store, catalog, Catalog(origin=None, files=[], skipped=[], parts=parts))
    files = [part.file for part in parts]
    manifest = Manifest(
        generation=1, job="", change="", schema=schema, encoding=encoding, parts=files, catalog=catalog
    )
    records.save(store, generation_key(MANIFESTS, 1), manifest)
    return sm.open(store.location)


def store_columns(location, columns, parts=PARTS, encoding="arrow"):
    """`parts` lists the rows in each block of each part."""
    batch = pa.record_batch({name: from_numpy(values) for name, values in columns.items()})
    store, schema, encoding = open_store(str(location)), schema_of(batch), ENCODINGS[encoding]
    firsts = itertools.accumulate(map(sum, parts), initial=0)
    written = [
        write_part(store, number, batch[first:], sizes, schema, encoding)
        for number, (sizes, first) in enumerate(zip(parts, firsts, strict=False))
    ]
    return commit(store, written, schema, encoding)


def every_kind():
    """A column of each kind, as it is to be written and as it should be read back."""
    random = np.random.default_rng(0)

    def noise(dtype, *shape):
        return np.frombuffer(random.bytes(ROWS * np.dtype((dtype, shape)).itemsize), (dtype, shape))

    event = np.zeros(ROWS, [("id", "i8"), ("p", "f4", (3,)), ("z", "c8"), ("ok", "?")])
    event["id"], event["p"], event["z"], event["ok"] = (
        noise("i8"),
        noise("f4", 3),
        noise("c8"),
        noise("i1") > 0,
    )
    written = {
        "n": np.arange(ROWS),
        **{dtype: noise(dtype) for dtype in ("u1", "i2", "u8", "f2", "f8", "c16")},
        "flag": noise("i1") > 0,
        "bits": noise("i1", 3, 5) > 0,
        "image": noise("u1", 4, 3, 2),
        "iq": noise("c8", 6),
        "wide": noise("f8", 4100),
        "long": noise("f4", 600),
        "wide iq": noise("c16", 2, 2100),
        "when": noise("i4").astype("M8[ms]"),
        "day": noise("i2").astype("M8[D]"),
        "gaps": np.ma.MaskedArray(noise("i4"), np.isin(np.arange(ROWS), [2, 30])),
        "name": object_array(None if n == 7 else f"né{n}" for n in range(ROWS)),
        "hits": object_array(None if n == 20 else random.random(n % 4, "f4") for n in range(ROWS)),
        "patch": object_array(np.full((n % 3 + 1, 2), n + 1j, "c8") for n in range(ROWS)),
        "event": event,
        "mode": (np.arange(ROWS) % 2).astype(np.dtype("i1", metadata={"enum": {"off": 0, "on": 1}})),
    }
    sources = np.repeat(object_array(["f0", "f1", "f2"]), list(map(sum, PARTS)))
    modes = object_array(["off", "on"])[written["mode"]]
    fields = {name: event[name] for name in event.dtype.names}
    return written, written | {"event": fields, "mode": modes, "_source": sources}


def indexed(values, index):
    if isinstance(values, dict):
        return {name: indexed(field, index) for name, field in values.items()}
    return None if values[index] is np.ma.masked else values[index]


def assert_same(found, expected, where=""):
    """Bit for bit, with dtypes, shapes and nulls."""
    if isinstance(expected, dict):
        assert list(found) == list(expected), where
        for name in expected:
            assert_same(found[name], expected[name], f"{where}/{name}")
    elif not isinstance(expected, np.ndarray | np.generic):
        assert (type(found), found) == (type(expected), expected), where
    else:
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
        if expected.dtype == object:
            for ours, theirs in zip(found.flat, expected.flat, strict=True):
                assert_same(ours, theirs, where)
        else:
            assert np.array_equal(np.ma.getmaskarray(found), np.ma.getmaskarray(expected)), where
            assert np.ma.compressed(found).tobytes() == np.ma.compressed(expected).tobytes(), where
