"""Kafka topics, between offsets that are fixed when the job is listed."""

import contextlib
import datetime
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.conform import conform_batch
from shardmill.storage.columns.encode import with_nulls
from shardmill.storage.columns.types import BYTES, TEXT, List, Record, scalar
from shardmill.storage.errors import StorageError, TransientError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.storage.values import from_values
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.databases.urls import login_of
from shardmill.tasks.readers.base import BATCH_BYTES, Reading, Split
from shardmill.tasks.readers.listing import ListedInput, ListingReader, ListingRequest
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.stream import Outline

with needs("reading Kafka", "kafka"):
    from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

_TIME = pa.timestamp("ms", "UTC")
_SCHEMA = Record.of(
    {
        "partition": scalar(pa.int32()),
        "offset": scalar(pa.int64()),
        "timestamp": scalar(_TIME),
        "key": BYTES,
        "value": BYTES,
        "headers": List(Record.of({"key": TEXT, "value": BYTES})),
    }
)
_PROPERTIES = {
    "group.id": "shardmill",  # The client wants one, but joins no group and commits nothing.
    "enable.auto.commit": False,
    "enable.partition.eof": True,
    "enable.metrics.push": False,
    "auto.offset.reset": "error",  # Or expired messages would be passed over in silence.
    "isolation.level": "read_committed",
    "fetch.wait.max.ms": 10,
    "fetch.queue.backoff.ms": 10,
    "queued.max.messages.kbytes": 16 << 10,
    "log_level": 0,
}
_PARAMETERS = (
    *("group.id", "security.protocol", "sasl.mechanism"),
    *("ssl.ca.location", "ssl.certificate.location", "ssl.key.location", "ssl.key.password"),
)
PATIENCE_SECONDS = 30.0
_MOST_MESSAGES = 4096
_SAMPLE_MESSAGES = 16


class KafkaSettings(Settings, frozen=True):
    start: int | datetime.datetime | None = None
    end: int | datetime.datetime | None = None

    def __post_init__(self) -> None:
        for edge in (self.start, self.end):
            if isinstance(edge, datetime.datetime) and not edge.tzinfo:
                raise ValueError(f"give {edge.isoformat()} a zone, such as Z")
            if isinstance(edge, int) and edge < 0:
                raise ValueError("an offset cannot be negative")


class Offsets(msgspec.Struct, frozen=True, array_like=True):
    """A range of one partition. It may have gaps, where transactions ended or compaction has been."""

    partition: int
    start: int
    stop: int


_OFFSETS = msgspec.msgpack.Decoder(Offsets)


class KafkaReader(ListingReader):
    sentence = "A row is one message."
    settings_type = KafkaSettings
    settings: KafkaSettings

    def list_inputs(self, request: ListingRequest) -> Sequence[ListedInput]:
        if request.held and request.mode == "sync":
            raise UsageError("sync would drop the messages that Kafka has let expire: use --mode append")
        reached = {held.partition: held.stop for held in (_OFFSETS.decode(one.pin) for one in request.held)}
        listed = list(request.held)
        with _Topic(request.address) as topic:
            for partition in topic.partitions():
                low, high = topic.watermarks(partition)
                start = reached.get(partition, topic.offset(partition, self.settings.start, low, high))
                stop = min(high, topic.offset(partition, self.settings.end, high, high))
                if start > high and partition in reached:
                    raise UsageError(
                        f"partition {partition} of {request.address} now ends before the messages that the "
                        "dataset has, so the topic was made anew: convert it to another output"
                    )
                if start < min(low, stop):
                    raise UsageError(
                        f"offsets {start:,} to {low - 1:,} of partition {partition} of {request.address} "
                        "have expired: convert the rest to another output, with no start or a later one"
                    )
                # An empty range is kept too, as the place for the next append to begin.
                if start < stop or (partition not in reached and start <= high):
                    offsets = Offsets(partition, start, max(start, stop))
                    name = f"{topic.name}/{partition}/{start}-{offsets.stop}"
                    listed.append(ListedInput(name, name, msgspec.msgpack.encode(offsets)))
        return listed

    def outline(self, file: InputFile) -> Outline:
        whole = _OFFSETS.decode(file.pin)
        with _Topic(file.address) as topic:
            sample = next(topic.read(whole), None)
        nbytes = sample.nbytes * (whole.stop - whole.start) // len(sample) if sample else 0
        return Outline(_SCHEMA, nbytes)

    def divide(self, file: InputFile, outline: Outline, size: int) -> list[Split]:
        whole = _OFFSETS.decode(file.pin)
        count = max(1, min(whole.stop - whole.start, -(-outline.nbytes // size)))
        edges = [whole.start + (whole.stop - whole.start) * place // count for place in range(count + 1)]
        return [
            Split.of(outline.nbytes // count, None, msgspec.msgpack.encode(Offsets(whole.partition, *pair)))
            for pair in itertools.pairwise(edges)
        ]

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> Iterator[pa.RecordBatch]:
        with _Topic(file.address) as topic:
            yield from topic.read(_OFFSETS.decode(detail))


class _Topic(contextlib.AbstractContextManager["_Topic"]):
    """A consumer of the topic that a URL names."""

    def __init__(self, address: str) -> None:
        login = login_of(address, _PARAMETERS)
        if not login.path:
            raise UsageError(f"{address} names no topic: write kafka://HOST:PORT/TOPIC")
        self.name, self._address, self._complaint = login.path, address, "no answer"
        given = {
            "bootstrap.servers": address.split("/")[2].rpartition("@")[2],
            "sasl.username": login.user,
            "sasl.password": login.password,
            "security.protocol": login.user and "sasl_ssl",
            "sasl.mechanism": login.user and "PLAIN",
            "error_cb": lambda error: setattr(self, "_complaint", error.str()),
        }
        properties: dict[str, Any] = {name: value for name, value in given.items() if value}
        self._consumer: Any = Consumer(_PROPERTIES | properties | login.parameters)

    def __exit__(self, *_: object) -> None:
        self._consumer.close()

    def partitions(self) -> list[int]:
        try:
            topic = self._consumer.list_topics(self.name, PATIENCE_SECONDS).topics[self.name]
        except KafkaException:
            self._consumer.poll(0)  # The cause comes by the callback.
            raise StorageError(f"cannot reach {self._address} ({self._complaint}): check the URL") from None
        if topic.error:
            raise UsageError(f"cannot read {self._address} ({topic.error.str()}): check the topic's name")
        return sorted(topic.partitions)

    def watermarks(self, partition: int) -> tuple[int, int]:
        return self._consumer.get_watermark_offsets(TopicPartition(self.name, partition), PATIENCE_SECONDS)

    def offset(self, partition: int, edge: int | datetime.datetime | None, usual: int, high: int) -> int:
        """Return an edge's offset: `usual` if there is none, and `high` for a time after all messages."""
        if not isinstance(edge, datetime.datetime):
            return usual if edge is None else edge
        asked = TopicPartition(self.name, partition, round(edge.timestamp() * 1000))
        (found,) = self._consumer.offsets_for_times([asked], PATIENCE_SECONDS)
        if found.error:
            raise KafkaException(found.error)
        return found.offset if found.offset >= 0 else high

    def read(self, offsets: Offsets) -> Iterator[pa.RecordBatch]:
        position, count, heard = offsets.start, _SAMPLE_MESSAGES, time.monotonic()
        self._consumer.assign([TopicPartition(self.name, offsets.partition, position)])
        while position < offsets.stop:
            messages = []
            for message in self._consumer.consume(min(count, offsets.stop - position), 0.05):
                if message.error():
                    self._check_end(message, offsets)
                    position = offsets.stop
                    break
                if (position := message.offset() + 1) > offsets.stop:
                    break
                messages.append(message)
            if messages:
                yield (batch := _batch(messages, offsets.partition))
                count = max(1, min(_MOST_MESSAGES, len(batch) * BATCH_BYTES // batch.nbytes))
                heard = time.monotonic()
            elif position < offsets.stop and time.monotonic() > heard + PATIENCE_SECONDS:
                raise TransientError(f"{self._address} has stopped sending ({self._complaint})")

    def _check_end(self, event: Any, offsets: Offsets) -> None:
        """Raise unless the event says that the partition ends at or after the range."""
        code = event.error().code()
        if code == KafkaError._PARTITION_EOF and event.offset() >= offsets.stop:
            return
        if code in (KafkaError._AUTO_OFFSET_RESET, KafkaError._PARTITION_EOF):
            # Not `SnapshotLost`, after which a job would start again without them.
            raise StorageError(
                f"some of offsets {offsets.start:,} to {offsets.stop - 1:,} of partition "
                f"{offsets.partition} of {self._address} have expired: run again to read what is left"
            )
        raise KafkaException(event.error())


def _batch(messages: Sequence[Any], partition: int) -> pa.RecordBatch:
    times = np.array([message.timestamp()[1] for message in messages], np.int64)
    headers = [message.headers() or () for message in messages]
    pairs = [{"key": key, "value": value} for own in headers for key, value in own]
    columns = {
        "partition": arrays.wrap(np.full(len(messages), partition, np.int32)),
        "offset": arrays.wrap(np.array([message.offset() for message in messages], np.int64)),
        "timestamp": with_nulls(times, _TIME, times < 0),
        "key": from_values([message.key() for message in messages], "key"),
        "value": from_values([message.value() for message in messages], "value"),
        "headers": arrays.list_rows(
            from_values(pairs, "headers"), arrays.offsets_of(np.fromiter(map(len, headers), np.int64))
        ),
    }
    return conform_batch(batch_of(columns), _SCHEMA)
