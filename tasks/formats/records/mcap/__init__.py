"""MCAP recordings: a row for each message, in the file's order, and a column for each topic."""

import contextlib
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.conform import type_of
from shardmill.storage.columns.encode import binaries, texts
from shardmill.storage.columns.types import BYTES, NULL, Enum, Record, Type, arrow_type, scalar
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.storage.values import from_values, settle_inferred
from shardmill.tasks.formats.batching import (
    RecordBlock,
    declared,
    group_blocks,
    in_batches,
    numbered,
    numbers,
)
from shardmill.tasks.formats.records.mcap import ros2
from shardmill.tasks.formats.records.mcap.records import (
    Channel,
    McapIndex,
    Message,
    read_contents,
    read_extras,
    read_messages,
)
from shardmill.tasks.readers.base import Constant, Reading, Split
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.stream import Outline, StreamReader

_STAMPS = {"log_time": np.uint64, "publish_time": np.uint64, "sequence": np.uint32}
_SAMPLE = 64


class McapSettings(Settings, frozen=True):
    decode: bool = True
    topics: tuple[str, ...] = ("*",)


class _Range(NamedTuple):
    start: int
    stop: int
    channels: dict[int, Channel]
    extras: list[int]


class _Topic(NamedTuple):
    column: str
    kind: Type | None  # None: inferred from the values.
    decode: Callable[[memoryview], Any]
    note: str

    def to_arrow(self, values: list[Any], known: Type) -> pa.Array:
        if self.kind is None:
            return from_values(values, self.column, lenient=True, hint=known)
        return declared(pa.array(values, arrow_type(self.kind)), known, self.column)


class McapReader(StreamReader):
    sentence = "A row is one message, held in the column of its topic."
    settings_type = McapSettings
    settings: McapSettings

    def outline(self, file: InputFile) -> Outline:
        with file.open() as blob, blob.stream() as stream:
            contents = read_contents(stream, file.size, self.settings)
            topics = self._topics(contents.channels)
            kinds = {topic.column: topic.kind or NULL for topic in topics.values()}
            if any(topic.kind is None for topic in topics.values()):
                messages = read_messages(stream, 0, file.size, self.settings)
                first = itertools.islice(messages, _SAMPLE * len(contents.channels))
                for sample in itertools.islice(in_batches(first, lambda message: len(message.data)), 1):
                    kept = [message for message in sample if message.channel in topics]
                    kinds |= {name: type_of(column) for name, column in _payloads(kept, topics, {}).items()}
        stamps = {name: scalar(pa.from_numpy_dtype(dtype)) for name, dtype in _STAMPS.items()}
        schema = Record.of({"topic": Enum(_names(topics)), **stamps, **kinds})
        notes = [topic.note for topic in topics.values()]
        is_whole = len(topics) == len(contents.channels)
        notes += [] if is_whole else [f"Topics other than {', '.join(self.settings.topics)} are left out."]
        nbytes = sum(chunk.nbytes for chunk in contents.chunks) or file.size
        rows = contents.messages if is_whole else None if topics else 0
        return Outline(schema, nbytes, rows, msgspec.msgpack.encode(contents), tuple(notes))

    def divide(self, file: InputFile, outline: Outline, size: int) -> list[Split]:
        channels, chunks, extras, _ = msgspec.msgpack.decode(outline.detail, type=McapIndex)
        groups = list(group_blocks(chunks or [RecordBlock(0, outline.nbytes, 0)], file.size, size))
        rows = outline.rows if len(groups) == 1 or not outline.rows else None
        return [
            Split.of(
                group.nbytes,
                rows,
                msgspec.msgpack.encode(
                    _Range(group.offset if at else 0, stop, channels, [] if at else extras)
                ),
            )
            for at, (group, stop) in enumerate(groups)
        ]

    def batches(
        self, file: InputFile, detail: bytes, reading: Reading
    ) -> Iterator[pa.RecordBatch | Constant]:
        start, stop, channels, extras = msgspec.msgpack.decode(detail, type=_Range)
        topics = self._topics(channels)
        names = _names(topics)
        places = {channel: names.index(topic.column) for channel, topic in topics.items()}
        width = _row_bytes(reading.schema)
        with file.open() as blob, blob.stream() as stream:
            if not start:
                yield from _constants(file, stream, channels, topics, extras)
            for messages in in_batches(
                read_messages(stream, start, stop, self.settings), lambda message: len(message.data) + width
            ):
                if unknown := {message.channel for message in messages} - channels.keys():
                    raise InputError(f"its summary lacks channel {min(unknown)}: run `mcap recover` on it")
                if not (kept := [message for message in messages if message.channel in topics]):
                    continue
                indices = numbers((places[message.channel] for message in kept), np.int32)
                columns = {"topic": pa.DictionaryArray.from_arrays(indices, arrays.labels(names), safe=False)}
                for name, dtype in _STAMPS.items():
                    columns[name] = numbers((getattr(message, name) for message in kept), dtype)
                yield batch_of(columns | _payloads(kept, topics, dict(reading.schema.fields)))

    def settle(self, types: frozenset[Type]) -> Type:
        return settle_inferred(types)

    def _topics(self, channels: dict[int, Channel]) -> dict[int, _Topic]:
        """Group channels by topic. They share its column if their messages are of one kind."""
        topics: dict[int, _Topic] = {}
        taken: dict[str, object] = dict.fromkeys(("topic", *_STAMPS))
        for number, channel in channels.items():
            if any(fnmatchcase(channel.topic, glob) for glob in self.settings.topics):
                topic = self._topic(channel)
                if taken.setdefault(topic.column, (topic.kind,)) != (topic.kind,):
                    topic = topic._replace(column=f"{topic.column}#{number}")
                topics[number] = topic
        return topics

    def _topic(self, channel: Channel) -> _Topic:
        if self.settings.decode and channel.encoding == "json":
            return _Topic(
                channel.topic, None, lambda data: json.loads(bytes(data)), "JSON messages are decoded."
            )
        if self.settings.decode and (channel.encoding, channel.language) == ("cdr", "ros2msg"):
            with contextlib.suppress(ros2.UnusableDefinition):
                kind = ros2.message_type(channel.type, channel.definition.decode(errors="replace"))
                return _Topic(channel.topic, kind.kind, kind.decode, "ROS 2 messages are decoded.")
        return _Topic(channel.topic, BYTES, bytes, f"{channel.topic} ({channel.encoding}) is kept as bytes.")


def _names(topics: dict[int, _Topic]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(topic.column for topic in topics.values()))


def _payloads(
    messages: list[Message], topics: dict[int, _Topic], known: dict[str, Type]
) -> dict[str, pa.Array]:
    values: dict[str, list[Any]] = defaultdict(lambda: [None] * len(messages))
    for row, message in enumerate(messages):
        topic = topics[message.channel]
        values[topic.column][row] = topic.decode(message.data)
    by_column = {topic.column: topic for topic in topics.values() if topic.column in values}
    return {
        column: topic.to_arrow(values[column], known.get(column, NULL)) for column, topic in by_column.items()
    }


def _row_bytes(kind: Type) -> int:
    """Estimate the room that each message takes in the columns of the other topics."""
    return sum(_row_bytes(field) for _, field in kind.fields) if isinstance(kind, Record) else 8


def _constants(
    file: InputFile,
    stream: BinaryIO,
    channels: dict[int, Channel],
    topics: dict[int, _Topic],
    extras: list[int],
) -> Iterator[Constant]:
    described: dict[tuple[str, str | bytes], None] = {}
    for number, topic in topics.items():
        channel = channels[number]
        own: dict[str, str | bytes] = {
            "type": channel.type,
            "encoding": channel.encoding,
            "definition": channel.definition,
        }
        for key, value in (*own.items(), *channel.metadata.items()):
            described[f"{topic.column}@{key}", value] = None
    seen: Counter[str] = Counter()
    for name, value in itertools.chain(described, read_extras(stream, extras, file.size)):
        column = binaries([value]) if isinstance(value, bytes) else texts([value])
        yield Constant(file.name, numbered(name, seen), column)
