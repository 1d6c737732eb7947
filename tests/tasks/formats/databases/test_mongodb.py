import datetime
import os
import random

import bson
import pymongo
import pytest

import shardmill as sm
from shardmill.tasks.formats.databases import mongodb
from support import convert, run, verify
from support.database_servers import IN_URL, PASSWORD, mongodb_server
from support.listing_contract import ROWS, ListingContract

pytestmark = pytest.mark.services


class Collection:
    def __init__(self, client):
        self.address = "mongodb://{}:{}/lab".format(*client.address)
        self.documents = client.lab.create_collection(f"c{os.urandom(5).hex()}")
        self.options = {"collection": self.documents.name}

    def add(self, numbers):
        self.documents.insert_many({"_id": number, "n": number} for number in numbers)

    def remove(self, number):
        self.documents.delete_one({"n": number})

    def convert(self, out, **options):
        return convert(self.address, out, reader_options=self.options, **options)


def _client(folder, **kind):
    with mongodb_server(folder, **kind) as port, pymongo.MongoClient("127.0.0.1", port) as client:
        yield client


@pytest.fixture(scope="module")
def replica_set(tmp_path_factory):
    yield from _client(tmp_path_factory.mktemp("mongodb"))


@pytest.fixture(scope="module")
def lone_server(tmp_path_factory):
    yield from _client(tmp_path_factory.mktemp("mongodb"), is_replica_set=False)


@pytest.fixture
def table(replica_set):
    return Collection(replica_set)


class TestReplicaSet(ListingContract):
    reader = "mongodb"

    @pytest.mark.parametrize("is_changed", [False, True])
    def test_an_expired_snapshot_matters_only_if_documents_changed(
        self, filled, replica_set, out, is_changed
    ):
        spec = self.start(filled, out)
        replica_set.admin.command("setParameter", minSnapshotHistoryWindowInSeconds=0)
        for _ in range(3):
            Collection(replica_set).add([0])
        filled.remove(ROWS - 2 if is_changed else None)
        outcome = run(spec)
        replica_set.admin.command("setParameter", minSnapshotHistoryWindowInSeconds=300)
        assert ("is gone: run again" in outcome.message) == is_changed
        assert len(filled.convert(out)) == ROWS - is_changed


class TestLoneServer(ListingContract):
    reader = "mongodb"
    keeps_versions = False

    @pytest.fixture
    def table(self, lone_server):
        return Collection(lone_server)


def test_ids_of_mixed_types_lose_nothing(table, out):
    day = datetime.datetime(2020, 1, 1)
    ids = [
        one
        for n in range(120)
        for one in (
            n,
            n + 0.5,
            str(n),
            bson.ObjectId(),
            {"b": n, "a": [n]},
            day + datetime.timedelta(n),
            b"%d" % n,
        )
    ]
    table.documents.insert_many({"_id": one, "n": n} for n, one in enumerate([*ids, None]))
    expected = [document["n"] for document in table.documents.find().sort("_id")]
    assert table.convert(out, shard_size=1000)["n"].tolist() == expected
    assert verify(out) == []


MOMENT = datetime.datetime(2020, 1, 2, 3, 4, 5, 6000, datetime.UTC)
FIELDS = [
    ([1, 1.5], [1.0, 1.5]),
    ([1, "x"], ["1", "x"]),
    ([bson.Int64(2**53 + 1), 0.5], ["9007199254740993", "0.5"]),
    ([[1], [1.5]], [[1.0], [1.5]]),
    ([{"a": MOMENT}, {"b": b"\xff"}], [{"a": MOMENT, "b": None}, {"a": None, "b": b"\xff"}]),
    ([bson.ObjectId("0" * 24), None], ["0" * 24, None]),
    ([bson.Decimal128("0.10"), None], ["0.10", None]),
    ([bson.Timestamp(1, 2), None], ['{"$timestamp": {"t": 1, "i": 2}}', None]),
    ([bson.DBRef("c", 1), None], ['{"$ref": "c", "$id": 1}', None]),
    ([bson.DatetimeMS(2**60), None], [f'{{"$date": {{"$numberLong": "{2**60}"}}}}', None]),
]


@pytest.mark.parametrize("repeats", [1, 150])
def test_mixed_fields_stay_exact(table, out, repeats):
    rows = [0] * repeats + [1]
    table.documents.insert_many(
        {f"c{at}": given[row] for at, (given, _) in enumerate(FIELDS)} for row in rows
    )
    found = table.convert(out, shard_size=1000).to_arrow()
    for place, (_, expected) in enumerate(FIELDS):
        assert found[f"c{place}"].to_pylist() == [expected[row] for row in rows]
    assert verify(out) == []


def test_our_cursor_gives_the_batches_of_pymongos(table):
    chance = random.Random(0)
    table.documents.insert_many({"n": [chance.randbytes(chance.randrange(99))] * (n % 3)} for n in range(500))
    for size in (2, 77, 500, 501):
        ours, theirs = mongodb._RawBatches(table.documents), table.documents.find_raw_batches()
        assert list(ours.batch_size(size)) == list(theirs.batch_size(size))


def test_a_filter_chooses_documents(table, out):
    table.add(range(900))
    table.options["filter"] = {"n": {"$mod": [3, {"$numberLong": "1"}]}}
    assert table.convert(out, shard_size=1000)["n"].tolist() == list(range(1, 900, 3))


def test_append_refuses_to_miss_a_late_document(table, out):
    table.add([1, 5])
    table.convert(out)
    table.add([3, 6])
    with pytest.raises(sm.UsageError, match="would miss 1 new row"):
        table.convert(out, mode="append")


@pytest.mark.parametrize("spell", [int, float, str, bson.Int64, lambda n: bson.ObjectId(f"{n:024}")])
def test_a_deletion_cannot_mask_a_late_document(table, out, spell):
    def append(*numbers):
        table.documents.insert_many({"n": n, "_id": spell(n)} for n in numbers)
        return table.convert(out, mode="append")["n"].tolist()

    append(0, 1)
    append(2, 4)
    table.documents.delete_many({"n": {"$lt": 2}})
    table.documents.update_many({}, {"$set": {"seen": True}})
    assert append(5) == [0, 1, 2, 4, 5]
    table.documents.delete_one({"n": 4})
    with pytest.raises(sm.UsageError, match="cannot tell whether it would miss"):
        append(3, 6)


def test_a_missing_collection_is_not_an_empty_one(table, out):
    table.options["collection"] = "misspelled"
    with pytest.raises(sm.UsageError, match="no collection 'misspelled'"):
        table.convert(out)


def test_a_password_logs_in_and_is_not_stored(table, replica_set, out):
    table.add([1])
    replica_set.lab.command("createUser", "reader", pwd=PASSWORD, roles=["read"])
    public = table.address
    table.address = public.replace("//", "//reader:hunter3@")
    with pytest.raises(sm.ShardmillError, match="Authentication failed"):
        table.convert(out)
    table.address = public.replace("//", f"//reader:{IN_URL}@")
    assert len(table.convert(out)) == 1
    assert not [path for path in out.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]
