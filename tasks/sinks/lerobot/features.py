"""The sink's options, and the LeRobot feature that each column becomes."""

import re
from collections import Counter
from collections.abc import Container
from typing import Annotated, Literal, NamedTuple

import msgspec
import pyarrow as pa

from shardmill.storage.columns.types import BYTES, SOURCE_COLUMN, TEXT, List, Ragged, Schema, Tensor, Type
from shardmill.storage.errors import UsageError
from shardmill.tasks.sinks.export.target import SinkSettings

# LeRobot's own columns, which the commit fills in.
INDEX_COLUMNS = pa.schema(
    [("timestamp", pa.float32())]
    + [(name, pa.int64()) for name in ("frame_index", "episode_index", "index", "task_index")]
)
TASK = "task"  # LeRobot's loader adds this to each frame.
_TASK_COLUMNS = ("task", "@task", "language_instruction", "@language_instruction", "instruction")
# The loader takes a column of one of the last two names to have its own schema for conversations.
_RESERVED = (*INDEX_COLUMNS.names, TASK, "language_persistent", "language_events")
_USUAL_NAMES = {"observation.qpos": "observation.state", "actions": "action"}
_CAMERA_NAME = re.compile(r"(^|[^a-z])(images?|img|rgb|cam|camera)([^a-z]|$)")
_LEAST_SIDE = 16  # A smaller array is a camera only if the user says so.
_LEAST_FILE_BYTES = 64


class LeRobotSettings(SinkSettings, frozen=True):
    fps: Annotated[float, msgspec.Meta(gt=0, le=240)] | None = None
    task: str | None = None
    task_column: str | None = None
    robot: str | None = None
    names: dict[str, str] = msgspec.field(default_factory=dict)  # A feature's name, by column.
    cameras: tuple[str, ...] | None = None  # By default they are told by shape and name.
    video: bool = True
    codec: Literal["av1", "h264"] = "av1"
    crf: Annotated[int, msgspec.Meta(ge=1, le=51)] = 30

    def __post_init__(self) -> None:
        if not self.source:
            raise ValueError("an episode is told by its source, so leave out source=false")
        if self.task is not None and self.task_column:
            raise ValueError("give task or task_column, not both")


class Feature(NamedTuple):
    column: str
    name: str
    kind: Type  # Of the column.
    form: Literal["video", "image", "plain"]


def task_column(schema: Schema, settings: LeRobotSettings) -> str | None:
    """Return the column that holds each frame's task, if one does."""
    texts = [name for name, kind in schema.fields if kind == TEXT]
    if settings.task_column and settings.task_column not in texts:
        raise UsageError(
            f"task_column={settings.task_column} is no column of text: choose from {', '.join(texts)}"
        )
    usual = (name for name in _TASK_COLUMNS if name in texts and settings.task is None)
    return settings.task_column or next(usual, None)


def features_of(schema: Schema, settings: LeRobotSettings) -> list[Feature]:
    """Return a feature for each column but those of the source and the task. Raises `UsageError`."""
    left_out = (SOURCE_COLUMN, task_column(schema, settings))
    kinds = {name: kind for name, kind in schema.fields if name not in left_out}
    if unknown := {*settings.names, *(settings.cameras or ())} - set(kinds):
        raise UsageError(f"there is no column {min(unknown)!r}: choose from {', '.join(kinds)}")
    features = []
    for column, kind in kinds.items():
        is_camera = _seems_camera(column, kind) if settings.cameras is None else column in settings.cameras
        if not (_may_be_camera(kind) if is_camera else _is_plain(kind)):
            raise UsageError(
                f"lerobot has no exact form for the {'camera' if is_camera else 'column'} {column!r} "
                f"({kind}): leave it out with --exclude, or change it with --set"
            )
        name = settings.names.get(column) or _usual_name(column, is_camera, kinds)
        if name in _RESERVED or not name.strip(".") or re.search(r"[/\\\0]", name):
            raise UsageError(
                f"a feature cannot be named {name!r}: rename {column!r} with --sink-option names"
            )
        features.append(
            Feature(column, name, kind, ("video" if settings.video else "image") if is_camera else "plain")
        )
    for name, count in Counter(feature.name for feature in features).items():
        if count > 1:
            raise UsageError(
                f"two columns would be {name!r}: rename one with --sink-option names=COLUMN:NAME"
            )
    return features


def _usual_name(column: str, is_camera: bool, columns: Container[str]) -> str:
    """Name a column as LeRobot's policies expect."""
    name = re.sub(r"^(observations|obs)\.", "observation.", column.replace("/", "."))
    if is_camera and not name.startswith("observation.image"):
        return "observation.images." + name.removeprefix("observation.").removeprefix("images.")
    if name in _RESERVED:
        while (name := f"original.{name}") in columns:  # As after an earlier export.
            pass
    usual = _USUAL_NAMES.get(name, name)
    return name if usual in columns else usual


def is_encoded(kind: Type) -> bool:
    """Whether a camera's frames are files, such as the padded JPEGs of ALOHA, and not pixels."""
    return not isinstance(kind, Tensor) or len(kind.shape) == 1


def _may_be_camera(kind: Type) -> bool:
    if isinstance(kind, Tensor):
        return str(kind.element) == "uint8" and (len(kind.shape) == 1 or kind.shape[2:] == (3,))
    return kind == BYTES or (isinstance(kind, List) and str(kind.element) == "uint8")


def _seems_camera(column: str, kind: Type) -> bool:
    if not _may_be_camera(kind):
        return False
    if isinstance(kind, Tensor) and len(kind.shape) == 3:
        return min(kind.shape[:2]) >= _LEAST_SIDE
    is_short = isinstance(kind, Tensor) and kind.shape[0] < _LEAST_FILE_BYTES
    return not is_short and _CAMERA_NAME.search(column.lower()) is not None


def _is_plain(kind: Type) -> bool:
    """Whether LeRobot's loader can make a tensor, or a string, of each value."""
    if isinstance(kind, Tensor):
        return len(kind.shape) <= 5 and kind.element != TEXT and _is_plain(kind.element)
    return kind != BYTES and not isinstance(kind, List | Ragged)
