"""`--groups`, `--include`, `--exclude`, `--constant`, `--attach` and `--nest`, and the limits."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.formats import open_reader
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.readers.base import Probed, Reading, Rows
from support import convert, inspect, verify, write_h5


@pytest.fixture
def episode(tmp_path):
    data = {
        "action": np.ones((6, 20)),
        "obs/q": np.arange(6),
        "obs/cam/rgb": np.ones((6, 9, 9)),
        "meta/rate": 50,
    }
    path = write_h5(tmp_path / "ep.h5", data, {"robot": "arm"})
    with h5py.File(path, "a") as file:
        file["obs/q"].attrs["units"] = "rad"
    return path


@pytest.fixture
def demos(tmp_path):
    data = {f"data/demo_{n}/{name}": np.arange(n + 2.0) for n in range(4) for name in ("a", "obs/b")}
    return write_h5(tmp_path / "demos.h5", data)


def named(plan, role):
    return [each.name for each in plan.roles if each.role == role]


def test_every_dataset_and_attribute_has_a_role(episode):
    plan = inspect(episode, exclude=["action"])
    assert plan.sentence == "A row is one slice along the first axis of obs/cam/rgb, obs/q."
    assert {role.name: role.role for role in plan.roles} == {
        "obs/cam/rgb": "column",
        "obs/q": "column",
        "@robot": "constant",
        "meta/rate": "constant",
        "obs/q@units": "constant",
        "action": "excluded",
    }


@pytest.mark.parametrize(
    ("options", "columns", "constants"),
    [
        ({"include": ["obs"]}, ["obs/cam/rgb", "obs/q"], ["obs/q@units"]),
        ({"include": ["/obs/*"], "exclude": ["*rgb"]}, ["obs/q"], ["obs/q@units"]),
        ({"exclude": ["obs", "*@*"]}, ["action"], ["meta/rate"]),
        ({"include": ["action"], "attach": ["@robot"]}, ["action", "@robot"], ["@robot"]),
        ({"include": ["action"], "constant": ["obs/q"]}, ["action"], ["obs/q", "obs/q@units"]),
        ({"attach": ["*"], "exclude": ["obs"]}, ["action", "meta/rate"], ["@robot", "meta/rate"]),
        (
            {"rows": "whole", "exclude": ["obs/cam"]},
            ["action", "meta/rate", "obs/q", "@robot"],
            ["obs/q@units"],
        ),
    ],
)
def test_globs_choose_the_roles(episode, out, options, columns, constants):
    ds = convert(episode, out, **options)
    assert (ds.schema.names[:-1], sorted(ds.constants("ep.h5"))) == (columns, constants)


@pytest.mark.parametrize("glob", ["obs/b", "obs", "data/*/obs/b"])
def test_a_glob_may_name_a_dataset_within_its_unit_or_by_its_whole_path(demos, glob):
    assert named(inspect(demos, include=[glob]), "column") == ["obs/b"]
    assert named(inspect(demos, exclude=[glob]), "column") == ["a"]


def test_an_excluded_unit_gives_no_row(demos, out):
    ds = convert(demos, out, exclude=["data/demo_1"])
    assert ds.sources == [f"demos.h5::data/demo_{n}" for n in (0, 2, 3)]


@pytest.mark.parametrize(
    ("options", "suggestion"),
    [
        ({"include": ["acton"]}, "did you mean 'action'"),
        ({"exclude": ["rgb"]}, "did you mean 'obs/cam/rgb'"),
        ({"attach": ["robot"]}, "did you mean '@robot'"),
        ({"constant": ["zzz"]}, "there is action, "),
        ({"groups": "ob/cam"}, "did you mean 'obs/cam'"),
    ],
)
def test_a_pattern_that_matches_nothing_is_refused_with_a_suggestion(episode, options, suggestion):
    with pytest.raises(UsageError, match=f"matches nothing in any file: {suggestion}"):
        inspect(episode, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["*", "*@*"]}, "no column is left"),
        ({"include": ["meta"], "rows": "slices"}, "use --rows whole"),
        ({"groups": "**/cam"}, "one glob for each level"),
    ],
)
def test_options_that_cannot_give_rows_are_refused(episode, options, message):
    with pytest.raises(UsageError, match=message):
        inspect(episode, **options)


def test_nest_makes_structs_of_groups(episode, out):
    ds = convert(episode, out, nest=True, attach=["meta/rate"])
    assert ds.schema.names == ["action", "obs", "meta", "_source"]
    assert (ds[4]["obs"]["q"], ds[4]["obs"]["cam"]["rgb"].shape, ds[4]["meta"]) == (4, (9, 9), {"rate": 50})


def test_large_units_are_cut_and_their_constants_stored_once(tmp_path, out):
    data = {
        f"run{n}/{name}": values
        for n in (1, 2)
        for name, values in (("x", np.arange(900.0 * n)), ("gain", n))
    }
    performed = []
    options = {"groups": "run*", "attach": ["gain", "site"], "shard_size": 4000}
    ds = convert(write_h5(tmp_path / "a.h5", data | {"site": "roof"}, {}), out, performed, **options)
    assert sum(unit.kind == "convert" for unit in performed) > 4
    assert ds["x"].tolist() == [*range(900), *range(1800)]
    assert (ds["gain"].tolist(), set(ds["site"])) == ([1] * 900 + [2] * 1800, {"roof"})
    assert ds.constants("a.h5::run2") == {"gain": 2}


@pytest.mark.parametrize(
    ("options", "wanted"), [({}, "obs/q"), ({"nest": True}, "obs"), ({"rows": "whole"}, "@robot"), ({}, None)]
)
def test_columns_that_are_not_wanted_are_not_read(episode, options, wanted):
    source, file = (
        open_reader(ReadOptions("hdf5", **options)),
        InputFile(str(episode.parent), episode.name, 1, ""),
    )
    probed = Probed(file, [source.probe(file)])
    decision = source.arrange([probed], None).decision
    schema, (split,) = source.cut(probed, decision, 10**9)
    reading = Reading(decision, schema, frozenset({wanted} - {None}))
    (batch,) = (item.batch for item in source.read(file, split, reading) if isinstance(item, Rows))
    assert (batch.schema.names, len(batch)) == (list(reading.columns), split.rows)


@pytest.mark.parametrize(
    ("shapes", "options", "limit"),
    [
        ({"x": (2, 2**30)}, {}, "a row would hold 8.0 GiB, past the row size limit of 4 GiB"),
        ({"x": (2**30,)}, {"rows": "whole"}, "limit of 4 GiB: cut it with --rows slices"),
        ({"x": (2**40,), "y": (2**30,)}, {}, "the constant 'y' would hold"),
    ],
)
def test_a_row_past_the_size_limit_is_refused(tmp_path, shapes, options, limit):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, shape in shapes.items():
            file.create_dataset(name, shape, "f8", chunks=True)
    assert limit in inspect(tmp_path / "a.h5", **options).failures[0].cause


def test_groups_may_nest_as_deep_as_the_limit_and_no_deeper(tmp_path, out):
    assert len(convert(write_h5(tmp_path / "a.h5", {"g/" * 99 + "x": [1, 2]}), out)) == 2
    assert "100" in inspect(write_h5(tmp_path / "b.h5", {"g/" * 101 + "x": [1, 2]})).failures[0].cause


def test_nesting_past_what_arrow_can_read_is_refused(tmp_path, out):
    assert len(convert(write_h5(tmp_path / "a.h5", {"g/" * 32 + "x": np.ones((2, 3))}), out, nest=True)) == 2
    plan = inspect(write_h5(tmp_path / "b.h5", {"g/" * 33 + "x": [1, 2]}), nest=True)
    assert "limit of 32" in plan.failures[0].cause


SHAPES = st.sampled_from([None, (), (0,), (3,), (3, 2), (3, 0), (4,), (4, 2), (4, 2, 2)])
DTYPES = st.sampled_from(["i2", "c8", "S3", "?", [("p", "i1"), ("q", "f4", (2,))]])


@settings(max_examples=40)
@given(st.lists(st.tuples(SHAPES, SHAPES), min_size=1, max_size=4), DTYPES, st.sampled_from([None, 40]))
def test_whole_units_of_any_shapes_come_back_as_written(tmp_path_factory, units, dtype, shard_size):
    folder, rng = tmp_path_factory.mktemp("units"), np.random.default_rng(0)
    data = {f"u{n}/id": n for n in range(len(units))}
    for n, shapes in enumerate(units):
        data |= {
            f"u{n}/{name}": rng.integers(0, 9, shape).astype(dtype)
            for name, shape in zip("ab", shapes, strict=True)
            if shape is not None
        }
    ds = convert(
        write_h5(folder / "f.h5", data), folder / "out", groups="*", rows="whole", shard_size=shard_size
    )
    for path, values in data.items():
        found = ds[int(path[1])][path[3:]]
        if isinstance(found, dict):
            assert_array_equal(np.reshape(found["q"], np.shape(values["q"])), values["q"])
            found, values = found["p"], values["p"]
        assert_array_equal(
            found,
            np.asarray(values).astype(
                str if dtype == "S3" and path[3:] != "id" else np.asarray(values).dtype
            ),
        )
        assert np.shape(found) == np.shape(values)
    assert verify(folder / "out") == []


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.integers(0, 5), st.sampled_from([None, (), (2,), (3,), (2, 0)])), min_size=1, max_size=4
    )
)
def test_sliced_units_with_optional_columns_come_back_as_written(tmp_path_factory, units):
    folder, data, expected = tmp_path_factory.mktemp("units"), {}, []
    for n, (rows, shape) in enumerate(units):
        data[f"u{n}/id"] = np.full((rows, 50), n)
        if shape is not None:
            data[f"u{n}/x"] = np.random.default_rng(n).random((rows, *shape))
        expected += ((n, row) for row in data.get(f"u{n}/x", [None] * rows))
    ds = convert(write_h5(folder / "f.h5", data), folder / "out", groups="*", rows="slices")
    assert len(ds) == len(expected)
    for place, (n, row) in enumerate(expected):
        assert (ds[place]["id"][0], ds[place]["_source"]) == (n, f"f.h5::u{n}")
        assert ds[place].get("x") is None if row is None else np.array_equal(ds[place]["x"], row)
    assert verify(folder / "out") == []


@pytest.mark.parametrize("shard_size", [None, 40])
@pytest.mark.parametrize("rows", ["whole", "slices"])
def test_a_nested_group_that_a_unit_lacks_is_null_however_units_are_batched(tmp_path, out, rows, shard_size):
    names = ["e1/x", "e1/obs/q", "e2/x", "e3/x", "e3/obs/q"]
    path = write_h5(tmp_path / "a.h5", {name: np.ones((1, 4)) for name in names})
    ds = convert(path, out, groups="e*", rows=rows, nest=True, shard_size=shard_size)
    assert ds.to_arrow()["obs"].is_null().to_pylist() == [False, True, False]
