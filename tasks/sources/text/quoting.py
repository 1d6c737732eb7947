"""Tell a CSV record's end from a line break inside quotes."""

import re

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.arrays import Mask
from shardmill.tasks.sources.text.base import Grammar


class CsvGrammar(Grammar):
    longest_record = 64 << 20
    may_hide_newlines = True

    def __init__(self, delimiter: str, quote: str, escape: str, *, spaced: bool) -> None:
        self._delimiter, self._quote, self._escape = delimiter.encode(), quote.encode(), escape.encode()
        self._spaced = spaced

    def is_regular(self, data: bytes) -> bool:
        """Whether whole records use quotes just as RFC 4180 says. Arrow's parser lets other uses pass."""
        if not self._has_quotes(data):
            return True
        inside = self._inside(data)
        return inside is not None and not inside[-1]

    def cut(self, data: bytes) -> tuple[int, bool]:
        end = _last_break(data, len(data))
        if not self._has_quotes(data):
            return end, True
        if (inside := self._inside(data)) is None:
            return self._scan(data), False
        while end and inside[end - 1]:
            end = _last_break(data, data.rfind(self._quote, 0, end))
        return end, True

    def first_start(self, window: bytes) -> int | None:
        """The next line is inside quotes or not, and as a rule the quotes after it pair up in only one way.

        The extent before checks that it ends outside quotes, so a wrong guess cannot pass unseen.
        """
        start = window.find(b"\n") + 1
        rest = window[start:]
        if not start or not self._has_quotes(rest):
            return start or None
        if_outside, if_inside = self._inside(rest), self._inside(rest, opened=True)
        if if_inside is None or if_outside is not None:
            return start if if_inside is None and if_outside is not None else None
        breaks = np.flatnonzero((np.frombuffer(rest, np.uint8) == ord("\n")) & ~if_inside)
        return start + int(breaks[0]) + 1 if len(breaks) else None

    def _has_quotes(self, data: bytes) -> bool:
        return any(mark and mark in data for mark in (self._quote, self._escape))

    def _inside(self, data: bytes, *, opened: bool = False) -> Mask | None:
        """Which bytes are inside quotes; None unless the quotes open and close whole cells by turns.

        A doubled quote does both. The work is done on words of 64 bytes' flags.
        """
        if self._escape and self._escape in data:
            return None
        octets = np.frombuffer(data, np.uint8)
        quotes = _words(octets == self._quote[0])
        plain = ~quotes
        for edge in self._delimiter + b"\n" + b"\r" * (b"\r" in data):
            plain &= ~_words(octets == edge)
        plain[-1] &= np.uint64(2 ** (len(data) % 64 or 64) - 1)
        inside = quotes.copy()
        for shift in (1, 2, 4, 8, 16, 32):  # Each bit becomes the parity of those up to it.
            inside ^= inside << shift
        odd = inside >> 63
        inside ^= -(np.bitwise_xor.accumulate(odd) ^ odd ^ opened)
        after_plain, before_plain = plain << 1, plain >> 1
        after_plain[1:] |= plain[:-1] >> 63
        before_plain[:-1] |= plain[1:] << 63
        if (quotes & ((inside & after_plain) | (~inside & before_plain))).any():
            return None
        return np.unpackbits(inside.view(np.uint8), count=len(data), bitorder="little").view(bool)

    def _scan(self, data: bytes) -> int:
        """`cut` for text with stray or escaped quotes, by the rules of Python's `csv`."""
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


def _words(flags: Mask) -> NDArray[np.uint64]:
    packed = np.packbits(flags, bitorder="little")
    return np.concatenate([packed, np.zeros(-len(packed) % 8, np.uint8)]).view("<u8")
