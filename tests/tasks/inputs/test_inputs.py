import shutil

import numpy as np
import pyarrow as pa
import pytest
import zarr

import shardmill as sm
from shardmill.plugin import Format, StreamReader
from shardmill.tasks.formats import all_formats
from shardmill.worker.pool import _cpu_quotas
from support import convert, verify, write_h5
from support.frames import convert_frame


@pytest.fixture
def tree(tmp_path):
    for name in ("a/ep10.h5", "a/ep2.h5", "a/._ep2.h5", "b/ep2.h5", "b/deep/ep1.h5", "run[1]/ep3.h5"):
        write_h5(tmp_path / "in" / name, {"x": [[1, 2], [3, 4]]})
    return tmp_path / "in"


@pytest.mark.parametrize(
    ("inputs", "sources"),
    [
        (["a"], ["ep2.h5", "ep10.h5"]),
        (["*/ep2.h5"], ["a/ep2.h5", "b/ep2.h5"]),
        (["b/ep2.h5", "a/ep2.h5"], ["b/ep2.h5", "a/ep2.h5"]),
        (["b/**/*.h5"], ["deep/ep1.h5", "ep2.h5"]),
        (["run[1]"], ["ep3.h5"]),
        (["a", "a/*.h5"], ["ep2.h5", "ep10.h5"]),
    ],
)
def test_sources_are_named_from_the_input_and_sorted_naturally(tree, out, inputs, sources):
    assert convert([tree / name for name in inputs], out).sources == sources


@pytest.mark.parametrize("suffix", ["h5", "zarr"])
def test_files_of_one_name_are_named_as_appends_would_unless_they_are_copies(tmp_path, out, suffix):
    days = [tmp_path / "day1", tmp_path / "day2"]
    for n, day in enumerate(days, 1):
        if suffix == "h5":
            write_h5(day / "scan.h5", {"n": [n, n]})
        else:
            zarr.open_group(day / "scan.zarr").create_array("n", data=np.array([n, n]), compressors=None)
    for mode in ("create", "create", "append", "sync"):
        dataset = convert(days, out, mode=mode)
        assert dataset.sources == [f"scan.{suffix}", f"day2/scan.{suffix}"]
        assert dataset["n"].tolist() == [1, 1, 2, 2]
    verify(out, sources=True)
    with pytest.raises(sm.UsageError, match="seem to be copies"):
        convert([days[0], shutil.copytree(days[0], tmp_path / "backup")], tmp_path / "twice")


def test_hdf5_is_recognised_under_any_extension(tree, out):
    shutil.move(tree / "a/ep10.h5", tree / "a/ep10.capture")
    assert convert(tree / "a", out).sources == ["ep2.h5", "ep10.capture"]


def test_a_containers_cpu_quota_is_found(tmp_path):
    (tmp_path / "pod/job").mkdir(parents=True)
    (tmp_path / "pod/cpu.max").write_text("150000 100000\n")
    (tmp_path / "pod/job/cpu.max").write_text("max 100000\n")
    (tmp_path / "cgroup").write_text("0::/pod/job\n")
    assert list(_cpu_quotas(tmp_path / "cgroup", tmp_path)) == [1.5]


def test_a_join_with_namesakes_on_its_right_can_run_again(tmp_path, out):
    for n in (1, 2):
        write_h5(tmp_path / f"day{n}/scan.h5", {"n": [n], "twice": [2 * n]})
    left = sm.read(write_h5(tmp_path / "left.h5", {"n": [2, 1]}))
    joined = left.join(sm.read([tmp_path / "day1", tmp_path / "day2"]), "n")
    for mode in ("create", "create", "sync"):
        assert convert_frame(joined, out, mode=mode)["twice"].tolist() == [4, 2]


class FolderReader(StreamReader):
    def batches(self, file, detail, reading):
        yield pa.record_batch({"n": [int(file.open_folder().read("n.txt"))]})


def test_the_markers_of_a_plugin_make_each_folder_one_input(tmp_path, out, monkeypatch):
    monkeypatch.setitem(all_formats(), "runs", Format(f"{__name__}:FolderReader", markers=("RUN",)))
    for n in "12":
        (folder := tmp_path / "in" / n).mkdir(parents=True)
        (folder / "RUN").touch()
        (folder / "n.txt").write_text(n)
    dataset = convert(tmp_path / "in", out, reader="runs")
    assert (dataset.sources, dataset["n"].tolist()) == (["1", "2"], [1, 2])
    (folder / "n.txt").write_text("30")
    assert convert(tmp_path / "in", out, mode="sync")["n"].tolist() == [1, 30]
