"""Each HDF5 datatype and dataspace."""

import h5py
import numpy as np
import pyarrow as pa
import pytest
from h5py import h5a, h5d, h5s, h5t

from shardmill.storage.errors import InputError
from support.hdf5 import assert_holds, cells, find, open_tree


def store(file, kind, data, name=b"x"):
    """Write bytes as they are, under a type that h5py may not be able to express."""
    count = len(data) // kind.get_size()
    dataset = h5d.create(file.id, name, kind, h5s.create_simple((count,)))
    dataset.write(h5s.ALL, h5s.ALL, np.frombuffer(data, f"V{kind.get_size()}"), kind)


def compound(**members):
    kind, offset = h5t.create(h5t.COMPOUND, sum(member.get_size() for member in members.values())), 0
    for name, member in members.items():
        kind.insert(name.encode(), offset, member)
        offset += member.get_size()
    return kind


def test_scalars_and_arrays_with_no_values(file, path):
    with file:
        file["number"], file["text"], file["null"] = 2.5, "é", h5py.Empty("f4")
        file["no rows"], file["no width"] = np.zeros((0, 3)), np.zeros((2, 0))
        file.create_dataset("unwritten", (3,), "i2", fillvalue=-1)
        file.attrs["null"] = h5py.Empty("S4")
    assert cells(path, "number", direct=True).to_pylist() == [2.5]
    assert cells(path, "text", direct=True).to_pylist() == ["é"]
    assert cells(path, "unwritten").to_pylist() == [-1, -1, -1]
    assert len(cells(path, "no rows")) == len(cells(path, "no width")) == 0
    with open_tree(path) as tree:
        assert (
            tree.whole(find(tree, "null")).to_pylist()
            == tree.whole(find(tree, "@null")).to_pylist()
            == [None]
        )
        assert next(tree.slices(tree.node("no width"), 0, 2, 2)).to_pylist() == [[], []]


@pytest.mark.parametrize(
    "value",
    [
        np.int8(-3),
        "text",
        "long" * 500,
        ["a", "", "bc"],
        np.bytes_(b"fixed"),
        np.arange(900.0).reshape(3, -1),
        1j,
    ],
)
def test_attributes(file, path, value):
    with file:
        file.create_dataset("x", data=[1]).attrs["a"] = value
    expected = np.asarray(value)
    is_text = expected.dtype.kind == "U"
    assert_holds(cells(path, "x@a"), expected.astype(h5py.string_dtype()) if is_text else expected)


@pytest.mark.parametrize("dtype", ["S5", h5py.string_dtype()])
def test_text_that_is_not_utf8_stays_binary(file, path, dtype):
    with file:
        file.create_dataset("x", data=[b"caf\xe9", b"ok"], dtype=dtype)
    assert cells(path, "x", direct=True).to_pylist() == [b"caf\xe9", b"ok"]


@pytest.mark.parametrize(
    ("padding", "expected"),
    [
        (h5t.STR_NULLTERM, ["a", "b   ", "full"]),
        (h5t.STR_NULLPAD, ["a\0z", "b   ", "full"]),
        (h5t.STR_SPACEPAD, ["a\0z", "b", "full"]),
    ],
)
def test_fixed_text_loses_only_its_padding(file, path, padding, expected):
    kind = h5t.C_S1.copy()
    kind.set_size(4)
    kind.set_strpad(padding)
    with file:
        store(file, kind, b"a\0z\0b   full")
    assert cells(path, "x", direct=True).to_pylist() == expected


def test_unwritten_variable_length_cells_are_empty(file, path):
    with file:
        file.create_dataset("text", (50,), h5py.string_dtype(), chunks=(2,), fillvalue="")[2] = "set"
        file.create_dataset("lists", (3,), h5py.vlen_dtype("i4"))[1] = [4, 5]
    assert cells(path, "lists").to_pylist() == [[], [4, 5], []]
    with open_tree(path) as tree:
        assert tree.cells([tree.node("text")]).to_pylist() == ["", "", "set"] + [""] * 47


def test_unwritten_text_holds_its_fill_value_even_where_h5py_cannot_read_it(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (50,), h5py.string_dtype(), chunks=(2,), fillvalue="none")[2] = "set"
    with open_tree(path) as tree:
        assert tree.cells([tree.node("x")]).to_pylist() == ["none", "none", "set"] + ["none"] * 47
    with open_tree(path, reference=True) as tree, pytest.raises(InputError, match="unwritten chunks"):
        tree.whole(tree.node("x"))


def test_big_endian_variable_length_numbers_are_swapped(file, path):
    with file:
        file.create_dataset("x", (1,), h5py.vlen_dtype(">i4"))[0] = np.array([1, 2, 300], ">i4")
    assert np.array([1, 2, 300], ">i4").tobytes() in path.read_bytes()
    assert cells(path, "x", direct=True).to_pylist() == [[1, 2, 300]]


@pytest.mark.parametrize("longest", [3, 40, 3000])
def test_lists_of_numbers_that_look_like_heap_headers(file, path, longest):
    rng = np.random.default_rng(longest)
    rows = np.empty(300, h5py.vlen_dtype("i8"))
    rows[:] = [rng.integers(0, 17, size) for size in rng.integers(0, longest, len(rows))]
    with file:
        dataset = file.create_dataset("x", data=rows)
        for row in rng.permutation(len(rows))[:100]:  # Rewriting scatters the heap and leaves gaps in it.
            dataset[row] = rows[row] = rng.integers(0, 17, rng.integers(2, longest))
    assert_holds(cells(path, "x", direct=True), rows)


def test_columns_that_were_appended_to_in_turn_share_the_heap(file, path):
    names = [f"name {n}" * (n % 5) for n in range(600)]
    with file:
        text = file.create_dataset("t", (600,), h5py.string_dtype())
        lists = file.create_dataset("l", (600,), h5py.vlen_dtype("i8"))
        for n, name in enumerate(names):
            text[n], lists[n] = name, [1, 8, n]
    assert cells(path, "t", direct=True).to_pylist() == names
    assert cells(path, "l", direct=True).to_pylist() == [[1, 8, n] for n in range(600)]


def test_lists_of_compounds_and_compounds_of_lists(file, path):
    point = np.dtype([("x", "f4"), ("n", "i2")])
    values = np.zeros(40, [("name", h5py.string_dtype()), ("points", h5py.vlen_dtype(point)), ("id", ">u2")])
    for n in range(len(values)):
        values[n] = f"n{n}", np.array([(n / 2, n)] * (n % 3 + 1), point), n
    with file:
        file["x"] = values
    assert_holds(cells(path, "x", direct=True), values)


def test_an_enum_keeps_its_names_and_its_codes(file, path):
    with file:
        file.create_dataset(
            "x", data=[9, -1, 4], dtype=h5py.enum_dtype({"on": 9, "off": -1, "unused": 0}, ">i2")
        )
    assert cells(path, "x", direct=True).to_pylist() == ["on", "off", "<4>"]
    assert [tuple(row.values()) for row in cells(path, "x@__enum__").to_pylist()] == [
        ("off", -1),
        ("unused", 0),
        ("on", 9),
    ]


@pytest.mark.parametrize(
    ("kind", "data", "expected"),
    [
        (h5t.STD_B16BE, b"\x80\x01", [0x8001]),
        (h5t.create(h5t.OPAQUE, 3), b"a\0\0", [b"a\0\0"]),
        (h5t.UNIX_D32BE, b"\0\0\x01\x00", [256]),
        (h5t.array_create(h5t.STD_I8LE, (2,)), b"\x01\x02\x03\xff", [[1, 2], [3, -1]]),
    ],
    ids=["bitfield", "opaque", "time", "array"],
)
def test_rare_classes(file, path, kind, data, expected):
    with file:
        store(file, kind, data)
    assert cells(path, "x", direct=True).to_pylist() == expected


@pytest.mark.parametrize("bits", [h5t.STD_B8LE, h5t.STD_B8BE])
def test_the_bitfields_that_pytables_uses_for_bools(file, path, bits):
    with file:
        store(file, compound(n=h5t.STD_U8LE, on=bits, pair=h5t.array_create(bits, (2,))), b"\7\1\0\1")
        h5a.create(file.id, b"a", bits, h5s.create(h5s.SCALAR)).write(np.array(1, "u1"), bits)
    assert cells(path, "x").to_pylist() == [{"n": 7, "on": 1, "pair": [0, 1]}]
    assert cells(path, "@a").to_pylist() == [1]
    with open_tree(path) as tree:
        assert tree.stored_classes(find(tree, "x")) == {("on",): "bitfield", ("pair",): "bitfield"}
        assert tree.stored_classes(find(tree, "@a")) == {(): "bitfield"}


def test_numpy_times_stored_as_opaque_values(file, path):
    times = np.array(["2020-01-02T03:04:05"], "M8[s]")
    with file:
        file["x"] = times.astype(h5py.opaque_dtype(times.dtype))
    assert cells(path, "x", direct=True).equals(pa.array(times))


def test_opaque_values_with_a_tag_of_their_own(file, path):
    (kind := h5t.create(h5t.OPAQUE, 2)).set_tag(b"packet")
    with file:
        store(file, kind, b"abcd")
        store(file, compound(n=h5t.STD_U8LE, body=kind), b"\7ab", b"member")
    assert cells(path, "x").to_pylist() == [b"ab", b"cd"]
    assert cells(path, "member").to_pylist() == [{"n": 7, "body": b"ab"}]


def test_numbers_too_wide_for_numpy_keep_their_bytes(file, path):
    (kind := h5t.STD_U64BE.copy()).set_size(16)
    kind.set_precision(128)
    with file:
        store(file, kind, (2**100 + 5).to_bytes(16, "big"))
    assert cells(path, "x").to_pylist() == [(2**100 + 5).to_bytes(16, "little")]


def test_types_that_h5py_would_crash_on_or_lacks_are_named(file, path):
    encoded = h5t.IEEE_F32LE.encode()
    vax = h5t.decode(encoded[:2] + bytes([0x31, encoded[3] | 0x41]) + encoded[4:])  # Version 3 has its order.
    with file:
        for name, kind in ((b"regions", h5t.vlen_create(h5t.STD_REF_DSETREG)), (b"vax", vax)):
            h5d.create(file.id, name, kind, h5s.create_simple((1,)))
    with open_tree(path) as tree:
        assert "list of region references" in find(tree, "regions").problem
        assert "VAX float" in find(tree, "vax").problem


def test_numbers_of_odd_widths_are_widened(file, path):
    narrow, packed, brain = h5t.STD_I32LE.copy(), h5t.STD_I16LE.copy(), h5t.IEEE_F32LE.copy()
    narrow.set_size(3)
    packed.set_precision(12)
    packed.set_offset(4)
    brain.set_fields(15, 7, 8, 0, 7)
    brain.set_size(2)
    with file:
        store(file, narrow, b"\xfe\xff\xff\x00\x00\x01", b"int24")
        store(file, compound(n=narrow), b"\xfe\xff\xff", b"member")
        store(file, packed, b"\x10\x00\xf0\xff", b"int12")
        store(file, brain, b"\xc0\x3f\x00\x7f", b"bfloat16")
    assert cells(path, "int24").to_pylist() == [-2, 65536]
    assert cells(path, "member").to_pylist() == [{"n": -2}]
    assert cells(path, "int12").to_pylist() == [1, -1]
    assert cells(path, "bfloat16").to_pylist() == [1.5, 2.0**127]


@pytest.mark.parametrize("part", ["<f2", ">f4", "<f8", ">i2"])
@pytest.mark.parametrize("names", ["r i", "re im", "real imag", "real img", "Real Imaginary", "imag real"])
def test_every_spelling_of_complex(file, path, part, names):
    member = h5t.py_create(np.dtype(part))
    with file:
        store(file, compound(**dict.fromkeys(names.split(), member)), np.array([1, -2], part).tobytes())
    real, imag = (-2, 1) if names == "imag real" else (1, -2)
    column = cells(path, "x", direct=True)
    assert column.type == pa.struct(dict.fromkeys(["real", "imag"], pa.from_numpy_dtype(np.dtype(part[1:]))))
    assert column.to_pylist() == [{"real": real, "imag": imag}]


@pytest.mark.parametrize(("name", "dtype"), [("COMPLEX_IEEE_F32LE", "<c8"), ("COMPLEX_IEEE_F64BE", ">c16")])
def test_the_native_complex_type(path, name, dtype):
    values = np.array([1 + 2j, -3j], dtype)
    with h5py.File(path, "w", libver="latest") as file:
        store(file, getattr(h5t, name), values.tobytes())
    assert_holds(cells(path, "x", direct=True), values)


@pytest.mark.parametrize("dtype", [np.longdouble, np.clongdouble])
def test_long_doubles_are_exact(file, path, dtype):
    values = np.array([1, -2, 0], dtype) / 3
    with file:
        file["x"] = values
    assert_holds(cells(path, "x"), values)


def test_references_become_the_paths_of_their_targets(file, path):
    with file:
        target = file.create_dataset("g/target", data=np.zeros((4, 4)))
        file.create_dataset("objects", data=[target.ref, h5py.Reference(), file.ref], dtype=h5py.ref_dtype)
        file.create_dataset("regions", data=[target.regionref[1:3, :2]], dtype=h5py.regionref_dtype)
        file.create_dataset("scale", data=np.arange(4)).make_scale()
        target.dims[1].attach_scale(file["scale"])
    assert cells(path, "objects").to_pylist() == ["/g/target", None, "/"]
    assert cells(path, "regions").to_pylist() == ["/g/target[1:3, 0:2]"]
    assert cells(path, "g/target@DIMENSION_LIST").to_pylist() == [[], ["/scale"]]
    assert cells(path, "scale@REFERENCE_LIST").to_pylist() == [{"dataset": "/g/target", "dimension": 1}]


def test_named_types_and_their_attributes(file, path):
    with file:
        file["type"] = np.dtype([("a", "i2")])
        file["type"].attrs["note"] = 1
        file.create_dataset("x", data=np.array([(5,)], file["type"].dtype), dtype=file["type"])
    assert cells(path, "x").to_pylist() == [{"a": 5}]
    assert cells(path, "type@note").to_pylist() == [1]


def test_names_that_are_not_utf8_are_spelled_out(file, path):
    with file:
        store(file, h5t.STD_U8LE, b"\x07", b"caf\xe9")
        h5a.create(file.id, b"\xb5m", h5t.STD_U8LE, h5s.create_simple(())).write(np.array(3, "u1"))
    assert cells(path, r"caf\xe9").to_pylist() == [7]
    assert cells(path, r"@\xb5m").to_pylist() == [3]


def test_many_small_arrays_are_read_in_one_call(file, path):
    with file:
        for n in range(60):
            file.create_dataset(f"x{n}", data=np.arange(n + 1), chunks=(1,) if n > 50 else None).attrs[
                "a"
            ] = f"t{n}"
    with open_tree(path) as tree:
        for count in (50, 60):
            values = tree.cells([tree.node(f"x{n}") for n in range(count)])
            assert values.to_pylist() == [cell for n in range(count) for cell in range(n + 1)]
        assert tree.cells([find(tree, f"x{n}@a") for n in range(60)]).to_pylist() == [
            f"t{n}" for n in range(60)
        ]


@pytest.mark.parametrize("storage", [{}, {"chunks": (2, 2, 3), "compression": "gzip"}])
def test_a_transposed_dataset_is_sliced_along_its_last_axis(file, path, storage):
    values = np.arange(3 * 4 * 10).reshape(3, 4, 10) * (1 + 2j)
    with file:
        file.create_dataset("x", data=values, **storage)
    with open_tree(path) as tree:
        array = tree.transposed(tree.node("x"))
        assert array.shape == (10, 4, 3)
        assert_holds(tree.whole(array), values.T)
        assert_holds(tree.cells([array]), values.T)
        assert_holds(pa.concat_arrays(list(tree.slices(array, 1, 9, 3))), values.T[1:9])
