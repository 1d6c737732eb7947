"""Exports to LeRobot, as the libraries under its loader and our own reader see them.

LeRobot itself needs another Python and over 2 GB, so benchmarks/lerobot.py runs its loader.
"""

import io
import json

import av
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import shardmill as sm
from shardmill.plugin import SinkContract
from shardmill.plugin.contracts.in_process import convert, export, verify
from shardmill.storage.errors import UsageError
from tests.support import write_h5, write_numbered

TOP = "observation.images.top"


class TestLeRobot(SinkContract):
    sink = "lerobot"
    sink_options = {"fps": "50"}  # noqa: RUF012
    refuses = "bytes date seconds zoned nanoseconds duration decimal complex list words ragged record"

    @staticmethod
    def read(output):
        import json
        from pathlib import Path

        import pyarrow.parquet as pq

        def rows_in(folder):
            files = sorted(Path(output).glob(f"{folder}/*/*.parquet"))
            return [row for file in files for row in pq.ParquetFile(file).read().to_pylist()]

        info, rows = json.loads(Path(output, "meta/info.json").read_text()), rows_in("data")
        episodes = rows_in("meta/episodes")
        assert [row["index"] for row in rows] == list(range(info["total_frames"]))
        assert [episode["episode_index"] for episode in episodes] == list(range(info["total_episodes"]))
        for split, span in info["splits"].items():
            for episode in episodes[slice(*map(int, span.split(":")))]:
                for frame, row in enumerate(
                    rows[episode["dataset_from_index"] : episode["dataset_to_index"]]
                ):
                    assert (row["episode_index"], row["frame_index"]) == (episode["episode_index"], frame)
                    row.update(_source=episode["source"], _split=split)
        return rows


def write_episode(path, steps, *, compressed=False):
    """Write an episode as ALOHA does. Each frame has its own brightness, so that a shift of one shows."""
    random = np.random.default_rng(steps)
    levels = 20 + (np.arange(steps) * 37 + steps) % 180
    frames = (levels[:, None, None, None] + np.zeros((32, 48, 1)) + [0, 15, 30]).astype("u1")
    columns = {name: random.random((steps, 14), "f4") for name in ("action", "observations/qpos")}
    stored = frames
    if compressed:
        stored = np.zeros((steps, 1000 + steps), "u1")
        for row, frame in zip(stored, frames, strict=True):
            Image.fromarray(frame).save(file := io.BytesIO(), "JPEG")
            row[: file.tell()] = np.frombuffer(file.getvalue(), "u1")
    write_h5(path, columns | {"observations/images/top": stored})
    return {"action": columns["action"], "observation.state": columns["observations/qpos"], TOP: frames}


@pytest.fixture
def episodes(tmp_path):
    return [write_episode(tmp_path / f"in/episode_{at}.hdf5", steps) for at, steps in enumerate((11, 1, 6))]


def to_lerobot(data, output, options=(), **keywords):
    export(data, output, "lerobot", sink_options={"fps": 50, **dict(options)}, **keywords)
    return json.loads((output / "meta/info.json").read_text())


def joined(episodes, name):
    return np.concatenate([episode[name] for episode in episodes])


@pytest.mark.parametrize("codec", ["av1", "h264"])
@pytest.mark.parametrize("shard_size", [None, 15_000], ids=["whole", "across_shards"])
def test_each_episode_has_one_video_with_a_frame_at_each_timestamp(episodes, tmp_path, codec, shard_size):
    info = to_lerobot(tmp_path / "in", out := tmp_path / "out", {"codec": codec}, shard_size=shard_size)
    rows, records = pd.read_parquet(out / "data"), pd.read_parquet(out / "meta/episodes")
    assert records["source"].tolist() == [f"episode_{at}.hdf5" for at in range(3)]
    for at, episode in enumerate(episodes):
        place = {name: records[f"videos/{TOP}/{name}"][at] for name in ("chunk_index", "file_index")}
        with av.open(out / info["video_path"].format(video_key=TOP, **place)) as video:
            frames = list(video.decode())
            assert "Lossy" in video.metadata["comment"]
        assert_allclose(
            [frame.time for frame in frames], rows["timestamp"][rows["episode_index"] == at], atol=1e-5
        )
        assert_allclose(
            [frame.to_ndarray(format="rgb24") for frame in frames], episode[TOP].astype(int), atol=8
        )
    assert info["features"][TOP]["info"]["video.codec"] == codec
    assert "Video is lossy" in (out / "README.md").read_text()


@pytest.mark.parametrize("video", [True, False])
def test_our_reader_gives_back_the_episodes_and_pictures_are_exact(episodes, tmp_path, video):
    to_lerobot(tmp_path / "in", tmp_path / "out", {"video": video, "task": "Fold"}, shard_size=15_000)
    back = convert(tmp_path / "out", tmp_path / "back", shard_size=10_000)
    for name in ("action", "observation.state"):
        assert_array_equal(back[name], joined(episodes, name), strict=True)
    assert_allclose(back[TOP], joined(episodes, TOP).astype(int), atol=8 * video)
    assert set(back["task"]) == {"Fold"}
    assert back.constants("out/episode_000002")["@source"] == "episode_2.hdf5"
    assert not verify(tmp_path / "back")


@pytest.mark.parametrize("video", [True, False])
def test_padded_jpegs_are_a_camera(tmp_path, video):
    episodes = [write_episode(tmp_path / f"in/{steps}.hdf5", steps, compressed=True) for steps in (3, 4)]
    info = to_lerobot(tmp_path / "in", tmp_path / "out", {"video": video})
    assert info["features"][TOP]["shape"] == [32, 48, 3]
    assert_allclose(
        convert(tmp_path / "out", tmp_path / "back")[TOP], joined(episodes, TOP).astype(int), atol=8
    )


def test_statistics_cover_all_frames_after_an_append(episodes, tmp_path):
    to_lerobot(tmp_path / "in/episode_0.hdf5", out := tmp_path / "out", shard_size=15_000)
    assert to_lerobot(tmp_path / "in", out, mode="append")["splits"] == {"train": "0:3"}
    statistics = json.loads((out / "meta/stats.json").read_text())
    pixels = joined(episodes, TOP).reshape(-1, 3, 1, 1) / 255
    for name, values in {
        "action": joined(episodes, "action"),
        TOP: pixels,
        "index": np.arange(18)[:, None],
    }.items():
        assert statistics[name]["count"] == [18]
        for measure in ("min", "max", "mean", "std"):
            assert_allclose(
                statistics[name][measure], getattr(values.astype(float), measure)(axis=0), strict=True
            )
        assert (statistics[name]["q01"] <= np.quantile(values, 0.1, axis=0)).all()
    assert_allclose(convert(out, tmp_path / "back")[TOP], joined(episodes, TOP).astype(int), atol=8)


def test_a_column_gives_tasks_and_one_with_a_reserved_name_is_kept(tmp_path):
    (source := tmp_path / "a.csv").write_text("task,index\nlift,7\ndrop,8\nlift,9\n")
    to_lerobot(source, tmp_path / "out")
    tasks, rows = pd.read_parquet(tmp_path / "out/meta/tasks.parquet"), pd.read_parquet(tmp_path / "out/data")
    assert [tasks.iloc[index].name for index in rows["task_index"]] == ["lift", "drop", "lift"]
    assert rows["original.index"].tolist() == [7, 8, 9]
    to_lerobot(tmp_path / "out", tmp_path / "again")
    assert pd.read_parquet(tmp_path / "again/data")["original.index"].tolist() == [7, 8, 9]


def test_an_export_to_an_object_store_reads_back_from_there(episodes, tmp_path, bucket):
    export(tmp_path / "in", f"{bucket}/out", "lerobot", sink_options={"fps": 50}, shard_size=30_000)
    back = convert(f"{bucket}/out", tmp_path / "back")
    assert_allclose(back[TOP], joined(episodes, TOP).astype(int), atol=8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "fps=50"),
        ({"fps": 50, "cameras": "action"}, "camera 'action'"),
        ({"fps": 50, "names": "action:observation.state"}, "two columns"),
        ({"fps": 50, "names": "observations/images/top:../top"}, "cannot be named"),
        ({"fps": 50, "task_column": "action"}, "no column of text"),
    ],
)
def test_wrong_options_are_refused_before_any_work(episodes, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        export(tmp_path / "in", tmp_path / "out", "lerobot", performed := [], sink_options=options)
    assert "convert" not in {unit.kind for unit in performed}


def test_an_append_must_match_and_shuffled_rows_make_no_episodes(episodes, tmp_path):
    first, second = (tmp_path / f"in/episode_{at}.hdf5" for at in (0, 1))
    to_lerobot({"train": first, "test": second}, out := tmp_path / "out")
    for options, message in [({"fps": 30}, "50 frames"), ({"video": False}, TOP), ({}, "split train")]:
        with pytest.raises(UsageError, match=message):
            to_lerobot(tmp_path / "in/episode_2.hdf5", out, options, mode="append")
    with pytest.raises(UsageError, match="not together"):
        to_lerobot(sm.read(tmp_path / "in").shuffle(seed=0), tmp_path / "shuffled")


def test_an_export_with_no_rows_reads_back_as_none(tmp_path):
    folder, out = write_numbered(tmp_path / "in", [2]), tmp_path / "out"
    export(folder, out, "lerobot", where="n < 0", sink_options={"fps": 10})
    assert len(convert(out, tmp_path / "back")) == 0
