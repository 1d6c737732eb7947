"""Tell a CSV record's end from a line break inside quotes."""

import re

import numpy as np

from shardmill.storage.columns.arrays import Integers
from shardmill.tasks.formats.text.blocks import Grammar


class CsvGrammar(Grammar):
    longest_record = 64 << 20
    may_hide_newlines = True

    def __init__(self, delimiter: str, quote: str, escape: str, *, spaced: bool) -> None:
        self._delimiter, self._quote, self._escape = delimiter.encode(), quote.encode(), escape.encode()
        self._spaced, self._edges = spaced, self._delimiter + self._quote + b"\r\n"

    def is_regular(self, data: bytes) -> bool:
        """Whether whole records use quotes just as RFC 4180 says. Arrow's parser lets other uses pass."""
        if not self._has_quotes(data):
            return True
        quotes = self._quotes(data)
        return quotes is not None and len(quotes) % 2 == 0

    def last_end(self, data: bytes) -> tuple[int, bool]:
        end = _last_break(data, len(data))
        if not self._has_quotes(data):
            return end, True
        if (quotes := self._quotes(data)) is None:
            return self._scan(data), False
        while end and quotes.searchsorted(end) % 2:
            end = _last_break(data, data.rfind(self._quote, 0, end))
        return end, True

    def first_start(self, window: bytes) -> int | None:
        """Find where a record starts, by trying the next line as inside and as outside quotes.

        The range before checks that it ends outside quotes, so a wrong guess cannot pass unseen.
        """
        start = window.find(b"\n") + 1
        rest = window[start:]
        if not start or not self._has_quotes(rest):
            return start or None
        if_outside, if_inside = self._quotes(rest), self._quotes(rest, opened=True)
        if if_inside is None or if_outside is not None:
            return start if if_inside is None and if_outside is not None else None
        breaks = np.flatnonzero(np.frombuffer(rest, np.uint8) == ord("\n"))
        breaks = breaks[if_inside.searchsorted(breaks) % 2 == 1]
        return start + int(breaks[0]) + 1 if len(breaks) else None

    def _has_quotes(self, data: bytes) -> bool:
        return any(mark and mark in data for mark in (self._quote, self._escape))

    def _quotes(self, data: bytes, *, opened: bool = False) -> Integers | None:
        """Find the quotes. None unless they open and close whole cells by turns.

        A doubled quote does both.
        """
        if self._escape and self._escape in data:
            return None
        padded = np.frombuffer(b"".join([b"\n", data, b"\n"]), np.uint8)
        places = np.flatnonzero(padded[1:-1] == self._quote[0])
        before, after = padded[places[int(opened) :: 2]], padded[2:][places[int(not opened) :: 2]]
        return None if (before.tobytes() + after.tobytes()).translate(None, self._edges) else places

    def _scan(self, data: bytes) -> int:
        """Do as `last_end` does for text with stray or escaped quotes, by the rules of Python's `csv`."""
        delimiter, quote, escape = map(re.escape, (self._delimiter, self._quote, self._escape))
        escaped = rb"|" + escape + rb"." if escape else b""
        cell = rb"(?:[^%b%b\r\n]++%b)*+" % (delimiter, escape, escaped)
        if quote:
            quoted = rb"%b(?:[^%b%b]++|%b%b%b)*+%b" % (quote, quote, escape, quote, quote, escaped, quote)
            cell = rb"%b(?:%b|(?!%b))%b" % (b" *+" * self._spaced, quoted, quote, cell)
        match = re.match(rb"(?:%b(?:%b%b)*+[\r\n])*+" % (cell, delimiter, cell), data, re.DOTALL)
        return match.end() if match else 0


def _last_break(data: bytes, stop: int) -> int:
    stop = max(stop, 0)
    return data.rfind(b"\n", 0, stop) + 1 or data.rfind(b"\r", 0, stop) + 1
