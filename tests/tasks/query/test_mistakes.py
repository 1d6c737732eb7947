"""Mistakes fail before anything is written, with a message that helps."""

import tracemalloc

import numpy as np
import pytest

import shardmill as sm
from shardmill.frame import constant
from support import cli, convert, inspect, write_h5
from support.frames import convert_frame


@pytest.fixture
def inputs(tmp_path):
    datasets = {"x": np.ones((4, 3), "f4"), "y": np.ones((4, 5), "u1"), "snr": np.arange(4)}
    write_h5(tmp_path / "in/a.h5", datasets | {"obs/qpos": np.ones(4), "name": [b"a", b"b", b"c", b"d"]})
    return tmp_path / "in"


def test_an_unknown_column_gets_a_suggestion_and_nothing_is_written(inputs, out):
    frame = sm.read(inputs)
    with pytest.raises(sm.UsageError, match=r"no column 'SNR_' for `where SNR_ > 0`: did you mean 'snr'\?"):
        frame[frame.SNR_ > 0].convert(out)
    assert not out.exists()


def test_a_shape_mismatch_names_the_rows_shapes_and_nothing_is_written(inputs, out):
    done = cli("convert", inputs, "-o", out, "--set", "z=x+y")
    assert done.returncode == 2
    assert "`x + y` fails: rows of shapes (3,) and (5,) do not broadcast (in a.h5)" in done.stderr
    assert not out.exists()


@pytest.mark.parametrize("use", [bool, lambda mask: mask and mask, lambda mask: 0 < mask < 2])
def test_a_condition_in_an_if_points_to_masks(inputs, use):
    with pytest.raises(sm.UsageError, match=r"has a value for each row.*df\[condition\].*np.where"):
        use(sm.read(inputs).snr > 0)


def test_a_column_in_an_f_string_is_refused_and_the_remedy_works(inputs):
    frame = sm.read(inputs)
    with pytest.raises(sm.UsageError, match=r"f-string cannot hold it.*astype\(str\)"):
        frame["path"] = f"data/{frame.snr}"
    assert f"{frame.snr!r}" == "snr"
    frame["path"] = "data/" + frame["snr"].astype(str)
    assert frame.head(2)["path"].tolist() == ["data/0", "data/1"]


def test_opening_unconverted_files_points_to_read(inputs):
    with pytest.raises(sm.UsageError, match=r"no dataset.*shardmill inspect.*shardmill\.read"):
        sm.open(inputs / "a.h5")


def test_an_option_of_another_library_points_to_ours(inputs):
    with pytest.raises(sm.UsageError, match=r"no option 'columns'.*chosen with include"):
        sm.read(inputs, columns=["x"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("obs/qpos", "did you mean 'obs/qpos'"),
        ("x.meen()", "no function 'meen': did you mean 'mean'"),
        ("x.mean(axis=1)", "axis 1 is out of bounds for array of dimension 1"),
        ("x[3]", "index 3 is out of bounds for axis 0 with size 3"),
        ("x[0, 0]", r"too many indices for rows of shape \(3,\)"),
        ("x.reshape(2, 2)", "cannot reshape array of size 3"),
        ("x @ y", r"\(3,\) and \(5,\) have no matrix product"),
        ("x.as_complex()", "is not a pair"),
        ("fft(x).astype(float32)", "lose the imaginary part"),
        ("x.astype(object)", "not a dtype of numbers"),
        ("x.energy", "has no field 'energy'"),
        ("y + 300", "300 out of bounds for uint8"),
        ("where(y > 0, y, 300)", "300 out of bounds for uint8"),
        ("name * 3", "needs numbers, not text"),
        ("'data/' + snr", r"only one side is text: use astype\(str\)"),
        ("snr + '.png'", r"only one side is text: use astype\(str\)"),
        ("name == 3", "text cannot be compared with a number"),
        ("snr.lower()", "needs text, not int64"),
        ("name.extract('(')", "not a regular expression"),
        ("x.sum(axes=0)", r"sum takes \(a, axis"),
        ("x[:snr]", "the same for every row"),
        ("snr > 0 & snr < 3", "bind before comparisons"),
        ("snr +", "is not an expression"),
        ("lambda: 1", "is not allowed"),
        ("[a for a in x]", "is not allowed"),
        ("x.__class__", "is not allowed"),
        ("f'{x}'", "is not allowed"),
        ("abs(*x)", "is not allowed"),
        ("open('a.h5')", "no function 'open'"),
        ("np.load('a.npy')", "no function 'load'"),
        ("__import__('os').getcwd()", "no function '__import__'"),
    ],
)
def test_a_wrong_expression_says_what_is_wrong(inputs, text, message):
    with pytest.raises(sm.UsageError, match=message):
        inspect(inputs, set={"z": text})


@pytest.mark.parametrize(
    "text",
    [
        "9**9**9",
        "1 << 10**12",
        "'a' * 10**12",
        "x.reshape(10**6, 10**6)",
        "fft(x, n=10**10)",
        "fftn(x, s=[10**10])",
        "fft([1, 2], n=10**10)",
        "pad(x, 10**10)",
        "pad(x, 10**10, 'wrap')",
        "one_hot(snr, 10**11)",
        "one_hot(1, 10**11)",
        "pad(x, 10**6)[:, None] * pad(x, 10**6)",
        "pad([1], 10**6)[:, None] * pad([1], 10**6)",
        "pad(x[x > 0], 10**10)",
        pytest.param("-" * 50_000 + "x", id="signs"),
        pytest.param("(" * 5000 + "x" + ")" * 5000, id="brackets"),
        pytest.param("x" + "+x" * 40_000, id="sum"),
        pytest.param("x" + " or x" * 19_000, id="choices"),
        pytest.param("x" + "+x" * 10**6, id="long"),
    ],
)
def test_an_expression_past_a_limit_is_refused_in_little_memory(inputs, text):
    tracemalloc.start()
    try:
        with pytest.raises(sm.UsageError):
            inspect(inputs, set={"z": text})
        assert tracemalloc.get_traced_memory()[1] < 60e6
    finally:
        tracemalloc.stop()


def test_an_expression_that_doubles_itself_is_refused(inputs):
    value = sm.read(inputs).x
    for _ in range(12):
        value = value + value
    with pytest.raises(sm.UsageError, match="assign a part of it to a column"):
        value + value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "x > 0"}, r"one value for each row: add .any\(\)"),
        ({"where": "snr"}, "needs true or false, not int64"),
        ({"where": "snr = 1"}, "with == to compare"),
        ({"set": "snr == 1"}, "not of the form NAME=EXPR"),
        ({"set": "_source=1"}, "cannot change"),
    ],
)
def test_a_wrong_step_says_what_is_wrong(inputs, options, message):
    with pytest.raises(sm.UsageError, match=message):
        inspect(inputs, **options)


def test_a_column_is_gone_once_deleted_and_cannot_be_renamed_onto_another(inputs):
    frame = sm.read(inputs)
    with pytest.raises(sm.UsageError, match="gives two columns one name"):
        frame.rename({"x": "y"}).head()
    del frame["snr"]
    with pytest.raises(sm.UsageError, match="an earlier step removed"):
        frame.filter("snr > 0").head()


def test_a_column_of_another_frame_is_refused(inputs):
    frame = sm.read(inputs)
    for other in (sm.read(inputs, exclude="y"), frame[frame.snr > 1]):
        with pytest.raises(sm.UsageError, match="comes from another frame"):
            frame["z"] = other.snr


def test_an_assigned_array_must_say_that_it_is_one_value_for_all_rows(inputs):
    frame = sm.read(inputs)
    with pytest.raises(sm.UsageError, match="a value for each row or one for all"):
        frame["z"] = np.arange(4)
    frame["z"] = constant(["a", "b", "c", "d"])[3 - frame.snr]
    assert frame.head()["z"].tolist() == ["d", "c", "b", "a"]


def test_steps_that_misfit_one_file_fail_that_file_alone(inputs, out):
    write_h5(inputs / "0.h5", {"x": np.ones((4, 2), "f4"), "y": np.ones((4, 5), "u1")})
    with pytest.raises(sm.JobError, match=r"0.h5: `x\[2\]` fails"):
        convert(inputs, out, set="z=x[2]")
    frame = sm.read(inputs, set="z=x[2]")
    assert convert_frame(frame, out, on_error="skip").sources == ["a.h5"]
