"""What people write out of habit from pandas, torch and h5py gives their result, or says why not."""

import json

import numpy as np
import pandas as pd
import pytest

import shardmill as sm
from shardmill import preprocessors
from shardmill.storage.records import digest
from shardmill.tasks.jobs.options import ReadOptions
from support import convert, verify, write_h5
from support.frames import as_lists, convert_frame, rows_of

ROWS = [(1, 1.5, "a1"), (None, None, None), (3, -1.0, "b.2"), (-2, 4.0, "b12")]


@pytest.fixture
def both(tmp_path):
    """The same rows as a frame and in pandas. `root` has a null and a NaN."""
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(json.dumps(dict(zip("nfs", row, strict=True))) for row in ROWS))
    frames = sm.read(path), pd.DataFrame(ROWS, columns=list("nfs"))
    return [frame.assign(root=lambda df: df.f**0.5) for frame in frames]


@pytest.mark.parametrize(
    "text",
    [
        "df.f.where(df.n > 1, 0)",
        "df.f.where(df.n > 1)",
        "df.n.between(1, 2)",
        "df.n.clip(lower=0, upper=2)",
        "df.s.str.contains('^b[0-9]')",
        "df.s.str.contains('b.', regex=False)",
        "df.s.str.len()",
    ],
)
def test_methods_mean_what_they_do_in_pandas_and_nulls_propagate(both, text):
    ours, theirs = (df.assign(y=eval(text, {"df": df})) for df in both)
    expected = [None if pd.isna(value) else value for value in theirs["y"]]
    assert rows_of(ours, "y") == [expected[0], None, *expected[2:]]


@pytest.mark.parametrize(
    "text",
    ["df.root.isna()", "df.root.notnull()", "df.root.fillna(7)", "df.s.fillna('?')", "df.n.isnull()"],
)
def test_the_pandas_names_for_missing_values_cover_nan(both, text):
    ours, theirs = (df.assign(y=eval(text, {"df": df})) for df in both)
    assert rows_of(ours, "y") == pytest.approx(theirs["y"].tolist())


@pytest.mark.parametrize("text", ["f - f.mean()", "n / max(n)", "f > np.nanmedian(f)"])
def test_a_scalar_column_is_not_compared_with_its_own_row_as_if_with_all_rows(both, out, text):
    with pytest.raises(sm.UsageError, match=r"acts inside each row.*shardmill.preprocessors"):
        convert_frame(both[0], out, set={"y": text})


@pytest.mark.parametrize("key", ["x[0] > 0", ":, x[0, 0] > 0", "..., x[0, 0] > 0", "..., x[0] > 0"])
def test_a_mask_indexes_the_axes_at_which_it_stands(tmp_path, key):
    cubes = np.random.default_rng(0).normal(size=(4, 3, 3, 3))
    df = sm.read(write_h5(tmp_path / "a.h5", {"x": cubes}), rows="slices")
    found = rows_of(df.assign(y=eval(f"x[{key}]", {"x": df.x})), "y")
    assert as_lists(found) == [eval(f"x[{key}]", {"x": cube}).tolist() for cube in cubes]


def test_changing_a_batch_in_place_changes_no_other_column_and_no_later_pass(tmp_path):
    first, second = (
        sm.read(write_h5(tmp_path / f"{name}.h5", {name: np.arange(4)}), rows="slices") for name in "xy"
    )
    df = first.zip(second).assign(copy=sm.col("x"))
    for take in (df.head, lambda: next(df.batches(4)), df.head):
        batch = take()
        batch["x"] += 1
        batch["y"] += 1
        assert (batch["copy"].tolist(), batch["y"].tolist()) == ([0, 1, 2, 3], [1, 2, 3, 4])


def test_text_matches_the_bytes_that_h5py_gives(both):
    df = both[0]
    assert rows_of(df[(df.s == b"a1") | df.s.isin([b"b12"])], "n") == [1, -2]


def test_batches_take_columns_and_refuse_a_dtype_for_an_unknown_one(both):
    assert list(next(both[0].batches(2, columns=["f"]))) == ["f", "_source"]
    with pytest.raises(sm.UsageError, match="no column 'F'"):
        both[0].batches(2, dtype={"F": "float32"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("np.dot(df.f, df.f)", "operator @"),
        ("np.tile(df.f, 2)", "batch function"),
        ("np.emath.sqrt(df.f)", "no function 'emath.sqrt'"),
        ("np.eye(3)[df.n]", r"constant\(table\)\[column\]"),
        ("df.n.between(1)", r"between takes \(x, left, right\)"),
        ("df.query('n > 0')", "df.filter"),
        ("df.rename(columns=str.upper)", "takes a dict"),
        ("sm.convert(df, 'unused')", "run a frame with its own convert"),
        ("sm.read({'n': np.ones(3)})", "not rows"),
    ],
)
def test_what_is_not_there_points_to_what_is(both, text, message):
    with pytest.raises(sm.UsageError, match=message):
        eval(text, {"df": both[0], "np": np, "sm": sm})


@pytest.fixture
def dataset(tmp_path):
    for number, (start, stop) in enumerate([(0, 70), (70, 71), (71, 200)]):
        rows = np.arange(start, stop)
        write_h5(tmp_path / f"in/{number}.h5", {"n": rows, "square": rows**2.0, "label": rows % 3})
    convert(tmp_path / "in", tmp_path / "whole", shard_size=1000, rows="slices")
    return sm.open(tmp_path / "whole")


@pytest.mark.parametrize("by", [None, "_source"])
def test_a_frame_over_one_side_of_a_split_has_just_its_rows(dataset, out, by):
    train, test = dataset.select(["n", "label"]).split(0.7, by=by)
    stored = convert_frame(sm.read(train), out, shard_size=500)
    assert stored.columns == ["n", "label", "_source"]
    assert stored["n"].tolist() == train["n"].tolist()
    assert not verify(out, sources=True)
    assert rows_of(sm.read(test, where="label == 1"), "n") == test["n"][test["label"] == 1].tolist()


def test_a_scaler_fitted_on_the_training_rows_sees_no_others(dataset):
    train, test = dataset.split(0.5)
    scaler = preprocessors.StandardScaler("square").fit(train)
    expected = (test["square"] - train["square"].mean()) / train["square"].std()
    assert np.allclose(rows_of(scaler.transform(test), "square"), expected, atol=1e-6)


def test_a_frame_keeps_the_order_of_a_subset(dataset):
    assert rows_of(sm.read(dataset.subset([3, 1])), "n") == dataset["n"][[3, 1]].tolist()


def test_equal_options_have_one_digest():
    assert digest(ReadOptions(rows=json.loads('"auto"'))) == digest(ReadOptions())
