"""Divide rows by the value of a column, or at random."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardmill.dataset.fetching import RowFetcher
from shardmill.dataset.table import Rows, as_array
from shardmill.storage.columns.arrays import Integers, offsets_of
from shardmill.storage.columns.types import SOURCE_COLUMN, Enum, Scalar
from shardmill.storage.errors import UsageError


def group_codes(fetcher: RowFetcher, rows: Rows, column: str) -> tuple[list[Any], Integers]:
    """Return the column's distinct values, and each row's place among them.

    Sources keep their order. Other values are sorted, with None last for the nulls.
    """
    kind = fetcher.table.kinds[column]
    if column == SOURCE_COLUMN:
        used, codes = np.unique(fetcher.table.sources.codes_of(rows), return_inverse=True)
        return fetcher.table.sources.names[used].tolist(), codes
    if not isinstance(kind, Scalar | Enum) or (isinstance(kind, Scalar) and kind.arrow.num_fields):
        raise UsageError(f"{column!r} holds {kind}: group by a column with one plain value in each row")
    values: Any = fetcher.numpy(rows, (column,))[column]
    if values.dtype == object:
        keys = [*sorted(set(values) - {None}), *({None} & set(values))]
        places = {key: place for place, key in enumerate(keys)}
        return keys, np.fromiter(map(places.__getitem__, values), np.int64, len(values))
    present = ~np.ma.getmaskarray(values)
    distinct, inverse = np.unique(np.asarray(values)[present], return_inverse=True)
    codes = np.full(len(values), len(distinct))
    codes[present] = inverse
    keys = list(distinct) if distinct.dtype.kind in "mM" else distinct.tolist()
    return keys if present.all() else [*keys, None], codes


def places_by_code(codes: Integers, count: int) -> list[Rows]:
    """Return for each code the places that have it, in order: as a range if they are consecutive."""
    order, edges = codes.argsort(kind="stable"), offsets_of(np.bincount(codes, minlength=count))
    groups = np.split(order, edges[1:-1]) if count else []
    return [
        range(group[0], group[-1] + 1) if len(group) and group[-1] - group[0] < len(group) else group
        for group in groups
    ]


def shares_of(fractions: float | Sequence[float]) -> list[float]:
    """Return the fractions, and one more for the rest if they leave any."""
    given = np.ravel(fractions)
    shares = given.astype(float).tolist() if given.dtype.kind in "iuf" else []
    if not shares or not all(share > 0 for share in shares) or sum(shares) > 1 + 1e-9:
        raise UsageError(
            f"fractions must be above 0 and add up to at most 1, as in [0.8, 0.1]: not {fractions}"
        )
    return shares if math.isclose(sum(shares), 1) else [*shares, 1 - sum(shares)]


def sides_of(
    fetcher: RowFetcher, rows: Rows, shares: list[float], seed: int, by: str | None, stratify: str | None
) -> Integers:
    """Return the side of a random split that each row goes to. `Dataset.split` describes the arguments."""
    noun = "rows" if by is None else f"values of {by!r}"
    codes = np.arange(len(rows)) if by is None else group_codes(fetcher, rows, by)[1]
    sizes = np.bincount(codes)
    if stratify is None or not len(rows):
        return _deal(sizes, shares, seed, noun)[codes]
    labels, strata = group_codes(fetcher, rows, stratify)
    if by is None:
        return _deal_evenly(strata, shares, seed)
    own, sides = np.zeros_like(sizes), np.zeros_like(sizes)
    own[codes] = strata
    if (own[codes] != strata).any():
        raise UsageError(f"some rows agree in {by!r} but not in {stratify!r}: leave out by or stratify")
    for label, places in zip(labels, map(as_array, places_by_code(own, len(labels))), strict=True):
        sides[places] = _deal(sizes[places], shares, seed, f"{noun} where {stratify!r} is {label!r}")
    return sides[codes]


def _deal_evenly(strata: Integers, shares: list[float], seed: int) -> Integers:
    """Give each side its share of each stratum's rows. What rounding leaves is carried to the next."""
    random, counts = np.random.default_rng(seed), np.bincount(strata)
    turn = random.permutation(len(counts))
    order = random.permutation(len(strata))
    order = order[turn.argsort()[strata[order]].argsort(kind="stable")]
    counts, taken, left = counts[turn], [], 1.0
    for share in shares[:-1]:
        taken.append(np.diff(np.rint(offsets_of(counts) * min(1, share / left))).astype(np.int64))
        counts, left = counts - taken[-1], left - share
    table = np.column_stack([*taken, counts])
    if not table.sum(axis=0).all():
        raise UsageError(f"{len(strata):,} rows are too few for these fractions: a piece would be empty")
    sides = np.empty(len(strata), np.int64)
    sides[order] = np.repeat(np.tile(np.arange(len(shares)), len(table)), table.ravel())
    return sides


def _deal(sizes: Integers, shares: list[float], seed: int, noun: str) -> Integers:
    """Give each group to one side, so that each side has a group and about its share of the rows."""
    if len(sizes) < len(shares):
        raise UsageError(f"a split into {len(shares)} needs as many {noun}, and there are {len(sizes)}")
    order = np.random.default_rng(seed).permutation(len(sizes))
    edges = offsets_of(sizes[order])
    sides, cut = np.zeros(len(sizes), np.int64), 0
    for side, target in enumerate(np.cumsum(shares[:-1]) * edges[-1], 1):
        cut = min(max(cut + 1, int(abs(edges - target).argmin())), len(sizes) - len(shares) + side)
        sides[order[cut:]] = side
    return sides
