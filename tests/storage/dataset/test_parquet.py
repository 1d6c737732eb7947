"""Parquet parts keep every bit, or are refused."""

import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.storage.columns.compare import identical
from shardmill.storage.columns.conform import conform_batch, schema_of
from shardmill.storage.dataset.manifest import Encoding
from shardmill.storage.dataset.parts import PartWriter, read_batches
from shardmill.storage.errors import UsageError
from shardmill.storage.stores import open_store
from support import convert, write_h5


def odd_floats(size):
    """Both zeros, and NaNs that are quiet, signalling and negative, with several payloads."""
    bits = np.array([0.0, -0.0, 0.0, np.nan, -np.nan, np.inf], f"f{size}").view(f"u{size}")
    return pa.array(np.append(bits, [bits[-1] + 1, bits[-1] + 2]).view(f"f{size}"))


def extremes(dtype):
    return pa.array(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, np.iinfo(dtype).max], dtype))


KEPT = [
    *map(odd_floats, (2, 4, 8)),
    *(extremes(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)),
    *(extremes("i8").view(pa.timestamp(unit, "Europe/Paris")) for unit in ("ms", "us", "ns")),
    *(extremes("i8").view(pa.duration(unit)) for unit in ("s", "ms", "us", "ns")),
    pa.array([-(10**12), 1], pa.timestamp("s")),
    pa.array([0, 86_399], pa.time32("s")),
    pa.array([0, 1], pa.time64("ns")),
    extremes("i4").view(pa.date32()),
    pa.array([0, -86_400_000], pa.date64()),
    pa.array([decimal.Decimal("1.50"), None]),
    pa.array([b"\0\xff", b""], pa.large_binary()),
    pa.array([True, None]),
    pa.nulls(2),
    pa.DictionaryArray.from_arrays(pa.array([2, 0], pa.int32()), ["z", "unused", "x"]),
]


def round_trip(folder, column, compression="zstd"):
    store, batch = open_store(str(folder)), pa.record_batch({"x": column})
    schema = schema_of(batch)
    batch = conform_batch(batch, schema)
    with PartWriter(store, "part.parquet", batch.schema, Encoding("parquet", compression, "arrow")) as writer:
        writer.write(batch)
    (found,) = read_batches(store, "part.parquet", [0])
    return identical(conform_batch(found, schema)[0], batch[0], schema.fields[0][1])


@pytest.mark.parametrize("column", KEPT, ids=lambda column: str(column.type))
def test_values_keep_their_bits_alone_and_in_arrays(tmp_path, column):
    for form in (column, pa.FixedSizeListArray.from_arrays(column, 2)):
        assert round_trip(tmp_path, form)
        assert round_trip(tmp_path, form, "none")


@pytest.mark.parametrize("column", [pa.array([0, 5], pa.date64()), pa.array([0, 1 << 62], pa.timestamp("s"))])
def test_times_that_parquet_would_round_or_overflow_are_refused(tmp_path, column):
    in_map = pa.MapArray.from_arrays([0, 2], ["a", "b"], column)
    for form in (column, pa.FixedSizeListArray.from_arrays(column, 2), in_map):
        with pytest.raises(UsageError, match=r"column 'x'.*--format arrow"):
            round_trip(tmp_path, form)


@pytest.mark.parametrize(
    "column",
    [pa.array([{}], pa.struct([])), pa.array([(1, 2, 3)], pa.month_day_nano_interval())],
    ids=lambda column: str(column.type),
)
def test_a_type_that_parquet_lacks_is_refused_by_name(tmp_path, out, column):
    table = pa.table({"n": [1], "odd": column})
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write(table)
    with pytest.raises(UsageError, match=r"column 'odd'.*--format arrow"):
        convert(tmp_path / "a.arrow", out, format="parquet")
    assert convert(tmp_path / "a.arrow", out).to_arrow()["odd"].to_pylist() == column.to_pylist()


@pytest.mark.parametrize("compression", ["none", "zstd"])
@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "f2", "f4"])
def test_arrays_of_noise_take_little_more_than_their_own_size(tmp_path, out, dtype, compression):
    noise = np.frombuffer(np.random.default_rng(0).bytes(400_000), dtype).reshape(10, 100, -1)
    convert(
        write_h5(tmp_path / "a.h5", {"x": noise}),
        out,
        format="parquet",
        compression=compression,
        rows="slices",
    )
    (part,) = (out / "data").iterdir()
    assert part.stat().st_size < 1.15 * noise.nbytes
    assert pq.read_table(part)["x"].combine_chunks().to_numpy_ndarray().tobytes() == noise.tobytes()


def test_only_numbers_that_repeat_get_a_dictionary(tmp_path):
    numbers = np.random.default_rng(0).integers(2**60, size=5000)
    batch = pa.record_batch({"rare": numbers, "real": numbers / 3, "common": numbers % 1000})
    with PartWriter(
        open_store(str(tmp_path)), "part", batch.schema, Encoding("parquet", "zstd", "arrow")
    ) as writer:
        writer.write(batch)
    group = pq.read_metadata(tmp_path / "part").row_group(0)
    assert [group.column(number).has_dictionary_page for number in range(3)] == [False, False, True]
    assert pq.read_table(tmp_path / "part").to_batches() == [batch]
