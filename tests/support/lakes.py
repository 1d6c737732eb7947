"""Versioned tables that their own libraries write, change and read, all behind the same few methods."""

import datetime
import json
import uuid
import zlib
from pathlib import Path

import pyarrow as pa

import shardmill as sm


def numbered(numbers):
    numbers = list(numbers)
    return pa.table({"n": pa.array(numbers, "int64"), "word": pa.array([f"w{n}" for n in numbers], "string")})


def rows_of(data, key="n"):
    """The rows of a table, a dataset or an output folder, in the order of a key and without their sources."""
    data = sm.open(data) if isinstance(data, Path) else data
    table = data if isinstance(data, pa.Table) else data.to_arrow()
    rows = table.select([name for name in table.column_names if name != "_source"]).to_pylist()
    return sorted(rows, key=lambda row: row[key])


class Delta:
    def __init__(self, folder, **options):
        self.folder, self._options = folder, options

    def open(self):
        import deltalake

        return deltalake.DeltaTable(self.folder)

    def append(self, rows, mode="append"):
        import deltalake

        options = {} if self.folder.exists() else self._options
        deltalake.write_deltalake(self.folder, rows, mode=mode, **options)
        return self

    def delete(self, number):
        self.open().delete(f"n = {number}")

    def add_column(self, name):
        import deltalake

        self.open().alter.add_columns(deltalake.Field(name, "long"))

    def compact(self):
        self.open().optimize.compact()

    def clean(self):
        self.open().vacuum(0, dry_run=False, enforce_retention_duration=False)

    def version(self):
        return self.open().version()

    def read(self):
        return pa.table(self.open().scan())


class Iceberg:
    """It is the table `lab.NAME` of a SQLite catalog beside it."""

    def __init__(self, folder, **options):
        from pyiceberg.catalog.sql import SqlCatalog

        self.folder, self._options, self.name = folder, options, f"lab.{folder.name}"
        self.uri = f"sqlite:///{folder.parent}/catalog.db"
        self.catalog = SqlCatalog("local", uri=self.uri, warehouse=f"file://{folder.parent}")
        self.catalog.create_namespace_if_not_exists("lab")

    def open(self):
        return self.catalog.load_table(self.name)

    def create(self, schema):
        return self.catalog.create_table_if_not_exists(
            self.name, schema, f"file://{self.folder}", **self._options
        )

    def append(self, rows):
        table = self.create(rows.schema)
        if len(rows):
            table.append(rows)
        return self

    def delete(self, number):
        self.open().delete(f"n = {number}")

    def add_column(self, name):
        from pyiceberg.types import LongType

        self.open().update_schema().add_column(name, LongType()).commit()

    def compact(self):
        self.open().overwrite(self.read().combine_chunks())

    def clean(self):
        live = {Path(task.file.file_path).name for task in self.open().scan().plan_files()}
        for path in self.folder.glob("data/*.parquet"):
            if path.name not in live:
                path.unlink()

    def version(self):
        return self.open().current_snapshot().snapshot_id

    def read(self):
        return self.open().scan().to_arrow()


class Lance:
    def __init__(self, folder, **options):
        self.folder, self._options = folder, options

    def open(self):
        import lance

        return lance.dataset(self.folder)

    def append(self, rows):
        import lance

        mode = "append" if self.folder.exists() else "create"
        lance.write_dataset(rows, self.folder, mode=mode, **self._options)
        return self

    def delete(self, number):
        self.open().delete(f"n = {number}")

    def add_column(self, name):
        self.open().add_columns(pa.field(name, pa.int64()))

    def compact(self):
        self.open().optimize.compact_files()

    def clean(self):
        self.open().cleanup_old_versions(datetime.timedelta(0), delete_unverified=True)

    def version(self):
        return self.open().version

    def read(self):
        return self.open().to_table()


def deletion_vector(positions):
    """The bytes of a vector, as Delta and Iceberg both frame it: its length, itself and its checksum."""
    from pyroaring import BitMap64

    data = b"\xd1\xd3\x39\x64" + BitMap64(positions).serialize()
    return len(data).to_bytes(4) + data + zlib.crc32(data).to_bytes(4)


def z85(data):
    letters = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    words = [int.from_bytes(data[at : at + 4].ljust(4, b"\0")) for at in range(0, len(data), 4)]
    return "".join(letters[word // 85**place % 85] for word in words for place in range(4, -1, -1))


def log_actions(folder, version=None):
    """Every action in a Delta table's log, oldest first."""
    commits = sorted(folder.glob("_delta_log/*.json"))[: None if version is None else version + 1]
    return [json.loads(line) for path in commits for line in path.read_text().splitlines()]


def commit_actions(folder, *actions):
    """Commit what deltalake reads but does not write."""
    version = len(list(folder.glob("_delta_log/*.json")))
    (folder / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def reader_features(*names):
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    return {"protocol": versions | {"readerFeatures": names, "writerFeatures": names}}


def last(table, kind):
    return [action[kind] for action in log_actions(table.folder) if kind in action][-1]


def delete_by_vector(table, positions, storage):
    add, framed = last(table, "add"), deletion_vector(positions)
    vector = {"storageType": storage, "sizeInBytes": len(framed) - 8, "cardinality": len(positions)}
    if storage == "i":
        vector["pathOrInlineDv"] = z85(framed[4:-4])
    else:
        name = uuid.uuid4()
        (path := table.folder / f"ab/deletion_vector_{name}.bin").parent.mkdir(exist_ok=True)
        path.write_bytes(b"\1" + deletion_vector([0]) + framed)
        where = f"ab{z85(name.bytes)}" if storage == "u" else path.as_uri()
        vector |= {"pathOrInlineDv": where, "offset": 1 + len(deletion_vector([0]))}
    remove = {"path": add["path"], "dataChange": True, "deletionVector": add.get("deletionVector")}
    features = reader_features("deletionVectors")
    commit_actions(table.folder, features, {"remove": remove}, {"add": add | {"deletionVector": vector}})
