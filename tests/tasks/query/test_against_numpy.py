"""Random expressions, against the same code run by NumPy on each row."""

import itertools
import random
import warnings

import h5py
import numpy as np
import pytest

import shardmill as sm
from shardmill.tasks.query.expressions.operations import OPERATIONS
from shardmill.tasks.query.expressions.operations.base import Value
from shardmill.tasks.query.steps import analysis
from support import convert, verify
from support.frames import convert_frame, stored_rows

ROWS = 6  # As long as some of the rows' own axes, so that a broadcast against axis 0 would not fail.
SHAPES = {"s": (), "t": (), "v": (ROWS,), "w": (ROWS,), "m": (ROWS, ROWS), "c": (2, ROWS, 3), "p": (40, 2)}
DTYPES = ["f4", "f4", "f8", "i2", "u1", "i8", "c8", "?"]
FORMS = [
    *(
        f"({{a}} {symbol} {{b}})"
        for symbol in ("+", "-", "*", "/", "//", "%", "<", ">=", "==", "&", "|", "@")
    ),
    *(f"({{a}} {symbol} {{k}})" for symbol in ("+", "*", "/", "**", ">")),
    *(
        f"np.{name}({{a}})"
        for name in ("abs", "sqrt", "exp", "sin", "conj", "real", "imag", "angle", "isnan")
    ),
    *(f"np.{name}({{a}})" for name in ("sign", "transpose", "flip", "ravel", "squeeze", "size", "cumsum")),
    *(f"np.{name}({{a}}, {{b}})" for name in ("maximum", "arctan2", "logical_or", "power")),
    *(f"{{a}}.{name}()" for name in ("sum", "mean", "max", "argmax", "std", "any")),
    *(
        f"np.{name}({{a}}, axis={{axis}})"
        for name in ("sum", "mean", "min", "argmin", "var", "median", "prod")
    ),
    *(f"np.{name}({{a}}, axis={{axis}})" for name in ("cumsum", "sort", "diff", "flip", "expand_dims")),
    *(f"np.fft.{name}({{a}})" for name in ("fft", "ifft", "rfft", "fft2", "ifftn", "fftshift", "ifftshift")),
    *(
        f"{{a}}[{key}]"
        for key in ("0", "-1", "1:", "::-2", "..., 1", "None", ":, None", "[1, 0]", "0, :, [2, 0]")
    ),
    *(f"{{a}}.astype('{dtype}')" for dtype in ("float64", "complex64", "bool")),
    *(f"{{a}}.reshape({shape})" for shape in ("-1", "2, -1", "(-1, 3)")),
    "({a} - {k})",
    "(2 - {a})",
    "(-{a})",
    "{a}.T",
    "np.sum({a}, axis=(0, -1), keepdims=True)",
    "np.max({a}, axis={axis}, keepdims=True)",
    "np.linalg.norm({a}, axis={axis})",
    "np.fft.fft({a}, n=5, axis={axis}, norm='ortho')",
    "np.where({a} > 1, {b}, {k})",
    "np.clip({a}, 1, {b})",
    "np.round({a}, 1)",
    "np.isin({a}, [1, 2])",
    "np.roll({a}, 2, {axis})",
    "np.pad({a}, (1, 2))",
    "np.swapaxes({a}, 0, {axis})",
    "np.stack([{a}, {b}], axis={axis})",
    "np.concatenate([{a}, {b}], axis={axis})",
    "np.take({a}, {b}.argmax() % 2, axis={axis})",
    "{a}[{a} > 1]",
    "({a} * np.array([1, 2, 3, 4, 5, 6]))",
]


def random_values(generator, shape, dtype):
    """Quarters, whose sums are exact in any order, so that a comparison cannot hinge on rounding."""
    values = generator.integers(0, 16, (*shape, 2)) / 4
    return (values @ [1, 1j] if dtype == "c8" else values[..., 0] * (2 if dtype in "i2 u1 i8" else 1)).astype(
        dtype
    )


def write_inputs(folder, generator):
    dtypes = {name: generator.choice(DTYPES) for name in SHAPES}
    rows = []
    for number in range(2):
        columns = {
            name: random_values(generator, (ROWS, *shape), dtypes[name]) for name, shape in SHAPES.items()
        }
        ragged = [random_values(generator, (length,), "f4") for length in generator.integers(3, 7, ROWS)]
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.update(columns)
            dataset = file.create_dataset("r", (ROWS,), h5py.vlen_dtype("f4"))
            for row, values in enumerate(ragged):
                dataset[row] = values
        rows += [{"r": ragged[row]} | {name: columns[name][row] for name in columns} for row in range(ROWS)]
    return rows


def on_each_row(text, rows):
    with warnings.catch_warnings(action="ignore"):
        return [np.asarray(eval(text, {"np": np}, dict(row))) for row in rows]


@np.errstate(all="ignore")
def is_exact(row):
    return (np.round(row * 64.0) == row * 64.0).all() and (abs(row * 1.0) < 256).all()


def random_expressions(chooser, rows):
    """Those that NumPy accepts, each built from columns and earlier ones."""
    known = {name: on_each_row(name, rows) for name in rows[0]}
    while True:
        a, b = (chooser.choice(list(known if chooser.random() < 0.6 else rows[0])) for _ in "ab")
        k, axis = chooser.choice([2, 0.5, 3, 1j]), chooser.choice([0, 1, -1])
        text = chooser.choice(FORMS).format(a=a, b=b, k=k, axis=axis)
        try:
            results = on_each_row(text, rows)
        except (TypeError, ValueError, IndexError):
            continue
        has_no_axis = "axis" in text and known[a][0].ndim == 0  # NumPy lets a few functions name one even so.
        drops_imaginary = "astype('float" in text and known[a][0].dtype.kind == "c"
        if (
            text not in known
            and not has_no_axis
            and not drops_imaginary
            and all(r.size < 500 for r in results)
        ):
            yield text, results
            # Rounding may differ in the last place, which a later comparison or floor would magnify.
            # And `np.size` gives no array.
            if all(map(is_exact, results)) and "fft" not in text and "size" not in text:
                known[text] = results


def assert_close(text, ours, theirs):
    for our_row, their_row in zip(ours, theirs, strict=True):
        our_row = np.asarray(our_row)
        assert (our_row.shape, our_row.dtype) == (their_row.shape, their_row.dtype), text
        tolerance = {"e": 2e-3}.get(their_row.dtype.char, 2e-5 if their_row.dtype.kind in "fc" else 0)
        largest = np.abs(their_row[np.isfinite(their_row)] * 1.0).max(initial=1)
        np.testing.assert_allclose(our_row, their_row, tolerance, tolerance * largest, err_msg=text)


@pytest.mark.parametrize("seed", range(8))
def test_expressions_mean_what_numpy_means_on_one_row_however_the_rows_are_cut(tmp_path, monkeypatch, seed):
    rows = write_inputs(tmp_path, np.random.default_rng(seed))
    chooser = random.Random(seed)
    expressions = dict(itertools.islice(random_expressions(chooser, rows), 60))
    names = {f"e{number}": text for number, text in enumerate(expressions)}
    frame = sm.read(tmp_path / "*.h5", rows="slices")
    columns = {name: frame[name] for name in rows[0]}
    for name, text in names.items():
        frame[name] = eval(text, {"np": np}, columns)
    whole = convert_frame(frame, tmp_path / "whole")
    for name, text in names.items():
        assert_close(text, stored_rows(whole, name), expressions[text])

    # The same text as `--set` takes, in other shards and batches, must give the same bits.
    batch_rows = [1, 2, 4, 5][seed % 4]
    monkeypatch.setattr(analysis.Needs, "batch_rows", batch_rows)
    cut = convert(
        tmp_path / "*.h5",
        tmp_path / "cut",
        rows="slices",
        set=names,
        shard_size=chooser.choice([8000, 40_000]),
    )
    assert cut.schema == whole.schema
    for name, text in names.items():
        ours, theirs = ([np.asarray(row) for row in stored_rows(dataset, name)] for dataset in (cut, whole))
        assert all(np.array_equal(a, b, equal_nan=True) for a, b in zip(ours, theirs, strict=True)), text
    monkeypatch.undo()
    assert verify(tmp_path / "cut") == []


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8"])
def test_rounding_does_not_depend_on_how_many_rows_are_evaluated_together(tmp_path, monkeypatch, dtype):
    generator = np.random.default_rng(0)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, shape in {"s": (), "one": (1,), "v": (9001,), "m": (37, 21)}.items():
            values = generator.random((19, *shape, 2))
            file[name] = (values @ [1, 1j] if dtype == "c8" else values[..., 0]).astype(dtype)
        file["k"] = np.resize([2, 0.5, -1, 3], 19).astype(dtype)
    texts = ["v.sum()", "v.std()", "m.T.sum(0)", "m.mean(0)", "m[[3, 1, 2]].sum()", "m.T @ m", "v @ v"]
    texts += [
        "s ** k",
        "m ** k",
        "one ** k",
        "s * s",
        "one * s",
        "v[::-1] * v",
        "exp(s)",
        "exp(v[::-2])",
        "sin(v[0])",
    ]
    texts += [
        "abs(s)",
        "abs(v[::-1])",
        "angle(v[7])",
        "fft(m)",
        "fft2(m)",
        "fft(m[0])",
        "norm(m)",
        "s / k",
        "cumsum(v)",
    ]
    texts += ["s ** 2", "v[3] ** 2", "log(m[::-1, 0])", "tanh(m[2, ::-1])", "v.mean(dtype='complex128')"]
    names = {f"e{number}": text for number, text in enumerate(texts)}
    convert(tmp_path / "a.h5", tmp_path / "out", rows="slices", set=names)
    monkeypatch.setattr(analysis.Needs, "batch_rows", 1)
    alone = convert(tmp_path / "a.h5", tmp_path / "alone", rows="slices", set=names)
    together = sm.open(tmp_path / "out")
    assert [text for name, text in names.items() if alone[name].tobytes() != together[name].tobytes()] == []


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *itertools.product(["arctan2", "cbrt", "log", "power", "tan"], ["f2", "f4", "f8"]),
        *itertools.product(["absolute", "angle", "multiply", "square"], ["c8", "c16"]),
    ],
)
def test_a_reversed_view_rounds_the_same_in_one_row_as_in_many(name, dtype):
    values = np.random.default_rng(0).random((200, 9, 9, 2))
    rows = (values @ [1, 1j] if dtype[0] == "c" else values[..., 0]).astype(dtype)
    operation = OPERATIONS[name]

    def apply(view):
        return operation.apply(*[Value(view)] * operation.operands).data.tobytes()

    for view in (rows[:, ::-1, 0], rows[:, 2, ::-1], rows[:, ::-1, ::-1], rows.mT[:, ::-2]):
        assert apply(view) == b"".join(apply(view[row : row + 1]) for row in range(len(view)))
