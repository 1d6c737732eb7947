import json
import struct
from types import SimpleNamespace

import pytest
from mcap.reader import make_reader
from mcap.writer import CompressionType, IndexType, Writer
from mcap_ros2.decoder import DecoderFactory
from mcap_ros2.writer import Writer as Ros2Writer

from support import convert, verify
from support.contract import ReaderContract
from support.media import check_cuts_fail, failure_of, notes_of, rows_of

SCAN = """
# A comment, and constants that take no room.
uint8 NEAR=1
string GREETING = "a # b"
std_msgs/Header header
bool ok true
float64[] none
int16[<=4] bounded
Point[2] corners
string<=8[] names  # Trailing words.
uint8[] data
uint64 last
================================================================================
MSG: std_msgs/Header
builtin_interfaces/Time stamp
string frame_id
================================================================================
MSG: demo/Point
int8 tag
float32 x
"""


def write_mcap(path, messages, channels=(("/t", "json"),), definition=None, **options):
    with path.open("wb") as sink:
        writer = Writer(sink, **{"chunk_size": 500, **options})
        writer.start()
        schema = writer.register_schema("demo/msg/M", "ros2msg", definition) if definition else 0
        numbers = [writer.register_channel(topic, encoding, schema) for topic, encoding in channels]
        for at, (channel, data) in enumerate(messages):
            writer.add_message(numbers[channel], at, data, at + 1, at)
        for name in ("first", "second"):
            writer.add_metadata("robot", {"name": name})
        writer.add_attachment(0, 0, "map.bin", "application/octet-stream", b"\xff")
        writer.finish()
    return path


def check_against_the_library(path, out):
    def plain(value):
        if isinstance(value, SimpleNamespace):
            fields = {name: plain(getattr(value, name)) for name in value.__slots__}
            return fields or {"structure_needs_at_least_one_member": 0}  # The library skips this byte.
        return list(map(plain, value)) if isinstance(value, list | bytes) else value

    with path.open("rb") as stream:
        reader = make_reader(stream, decoder_factories=[DecoderFactory()])
        expected = [
            (channel.topic, message.log_time, plain(value))
            for _, channel, message, value in reader.iter_decoded_messages(log_time_order=False)
        ]
    assert [
        (row["topic"], row["log_time"], row[row["topic"]]) for row in rows_of(convert(path, out))
    ] == expected
    assert verify(out) == []


class TestMcap(ReaderContract):
    reader, suffix, splits_files, rows_in_a_large_file = "mcap", ".mcap", True, 500

    def write(self, path, numbers, **more):
        write_mcap(path, [(0, json.dumps({"n": n, **more}).encode()) for n in numbers])

    def write_wider(self, path, numbers):
        self.write(path, numbers, extra="x")

    def numbers(self, dataset):
        return list(dataset["/t"]["n"])


def test_ros2_messages_are_those_of_the_library(tmp_path, out):
    with (path := tmp_path / "a.mcap").open("wb") as sink, Ros2Writer(sink) as writer:
        scan = writer.register_msgdef("demo/msg/Scan", SCAN)
        text = writer.register_msgdef("std_msgs/msg/String", "string data")
        for n in range(9):
            value = {
                "header": {"stamp": {"sec": n, "nanosec": 5}, "frame_id": "é" * n},
                "ok": bool(n % 2),
                "bounded": [-n] * (n % 4),
                "corners": [{"tag": -1, "x": 0.5}, {"tag": n, "x": 2.0}],
                "names": ["", "ab"][: n % 3],
                "data": bytes(range(n)),
                "last": 2**64 - 1,
            }
            writer.write_message("/scan", scan, value, n, n)
            writer.write_message("/chat", text, {"data": f"hello {n}"}, n, n)
    check_against_the_library(path, out)


def test_big_endian_messages_and_times_before_1970(tmp_path, out):
    data = b"\0\0\0\0" + struct.pack(">iII2h", -5, 7, 2, 1, -2)
    path = write_mcap(
        tmp_path / "a.mcap", [(0, data)], [("/t", "cdr")], b"builtin_interfaces/Time t\nint16[] v"
    )
    assert rows_of(convert(path, out))[0]["/t"] == {"t": {"sec": -5, "nanosec": 7}, "v": [1, -2]}


@pytest.mark.parametrize("definition", [b"wstring text", b"Missing other", b"M[] children"])
def test_what_cannot_be_decoded_is_kept_as_bytes_with_its_definition(tmp_path, out, definition):
    path = write_mcap(tmp_path / "a.mcap", [(0, b"\0\1\0\0abcd")], [("/t", "cdr")], definition)
    dataset = convert(path, out)
    assert dataset[0]["/t"] == b"\0\1\0\0abcd"
    assert dataset.constants("a.mcap")["/t@definition"] == definition
    assert "/t (cdr) is kept as bytes" in notes_of(path)


@pytest.mark.parametrize("body", [b"\xff\xff\xff\xff", b"\1\0\0\0", bytes(40)])
def test_a_message_that_does_not_fit_its_definition_fails(tmp_path, out, body):
    path = write_mcap(tmp_path / "a.mcap", [(0, b"\0\1\0\0" + body)], [("/t", "cdr")], b"string[] names")
    assert "does not fit" in failure_of(path, out)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": CompressionType.LZ4},
        {"compression": CompressionType.NONE, "index_types": IndexType.NONE},
        {"use_chunking": False},
        {"repeat_channels": False, "repeat_schemas": False, "use_statistics": False},
    ],
)
def test_every_way_of_writing_gives_the_same_rows(tmp_path, out, options):
    messages = [(n % 2, b'{"n": %d}' % n) for n in range(50)]
    path = write_mcap(tmp_path / "a.mcap", messages, [("/t", "json"), ("topic", "protobuf")], **options)
    dataset = convert(path, out, shard_size=800)
    rows = rows_of(dataset)
    assert [row["/t"] or json.loads(row["topic#2"]) for row in rows] == [{"n": n} for n in range(50)]
    assert [rows[7][name] for name in ("log_time", "publish_time", "sequence")] == [7, 8, 7]
    kept = dataset.constants("a.mcap")
    assert (kept["metadata/robot@name#2"], kept["attachments/map.bin"]) == ("second", b"\xff")
    assert verify(out) == []


def test_topics_can_be_chosen(tmp_path, out):
    path = write_mcap(tmp_path / "a.mcap", [(0, b"1"), (1, b"2")], [("/a", "json"), ("/b/x", "json")])
    (row,) = rows_of(convert(path, out, reader_options={"topics": "/b/*"}))
    assert (row["/b/x"], "/a" in row) == (2, False)
    assert "left out" in notes_of(path, reader_options={"topics": "/b/*"})


def test_cuts_between_chunks_and_damage_fail(tmp_path, out):
    path = write_mcap(tmp_path / "a.mcap", [(0, b'"hello"')] * 50, compression=CompressionType.NONE)
    with path.open("rb") as stream:
        starts = [index.chunk_start_offset for index in make_reader(stream).get_summary().chunk_indexes]
    check_cuts_fail(path, [8, *starts, path.stat().st_size - 1])
    path.write_bytes(path.read_bytes().replace(b"hello", b"jello"))
    assert "checksum" in failure_of(path, out)


def test_a_bomb_is_refused_from_its_header(tmp_path, out):
    path = write_mcap(tmp_path / "a.mcap", [(0, b"1")])
    with path.open("rb") as stream:
        (index,) = make_reader(stream).get_summary().chunk_indexes
    data, at = path.read_bytes(), index.chunk_start_offset + 25
    path.write_bytes(data[:at] + struct.pack("<Q", 1 << 40) + data[at + 8 :])
    assert "max_expansion" in failure_of(path, out)


@pytest.mark.corpus
def test_public_recordings(corpus, tmp_path):
    for path in (corpus / "mcap").iterdir():
        check_against_the_library(path, tmp_path / path.stem)
