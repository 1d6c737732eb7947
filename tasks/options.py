"""The settings that decide what a job reads."""

from typing import Literal

import msgspec


class ReadOptions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    reader: str | None = None  # None: chosen from the files' extensions and signatures.
    rows: Literal["auto", "slices", "whole"] = "auto"
    groups: str | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    constant: tuple[str, ...] = ()
    attach: tuple[str, ...] = ()
    nest: bool = False
    raw: bool = False
    reader_options: dict[str, str] = {}  # One reader's own, such as a CSV delimiter.
