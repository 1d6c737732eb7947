"""Exports to Lance, Delta and Iceberg, as their own libraries see them."""

from shardmill.plugin import SinkContract


class TestLance(SinkContract):
    sink = "lance"

    @staticmethod
    def read(output):
        import lance

        (table := lance.dataset(output)).validate()
        return table.to_table()


class TestDelta(SinkContract):
    sink = "delta"
    refuses = "nanoseconds duration"
    keeps_order = False

    @staticmethod
    def read(output):
        from deltalake import DeltaTable

        return DeltaTable(output).to_pyarrow_table()


class TestIceberg(SinkContract):
    sink = "iceberg"
    refuses = "nanoseconds duration"
    keeps_order = False

    @staticmethod
    def read(output):
        from pyiceberg.table import StaticTable

        return StaticTable.from_metadata(output).scan().to_arrow()
