"""What `--rows auto` decides, and the wrong results that it must never give."""

import itertools

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardmill.storage.errors import ShardmillError, UsageError
from support import convert, inspect, write_h5


def ramp(*shape, dtype="f8"):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def write_all(folder, *files):
    for number, datasets in enumerate(files):
        write_h5(folder / f"in/f{number}.h5", datasets)
    return folder / "in"


def roles(plan):
    return {role.name: role.role for role in plan.roles}


def failures(plan):
    return {failure.file: failure.cause for failure in plan.failures}


def test_arrays_of_unrelated_lengths_keep_all_their_values(tmp_path, out):
    ds = convert(write_all(tmp_path, {"action": ramp(3), "obs/q": ramp(5)}), out)
    assert (ds[0]["action"].tolist(), ds[0]["obs/q"].tolist()) == ([0, 1, 2], [0, 1, 2, 3, 4])


def test_a_possible_coordinate_is_asked_about_and_both_answers_work(tmp_path):
    folder = write_all(tmp_path, {"u": ramp(8, 5, 8), "x": ramp(8)})
    with pytest.raises(UsageError, match=r"(?s)'x' \(8,\) could label.*--rows slices.*--constant x"):
        inspect(folder)
    assert roles(inspect(folder, rows="slices"))["x"] == "column"
    assert roles(inspect(folder, constant=["x"]))["x"] == "constant"


@pytest.mark.parametrize(("length", "role"), [(6, "column"), (8, "constant")])
def test_another_file_settles_a_possible_coordinate(tmp_path, length, role):
    folder = write_all(tmp_path, {"u": ramp(8, 5, 8), "x": ramp(8)}, {"u": ramp(6, 5, 8), "x": ramp(length)})
    plan = inspect(folder)
    assert (roles(plan)["x"], plan.rows) == (role, 14)


def test_one_more_observation_than_actions_is_asked_about(tmp_path):
    folder = write_all(tmp_path, *({"obs": ramp(n + 1, 17), "action": ramp(n, 2)} for n in (5, 9)))
    with pytest.raises(
        UsageError, match=r"(?s)'obs' .* one longer than 'action'.*--rows whole.*--constant obs"
    ):
        inspect(folder)
    assert (inspect(folder, rows="whole").rows, inspect(folder, constant=["obs"]).rows) == (2, 14)


@pytest.mark.parametrize("test_rows", [20, 100])
def test_train_and_test_groups_are_two_tables(tmp_path, test_rows):
    data = {
        "train/x": ramp(100, 4),
        "train/y": ramp(100),
        "test/x": ramp(test_rows, 4),
        "test/y": ramp(test_rows),
    }
    folder = write_all(tmp_path, data)
    with pytest.raises(UsageError, match=r"--include train:"):
        inspect(folder)
    assert inspect(folder, groups="*").rows == 100 + test_rows


def test_splits_are_known_by_their_names_in_any_case(tmp_path):
    with pytest.raises(UsageError, match="two tables"):
        inspect(write_all(tmp_path, {"trainImages": ramp(60, 4), "testImages": ramp(10, 4)}))


def test_a_dataset_that_one_file_lacks_is_null_there(tmp_path, out):
    ds = convert(write_all(tmp_path, {"a": ramp(2)}, {"a": ramp(3), "b": ramp(3, 50)}), out)
    assert [row and row[1] for row in ds.to_arrow()["b"].to_pylist()] == [None, None, 1, 51, 101]


def test_float32_widens_to_hold_float64(tmp_path, out):
    ds = convert(write_all(tmp_path, {"x": np.float32([1.5])}, {"x": [1e300]}), out)
    assert_array_equal(ds["x"], [1.5, 1e300], strict=True)


def test_rows_of_different_shapes_are_ragged(tmp_path, out):
    ds = convert(write_all(tmp_path, {"x": ramp(1, 2, 3)}, {"x": ramp(1, 3, 2)}), out)
    assert [row.shape for row in ds["x"]] == [(2, 3), (3, 2)]


def test_int64_and_float64_fail_naming_both_files(tmp_path, out):
    with pytest.raises(ShardmillError, match=r"(?s)f1\.h5.*f0\.h5|f0\.h5.*f1\.h5"):
        convert(write_all(tmp_path, {"x": [2**60 + 1]}, {"x": [0.5]}), out)


def test_types_that_conflict_between_groups_name_both(tmp_path):
    plan = inspect(write_all(tmp_path, {"run_1/x": ramp(3, dtype="i8"), "run_2/x": ramp(3)}))
    assert "int64[3] in run_1 but float64[3] in run_2" in failures(plan)["f0.h5"]


def test_a_missing_virtual_source_is_an_error_and_never_zeros(tmp_path, out):
    layout = h5py.VirtualLayout((4,), "f8")
    layout[:] = h5py.VirtualSource("gone.h5", "x", (4,))
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
        file["y"] = ramp(4)
    with pytest.raises(ShardmillError, match=r"gone\.h5"):
        convert(tmp_path / "virtual.h5", out)
    assert len(convert(tmp_path / "virtual.h5", tmp_path / "rest", exclude=["x"])) == 4


def test_dtypes_come_back_as_stored(tmp_path, out):
    data = {"a": np.uint8([200]), "b": np.uint64([2**63 + 1]), "c": np.float64([0.1])}
    ds = convert(write_all(tmp_path, data), out)
    for name, values in data.items():
        assert_array_equal(ds[name], values, strict=True)


@pytest.mark.parametrize("good", [1, 3])
def test_a_file_whose_lengths_disagree_with_the_others_fails_by_name(tmp_path, good):
    files = [{"x": ramp(10, 40), "y": ramp(10)}] * good + [{"x": ramp(10, 40), "y": ramp(7)}]
    plan = inspect(write_all(tmp_path, *files))
    assert list(failures(plan)) == [f"f{good}.h5"]
    assert "'y' has 7 rows but 'x' has 10" in plan.failures[0].cause


def test_one_camera_that_dropped_a_frame_fails_its_file_only(tmp_path):
    files = [{"cam0": ramp(9, 30), "cam1": ramp(frames, 30), "action": ramp(9)} for frames in (9, 9, 7)]
    assert list(failures(inspect(write_all(tmp_path, *files)))) == ["f2.h5"]


@pytest.mark.parametrize(
    "good", [{"x": ramp(4, 9)}, {"a": ramp(3), "b": ramp(5)}, {"s_1/x": [1, 2], "s_2/x": [3]}]
)
def test_a_stray_file_fails_by_name(tmp_path, good):
    plan = inspect(write_all(tmp_path, good, {"calibration": ramp(500, 3)}, good))
    assert list(failures(plan)) == ["f1.h5"]
    assert "calibration" not in [role.name for role in plan.roles if role.role == "column"]


def test_a_file_with_no_rows_has_no_say(tmp_path, out):
    full, empty = {"x": ramp(4, 30), "mask": ramp(30)}, {"x": ramp(0, 2, dtype="i8"), "mask": ramp(30)}
    ds = convert(write_all(tmp_path, empty, full, empty, {}), out)
    assert_array_equal(ds["x"], full["x"], strict=True)
    assert ds.sources == ["f0.h5", "f1.h5", "f2.h5", "f3.h5"]


def test_empty_datasets_alone_give_a_schema_and_no_rows(tmp_path, out):
    ds = convert(write_all(tmp_path, {"x": ramp(0, 3), "y": ramp(0), "version": 2}), out)
    assert (len(ds), ds.schema.names) == (0, ["x", "y", "_source"])


def test_the_order_of_the_files_changes_nothing(tmp_path):
    files = [
        {"x": ramp(6, 40), "m": ramp(6)},
        {"x": ramp(9, 40), "m": ramp(6), "y": ramp(9)},
        {"x": ramp(3, 40), "m": ramp(6)},
    ]
    plans = [
        inspect(write_all(tmp_path / str(n), *order)) for n, order in enumerate(itertools.permutations(files))
    ]
    assert all(roles(plan) == {"x": "column", "y": "column", "m": "constant"} for plan in plans)


def numbered(names, shape=lambda n: (5 + n, 3), member=""):
    return {name + member: ramp(*shape(n)) for n, name in enumerate(names)}


WORDS = ["".join(letters) for letters in itertools.product("abcdefghi", repeat=2)]
UUIDS = ["read_008868ec-1f4b-472b-80f7-62fc23f3c51f", "read_109b1dad-f94e-431f-b5b7-63e067e7a0b4"]


@pytest.mark.parametrize(
    ("datasets", "rows", "sentence"),
    [
        (numbered(["t1", "t2", "t3"]), 3, "one whole dataset matching t*"),
        (numbered(["t1", "t2", "t3"], lambda n: (7, 3)), 7, "first axis of t1, t2, t3"),
        (numbered([f"t{n}" for n in range(70)], lambda n: (7, 3)), 70, "dataset matching t*"),
        (numbered([f"t{n}" for n in range(70)], lambda n: (7,)), 7, "first axis"),
        (numbered(WORDS, lambda n: (90,)) | {"origin": ramp(3)}, 90, "first axis"),
        (numbered(WORDS, lambda n: (n + 9,)), 81, "dataset matching *"),
        (numbered(WORDS, lambda n: (n + 9,)) | {"sizes": ramp(81, dtype="i8")}, 81, "dataset matching *"),
        (numbered(WORDS, member="/x") | {"meta/classes": ramp(4)}, 81, "group matching *"),
        (numbered(UUIDS, member="/Raw/Signal"), 2, "group matching read_*"),
        (numbered(["snr_-2", "snr_0", "snr_2.5"], member="/x"), 3, "group matching snr_*"),
        (numbered(["ep_1", "ep_2"], member="/x") | {"ep_info/n": 1}, 2, "group matching ep_*"),
        (numbered(["cam0", "cam1"], lambda n: (7, 90), "/rgb") | {"action": ramp(7)}, 7, "first axis"),
        (numbered(["e1", "e2"], lambda n: (9, 2), "/x") | {"mask/train": [b"e1"] * 9}, 2, "matching e*"),
        (numbered([f"e{n}" for n in range(5)], lambda n: (5, 30), "/x") | {"returns": ramp(5)}, 5, "e*"),
        ({"t1": ramp(5, dtype="i8"), "t2": ramp(7)}, 1, "one whole file"),
        (numbered(["s1/t1", "s1/t2", "s2/t1"], member="/x"), 3, "group matching s*/t*"),
        (numbered(["s1/m1", "s1/m2", "s2/m1", "s2/m2"], member="/x"), 2, "group matching s*."),
        (numbered(["left/ep1", "left/ep2", "right/ep3"], member="/x"), 3, "group matching */ep*"),
        (numbered(["d_1", "d_2", "d_3"], member="/x") | {"d_2/extra": ramp(90)}, 3, "group matching d_*"),
    ],
)
def test_siblings_are_rows_or_columns(tmp_path, out, datasets, rows, sentence):
    folder = write_all(tmp_path, datasets)
    assert sentence in inspect(folder).sentence
    assert len(convert(folder, out)) == rows


def test_a_file_with_one_sibling_follows_the_others(tmp_path, out):
    ds = convert(
        write_all(
            tmp_path, numbered(["a1/ep_7"], member="/x"), numbered(["a2/ep_1", "a2/ep_2"], member="/x")
        ),
        out,
    )
    assert ds["_source"].tolist() == ["f0.h5::a1/ep_7", "f1.h5::a2/ep_1", "f1.h5::a2/ep_2"]


def test_files_that_each_name_their_one_group_differently_are_stacked(tmp_path, out):
    ds = convert(
        write_all(tmp_path, *({f"{day}/x": ramp(4, 3), f"{day}/y": ramp(4)} for day in ("mon", "tue"))), out
    )
    assert (len(ds), ds.schema.names) == (8, ["x", "y", "_source"])


def test_cameras_that_differ_between_files_are_optional_columns(tmp_path):
    files = [{f"{side}/rgb": ramp(6, 9), "action": ramp(6, 7)} for side in ("left", "right")]
    assert set(roles(inspect(write_all(tmp_path, *files))).values()) == {"column"}


def test_a_hard_linked_group_counts_at_each_of_its_places(tmp_path, out):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file["run_1/x"] = ramp(4)
        file["run_2"] = file["run_1"]
    assert convert(tmp_path / "f.h5", out)["x"].shape == (2, 4)


def test_links_that_are_not_followed_are_shown(tmp_path):
    write_all(tmp_path, {"x": ramp(4)})
    with h5py.File(tmp_path / "in/f0.h5", "a") as file:
        file["lost"] = h5py.SoftLink("/nowhere")
    plan = inspect(tmp_path / "in")
    assert roles(plan)["lost"] == "excluded"
    assert any("lost is a link to /nowhere" in note for note in plan.notes)


def test_appended_files_keep_the_roles_and_may_add_columns(tmp_path, out):
    folder = write_all(tmp_path, {"x": ramp(9, 40), "mask": ramp(6)})
    convert(folder, out)
    write_h5(folder / "f1.h5", {"x": ramp(6, 40), "mask": ramp(6), "y": ramp(6)})
    ds = convert(folder, out, mode="append")
    assert (len(ds), ds.schema.names) == (15, ["x", "y", "_source"])
    assert list(ds.constants("f1.h5")) == ["mask"]


def test_a_dataset_begun_with_no_data_takes_its_layout_from_what_is_appended(tmp_path, out):
    convert(write_all(tmp_path, {}), out)
    write_h5(tmp_path / "in/f1.h5", {"x": ramp(6, 4)})
    assert len(convert(tmp_path / "in", out, mode="append")) == 6


def test_an_appended_file_of_another_kind_fails_by_name(tmp_path, out):
    folder = write_all(tmp_path, {"x": ramp(9, 40)})
    convert(folder, out)
    write_h5(folder / "labels.h5", {"y": ramp(9)})
    with pytest.raises(ShardmillError, match=r"(?s)labels\.h5.*no 'x'|no 'x'.*labels\.h5"):
        convert(folder, out, mode="append")


@pytest.mark.parametrize("name", ["bin_edges", "indptr", "eventOffsets"])
def test_boundaries_are_one_longer_without_being_ambiguous(tmp_path, out, name):
    ds = convert(write_all(tmp_path, {"counts": ramp(20), name: ramp(21)}), out)
    assert (len(ds[0]["counts"]), len(ds[0][name])) == (20, 21)


def test_two_tables_in_like_groups_can_be_stacked_as_the_question_says(tmp_path):
    folder = write_all(tmp_path, {"data/train/x": ramp(30, 5), "data/test/x": ramp(10, 5)})
    with pytest.raises(UsageError, match=r"--groups 'data/\*': the rows of both"):
        inspect(folder)
    assert inspect(folder, groups="data/*").rows == 40


def test_an_appended_attribute_that_no_one_type_holds_is_a_constant(tmp_path, out):
    folder = write_all(tmp_path, {"x": ramp(5)})
    convert(folder, out, rows="whole")
    for name, gain in (("g.h5", 2), ("h.h5", "auto")):
        write_h5(folder / name, {"x": ramp(5)}, {"gain": gain})
    ds = convert(folder, out, rows="whole", mode="append")
    assert [ds.constants(source) for source in ds.sources] == [{}, {"@gain": 2}, {"@gain": "auto"}]


def test_a_possible_coordinate_is_no_question_where_the_file_stays_whole(tmp_path):
    plan = inspect(write_all(tmp_path, {"u": ramp(10, 10), "x": ramp(10), "other": ramp(25)}))
    assert plan.rows == 1


def test_files_that_tie_give_one_outcome_whatever_their_names(tmp_path):
    files = [{"a": ramp(9, 50)}, {"a": ramp(9), "b": ramp(9, 50)}, {"b": ramp(9), "c": ramp(9, 60)}]
    outcomes = set()
    for number, order in enumerate(itertools.permutations(files)):
        try:
            plan = inspect(write_all(tmp_path / str(number), *order), on_error="skip")
            outcomes.add((plan.sentence, len(plan.failures), *sorted(roles(plan).items())))
        except UsageError:
            outcomes.add("ambiguous")
    assert len(outcomes) == 1
