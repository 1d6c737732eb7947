"""The broker is librdkafka's mock, which keeps about 5 MB of each partition."""

import datetime
import os

import pytest
from confluent_kafka import Producer

import shardmill as sm
from support import convert, run
from support.database_servers import kafka_server
from support.listing_contract import ListingContract


class Topic:
    def __init__(self, broker, properties=None):
        self.name = f"t{os.urandom(5).hex()}"
        self.address, self.options = f"kafka://{broker}/{self.name}", {}
        self.producer = Producer({"bootstrap.servers": broker, "log_level": 0, **(properties or {})})
        self.producer.list_topics(self.name, 30)

    def send(self, values, partition=0, **message):
        for value in values:
            self.producer.produce(self.name, value, partition=partition, **message)
        assert not self.producer.flush(30)

    def add(self, numbers):
        self.send(b"%d" % number for number in numbers)

    def push_out_old_messages(self):
        for _ in range(14):
            self.send([bytes(500_000)])

    def convert(self, out, **options):
        return convert(self.address, out, reader_options=self.options, **options)


@pytest.fixture(scope="module")
def broker():
    with kafka_server() as address:
        yield address


@pytest.fixture
def table(broker):
    return Topic(broker)


class TestKafka(ListingContract):
    reader = "kafka"
    syncs = False
    key = "offset"

    def numbers(self, dataset):
        return list(map(int, dataset["value"]))

    def test_messages_that_expire_during_the_job_stop_it(self, filled, out):
        spec = self.start(filled, out)
        filled.push_out_old_messages()
        outcome = run(spec)
        assert "have expired" in outcome.message
        assert not outcome.is_snapshot_lost


def test_a_message_keeps_all_its_parts(table, out):
    table.send([None], 2, key=b"\xff", timestamp=1500, headers=[("a", b"1"), ("a", None)])
    table.send([b""], 1, timestamp=1)
    first, second = table.convert(out).to_arrow().to_pylist()
    assert (first["partition"], first["key"], first["value"], first["headers"]) == (1, None, b"", [])
    assert (second["partition"], second["offset"], second["key"], second["value"]) == (2, 0, b"\xff", None)
    assert second["timestamp"] == datetime.datetime.fromtimestamp(1.5, datetime.UTC)
    assert second["headers"] == [{"key": "a", "value": b"1"}, {"key": "a", "value": None}]


def test_the_gaps_that_transactions_leave_are_no_rows(broker, out):
    topic = Topic(broker, {"transactional.id": "writer"})
    topic.producer.init_transactions(30)
    for numbers in ([0, 1], [2]):
        topic.producer.begin_transaction()
        topic.add(numbers)
        topic.producer.commit_transaction(30)
    dataset = topic.convert(out, shard_size=100)
    assert list(dataset["value"]) == [b"0", b"1", b"2"]
    assert dataset["offset"].tolist() == [0, 1, 3]


def test_start_and_end_choose_offsets(table, broker, out):
    table.add(range(9))
    table.address = table.address.replace("//", f"//{broker},")
    table.options = {"start": 2, "end": 5}
    assert table.convert(out)["offset"].tolist() == [2, 3, 4]


def test_append_refuses_to_pass_over_expired_messages(table, out):
    table.add([0])
    table.convert(out)
    table.push_out_old_messages()
    with pytest.raises(sm.UsageError, match=r"offsets 1 to \d+ of partition 0 .* have expired"):
        table.convert(out, mode="append")


@pytest.mark.parametrize(("start", "message"), [("2020-01-01T00:00:00", "a zone"), (-2, "negative")])
def test_an_unclear_start_is_refused(table, out, start, message):
    table.options = {"start": start}
    with pytest.raises(sm.UsageError, match=message):
        table.convert(out)
