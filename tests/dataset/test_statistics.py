import itertools
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import shardmill as sm
from shardmill.dataset.statistics import Statistics, leaves
from shardmill.storage.columns.conform import type_of
from shardmill.storage.columns.encode import from_numpy, from_rows


def measured(column, cuts=(), **options):
    """Each piece is measured alone, and the results are merged."""
    total, edges = Statistics(**options), [0, *sorted(min(cut, len(column)) for cut in cuts), len(column)]
    for start, stop in itertools.pairwise(edges):
        piece = Statistics(**options)
        piece.add(column[start:stop], type_of(column))
        total.merge(piece)
    return total


@given(
    st.sampled_from(["?", "u1", "u2", "i2", "u8", "i8", "f2", "f4", "c8"]).flatmap(
        lambda dtype: npst.arrays(dtype, npst.array_shapes(max_dims=3))
    ),
    st.lists(st.integers(0, 6), max_size=3),
)
def test_merged_pieces_agree_with_numpy_on_the_whole(values, cuts):
    found = measured(from_numpy(values), cuts)
    with np.errstate(all="ignore"):
        cells = (abs(values) if values.dtype.kind == "c" else values).ravel()
    finite, moments = cells[np.isfinite(cells)], found.moments
    assert (found.rows, found.count, found.nulls) == (len(values), values.size, 0)
    assert (moments.nans, moments.infinities) == (np.isnan(cells).sum(), np.isinf(cells).sum())
    assert moments.zeros == (cells == 0).sum()
    assert found.values == Counter(cells[~np.isnan(cells)].tolist())
    if len(finite):
        wide = finite.astype("f8")
        assert (moments.min, moments.max) == (finite.min(), finite.max())
        expected = pytest.approx((wide.mean(), wide.std()), abs=abs(wide).max() * 1e-12)
        assert (moments.mean, moments.std) == expected


def test_a_small_spread_survives_a_huge_mean():
    values = 1e12 + np.random.default_rng(0).standard_normal(200_000)
    assert measured(from_numpy(values), [7, 90_000]).moments.std == pytest.approx(values.std(), rel=1e-5)


@pytest.mark.parametrize(("axis", "others"), [(0, (0, 2)), (-1, (0, 1)), ((0, 1), 0)])
def test_channels_get_their_own_moments(axis, others):
    values = np.random.default_rng(0).random((9, 4, 3))
    values[2, 1, 1] = np.nan
    moments = measured(from_numpy(values), [0, 4], axis=axis).moments
    np.testing.assert_allclose(moments.mean, np.nanmean(values, others))
    np.testing.assert_allclose(moments.std, np.nanstd(values, others))
    np.testing.assert_array_equal(moments.max, np.nanmax(values, others))


def test_ragged_rows_give_shape_ranges_and_channels():
    rows = [np.arange(6.0).reshape(2, 3), None, np.ones((5, 3))]
    found = measured(from_rows(rows), [1], axis=1)
    assert (found.nulls, found.count) == (1, 21)
    assert np.array(found.shapes[2]).tolist() == [[2, 3], [5, 3]]
    np.testing.assert_allclose(found.moments.mean, np.concatenate(rows[::2]).mean(0))
    with pytest.raises(sm.UsageError, match="same in every row"):
        measured(from_rows(rows), axis=0)
    with pytest.raises(sm.UsageError, match="lacks one of the axes"):
        measured(from_rows(rows), axis=2)


def test_nulls_are_counted_and_never_taken_for_zeros():
    found = measured(pa.array([4, None, 6]), [1, 2])
    assert (found.nulls, found.count, found.moments.zeros, found.moments.mean) == (1, 2, 0, 5)


def test_values_are_counted_exactly_or_not_at_all():
    column = pa.array(["a", "b", None, "a", "c"])
    assert measured(column, [2], most_values=3).values == {"a": 2, "b": 1, "c": 1}
    assert measured(column, [2], most_values=2).values is None


def test_times_give_their_period():
    times = np.array(["2021-01-01", "NaT", "2020-05-05"], "M8[s]")
    assert measured(from_numpy(times), [1, 2]).period == (times[2], times[0])


def test_records_are_measured_field_by_field():
    column = pa.array([{"hits": [{"e": 1.0}, {"e": 2.0}], "id": 1}])
    found = {name: values.to_pylist() for name, values, _ in leaves("event", column, type_of(column))}
    assert found == {"event.hits.e": [1.0, 2.0], "event.id": [1]}
