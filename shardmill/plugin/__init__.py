"""Everything that a new reader, sink or store needs, and the test suites that it must pass.

Example:
    from shardmill.plugin import Format, StreamReader, from_records, open_stream
"""

from typing import TYPE_CHECKING

from shardmill.lazy import export_lazily

if TYPE_CHECKING:
    from shardmill.plugin.contracts.readers import ReaderContract as ReaderContract
    from shardmill.plugin.contracts.sinks import SinkContract as SinkContract
    from shardmill.plugin.contracts.stores import StoreContract as StoreContract
    from shardmill.storage.columns.conform import schema_of as schema_of
    from shardmill.storage.columns.conform import type_of as type_of
    from shardmill.storage.columns.encode import element_type as element_type
    from shardmill.storage.columns.encode import from_numpy as from_numpy
    from shardmill.storage.columns.types import Schema as Schema
    from shardmill.storage.columns.types import Type as Type
    from shardmill.storage.columns.types import arrow_schema as arrow_schema
    from shardmill.storage.dataset.manifest import Bounds as Bounds
    from shardmill.storage.errors import InputError as InputError
    from shardmill.storage.errors import SnapshotLost as SnapshotLost
    from shardmill.storage.errors import StorageError as StorageError
    from shardmill.storage.errors import TransientError as TransientError
    from shardmill.storage.errors import UsageError as UsageError
    from shardmill.storage.inputs import InputFile as InputFile
    from shardmill.storage.secrets import secret_variable as secret_variable
    from shardmill.storage.secrets import secrets_of as secrets_of
    from shardmill.storage.stores import Blob as Blob
    from shardmill.storage.stores import Entry as Entry
    from shardmill.storage.stores import Store as Store
    from shardmill.storage.stores import Writable as Writable
    from shardmill.storage.stores import open_store as open_store
    from shardmill.storage.values import from_records as from_records
    from shardmill.storage.values import from_values as from_values
    from shardmill.tasks.jobs.isolation import isolated as isolated
    from shardmill.tasks.jobs.options import ReadOptions as ReadOptions
    from shardmill.tasks.layout.reader import TreeReader as TreeReader
    from shardmill.tasks.readers.base import BATCH_BYTES as BATCH_BYTES
    from shardmill.tasks.readers.base import Constant as Constant
    from shardmill.tasks.readers.base import Cut as Cut
    from shardmill.tasks.readers.base import Layout as Layout
    from shardmill.tasks.readers.base import Probe as Probe
    from shardmill.tasks.readers.base import Probed as Probed
    from shardmill.tasks.readers.base import Reader as Reader
    from shardmill.tasks.readers.base import Reading as Reading
    from shardmill.tasks.readers.base import Role as Role
    from shardmill.tasks.readers.base import Rows as Rows
    from shardmill.tasks.readers.base import Split as Split
    from shardmill.tasks.readers.compression import open_stream as open_stream
    from shardmill.tasks.readers.format import Format as Format
    from shardmill.tasks.readers.listing import ListedInput as ListedInput
    from shardmill.tasks.readers.listing import ListingReader as ListingReader
    from shardmill.tasks.readers.listing import ListingRequest as ListingRequest
    from shardmill.tasks.readers.settings import Settings as Settings
    from shardmill.tasks.readers.stream import Outline as Outline
    from shardmill.tasks.readers.stream import StreamReader as StreamReader
    from shardmill.tasks.readers.tree import Array as Array
    from shardmill.tasks.readers.tree import Group as Group
    from shardmill.tasks.readers.tree import Link as Link
    from shardmill.tasks.readers.tree import Tree as Tree
    from shardmill.tasks.sinks.export.files import BatchSink as BatchSink
    from shardmill.tasks.sinks.export.files import RowSink as RowSink
    from shardmill.tasks.sinks.export.publications import Publication as Publication
    from shardmill.tasks.sinks.export.shard import ExportShard as ExportShard
    from shardmill.tasks.sinks.export.sink import ExportSink as ExportSink
    from shardmill.tasks.sinks.export.target import SinkSettings as SinkSettings

# Declaring a `Format` loads neither Arrow nor NumPy, and only the contracts need pytest.
__getattr__, __dir__ = export_lazily(
    __name__,
    {
        "plugin.contracts.readers": "ReaderContract",
        "plugin.contracts.sinks": "SinkContract",
        "plugin.contracts.stores": "StoreContract",
        "storage.columns.conform": "schema_of type_of",
        "storage.columns.encode": "element_type from_numpy",
        "storage.columns.types": "Schema Type arrow_schema",
        "storage.dataset.manifest": "Bounds",
        "storage.errors": "InputError SnapshotLost StorageError TransientError UsageError",
        "storage.inputs": "InputFile",
        "storage.secrets": "secret_variable secrets_of",
        "storage.stores": "Blob Entry Store Writable open_store",
        "storage.values": "from_records from_values",
        "tasks.jobs.isolation": "isolated",
        "tasks.jobs.options": "ReadOptions",
        "tasks.layout.reader": "TreeReader",
        "tasks.readers.base": "BATCH_BYTES Constant Cut Layout Probe Probed Reader Reading Role Rows Split",
        "tasks.readers.compression": "open_stream",
        "tasks.readers.format": "Format",
        "tasks.readers.listing": "ListedInput ListingReader ListingRequest",
        "tasks.readers.settings": "Settings",
        "tasks.readers.stream": "Outline StreamReader",
        "tasks.readers.tree": "Array Group Link Tree",
        "tasks.sinks.export.files": "BatchSink RowSink",
        "tasks.sinks.export.publications": "Publication",
        "tasks.sinks.export.shard": "ExportShard",
        "tasks.sinks.export.sink": "ExportSink",
        "tasks.sinks.export.target": "SinkSettings",
    },
)
