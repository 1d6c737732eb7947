import av
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support import convert, verify
from support.contract import ReaderContract
from support.media import check_cuts_fail, failure_of, notes_of, shards_in

_TEXTURE = np.random.default_rng(0).integers(0, 255, (8, 30, 3), np.uint8).repeat(4, 0).repeat(4, 1)
MOVING = [np.ascontiguousarray(_TEXTURE[:, shift : shift + 48]) for shift in range(60)]


def write_video(
    path, frames, codec="libx264", stored="yuv420p", given="rgb24", muxer=None, turn=0, flips=(), **options
):
    with av.open(path, "w", options=muxer) as container:
        stream = container.add_stream(codec, rate=25, options={"g": "10", "threads": "1", **options})
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], stored
        if turn or flips:
            stream.set_display_rotation(turn, *flips)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, given)))
        container.mux(stream.encode(None))
    return path


def decoded(path):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


class TestMatroska(ReaderContract):
    reader, suffix, splits_files, rows_in_a_large_file = "video", ".mkv", True, 100

    def write(self, path, numbers, height=8):
        write_video(path, [np.full((height, 12), n, "u1") for n in numbers], "ffv1", "gray", "gray")

    def write_wider(self, path, numbers):
        self.write(path, numbers, 10)

    def numbers(self, dataset):
        return [int(frame.flat[0]) for frame in dataset["frame"]]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {}),
        ("a.mp4", "libx264", {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}),
        ("a.mp4", "libx264", {"x264-params": "intra-refresh=1:bframes=0:ref=1"}),
        ("a.mkv", "libx265", {"x265-params": "log-level=none:keyint=10:pools=none", "preset": "ultrafast"}),
        ("a.webm", "libvpx-vp9", {"deadline": "realtime"}),
        ("a.mov", "mpeg4", {"bf": "2"}),
    ],
)
def test_shards_give_the_frames_of_one_pass(tmp_path, out, name, codec, options):
    frames = [np.tile(frame, (3, 3, 1)) for frame in MOVING]  # The x265 encoder crashes on tiny frames.
    path, performed = write_video(tmp_path / name, frames, codec, **options), []
    dataset = convert(path, out, performed, shard_size=450_000)
    assert shards_in(performed) > 2
    assert_array_equal(dataset["frame"], decoded(path), strict=True)
    assert list(dataset["frame_index"]) == list(range(60))
    assert_allclose(dataset["time"], np.arange(60) / 25)
    assert verify(out) == []


@pytest.mark.parametrize(
    ("name", "codec", "muxer"),
    [
        ("a.mp4", "mpeg4", {}),
        ("a.mp4", "mpeg4", {"movflags": "faststart"}),
        ("a.mkv", "mpeg4", {}),
        ("a.avi", "mpeg4", {}),
        ("a.flv", "flv", {}),
        ("a.wmv", "wmv2", {}),
        ("a.y4m", "rawvideo", {}),
    ],
)
def test_each_container_converts_whole_and_fails_when_cut(tmp_path, out, name, codec, muxer):
    path = write_video(tmp_path / name, MOVING, codec, muxer=muxer)
    assert_array_equal(convert(path, out)["frame"], decoded(path))
    with av.open(path) as container:
        boundary = [packet.pos for packet in container.demux() if packet.size][30]
    check_cuts_fail(path, {20, boundary + 50} | ({boundary} if name != "a.y4m" else set()))


@pytest.mark.parametrize(
    ("name", "muxer"), [("a.mp4", {"movflags": "frag_keyframe+empty_moov"}), ("a.mpg", {})]
)
def test_streamed_containers_fail_when_cut_inside_a_packet(tmp_path, out, name, muxer):
    path = write_video(tmp_path / name, MOVING, "mpeg2video", muxer=muxer)
    assert_array_equal(convert(path, out)["frame"], decoded(path))
    check_cuts_fail(path, [path.stat().st_size // 2 + 99])


@pytest.mark.parametrize(("stored", "shape"), [("gray16le", (8, 12)), ("gbrp16le", (8, 12, 3))])
def test_deep_frames_keep_their_bits(tmp_path, out, stored, shape):
    frames = np.random.default_rng(0).integers(0, 65535, (3, *shape), np.uint16)
    path = write_video(tmp_path / "a.mkv", frames, "ffv1", stored, stored)
    assert_array_equal(convert(path, out)["frame"], frames, strict=True)


def test_frames_are_turned_upright(tmp_path, out):
    path = write_video(tmp_path / "a.mp4", MOVING[:3], turn=-90)
    assert_array_equal(convert(path, out)["frame"], np.rot90(decoded(path), -1, (1, 2)))
    assert_array_equal(convert(path, tmp_path / "raw", raw=True)["frame"], decoded(path))
    assert convert(path, tmp_path / "small", reader_options={"size": "10x20"})["frame"].shape == (
        3,
        20,
        10,
        3,
    )


def test_every_nth_frame_is_the_same_in_any_shards(tmp_path, out):
    path = write_video(tmp_path / "a.mp4", MOVING)
    dataset = convert(path, out, shard_size=8000, reader_options={"every": "7"})
    assert_array_equal(dataset["frame"], decoded(path)[::7])
    assert list(dataset["frame_index"]) == list(range(0, 60, 7))


def test_a_playlist_does_not_lead_to_other_files(tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.mp4", MOVING[:3])
    (path := tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    assert "no known format" in failure_of(path, out)


def test_a_bomb_is_refused_from_its_header(tmp_path, out):
    path = write_video(tmp_path / "a.avi", [np.zeros((16, 16), "u1")] * 9, "ffv1", "gray", "gray")
    path.write_bytes(path.read_bytes().replace(b"\x10\0\0\0" * 2, (16_000).to_bytes(4, "little") * 2))
    assert "max_expansion" in failure_of(path, out)


@pytest.mark.corpus
def test_public_video(corpus, out):
    (path,) = (corpus / "video").iterdir()
    dataset = convert(path, out)
    with av.open(path) as container:
        for index, frame in enumerate(container.decode(video=0)):
            assert np.array_equal(dataset[index]["frame"], frame.to_ndarray(format="rgb24"))
    assert len(dataset) == index + 1
    assert "audio tracks are left out" in notes_of(path)


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
@pytest.mark.parametrize("axis", [1, 2])
def test_frames_that_are_shown_mirrored_are_mirrored(tmp_path, out, turn, axis):
    path = write_video(tmp_path / "a.mp4", MOVING[:3], turn=turn, flips=(axis == 2, axis == 1))
    assert_array_equal(
        convert(path, out)["frame"], np.flip(np.rot90(decoded(path), turn // 90, (1, 2)), axis)
    )


@pytest.mark.parametrize(("fullrange", "expected"), [("off", (209, 109, 39)), ("on", (198, 109, 48))])
def test_colours_follow_the_matrix_and_range_that_the_file_names(tmp_path, out, fullrange, expected):
    planes = np.full((16, 16, 3), (123, 88, 176), "u1").transpose(2, 0, 1).copy()
    with av.open(path := tmp_path / "a.mp4", "w") as container:
        options = {"qp": "0", "x264-params": f"colormatrix=bt709:fullrange={fullrange}"}
        stream = container.add_stream("libx264", rate=25, options=options)
        stream.height, stream.width, stream.pix_fmt = 16, 16, "yuv444p"
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv444p")), *stream.encode(None)])
    assert_allclose(convert(path, out)["frame"][0, 0, 0], expected, atol=2)
