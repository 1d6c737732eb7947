"""The proof that a shard is done. It is written once its part is durable, and only one attempt's stands."""

import msgspec

from shardmill.storage.columns.types import Record
from shardmill.storage.dataset.manifest import Part


class Receipt(msgspec.Struct, frozen=True):
    shard: str
    basis: str  # A digest of the settings, the row layout and the provisional schema.
    # A digest of each split that was read, with its input's fingerprint. Format 1 gave the stored name.
    splits: list[str] = msgspec.field(name="pieces")
    part: Part
    schema: Record
    widened_by: str | None  # The file whose values needed a wider schema than the shard was given.
    seconds: float
    unmatched: dict[str, int] = {}  # The rows that a join found no match for, by the name of its right side.
    notes: list[str] = []  # For people: why the schema had to be wider.
