import datetime
import decimal
import zlib

import fastavro
import pyarrow as pa
import pytest

from shardmill.tasks.readers import settings
from support import convert, verify
from support.contract import ReaderContract
from support.media import check_cuts_fail, failure_of, rows_of


def record(name="Row", /, **fields):
    return {"type": "record", "name": name, "fields": [{"name": k, "type": v} for k, v in fields.items()]}


def write_avro(path, schema, rows, **options):
    with path.open("wb") as sink:
        fastavro.writer(sink, schema, rows, **{"sync_interval": 200, **options})
    return path


class TestAvro(ReaderContract):
    reader, suffix, splits_files = "avro", ".avro", True

    def write(self, path, numbers, kind="int"):
        write_avro(path, record(n=kind, text="string"), [{"n": n, "text": "abcdefgh"} for n in numbers])

    def write_wider(self, path, numbers):
        self.write(path, numbers, "long")


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "bzip2", "xz", "zstandard"])
def test_every_type_and_codec_keeps_its_values(tmp_path, out, codec):
    colour = {"type": "enum", "name": "Colour", "namespace": "paint", "symbols": ["RED", "GREEN", "BLUE"]}
    money = {"logicalType": "decimal", "precision": 40, "scale": 2}
    schema = record(
        colour=colour,
        by_name={"type": "map", "values": "paint.Colour"},
        points={"type": "array", "items": ["null", record("Point", x="float", c=["null", "paint.Colour"])]},
        origin=["Point", "null"],
        digest={"type": "fixed", "name": "Digest", "size": 2},
        price={"type": "bytes", **money},
        day={"type": "int", "logicalType": "date"},
        at={"type": "long", "logicalType": "timestamp-millis"},
        nothing="null",
    )
    rows = [
        {
            "colour": (name := colour["symbols"][n // 20]),
            "by_name": {f"k{n}": name},
            "points": [{"x": 0.5, "c": name}, None, {"x": 1.0, "c": None}][: n % 4],
            "origin": None if n % 2 else {"x": 2.0, "c": "BLUE"},
            "digest": bytes([n, 0]),
            "price": decimal.Decimal("12345678901234567890123456789012345678.91"),
            "day": datetime.date(2020, 2, 29),
            "at": datetime.datetime(2020, 1, 1, 0, 0, n, 5000, datetime.UTC),
            "nothing": None,
        }
        for n in range(60)
    ]
    path = write_avro(tmp_path / "a.avro", schema, rows, codec=codec, metadata={"made.by": "a test"})
    dataset = convert(path, out, shard_size=3000)
    assert rows_of(dataset) == rows
    assert dataset.constants("a.avro") == {"@made.by": "a test"}
    assert verify(out) == []


def test_a_union_has_a_field_for_each_branch(tmp_path, out):
    path = write_avro(tmp_path / "a.avro", ["null", "long", "double", "string"], [2**60 + 1, 0.5, None, "x"])
    blank = dict.fromkeys(("long", "double", "string"))
    expected = [blank | {"long": 2**60 + 1}, blank | {"double": 0.5}, None, blank | {"string": "x"}]
    assert [row["value"] for row in rows_of(convert(path, out))] == expected


def test_times_outside_the_range_of_python_are_kept(tmp_path, out):
    kinds = {unit: {"type": "long", "logicalType": f"timestamp-{unit}"} for unit in ("millis", "nanos")}
    path = write_avro(tmp_path / "a.avro", record(**kinds), [dict.fromkeys(kinds, 2**62 + 1)])
    table = convert(path, out).to_arrow()
    assert table.schema.types[:2] == [pa.timestamp("ms", "UTC"), pa.timestamp("ns", "UTC")]
    assert [table[unit][0].value for unit in kinds] == [2**62 + 1] * 2


def test_a_file_with_no_records_keeps_its_columns(tmp_path, out):
    dataset = convert(write_avro(tmp_path / "a.avro", record(n="int"), []), out)
    assert (len(dataset), dataset.schema.names) == (0, ["n", "_source"])


@pytest.mark.parametrize(
    ("schema", "cause"),
    [(record(next=["null", "Row"]), "recursive"), ({"type": "array", "items": "null"}, "hold nothing")],
)
def test_schemas_without_a_bound_are_refused(tmp_path, out, schema, cause):
    assert cause in failure_of(write_avro(tmp_path / "a.avro", schema, []), out)


def test_cuts_in_the_header_a_block_or_its_marker_fail(tmp_path):
    path = write_avro(tmp_path / "a.avro", record(n="int"), [{"n": n} for n in range(500)])
    with path.open("rb") as stream:
        second = list(fastavro.block_reader(stream))[1].offset
    check_cuts_fail(path, [2, 30, *(second + step for step in (-16, -1, 1, 2, 4, 50))])


def test_a_snappy_block_is_checked(tmp_path, out):
    path = write_avro(tmp_path / "a.avro", "string", ["hello"], codec="snappy")
    path.write_bytes(path.read_bytes().replace(b"hello", b"jello"))
    assert "checksum" in failure_of(path, out)


def test_bombs_are_refused(tmp_path, out, monkeypatch):
    monkeypatch.setattr(settings, "FREE_EXPANSION", 1 << 20)
    path = write_avro(tmp_path / "a.avro", "bytes", [bytes(8 << 20)], codec="deflate")
    assert len(zlib.compress(bytes(8 << 20))) * 500 < 8 << 20
    assert "max_expansion" in failure_of(path, out)
    path = write_avro(tmp_path / "b.avro", "null", [], sync_marker=bytes(16))
    path.write_bytes(path.read_bytes() + b"\xfe" + b"\xff" * 6 + b"\x01\0" + bytes(16))
    assert "max_expansion" in failure_of(path, tmp_path / "other")


@pytest.mark.corpus
def test_public_files(corpus, tmp_path):
    for path in (corpus / "avro").iterdir():
        with path.open("rb") as stream:
            assert rows_of(convert(path, tmp_path / path.stem)) == list(fastavro.reader(stream))


def test_branches_of_one_name_are_told_apart_by_their_namespaces(tmp_path, out):
    versions = [
        record("Event", a="int") | {"namespace": "v1"},
        record("Event", b="int") | {"namespace": "v2"},
    ]
    path = write_avro(tmp_path / "a.avro", record(e=versions), [{"e": {"a": 1}}, {"e": {"b": 2}}])
    assert [row["e"] for row in rows_of(convert(path, out))] == [
        {"v1.Event": {"a": 1}, "v2.Event": None},
        {"v1.Event": None, "v2.Event": {"b": 2}},
    ]
