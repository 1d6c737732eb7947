"""A plain loop on each database's client, which writes the table `t` as one Arrow file and checks nothing.

python -m benchmarks.peers.databases URL OUTPUT
"""

import itertools
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pyarrow as pa

ROWS = 10_000


def fetch(cursor):
    cursor.execute("SELECT * FROM t")
    while rows := cursor.fetchmany(ROWS):
        yield pa.record_batch(list(zip(*rows, strict=True)), [field[0] for field in cursor.description])


def sqlite(url):
    import sqlite3

    return fetch(sqlite3.connect(url.path[1:]).cursor())


def postgresql(url):
    import adbc_driver_postgresql.dbapi

    with adbc_driver_postgresql.dbapi.connect(url.geturl()) as connection, connection.cursor() as cursor:
        cursor.execute("SELECT * FROM t")
        yield from cursor.fetch_record_batch()


def mysql(url):
    import pymysql

    connection = pymysql.connect(host=url.hostname, port=url.port, user=url.username, database=url.path[1:])
    yield from fetch(connection.cursor(pymysql.cursors.SSCursor))


def clickhouse(url):
    import clickhouse_connect

    with clickhouse_connect.get_client(dsn=url.geturl()).query_arrow_stream("SELECT * FROM t") as batches:
        yield from batches


def mongodb(url):
    import pymongo

    documents = pymongo.MongoClient(url.geturl()).get_default_database().t.find()
    while rows := list(itertools.islice(documents, ROWS)):
        yield pa.RecordBatch.from_pylist(rows)


def kafka(url):
    from confluent_kafka import Consumer, TopicPartition

    properties = {"group.id": "loop", "enable.partition.eof": True, "fetch.queue.backoff.ms": 10}
    consumer = Consumer({"bootstrap.servers": url.netloc, "enable.auto.commit": False, **properties})
    unfinished = set(consumer.list_topics("t").topics["t"].partitions)
    consumer.assign([TopicPartition("t", partition, 0) for partition in unfinished])
    while unfinished:
        events = consumer.consume(ROWS, 0.05)
        unfinished -= {event.partition() for event in events if event.error()}
        if messages := [event for event in events if not event.error()]:
            rows = [
                (one.partition(), one.offset(), one.timestamp()[1], one.key(), one.value())
                for one in messages
            ]
            yield pa.record_batch(
                list(zip(*rows, strict=True)), ["partition", "offset", "time", "key", "value"]
            )


if __name__ == "__main__":
    url, output = urlsplit(sys.argv[1]), Path(sys.argv[2])
    output.mkdir()
    batches = globals()[url.scheme](url)
    first = next(batches)
    with pa.ipc.new_file(output / "rows.arrow", first.schema) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)
