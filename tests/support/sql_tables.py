"""Tables for `ListingContract`, and the further tests that every SQL dialect must pass."""

import os
import random

import pytest

import shardmill as sm
from support import convert, verify
from support.listing_contract import SMALL, ListingContract


class SqlTable:
    """A table of a new name. `execute` runs a statement through the database's own client."""

    def __init__(self, address, execute, columns="n BIGINT, k BIGINT", suffix="", **options):
        self.address, self.execute, self.name = address, execute, f"t{os.urandom(5).hex()}"
        self.options = {"table": self.name, **options}
        execute(f"CREATE TABLE {self.name} ({columns}) {suffix}")

    def insert(self, rows, columns=""):
        """Add rows, each spelled in SQL."""
        self.execute(f"INSERT INTO {self.name} {columns} VALUES {', '.join(f'({row})' for row in rows)}")
        return self

    def add(self, numbers):
        self.insert((f"{number}, {number}" for number in numbers), "(n, k)")

    def remove(self, number):
        self.execute(f"DELETE FROM {self.name} WHERE n = {number}")

    def convert(self, out, performed=None, **options):
        return convert(self.address, out, performed, reader_options=self.options, **options)

    def columns(self, out):
        """Convert and verify the table, and return its columns as Arrow arrays."""
        table = self.convert(out).to_arrow()
        assert verify(out) == []
        return dict(zip(table.column_names, table.columns, strict=True))


class SqlContract(ListingContract):
    """For a table that is split by `k`. Give it a fixture `make_table`, which takes `SqlTable`'s options."""

    reader = "sql"
    keeps_versions = False
    quote = '"'
    text = "TEXT"  # A type of text that may be null.

    @pytest.fixture
    def table(self, make_table):
        return make_table(split_by="k")

    def test_null_and_skewed_keys_lose_nothing(self, table, tmp_path):
        chance = random.Random(0)
        keys = [chance.choice(["NULL", 7, 7, 7, 2**62 + n, -n, n]) for n in range(900)]
        table.insert(f"{n}, {key}" for n, key in enumerate(keys))
        found = self.convert(table, tmp_path / "cut", shard_size=SMALL)
        assert sorted(found) == list(range(900))
        assert [keys[n] for n in found] == sorted(keys, key=lambda key: -(2**63) if key == "NULL" else key)
        assert found == self.convert(table, tmp_path / "whole")

    @pytest.mark.parametrize("key", ["NULL", 0, 2])
    def test_append_refuses_to_miss_a_late_row(self, table, out, key):
        table.add([1, 2])
        table.convert(out)
        table.insert([f"3, {key}", "4, 4"])
        with pytest.raises(sm.UsageError, match="would miss 1 new row with"):
            table.convert(out, mode="append")
        assert sorted(self.convert(table, out, mode="sync")) == [1, 2, 3, 4]

    def test_a_deletion_cannot_mask_a_late_row(self, table, out):
        table.add([1, 3, 4])
        table.convert(out)
        table.remove(1)
        table.add([2, 5])
        with pytest.raises(sm.UsageError, match="cannot tell whether it would miss"):
            table.convert(out, mode="append")

    @pytest.mark.parametrize(("is_vouched", "removed"), [(False, [1, 2]), (True, [1])])
    def test_append_outlasts_deletions_that_can_mask_nothing(self, table, out, is_vouched, removed):
        table.options["keys_only_grow"] = is_vouched
        for numbers in ([1, 2], [3, 4]):
            table.add(numbers)
            table.convert(out, mode="append")
        for number in removed:
            table.remove(number)
        table.add([5])
        assert self.convert(table, out, mode="append") == [1, 2, 3, 4, 5]

    def test_names_and_keys_stay_text(self, make_table, out):
        name = "a'b\"c`d; -- %s ?"
        quoted = self.quote + name.replace(self.quote, 2 * self.quote) + self.quote
        table = make_table(f"n BIGINT, {quoted} {self.text}", split_by=name).insert(["0, 'a'' OR 1=1 -- é'"])
        table.convert(out)
        assert list(table.insert(["1, 'b'"]).convert(out, mode="append")[name]) == ["a' OR 1=1 -- é", "b"]
        table.options["table"] += " WHERE 1 = 0"
        with pytest.raises(sm.ShardmillError, match="cannot read"):
            table.convert(out, mode="overwrite")

    def test_a_query_keeps_its_order_and_cannot_write(self, table, out):
        table.add(range(5))
        table.options = {
            "query": f"SELECT n, k + 1 AS next FROM {table.name} ORDER BY n DESC LIMIT 9 -- Why;"
        }
        assert table.convert(out)["next"].tolist() == [5, 4, 3, 2, 1]
        for query in (f"DELETE FROM {table.name}", f"SELECT 1; DROP TABLE {table.name}"):
            table.options = {"query": query}
            with pytest.raises(sm.ShardmillError, match="cannot read"):
                table.convert(out, mode="overwrite")
        table.options = {"query": f"SELECT * FROM {table.name}", "split_by": "k"}
        assert self.convert(table, out, mode="overwrite") == [0, 1, 2, 3, 4]

    def test_a_changed_value_is_noticed(self, table, out):
        table.add([1, 2])
        table.convert(out)
        table.remove(1)
        table.insert(["9, 1"])
        assert "differs from the stored value" in str(verify(out))
        assert self.convert(table, out, mode="sync") == [9, 2]
