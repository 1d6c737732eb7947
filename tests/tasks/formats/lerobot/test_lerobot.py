"""LeRobot datasets as inputs. LeRobot itself wrote sample/, with write_sample.py."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shardmill as sm
from shardmill.plugin.contracts.in_process import convert, export, verify

TOP, DATA = "observation.images.top", "data/chunk-000/file-000.parquet"
VIDEO = f"videos/{TOP}/chunk-000/file-000.mp4"
FRAMES = list(map(runpy.run_path(str(Path(__file__).parent / "write_sample.py"))["frame"], range(8)))


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(Path(__file__).parent / "sample", tmp_path / "sample")


def edit_info(folder, **fields):
    path = folder / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def assert_has_frames(ds, frames):
    expected = {name: np.array([frame[name] for frame in frames]) for name in frames[0]}
    for name in ("observation.images.wrist", "action", "grid"):
        assert_array_equal(ds[name], expected[name], strict=True)
    assert_allclose(ds[TOP], expected[TOP].astype(int), atol=8)
    assert ds["next.done"].tolist() == expected["next.done"][:, 0].tolist()
    assert ds["task"].tolist() == expected["task"].tolist()


@pytest.mark.parametrize("shard_size", [None, 1])
def test_a_row_is_a_frame_and_a_source_is_an_episode(sample, out, shard_size):
    ds = convert(sample, out, shard_size=shard_size)
    assert_has_frames(ds, FRAMES)
    assert ds["_source"].tolist() == ["sample/episode_000000"] * 3 + ["sample/episode_000001"] * 5
    constants = ds.constants("sample/episode_000001")
    assert [constants[name] for name in ("@fps", "@robot_type", "@split")] == [10, "so101", "train"]
    assert json.loads(constants["action@names"]) == ["x", "y"]
    assert not verify(out)


def test_version_2_has_files_for_each_episode(sample, out):
    pq.write_table(pq.read_table(sample / DATA)[:3], sample / "data/chunk-000/episode_000000.parquet")
    (sample / VIDEO).rename(sample / f"videos/{TOP}/episode_000000.mp4")
    (sample / "meta/tasks.parquet").unlink()
    (sample / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "Lift"}\n')
    (sample / "meta/episodes.jsonl").write_text('{"episode_index": 0, "tasks": ["Lift"], "length": 3}\n')
    edit_info(
        sample,
        codebase_version="v2.1",
        total_episodes=1,
        data_path="data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        video_path="videos/{video_key}/episode_{episode_index:06d}.mp4",
    )
    assert_has_frames(convert(sample, out), FRAMES[:3])


def test_an_export_appends_to_a_dataset_that_lerobot_wrote(sample, tmp_path, out):
    own = ["timestamp", "*index"]
    first = convert(sample, tmp_path / "first", exclude=[*own, "*wrist"])
    features = json.loads((sample / "meta/info.json").read_text())["features"]
    edit_info(sample, features={name: kind for name, kind in features.items() if "wrist" not in name})
    export(tmp_path / "first", sample, "lerobot", mode="append", sink_options={"fps": 10})
    ds = convert(sample, out)
    assert ds["index"].tolist() == list(range(16))
    assert ds["task"].tolist() == first["task"].tolist() * 2
    assert len(pd.read_parquet(sample / "meta/tasks.parquet")) == 2
    first, second = map(pq.read_schema, sorted(sample.glob("meta/episodes/*/*")))
    assert first == second


def test_the_data_files_can_still_be_read_as_parquet(sample, out):
    assert len(convert(sample / "data", out)) == 8


def test_a_camera_that_is_left_out_needs_no_video(sample, out):
    (sample / VIDEO).unlink()
    with pytest.raises(sm.ShardmillError, match=r"file-000\.mp4 is missing"):
        convert(sample, out)
    assert len(convert(sample, out, exclude=[TOP])) == 8


@pytest.mark.parametrize("name", [DATA, VIDEO, "meta/info.json", "meta/episodes/chunk-000/file-000.parquet"])
def test_a_file_that_is_cut_short_is_named(sample, out, name):
    (sample / name).write_bytes((sample / name).read_bytes()[:-40])
    with pytest.raises(
        sm.ShardmillError, match=f"{name.removesuffix('/chunk-000/file-000.parquet')}.*copy it again"
    ):
        convert(sample, out)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data_path": "../other.parquet"}, "not within the dataset"),
        ({"codebase_version": "v1.6"}, "convert it with LeRobot"),
        ({"total_episodes": 3}, "2 of 3 episodes"),
    ],
)
def test_metadata_that_cannot_be_followed_is_refused(sample, out, fields, message):
    edit_info(sample, **fields)
    with pytest.raises(sm.ShardmillError, match=message):
        convert(sample, out)
