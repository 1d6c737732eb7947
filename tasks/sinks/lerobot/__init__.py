"""Export to LeRobot's layout, version 3.0, with an episode for each source."""

import re
from collections.abc import Iterator, Mapping

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from shardmill.storage.columns.types import (
    BYTES,
    TEXT,
    Enum,
    Record,
    Scalar,
    Schema,
    Tensor,
    Type,
    innermost,
    is_number,
    is_text,
    is_text_or_bytes,
    scalar,
)
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import some_of
from shardmill.storage.records import EXPORTED_CONSTANTS
from shardmill.tasks.formats.lerobot.metadata import (
    INFO,
    VERSION,
    VIDEO_PATH,
    FeatureInfo,
    Info,
    load_info,
)
from shardmill.tasks.jobs.units import PlanSummary
from shardmill.tasks.sinks.export.folder import FolderSink
from shardmill.tasks.sinks.export.hub import STATE_FOLDER
from shardmill.tasks.sinks.export.publications import Publication
from shardmill.tasks.sinks.export.shard import ExportShard
from shardmill.tasks.sinks.lerobot.assembly import DEFAULT_SPLIT, MARK, Assembly, episode_schemas, episodes_of
from shardmill.tasks.sinks.lerobot.features import (
    INDEX_COLUMNS,
    Feature,
    LeRobotSettings,
    features_of,
    is_encoded,
    task_column,
)
from shardmill.tasks.sinks.lerobot.pieces import PIECES_FILE, EpisodePiece, write_pieces

_LAYOUT_FILE = re.compile(r"(data|meta/episodes|videos)/(.*/)?chunk-\d+/.*|meta/(episodes\w*|tasks)\.jsonl")
_CARD = """---
task_categories:
- robotics
tags:
- LeRobot
configs:
- config_name: default
  data_files: data/*/*.parquet
---

A LeRobot dataset, exported by shardmill. `meta/info.json` lists its features, and `meta/episodes/` names
the source of each episode. Any values that belong to a whole source are in `{constants}/`.

{exactness}
"""


class LeRobotSink(FolderSink):
    settings_type = LeRobotSettings
    state_folder = STATE_FOLDER
    has_split_column = False

    def stored_type(self, kind: Type) -> Type | None:
        """Keep what may be a feature. Whether an array or bytes are a camera depends on the column's name."""
        match kind:
            case Enum():
                return TEXT
            case Scalar() if is_text_or_bytes(kind.arrow):
                return TEXT if is_text(kind.arrow) else BYTES
            case Scalar():
                return kind if is_number(kind.arrow) or pa.types.is_boolean(kind.arrow) else None
            case Record():
                return None
        return super().stored_type(kind)

    def check_columns(self, schema: Schema, mode: str) -> None:
        features = features_of(schema, self.settings)
        if not self.settings.fps:
            raise UsageError(
                "LeRobot needs the number of frames in a second: give it, as in --sink-option fps=50"
            )
        for camera in (feature for feature in features if feature.form == "video"):
            from shardmill.tasks.sinks.lerobot.video import check_size

            if isinstance(camera.kind, Tensor) and not is_encoded(camera.kind):
                check_size(camera.column, camera.kind.shape, self.settings)
        if mode == "append":
            self._existing_info(features)

    def notes(self, schema: Schema, plan: PlanSummary) -> list[str]:
        stored = self.stored_schema(schema)
        features, notes = features_of(stored, self.settings), ["Each source is an episode."]
        if renamed := [f"{each.column} as {each.name}" for each in features if each.column != each.name]:
            notes.append(f"Named for LeRobot: {some_of(renamed, 20)}. --sink-option names changes that.")
        if column := task_column(stored, self.settings):
            notes.append(f"The column {column} gives the tasks.")
        elif self.settings.task is None:
            notes.append("The task is empty: give --sink-option task or task_column.")
        return [*super().notes(schema, plan), *notes, self._exactness(features)]

    def _exactness(self, features: list[Feature]) -> str:
        if not (videos := sum(feature.form == "video" for feature in features)):
            return "Every value is stored exactly."
        return (
            f"Video is lossy: {'the camera is' if videos == 1 else f'the {videos} cameras are'} encoded as "
            f"{self.settings.codec} at crf {self.settings.crf}, so the pixels differ from the originals. "
            "All other values are exact. An export with --sink-option video=false stores exact pictures."
        )

    def write_shard(self, shard: ExportShard) -> None:
        write_pieces(shard, self.settings)

    def arrange(self, publication: Publication) -> dict[str, str]:
        features = features_of(self.stored_schema(publication.contents.schema), self.settings)
        is_append = publication.mode == "append"
        shapes = next((piece.shapes for piece in self._pieces(publication)), {})
        info = self._existing_info(features) if is_append else self._new_info(features, shapes)
        assembly = Assembly(self.staging(publication.id), features, self.settings, info)
        if is_append:
            assembly.continue_from(self.names())
        else:
            assembly.write_file(
                "README.md", _CARD.format(constants=EXPORTED_CONSTANTS, exactness=self._exactness(features))
            )
        assembly.write(episodes_of(self._pieces(publication)))
        return assembly.moves

    def _pieces(self, publication: Publication) -> Iterator[EpisodePiece]:
        for shard in publication.shards:
            key = next(key for key in shard.files if key.endswith(PIECES_FILE))
            yield from msgspec.msgpack.decode(self.store.read(key), type=list[EpisodePiece])

    def _new_info(self, features: list[Feature], shapes: Mapping[str, tuple[int, ...]]) -> Info:
        """Describe a dataset with no episodes. `shapes` are those of the cameras' frames, where known."""
        fps = int(self.settings.fps) if self.settings.fps.is_integer() else self.settings.fps
        described = {}
        for _, name, kind, form in features:
            shape = kind.shape if isinstance(kind, Tensor) else (1,)
            if form == "plain":
                described[name] = FeatureInfo("string" if kind == TEXT else str(innermost(kind)), shape, None)
                continue
            shape = shapes.get(name, (0, 0, 3) if is_encoded(kind) else shape)
            described[name] = FeatureInfo(form, shape, ["height", "width", "channels"])
            if form == "video":
                from shardmill.tasks.sinks.lerobot.video import video_info

                described[name].info = video_info(shape, self.settings, fps)
        described |= {field.name: FeatureInfo(str(scalar(field.type)), (1,), None) for field in INDEX_COLUMNS}
        has_videos = any(feature.form == "video" for feature in features)
        return Info(
            VERSION,
            fps,
            described,
            robot_type=self.settings.robot,
            video_path=VIDEO_PATH if has_videos else None,
        )

    def _existing_info(self, features: list[Feature]) -> Info:
        """Return the output's description, or raise `UsageError` if it cannot take these features."""

        def refusal(cause: str) -> UsageError:
            return UsageError(f"cannot append to {self.location}, as {cause}: use --mode overwrite")

        if not self.store.stat(INFO) or (held := load_info(self.store)).codebase_version != VERSION:
            raise refusal(f"it is no LeRobot dataset of version {VERSION}")
        encoded = {each.name for each in features if each.form != "plain" and is_encoded(each.kind)}
        new = self._new_info(
            features, {name: held.features[name].shape for name in encoded & set(held.features)}
        )
        if (held.fps, held.data_path, held.video_path or VIDEO_PATH) != (new.fps, new.data_path, VIDEO_PATH):
            raise refusal(
                f"it has {held.fps} frames in a second"
                if held.fps != new.fps
                else "its files have other names"
            )
        if other := _forms(held) ^ _forms(new):
            raise refusal(f"its feature {min(other)[0]!r} would differ in name, type, shape or codec")
        for place, split in enumerate(self.export.splits or (DEFAULT_SPLIT,)):
            if split in held.splits and (place or not held.splits[split].endswith(f":{held.total_episodes}")):
                raise refusal(f"the split {split} is a range of episodes, and others follow it")
        return held

    def looks_exported(self) -> bool:
        return any(MARK in (schema.metadata or ()) for schema in episode_schemas(self.store))

    def is_replaced(self, name: str) -> bool:
        return _LAYOUT_FILE.fullmatch(name) is not None

    def move_files(self, publication: Publication) -> None:
        """Move meta/info.json last, as it tells readers how many episodes there are."""
        for is_info in (False, True):
            moves = {key: name for key, name in publication.moves.items() if (name == INFO) == is_info}
            super().move_files(replace(publication, moves=moves))


def _forms(info: Info) -> set[tuple[str, str, tuple[int, ...], object]]:
    return {
        (name, each.dtype, each.shape, (each.info or {}).get("video.codec"))
        for name, each in info.features.items()
    }
