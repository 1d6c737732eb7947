import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.storage.columns.conform import conform, type_of
from shardmill.storage.columns.decode import to_numpy
from shardmill.storage.columns.encode import element_type, from_numpy
from shardmill.storage.columns.types import Enum, array_of
from shardmill.storage.columns.unify import TypeConflict, unify

NUMBERS = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
TYPES = st.builds(
    array_of,
    st.sampled_from(["u1", "i2", "i8", "f4", "c8", "c16", "S3", "?"]).map(np.dtype).map(element_type),
    st.sampled_from([(), (2,), (3,), (2, 2), (0,)]),
)


def extremes(code):
    limits = np.finfo(code) if code[0] == "f" else np.iinfo(code)
    return np.array([limits.min, limits.max, getattr(limits, "smallest_subnormal", 1)], code)


def attempt(types):
    try:
        return unify(types)
    except TypeConflict:
        return None


def test_numbers_widen_exactly_or_not_at_all():
    refused = set()
    for pair in itertools.combinations(NUMBERS, 2):
        columns = [from_numpy(extremes(code)) for code in pair]
        if common := attempt(map(type_of, columns)):
            for code, column in zip(pair, columns, strict=True):
                assert to_numpy(conform(column, common)).tolist() == extremes(code).tolist()
        else:
            refused.add(frozenset(pair))
    inexact = [
        *(("u8", code) for code in NUMBERS if code[0] in "if"),
        *(("i8", f"f{size}") for size in "248"),
    ]
    assert refused == set(map(frozenset, inexact))


@given(st.lists(TYPES, min_size=2, max_size=3))
def test_order_does_not_matter_and_the_result_holds_each(types):
    (common,) = {attempt(order) for order in itertools.permutations(types)}
    if common:
        assert {unify([common, kind]) for kind in types} == {common}


def test_different_shapes_become_ragged_with_their_values():
    blocks = [np.arange(12, dtype="u1").reshape(2, 2, 3), np.arange(4, dtype="i2").reshape(1, 4)]
    columns = list(map(from_numpy, blocks))
    common = unify(map(type_of, columns))
    rows = [row for column in columns for row in to_numpy(conform(column, common))]
    assert [row.tolist() for row in rows] == [row.tolist() for block in blocks for row in block]
    assert {row.dtype for row in rows} == {np.dtype("i2")}


def test_enums_pool_their_names():
    assert set(unify([Enum(("a", "b")), Enum(("c", "a"))]).names) == {"a", "b", "c"}


@pytest.mark.parametrize("pair", [("f4", "c8"), ("i4", "S3"), ("?", "u1")])
def test_different_kinds_of_value_conflict(pair):
    with pytest.raises(TypeConflict, match="no type is exact"):
        unify(element_type(np.dtype(code)) for code in pair)
