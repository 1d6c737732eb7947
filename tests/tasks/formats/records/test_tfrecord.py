import gzip
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import convert, verify
from support.contract import ReaderContract
from support.media import check_cuts_fail, failure_of, rows_of

sys.modules.setdefault("tfrecord.torch", None)  # It would take seconds to import.
from tfrecord import TFRecordWriter, example_pb2, tfrecord_iterator  # noqa: E402


def framed(record):
    length = struct.pack("<Q", len(record))
    return length + TFRecordWriter.masked_crc(length) + record + TFRecordWriter.masked_crc(record)


def example(**features):
    """The first letter of a name gives its kind: b for bytes, f for floats, and integers otherwise."""
    message = example_pb2.Example()
    for name, values in features.items():
        kind = {"b": "bytes_list", "f": "float_list"}.get(name[0], "int64_list")
        getattr(message.features.feature[name], kind).SetInParent()
        getattr(message.features.feature[name], kind).value.extend(values)
    return message.SerializeToString()


def write_records(path, records):
    path.write_bytes(b"".join(map(framed, records)))
    return path


def as_lists(dataset):
    def listed(value):
        return value["data"] if isinstance(value, dict) else value if isinstance(value, list) else [value]

    return [{k: listed(v) for k, v in row.items() if v is not None} for row in rows_of(dataset)]


class TestTfRecord(ReaderContract):
    reader, suffix, splits_files = "tfrecord", ".tfrecord", True

    def write(self, path, numbers, **more):
        write_records(path, [example(n=[n], f=[0.5, n], **more) for n in numbers])

    def write_wider(self, path, numbers):
        self.write(path, numbers, b=[b"x"])


class TestGzippedTfRecord(TestTfRecord):
    splits_files = False

    def write(self, path, numbers, **more):
        super().write(path, numbers, **more)
        path.write_bytes(gzip.compress(path.read_bytes()))


FEATURES = {
    "b": st.lists(st.binary(max_size=3), max_size=2),
    "f": st.lists(st.floats(width=32, allow_nan=False), max_size=2),
    "i": st.lists(st.integers(-(2**63), 2**63 - 1), max_size=2),
}


@settings(max_examples=30)
@given(st.lists(st.fixed_dictionaries({"n": st.just([1])}, optional=FEATURES), min_size=1, max_size=5))
def test_any_examples_keep_their_values(rows):
    with tempfile.TemporaryDirectory() as folder:
        path = write_records(Path(folder, "a.tfrecord"), [example(**row) for row in rows])
        assert as_lists(convert(path, Path(folder, "out"))) == rows


def test_single_values_are_plain_columns_and_vectors_are_fixed(tmp_path, out):
    rows = [{"n": [n], "f": [1.0, 2.0], "i": [0] * n, "b": [b"cat"]} for n in range(3)]
    dataset = convert(write_records(tmp_path / "train-00000-of-00001", [example(**row) for row in rows]), out)
    kinds = [pa.large_binary(), pa.list_(pa.float32(), 2), pa.large_list(pa.int64()), pa.int64()]
    assert dataset.schema.types[:4] == kinds


def test_a_list_in_one_file_makes_it_a_list_in_all(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    write_records(folder / "a.tfrecord", [example(i=[1])])
    write_records(folder / "b.tfrecord", [example(i=[2, 3])])
    assert rows_of(convert(folder, out)) == [{"i": [1]}, {"i": [2, 3]}]


def test_late_surprises_lose_nothing(tmp_path, out):
    rows = [{"i": [n]} for n in range(500)] + [{"i": [1, 2], "f": [1.5]}, {"b": []}]
    path = write_records(tmp_path / "a.tfrecord", [example(**row) for row in rows])
    assert as_lists(convert(path, out, shard_size=3000)) == rows
    assert verify(out) == []


def test_sequence_examples_are_lists_of_steps(tmp_path, out):
    writer = TFRecordWriter(str(path := tmp_path / "a.tfrecord"))
    writer.write({"id": (7, "int")}, {"x": ([[1.0, 2.0], [3.0]], "float"), "id": ([[4]], "int")})
    writer.write({"id": (8, "int")})
    writer.close()
    assert rows_of(convert(path, out)) == [
        {"id": 7, "id/steps": [[4]], "x": [[1, 2], [3]]},
        {"id": 8, "id/steps": None, "x": None},
    ]


def test_a_signalling_nan_keeps_its_bits(tmp_path, out):
    record = example(f=[1.0]).replace(struct.pack("<f", 1), b"\x01\0\x80\x7f")
    found = convert(write_records(tmp_path / "a.tfrecord", [record]), out)["f"]
    assert found.view(np.uint32)[0] == 0x7F800001


@pytest.mark.parametrize("record", [b"\x09" + bytes(8), b"plain text", b"\x0a\x02\x10\x05"])
def test_other_records_are_refused_or_kept_as_bytes(tmp_path, out, record):
    path = write_records(tmp_path / "a.tfrecord", [record])
    assert "decode=false" in failure_of(path, out)
    assert rows_of(convert(path, tmp_path / "kept", reader_options={"decode": "no"})) == [{"record": record}]


def test_any_damaged_byte_or_cut_inside_a_record_fails(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", [example(n=[n]) for n in range(40)])
    data = path.read_bytes()
    last = range(len(data) // 40 * 39, len(data), 3)
    check_cuts_fail(path, last[1:])
    for at in last:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        assert "checksum" in failure_of(path, tmp_path / f"flip{at}")


def test_a_length_that_looks_like_gzip_is_a_length(tmp_path, out):
    path = write_records(tmp_path / "a.tfrecord", [bytes(0x088B1F)])
    assert len(convert(path, out, reader_options={"decode": "no"})[0]["record"]) == 0x088B1F


@pytest.mark.corpus
def test_public_records(corpus, tmp_path):
    def values(feature):
        return list(getattr(feature, feature.WhichOneof("kind")).value)

    for path in (corpus / "tfrecord").iterdir():
        expected = [
            {name: values(feature) for name, feature in record.context.feature.items()}
            | {name: list(map(values, s.feature)) for name, s in record.feature_lists.feature_list.items()}
            for record in (
                example_pb2.SequenceExample.FromString(bytes(r)) for r in tfrecord_iterator(str(path))
            )
        ]
        assert as_lists(convert(path, tmp_path / path.stem)) == expected
