"""Decode JSON text into Python values, in bounded memory."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from typing import Any, BinaryIO

import msgspec

from shardmill.storage.errors import InputError
from shardmill.tasks.formats.text.blocks import Grammar, LineError, record_too_long

_SPACE = re.compile(r"[ \t\r\n\x1e\ufeff]*")  # With the marks that begin joined files and JSON sequences.
_MARGIN = 32  # A value or a fault this near the end of what has been read may only be cut off.
_OPENING = re.compile(r'\{\s*"[^"]*"')
_ELEMENTS = msgspec.json.Decoder(list[msgspec.Raw])


class _MinusZero(int):
    """JSON's `-0`, which is 0 among integers and keeps its sign among floats, as in Arrow's parser."""

    def __float__(self) -> float:
        return -0.0


def _integer(text: str) -> int:
    return _MinusZero() if text == "-0" else int(text)


def _invalid(line: int, problem: str) -> LineError:
    remedy = "check that the file is whole, and has no comments or trailing commas"
    return LineError(line, f"is not valid JSON ({problem}): {remedy}")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise InputError(f"an object has the key {key!r} twice, so one value would be lost: remove one")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_unique, parse_int=_integer, strict=False)


def _decode(text: str, at: int) -> tuple[Any, int]:
    value, end = _DECODER.raw_decode(text, at)
    if text[end - 1].isalnum() and text[end : end + 1] not in " \t\r\n,]":  # 007 is not three numbers.
        raise json.JSONDecodeError("a value runs on", text, end)
    return value, end


def _skip_space(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


def decode_lines(data: bytes) -> list[Any]:
    """Decode the values that follow one another in a block. Raises `LineError` if one is not valid."""
    text, values, at = data.decode(), [], 0
    try:
        while (at := _skip_space(text, at)) < len(text):
            value, at = _decode(text, at)
            values.append(value)
    except json.JSONDecodeError as error:
        raise _invalid(text.count("\n", 0, at) + 1, error.msg.lower()) from None
    return values


class Document:
    """Reads values in bounded memory: one after another, with an outermost array giving its elements.

    `parse_many` is offered runs of those elements, one after another. It returns None to decline.
    """

    def __init__(self, stream: BinaryIO, size: int, parse_many: Callable[[bytes], Any] | None) -> None:
        self._stream, self._size, self._parse_many = stream, size, parse_many
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._text, self._at, self._lines_before, self._has_ended = "", 0, 0, False
        self._read: list[Any] = []

    def values(self) -> Iterator[Any]:
        """Yield lists of values, and whatever `parse_many` returns."""
        while mark := (yield from self._peek()):
            if mark != "[":
                yield from self._value()
                continue
            self._at += 1
            while (yield from self._peek()) != "]":
                if self._parse_many and len(self._read) < 2:
                    yield from self._many(self._parse_many)
                yield from self._value()
                if (mark := (yield from self._peek())) not in (",", "]"):
                    raise self._fault(self._at, "expecting ',' or ']'")
                self._at += mark == ","
            self._at += 1
        yield self._read

    def _many(self, parse: Callable[[bytes], Any]) -> Iterator[Any]:
        """Decode many elements in one call, guessing that they all begin as the next one does."""
        opening, stop = _OPENING.match(self._text, self._at), len(self._text)
        for start in [opening[0]] * 3 if opening else ():
            if (stop := self._text.rfind(start, self._at + 1, stop)) < 0:
                return
            run = self._text[self._at : stop].rstrip()
            try:
                elements = _ELEMENTS.decode(f"[{run[:-1]}]" if run.endswith(",") else "")
            except msgspec.DecodeError:
                continue
            if (parsed := parse(b"\n".join(elements))) is not None:
                yield self._read
                yield parsed
                self._read, self._at = [], stop
            return

    def _peek(self) -> Generator[list[Any], None, str]:
        """Pass over white space and return the next character, or nothing at the end."""
        while (at := _skip_space(self._text, self._at)) == len(self._text) and not self._has_ended:
            self._at = at
            yield from self._refill()
        self._at = at
        return self._text[at : at + 1]

    def _value(self) -> Iterator[list[Any]]:
        """Decode the next value, reading more text until it is whole."""
        while True:
            safe = len(self._text) - _MARGIN
            try:
                value, end = _decode(self._text, self._at)
                if end < safe or self._has_ended:
                    self._read.append(value)
                    self._at = end
                    return
            except json.JSONDecodeError as error:
                if self._has_ended or (error.pos < safe and not error.msg.startswith("Unterminated")):
                    raise self._fault(error.pos, error.msg.lower()) from None
            yield from self._refill()

    def _refill(self) -> Iterator[list[Any]]:
        """Read more text, first yielding the values so far, so that a batch is as large as one read."""
        yield self._read
        self._lines_before += self._text.count("\n", 0, self._at)
        rest = self._text[self._at :]
        if len(rest) > Grammar.longest_record:
            raise record_too_long(Grammar())
        data = self._stream.read(max(self._size, 3 * len(rest)))
        self._has_ended = not data
        self._text, self._at, self._read = rest + self._decoder.decode(data, self._has_ended), 0, []

    def _fault(self, at: int, problem: str) -> LineError:
        return _invalid(self._lines_before + self._text.count("\n", 0, at) + 1, problem)
