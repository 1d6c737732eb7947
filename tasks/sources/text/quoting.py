"""Tell a CSV record's end from a line break inside quotes."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.tasks.sources.text.base import Grammar


class CsvGrammar(Grammar):
    longest_record = 64 << 20
    may_hide_newlines = True

    def __init__(self, delimiter: str, quote: str, escape: str, *, spaced: bool) -> None:
        self._delimiter, self._quote, self._escape = delimiter.encode(), quote.encode(), escape.encode()
        self._spaced = spaced

    def is_regular(self, data: bytes) -> bool:
        """Whether whole records use quotes just as RFC 4180 says. Arrow's parser lets other uses pass."""
        if self._escape and self._escape in data:
            return False
        quotes = self._quotes(data)
        return len(quotes) % 2 == 0 and self._pair_up(data, quotes)

    def last_end(self, data: bytes) -> int:
        end = data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1
        quotes = self._quotes(data)
        if (self._escape and self._escape in data) or not self._pair_up(data, quotes):
            return self._scan(data)
        while (before := int(np.searchsorted(quotes, end))) % 2:
            opener = int(quotes[before - 1])
            end = max(data.rfind(b"\n", 0, opener), data.rfind(b"\r", 0, opener)) + 1
        return end

    def first_start(self, window: bytes) -> int | None:
        """The next line is inside quotes or not, and as a rule the quotes after it pair up in only one way.

        The extent before checks that it ends outside quotes, so a wrong guess cannot pass unseen.
        """
        start = window.find(b"\n") + 1
        if not start:
            return None
        rest = window[start:]
        quotes = self._quotes(rest)
        outside, inside = (
            self._pair_up(rest, quotes),
            len(quotes) and self._pair_up(rest, quotes, opened=True),
        )
        if outside or not inside:
            return start if outside and not inside else None
        end = rest.find(b"\n", int(quotes[0]))
        while end >= 0 and (before := int(np.searchsorted(quotes, end))) % 2 == 0:
            end = rest.find(b"\n", int(quotes[before])) if before < len(quotes) else -1
        return start + end + 1 if end >= 0 else None

    def _quotes(self, data: bytes) -> NDArray[Any]:
        if not self._quote or self._quote not in data:
            return np.empty(0, np.int64)
        return np.flatnonzero(np.frombuffer(data, np.uint8) == self._quote[0])

    def _pair_up(self, data: bytes, quotes: NDArray[Any], *, opened: bool = False) -> bool:
        """Whether every other quote opens a cell and the rest close one. A doubled quote does both."""
        if not len(quotes):
            return True
        is_edge = np.zeros(256, bool)
        is_edge[list(self._delimiter + self._quote + b"\r\n")] = True
        octets = np.frombuffer(data, np.uint8)
        before = octets.take(quotes[opened::2] - 1, mode="clip")
        after = octets.take(quotes[not opened :: 2] + 1, mode="clip")
        return bool(is_edge[before].all() and is_edge[after].all())

    def _scan(self, data: bytes) -> int:
        """`last_end` for text with stray or escaped quotes, by the rules of Python's `csv`."""
        delimiter, quote, escape = map(re.escape, (self._delimiter, self._quote, self._escape))
        escaped = rb"|" + escape + rb"." if escape else b""
        cell = rb"(?:[^%b%b\r\n]++%b)*+" % (delimiter, escape, escaped)
        if quote:
            quoted = rb"%b(?:[^%b%b]++|%b%b%b)*+%b" % (quote, quote, escape, quote, quote, escaped, quote)
            cell = rb"%b(?:%b|(?!%b))%b" % (b" *+" * self._spaced, quoted, quote, cell)
        match = re.match(rb"(?:%b(?:%b%b)*+[\r\n])*+" % (cell, delimiter, cell), data, re.DOTALL)
        return match.end() if match else 0
