import struct

import av
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import wavfile

from shardmill.outcomes import JobError
from support import convert, verify
from support.contract import ReaderContract
from support.media import check_cuts_fail, failure_of, notes_of

pytestmark = pytest.mark.filterwarnings("ignore::scipy.io.wavfile.WavFileWarning")

SOUND = np.random.default_rng(0).uniform(-0.5, 0.5, (24_000, 2))


class TestWav(ReaderContract):
    reader, suffix, rows_in_a_file = "audio", ".wav", 1

    def write(self, path, numbers, length=500):
        wavfile.write(path, 8000, np.full(length, numbers[0], "i2"))

    def write_wider(self, path, numbers):
        self.write(path, numbers, 600)

    def numbers(self, dataset):
        return [int(samples[0]) for samples in dataset["samples"]]


def write_with_ffmpeg(path, codec, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate=16_000, layout="stereo")
        frame = av.AudioFrame.from_ndarray((SOUND * 32768).astype("i2").reshape(1, -1), "s16", "stereo")
        frame.sample_rate = 16_000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
@pytest.mark.parametrize(("channels", "kind"), [(0, "WAV"), (slice(None), "WAVEX"), (slice(None), "RF64")])
def test_wav_samples_are_those_of_scipy(tmp_path, out, subtype, channels, kind):
    soundfile.write(path := tmp_path / "a.wav", SOUND[:999, channels], 22_050, subtype, format=kind)
    row = convert(path, out)[0]
    assert_array_equal(row["samples"], wavfile.read(path)[1], strict=True)
    assert row["sample_rate"] == 22_050
    assert verify(out) == []


def test_samples_of_64_bits_are_kept(tmp_path, out):
    wavfile.write(path := tmp_path / "a.wav", 8000, samples := np.array([2**62 + 1, -1], "i8"))
    assert_array_equal(convert(path, out)[0]["samples"], samples, strict=True)
    assert verify(out) == []


@pytest.mark.parametrize(
    "name",
    [
        "a.wav",
        "a.rf64",
        "a.w64",
        "a.aiff",
        "a.au",
        "a.caf",
        "NIST.sph",
        "a.flac",
        "a.ogg",
        "OGG.opus",
        "a.mp3",
    ],
)
def test_each_format_converts_whole_and_fails_when_cut(tmp_path, out, name):
    kind = name.partition(".")[0].strip("a") or None
    soundfile.write(path := tmp_path / name, SOUND, 16_000, "OPUS" if kind == "OGG" else None, format=kind)
    samples = convert(path, out)[0]["samples"]
    assert_allclose(samples, soundfile.read(path, dtype=samples.dtype.name)[0], atol=1e-6)
    assert verify(out) == []
    size = path.stat().st_size
    check_cuts_fail(path, [6, 30, size // 8 * 4, size - 40])


def test_cuts_between_pages_and_frames_fail(tmp_path):
    for name, mark in (("a.ogg", b"OggS"), ("a.flac", b"\xff\xf8")):
        soundfile.write(path := tmp_path / name, SOUND, 16_000)
        check_cuts_fail(path, [path.read_bytes().rindex(mark)])


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [("a.m4a", "aac", {}), ("a.aac", "aac", {}), ("a.mp3", "mp3", {"write_xing": "0"})],
)
def test_ffmpeg_reads_what_libsndfile_cannot(tmp_path, out, name, codec, options):
    path = write_with_ffmpeg(tmp_path / name, codec, **options)
    with av.open(path) as container:
        expected = np.hstack([frame.to_ndarray() for frame in container.decode(audio=0)]).T
    assert_array_equal(convert(path, out)[0]["samples"], expected, strict=True)
    clips = convert(path, tmp_path / "clips", reader_options={"clip": "0.4"})["samples"]
    assert_array_equal(np.concatenate(clips), expected)
    assert {len(clip) for clip in clips[:-1]} == {6400}
    check_cuts_fail(path, [path.stat().st_size - 41])


@pytest.mark.parametrize("second", ["1.ogg", "2.ogg"], ids=["same serial number", "another"])
def test_chained_ogg_streams_are_all_read(tmp_path, out, second):
    for name in ("1.ogg", "2.ogg"):
        soundfile.write(tmp_path / name, SOUND, 16_000)
    (path := tmp_path / "both.ogg").write_bytes(
        (tmp_path / "1.ogg").read_bytes() + (tmp_path / second).read_bytes()
    )
    assert len(convert(path, out)[0]["samples"]) > 1.95 * len(SOUND)


def test_a_wav_written_to_a_pipe_is_whole_and_an_unclosed_one_is_named(tmp_path, out):
    soundfile.write(path := tmp_path / "a.wav", SOUND, 16_000)
    data = path.read_bytes()
    path.write_bytes(data[:40] + struct.pack("<I", 0xFFFFFFFF) + data[44:])
    assert convert(path, out)[0]["samples"].shape == SOUND.shape
    path.write_bytes(data[:40] + bytes(4) + data[44:])
    assert "not closed" in failure_of(path, tmp_path / "other")


def test_files_of_different_sample_types_share_one_scale(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    for subtype in ("FLOAT", "PCM_16", "PCM_24", "PCM_U8"):
        soundfile.write(folder / f"{subtype}.wav", SOUND[:99], 8000, subtype)
    expected = [soundfile.read(path)[0] for path in sorted(folder.iterdir())]
    assert_array_equal(convert(folder, out)["samples"], np.stack(expected), strict=True)
    assert "full scale of 1" in notes_of(folder)
    assert verify(out) == []


def test_another_scale_is_not_appended(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    soundfile.write(folder / "a.wav", SOUND[:99], 8000, "PCM_16")
    convert(folder, out)
    soundfile.write(folder / "b.wav", SOUND[:99], 8000, "FLOAT")
    with pytest.raises(JobError, match="another scale"):
        convert(folder, out, mode="append")


def test_clips_hold_every_sample_with_its_time(tmp_path, out):
    soundfile.write(path := tmp_path / "a.flac", SOUND, 16_000)
    dataset = convert(path, out, reader_options={"clip": "0.4", "dtype": "float32"})
    expected = soundfile.read(path, dtype="float32")[0]
    assert_array_equal(np.concatenate(dataset["samples"]), expected, strict=True)
    assert list(dataset["time"]) == [0, 0.4, 0.8, 1.2]


def test_a_file_with_no_samples_is_an_empty_row(tmp_path, out):
    soundfile.write(path := tmp_path / "a.wav", SOUND[:0], 8000)
    assert convert(path, out)[0]["samples"].shape == (0, 2)


def test_a_bomb_is_refused_from_its_header(tmp_path, out):
    soundfile.write(path := tmp_path / "a.flac", np.zeros(9000), 8000)
    data = path.read_bytes()
    path.write_bytes(data[:22] + b"\xff" * 4 + data[26:])
    assert "max_expansion" in failure_of(path, out)


@pytest.mark.corpus
def test_public_sound(corpus, tmp_path):
    for path in (corpus / "audio").iterdir():
        (rate, samples), row = wavfile.read(path), convert(path, tmp_path / path.stem)[0]
        assert_array_equal(row["samples"], samples.astype(samples.dtype.newbyteorder("=")), strict=True)
        assert row["sample_rate"] == rate


@pytest.mark.parametrize("options", [{}, {"subtype": "ULAW"}, {"endian": "BIG"}, {"format": "AIFF"}])
def test_sound_past_the_length_in_the_header_is_not_dropped(tmp_path, options):
    soundfile.write(path := tmp_path / "a.wav", SOUND, 16_000, **options)
    data = path.read_bytes()
    for at, more in enumerate([data, data[-9000:], bytes(5000) + data[-9000:]]):
        path.write_bytes(data + more)
        assert "past the length" in failure_of(path, tmp_path / f"out{at}")


@pytest.mark.parametrize(
    "trailer", [b"LIST" + struct.pack("<I", 9001) + b"x" * 9001, b"ID3\4" + b"x" * 9000, bytes(9000), b"junk"]
)
def test_tags_and_padding_may_follow_the_sound(tmp_path, out, trailer):
    soundfile.write(path := tmp_path / "a.wav", SOUND, 16_000)
    path.write_bytes(path.read_bytes() + trailer)
    assert convert(path, out)[0]["samples"].shape == SOUND.shape


def test_mp3_files_joined_end_to_end_are_all_read(tmp_path, out):
    soundfile.write(path := tmp_path / "a.mp3", SOUND, 16_000)
    path.write_bytes(path.read_bytes() * 2)
    assert len(convert(path, out)[0]["samples"]) >= 2 * len(SOUND)
