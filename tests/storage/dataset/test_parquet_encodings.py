"""Each kind of values gets the encoding that suits it, and other programs read them all."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.storage.dataset.parquet import open_writer, write_row_group

RANDOM, COUNT = np.random.default_rng(0), 40_000
NOISE = RANDOM.standard_normal(COUNT)
CASES = {
    "ids": (np.arange(COUNT) + 2**40, "DELTA_BINARY_PACKED"),
    "counter": (np.arange(COUNT, dtype="u4") + 2**31 - 9, "DELTA_BINARY_PACKED"),
    "wave": (np.cumsum(RANDOM.integers(-3, 4, COUNT)).astype("i2"), "DELTA_BINARY_PACKED"),
    "labels": (RANDOM.integers(20, size=COUNT), "RLE_DICTIONARY"),
    "hashes": (RANDOM.integers(2**64, size=COUNT, dtype="u8"), "PLAIN"),
    "rounded": (NOISE.round(2), "RLE_DICTIONARY"),
    "noise": (NOISE, "BYTE_STREAM_SPLIT"),
    "half zeros": (np.maximum(NOISE, 0), "BYTE_STREAM_SPLIT"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_encoding_follows_the_values(tmp_path, case):
    (values, encoding), path = CASES[case], str(tmp_path / "a.parquet")
    rows = pa.FixedSizeListArray.from_arrays(values, 4)
    batch = pa.record_batch({"x": pa.StructArray.from_arrays([rows], ["cells"])})
    with pa.OSFile(path, "wb") as file, open_writer(file, batch.schema, "zstd", batch) as writer:
        write_row_group(writer, batch)
    found = set(pq.read_metadata(path).row_group(0).column(0).encodings) - {"RLE"}
    assert found == ({encoding, "PLAIN"} if encoding == "RLE_DICTIONARY" else {encoding})
    assert pl.read_parquet(path)["x"].to_list() == batch["x"].to_pylist()
    assert duckdb.read_parquet(path).select("unnest(x.cells)").fetchall() == [(v,) for v in values.tolist()]
