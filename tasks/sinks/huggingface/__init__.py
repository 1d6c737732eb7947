"""Export to a folder for the Hugging Face Hub: a Parquet file for each shard, and a dataset card."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator

import pyarrow as pa

from shardmill.storage.columns.batches import join_small
from shardmill.storage.columns.types import (
    BYTES,
    NULL,
    TEXT,
    Enum,
    Scalar,
    Schema,
    Type,
    arrow_schema,
    is_number,
    is_text,
    is_text_or_bytes,
    scalar,
)
from shardmill.storage.dataset.parquet import write_row_group
from shardmill.storage.dataset.parts import ROW_GROUP_BYTES
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import some_of
from shardmill.tasks.formats.batching import Positive
from shardmill.tasks.jobs.units import PlanSummary
from shardmill.tasks.sinks.export.folder import FolderSink
from shardmill.tasks.sinks.export.hub import ENCODED_FILE, STATE_FOLDER, parquet_file
from shardmill.tasks.sinks.export.publications import Publication
from shardmill.tasks.sinks.export.shard import ExportShard
from shardmill.tasks.sinks.export.target import SinkSettings
from shardmill.tasks.sinks.huggingface.card import CARD, can_update, new_card, with_splits
from shardmill.tasks.sinks.huggingface.media import as_pictures, as_sound, picture_columns, sound_columns

_DEFAULT_SPLIT = "train"
_DATA_FILE = re.compile(r"data/(?P<split>[\w.]+)-(?P<number>[0-9]+)(-[^/]*)?\.parquet")


class HuggingFaceSettings(SinkSettings, frozen=True):
    images: tuple[str, ...] | None = None  # By default these two are told by shape and name.
    audio: tuple[str, ...] | None = None
    sample_rate: Positive | None = None  # By default, that of the column `sample_rate`.
    title: str | None = None
    license: str | None = None


class HuggingFaceSink(FolderSink):
    settings_type = HuggingFaceSettings
    state_folder = STATE_FOLDER
    tensors = "lists"
    has_split_column = False

    def stored_type(self, kind: Type) -> Type | None:
        if isinstance(kind, Enum):
            return TEXT
        if not isinstance(kind, Scalar):
            return super().stored_type(kind)
        arrow, types = kind.arrow, pa.types
        if is_text_or_bytes(arrow):
            return TEXT if is_text(arrow) else BYTES
        if types.is_date64(arrow) or (types.is_timestamp(arrow) and arrow.unit == "s"):
            return scalar(pa.timestamp("ms", getattr(arrow, "tz", None)))
        if types.is_time32(arrow):
            return scalar(pa.time32("ms"))
        if types.is_decimal(arrow) and arrow.bit_width < 128:
            return scalar(pa.decimal128(arrow.precision, arrow.scale))
        is_time = types.is_temporal(arrow) and not types.is_interval(arrow)
        is_plain = kind == NULL or is_number(arrow) or types.is_boolean(arrow) or types.is_decimal(arrow)
        return kind if is_time or is_plain else None

    def check_columns(self, schema: Schema, mode: str) -> None:
        self._media(schema)
        for split in self.export.splits:
            if not re.fullmatch(r"\w+(\.\w+)*", split) or split.lower() == "all":
                raise UsageError(
                    f"`datasets` takes no split named {split!r}: use letters, digits and _, but not 'all'"
                )
        if mode == "append":
            self._existing_card()

    def notes(self, schema: Schema, plan: PlanSummary) -> list[str]:
        media, notes = self._media(self.stored_schema(schema)), super().notes(schema, plan)
        for feature, form, option in (("Image", "PNG", "images"), ("Audio", "WAV", "audio")):
            if names := [name for name in media if media[name] == feature]:
                notes.append(
                    f"{feature} features, with arrays stored exactly as {form} files: {some_of(names, 20)}. "
                    f"--sink-option {option}= chooses others."
                )
        return notes

    def _media(self, schema: Schema) -> dict[str, str]:
        """Return the feature of each column that is stored as encoded files."""
        settings = self.settings
        pictures = picture_columns(schema, settings.images)
        sounds = sound_columns(schema, settings.audio, settings.sample_rate)
        return dict.fromkeys(pictures, "Image") | dict.fromkeys(sounds, "Audio")

    def write_shard(self, shard: ExportShard) -> None:
        media, fields = self._media(shard.schema), arrow_schema(shard.schema, self.tensors)
        schema = pa.schema(
            [field.with_type(ENCODED_FILE) if field.name in media else field for field in fields]
        )

        def column(batch: pa.RecordBatch, name: str) -> pa.Array:
            if media.get(name) == "Audio":
                return as_sound(batch, name, self.settings.sample_rate)
            return as_pictures(batch, name) if name in media else batch[name]

        def encoded() -> Iterator[pa.RecordBatch]:
            for batch in shard.batches():
                yield pa.RecordBatch.from_arrays(
                    [column(batch, name) for name in schema.names], schema=schema
                )

        with parquet_file(shard.staging, "part.parquet", schema, media) as writer:
            for batch in join_small(encoded(), ROW_GROUP_BYTES):
                write_row_group(writer, batch)

    def arrange(self, publication: Publication) -> dict[str, str]:
        is_append = publication.mode == "append"
        following, names = Counter[str](), {}
        for match in filter(None, map(_DATA_FILE.fullmatch, self.names() if is_append else ())):
            following[match["split"]] = max(following[match["split"]], int(match["number"]) + 1)
        for shard in publication.shards:
            if shard.rows:  # `datasets` fails on a split that has none.
                split, (key,) = shard.split or _DEFAULT_SPLIT, shard.files
                names[key] = f"data/{split}-{following[split]:05}.parquet"
                following[split] += 1
        rows = Counter[str]()
        for shard in publication.contents.shards:
            rows[shard.split or _DEFAULT_SPLIT] += shard.rows
        card = self._existing_card() if is_append else self._new_card(publication.contents.schema)
        staging = self.staging(publication.id)
        with staging.create(CARD) as file:
            file.write(with_splits(card, +rows).encode())
        return names | {staging.key(CARD): CARD}

    def _new_card(self, schema: Schema) -> str:
        stored = self.stored_schema(schema)
        columns = {name: str(kind) for name, kind in stored.fields} | self._media(stored)
        return new_card(
            self.settings.title or posixpath.basename(self.location), self.settings.license, columns
        )

    def _card(self) -> str:
        return self.store.read(CARD).decode(errors="replace") if self.store.stat(CARD) else ""

    def _existing_card(self) -> str:
        if not can_update(card := self._card()):
            raise UsageError(
                f"{self.location} has no {CARD} from an earlier export, to list the new files in: "
                "choose another output, or use --mode overwrite"
            )
        return card

    def looks_exported(self) -> bool:
        return can_update(self._card())

    def is_replaced(self, name: str) -> bool:
        return _DATA_FILE.fullmatch(name) is not None
