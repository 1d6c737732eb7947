"""Names for parts. They sort in row order, and a new one always fits between any two."""

import itertools
import math
import os
from collections.abc import Sequence
from fractions import Fraction

from shardmill.storage.dataset.manifest import DATA


def name_parts(paths: Sequence[str | None], extension: str) -> list[str]:
    """Fill each None with a path that sorts between its neighbours and was never used before."""
    token = os.urandom(6).hex()
    named: list[str] = []
    for is_new, group in itertools.groupby(paths, lambda path: path is None):
        run = list(group)
        if not is_new:
            named += filter(None, run)
            continue
        low = _position(named[-1]) if named else Fraction(0)
        following = next(filter(None, paths[len(named) + len(run) :][:1]), None)
        high = _position(following) if following else low + len(run) + 1
        named += (f"{DATA}/part-{place}-{token}.{extension}" for place in _between(low, high, len(run)))
    return named


def _position(path: str) -> Fraction:
    return Fraction(path.split("-")[1])


def _between(low: Fraction, high: Fraction, count: int) -> list[str]:
    """Spell evenly spaced numbers strictly between two others, with as few decimals as will do."""
    for decimals in itertools.count():
        first, last = math.floor(low * 10**decimals), math.ceil(high * 10**decimals)
        if step := (last - first) // (count + 1):
            break
    places = (divmod(first + step * (index + 1), 10**decimals) for index in range(count))
    # "-" sorts before "." and the digits, so "7-" < "7.5-" < "7.55-" < "8-".
    return [f"{whole:08}" + f".{rest:0{decimals}}".rstrip("0").rstrip(".") for whole, rest in places]
