import itertools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from shardmill.storage.columns.batches import take_column
from shardmill.storage.columns.compare import first_difference, identical
from shardmill.storage.columns.conform import conform, type_of
from shardmill.storage.columns.decode import map_values, to_numpy
from shardmill.storage.columns.encode import element_type, from_numpy, from_rows
from shardmill.storage.columns.types import array_of, arrow_type, nullable
from shardmill.storage.errors import InputError

NUMBERS = st.one_of(
    npst.boolean_dtypes(),
    npst.integer_dtypes(),
    npst.unsigned_integer_dtypes(),
    npst.floating_dtypes(),
    npst.complex_number_dtypes(),
)
ROW_SHAPES = npst.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=3)


def noise(dtype, shape, seed=0):
    """Arbitrary bits, so that NaN payloads and negative zeros turn up."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    return np.frombuffer(random.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)


def bits(values):
    values = np.asarray(values)
    native = values.astype(values.dtype.newbyteorder("="))
    return native.dtype, native.shape, native.tobytes()


def in_chunks(column, cuts):
    edges = [0, *sorted(min(cut, len(column)) for cut in cuts), len(column)]
    return pa.chunked_array([column[start:stop] for start, stop in itertools.pairwise(edges)], column.type)


@given(NUMBERS, st.integers(1, 20), ROW_SHAPES, st.sampled_from(["arrow", "lists"]), st.data())
def test_arrays_come_back_bit_for_bit_when_sliced_and_chunked(dtype, rows, shape, tensors, data):
    values = noise(dtype, (rows, *shape))
    column = from_numpy(values)
    kind = array_of(element_type(dtype), shape)
    assert type_of(column) == kind
    column = conform(column, kind, tensors)
    column.validate(full=True)
    assert column.type == arrow_type(kind, tensors)
    start = data.draw(st.integers(0, rows - 1))
    decoded = to_numpy(in_chunks(column[start:], data.draw(st.lists(st.integers(0, 20), max_size=3))))
    assert list(map(bits, decoded)) == list(map(bits, values[start:]))


@given(NUMBERS, st.lists(st.none() | ROW_SHAPES, min_size=1, max_size=8).filter(any), st.integers(0, 3))
def test_ragged_and_absent_rows_keep_their_shapes(dtype, shapes, start):
    rows = [None if shape is None else noise(dtype, shape, seed) for seed, shape in enumerate(shapes)]
    column = from_rows(rows)
    column.validate(full=True)
    decoded = to_numpy(in_chunks(column[start:], [2]), type_of(column))
    assert [row if row is None else bits(row) for row in decoded] == [
        row if row is None else bits(row) for row in rows[start:]
    ]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.zeros((2, 3), "i2"), pa.list_(pa.int16(), 3)),
        (np.zeros((2, 3, 4), ">f4"), pa.fixed_shape_tensor(pa.float32(), (3, 4))),
        (np.zeros((2, 3, 4), bool), pa.list_(pa.list_(pa.bool_(), 4), 3)),
        (np.zeros(2, "c8"), pa.struct({"real": pa.float32(), "imag": pa.float32()})),
        (np.zeros((2, 0), "u1"), pa.large_list(pa.uint8())),
        (np.zeros(2, "M8[ms]"), pa.timestamp("ms")),
        (np.array([b"\xff"]), pa.large_binary()),
        (np.array(["é".encode()]), pa.large_string()),
    ],
)
def test_arrow_types_are_the_documented_ones(values, expected):
    assert from_numpy(values).type == expected


def test_numbers_are_not_copied_either_way():
    values = noise("f4", (5, 3, 2))
    assert np.shares_memory(to_numpy(from_numpy(values)[1:]), values)


def test_rank_has_no_limit_but_numpys():
    values = noise("u2", (2, *[1] * 40, 3))
    assert bits(to_numpy(from_numpy(values))) == bits(values)


def test_nested_compounds_become_dicts_of_arrays():
    values = noise([("id", ">i8"), ("inner", [("z", "c8", (2,)), ("e", "f2")])], (4, 3))
    expected = {"id": values["id"], "inner": {name: values["inner"][name] for name in "ze"}}
    assert map_values(to_numpy(from_numpy(values)), bits) == map_values(expected, bits)


def test_text_keeps_inner_nuls():
    assert list(to_numpy(from_numpy(np.array([b"a\0b", b""], "S5")))) == ["a\0b", ""]


@given(st.lists(st.text("a\0é").map(str.encode) | st.binary(), min_size=1), st.sampled_from([0, 1, 255, 256]))
def test_long_columns_of_fixed_text_are_as_numpy_reads_them(texts, width):
    values = np.random.default_rng(0).choice(np.array(texts, f"S{width}"), 300)[::2]
    column = from_numpy(values)
    column.validate(full=True)
    assert column.cast(pa.large_binary()).to_pylist() == values.tolist()
    is_utf8 = all(text == text.decode(errors="ignore").encode() for text in values.tolist())
    assert column.type == (pa.large_string() if is_utf8 else pa.large_binary())


@given(st.lists(st.integers(-1, 3)))
def test_an_enum_that_counts_from_zero_names_each_code(codes):
    column = from_numpy(np.array(codes, np.dtype(">i2", metadata={"enum": {"b": 1, "a": 0, "c": 2}})))
    assert column.to_pylist() == ["abc"[code] if 0 <= code < 3 else f"<{code}>" for code in codes]


@pytest.mark.parametrize("rows", [[], [3], [1, 2, 3], [1, 3, 2, 4], [2, 2], range(5)])
def test_taking_rows_agrees_with_arrow(rows):
    for values in (np.arange(10).reshape(5, 2), np.array(list("abcde")), np.arange(5) * 1j):
        column = from_numpy(values)
        assert take_column(column, np.array(rows, np.int64)) == column.take(pa.array(rows, pa.int64()))


def test_an_enum_keeps_unused_names_and_codes_with_no_name():
    column = from_numpy(np.array([5, 0, 5], np.dtype("i1", metadata={"enum": {"on": 5, "off": 2}})))
    assert list(to_numpy(column)) == ["on", "<0>", "on"]
    assert "off" in type_of(column).names


@pytest.mark.parametrize("dtype", ["M8[D]", "M8[h]", "M8[ns]", "m8[us]", "m8[W]"])
def test_times_are_exact(dtype):
    values = np.array([-3, "NaT", 20_000], dtype)
    np.testing.assert_array_equal(to_numpy(from_numpy(values)), values)


def test_times_finer_than_arrows_are_refused():
    with pytest.raises(InputError, match="cannot hold"):
        from_numpy(np.array([1], "M8[ps]"))


def test_long_doubles_keep_every_bit():
    limits = np.finfo(np.longdouble)
    values = np.array([1 + limits.eps, limits.max, limits.smallest_subnormal, -0.0, np.inf], np.longdouble)
    decoded = to_numpy(from_numpy(values))
    np.testing.assert_array_equal(decoded, values)
    assert np.signbit(decoded[3])


def test_columns_past_two_gigabytes():
    rows = np.zeros((3, 750, 1_000_000), np.uint8)  # Untouched pages cost no memory.
    rows[2, -1, -1] = 7
    fixed = from_numpy(rows)
    ragged = conform(fixed, nullable(type_of(fixed)))
    assert to_numpy(fixed[2:])[0, -1, -1] == to_numpy(ragged[2:])[0][-1, -1] == 7


@pytest.mark.parametrize("shape", [(), (3,), (2, 2)])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_comparison_is_by_bits(shape, is_ragged):
    values = np.zeros((9, *shape), "c8")
    values[1] = np.nan
    other = values.copy()
    other.reshape(9, -1).imag[6, -1] = -0.0
    left, same, right = map(from_rows if is_ragged else from_numpy, (values, values.copy(), other))
    assert identical(left, same, type_of(left))
    assert first_difference(left, right, type_of(left)) == 6


def test_maps_are_compared_by_bits():
    def maps(last):
        return pa.array(
            [[("a", 1.0)], [("a", np.nan)], None, [], [("b", last)]], pa.map_(pa.string(), pa.float64())
        )[1:]

    assert identical(maps(0.0), maps(0.0), type_of(maps(0.0)))
    assert first_difference(maps(0.0), maps(-0.0), type_of(maps(0.0))) == 3


@pytest.mark.parametrize("text", ["yes", "", "2"])
def test_a_record_with_the_field_names_of_a_long_double_stays_a_record(text):
    decoded = to_numpy(from_numpy(np.array([(1.5, text)], [("value", "f8"), ("exact", "S3")])))
    assert {name: field.tolist() for name, field in decoded.items()} == {"value": [1.5], "exact": [text]}


def test_comparison_sees_shapes_and_absence():
    wide, tall, absent = (
        from_rows([np.zeros((1, 1)), row]) for row in (np.zeros((1, 2)), np.zeros((2, 1)), None)
    )
    assert first_difference(wide, tall, type_of(wide)) == first_difference(wide, absent, type_of(wide)) == 1


@pytest.mark.parametrize("others", [[], [None]])
def test_an_absent_array_is_kept_at_any_depth_of_fixed_lists(others):
    rows = [*others, [[[1, 2], [3, 4]], [None, [7, 8]]]]
    column = pa.array(rows, pa.list_(pa.list_(pa.list_(pa.int32(), 2), 2), 2))
    assert conform(column, type_of(column)).to_pylist() == rows
