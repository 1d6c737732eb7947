"""The question and the answer of a verification. This module loads quickly."""

import msgspec


class VerifyRequest(msgspec.Struct, frozen=True):
    dataset: str
    sources: bool
    workers: int | None


class Verdict(msgspec.Struct, frozen=True):
    rows: int
    parts: int
    files: int  # The inputs that were compared.
    problems: list[str]
