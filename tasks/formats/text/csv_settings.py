"""The options of the CSV reader."""

import csv
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
import pyarrow as pa

from shardmill.storage.columns.types import TEXT, Scalar, scalar
from shardmill.tasks.formats.text.blocks import TextSettings

NAMED_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " "}

Character = Annotated[str, msgspec.Meta(max_length=1)]


class CsvSettings(TextSettings, frozen=True):
    delimiter: str = ""
    quote: Character = '"'
    escape: Character = ""
    comment: str = ""
    header: bool | None = None
    units: bool | None = None
    skip_rows: Annotated[int, msgspec.Meta(ge=0)] | None = None
    names: tuple[str, ...] = ()
    types: dict[str, str] = msgspec.field(default_factory=dict)
    nulls: tuple[str, ...] = ("NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N")
    decimal: Literal[".", ","] | None = None
    thousands: Character = ""
    date_format: str = ""
    pad: bool = False
    empty_rows: Literal["keep", "drop"] | None = None
    split: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        marks = NAMED_DELIMITERS.get(self.delimiter, self.delimiter or "\0") + self.quote + self.escape
        if len(set(marks) - set("\r\n")) != 1 + len(self.quote + self.escape) or not marks.isascii():
            raise ValueError("delimiter, quote and escape must each be one ASCII character, and all differ")
        self.chosen_types()

    def chosen_types(self) -> dict[str, Scalar]:
        try:
            return {
                column: TEXT if name in ("text", "string", "str") else scalar(pa.type_for_alias(name))
                for column, name in self.types.items()
            }
        except ValueError:
            raise ValueError("each of types must be text, bool, date32 or such as int16, float32") from None

    def reader(self, lines: Iterable[str], delimiter: str, *, spaced: bool, strict: bool = False) -> Any:
        return csv.reader(
            lines,
            delimiter=delimiter,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape or None,
            skipinitialspace=spaced,
            strict=strict,
        )
