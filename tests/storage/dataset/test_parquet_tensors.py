"""Files of tensors, which we assemble ourselves, read back as those that Arrow writes."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.storage.dataset import parquet_tensors
from shardmill.storage.dataset.parquet import open_writer, write_row_group
from shardmill.storage.dataset.parquet_thrift import Decoder
from shardmill.storage.errors import StorageError

ROWS, WIDTH = 300, 1001  # Two pages, neither a multiple of eight values.
RANDOM, COUNT = np.random.default_rng(0), ROWS * WIDTH
VALUES = {
    **{
        dtype: np.frombuffer(RANDOM.bytes(COUNT * 8), dtype, COUNT)
        for dtype in ("u1", "i1", "i2", "u4", "i8")
    },
    **{dtype: RANDOM.standard_normal(COUNT).astype(dtype) for dtype in ("f2", "f4", "f8")},
    "about zero": RANDOM.integers(-128, 128, COUNT, "i2"),
    "257 values": RANDOM.integers(-128, 129, COUNT, "i2"),
    "near the greatest": ~RANDOM.integers(9, size=COUNT, dtype="u8"),
    "near the least": RANDOM.integers(9, size=COUNT, dtype="i4") + np.iinfo("i4").min,
    "one outlier": np.append(RANDOM.integers(99, size=COUNT - 1), 1000),
    "runs": RANDOM.integers(5, size=ROWS, dtype="u1").repeat(WIDTH),
    "rounded": RANDOM.standard_normal(COUNT).round(1),
}


def tensors(values, **options):
    return pa.FixedSizeListArray.from_arrays(pa.array(values, **options), WIDTH)


def write(path, batches, compression="zstd"):
    with pa.OSFile(str(path), "wb") as file:
        writer = open_writer(file, batches[0].schema, compression, batches[0])
        assert isinstance(writer, parquet_tensors.TensorWriter)
        for batch in batches:
            write_row_group(writer, batch)
        writer.close()
    return pa.Table.from_batches(batches)


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(parquet_tensors, "_LEAST_ELEMENTS", 1)


@pytest.mark.parametrize("case", VALUES)
def test_three_libraries_read_every_element(tmp_path, case):
    batch, path = pa.record_batch({"x": tensors(VALUES[case])}), tmp_path / "a.parquet"
    table = write(path, [batch, batch[7:9]])
    assert pq.read_table(path) == table
    expected = table["x"].combine_chunks().flatten().to_numpy()
    for found in (pl.read_parquet(path).to_arrow(), duckdb.read_parquet(str(path)).arrow().read_all()):
        assert len(found) == len(table)
        assert np.array_equal(found["x"].combine_chunks().flatten().to_numpy(), expected)


@pytest.mark.parametrize("seed", range(30))
def test_any_shape_and_cut_into_pages_reads_back(tmp_path, at_any_size, monkeypatch, seed):
    random, path = np.random.default_rng(seed), tmp_path / "a.parquet"
    monkeypatch.setattr("shardmill.storage.dataset.parquet._CELLS_AT_ONCE", int(random.integers(1, 9000)))
    width, rows = int(32 * 2 ** random.uniform(0, 8)), int(random.integers(1, 30))
    values = list(VALUES.values())[seed % len(VALUES)][-width * rows :]
    batch = pa.record_batch({"n": range(rows), "x": pa.FixedSizeListArray.from_arrays(values, width)})
    table = write(path, [batch, batch[int(random.integers(rows)) :]], random.choice(["zstd", "zstd", "none"]))
    assert pq.read_table(path) == table
    assert pl.read_parquet(path).to_dicts() == table.to_pylist()
    assert duckdb.read_parquet(str(path)).arrow().read_all().to_pylist() == table.to_pylist()


@pytest.mark.parametrize(
    ("name", "value"), [("_LAYOUT", {"data_page_version": "1.0"}), ("_STEP_OPTIONS", ())]
)
def test_pages_of_another_layout_stop_the_writer(tmp_path, monkeypatch, name, value):
    monkeypatch.setattr(parquet_tensors, name, value)
    with pytest.raises(StorageError, match="lays out Parquet pages"):
        write(tmp_path / "a.parquet", [pa.record_batch({"x": tensors(VALUES["f4"])})])


@pytest.mark.parametrize("compression", ["none", "zstd", "snappy", "lz4"])
def test_tensors_among_other_columns_and_in_records(tmp_path, at_any_size, compression):
    pixels, rows = tensors(VALUES["u1"]), np.arange(ROWS)
    batch = pa.record_batch(
        {
            "n": pa.array(rows, mask=rows == 3),
            "image": pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.uint8(), (7, 143)), pixels),
            "z": pa.StructArray.from_arrays([tensors(VALUES["f4"]), pixels], ["real", "imag"]),
            "mixed": pa.StructArray.from_arrays([pixels, pa.array(rows)], ["cells", "n"]),
            "tags": [[str(row)] * (row % 3) for row in rows],
            "größe": pa.array(["s", "m"] * (ROWS // 2)).dictionary_encode(),
        }
    )[:40]
    path, reference = tmp_path / "a.parquet", tmp_path / "arrow.parquet"
    pq.write_table(write(path, [batch, batch[5:]], compression), reference, row_group_size=len(batch))
    assert pq.read_table(path) == pq.read_table(reference)
    assert pq.read_metadata(path).schema.equals(pq.read_metadata(reference).schema)
    assert pq.read_metadata(path).row_group(1).column(0).statistics.min == 5
    assert (
        pl.scan_parquet(path)
        .slice(50, 3)
        .select("z")
        .collect()
        .equals(pl.read_parquet(reference)[50:53, ["z"]])
    )
    assert (
        duckdb.sql(f"from '{path}' where n = 20").fetchall()
        == duckdb.sql(f"from '{reference}' where n = 20").fetchall()
    )


def test_a_later_row_group_may_have_null_elements(tmp_path):
    values = VALUES["u1"]
    batches = [pa.record_batch({"x": tensors(values, mask=mask)}) for mask in (None, values == 0, None)]
    assert write(tmp_path / "a.parquet", batches) == pq.read_table(tmp_path / "a.parquet")


def test_a_dictionary_may_overflow_in_the_middle_of_a_row_group(tmp_path):
    batches = [pa.record_batch({"x": tensors(VALUES[case])}) for case in ("rounded", "f8")]
    assert write(tmp_path / "a.parquet", batches) == pq.read_table(tmp_path / "a.parquet")


def test_the_footer_has_the_sizes_and_places_of_the_pages(tmp_path):
    batch = pa.record_batch({"n": range(ROWS), "x": tensors(VALUES["u1"]), "y": tensors(VALUES["rounded"])})
    write(tmp_path / "a.parquet", [batch] * 16)
    metadata, position = pq.read_metadata(tmp_path / "a.parquet"), 4
    for group in map(metadata.row_group, range(16)):
        for chunk in map(group.column, range(3)):
            assert (chunk.dictionary_page_offset or chunk.data_page_offset) == position
            position += chunk.total_compressed_size
        assert group.column(1).num_values == COUNT
        assert group.column(1).total_uncompressed_size == pytest.approx(COUNT, rel=0.02)
    assert position + metadata.serialized_size + 8 == (tmp_path / "a.parquet").stat().st_size


def test_thrift_is_encoded_as_arrow_encodes_it(tmp_path):
    columns = {f"c{n}": [-n, None] for n in range(20)} | {"t": pa.array([0, 1], pa.timestamp("ms", "UTC"))}
    pq.write_table(pa.table(columns | {"u": pa.array([1, 2], "uint8"), "l": [[1.5], []]}), tmp_path / "a")
    data = (tmp_path / "a").read_bytes()
    footer = data[-8 - pq.read_metadata(tmp_path / "a").serialized_size : -8]
    assert Decoder(memoryview(footer), 0).struct().encode() == footer
