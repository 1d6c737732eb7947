"""SigMF recordings give the samples that the sigmf library reads."""

import json
import os
import zipfile

import numpy as np
import pytest
import sigmf

from shardmill import JobError, UsageError
from support import convert, verify

DATATYPES = {"cf32_le": "<f4", "cf32_be": ">f4", "ci16_le": "<i2", "ci8": "i1", "cu8": "u1"}
DATATYPES |= {"rf32_le": "<f4", "ri16_be": ">i2", "ru16_le": "<u2"}


def record(stem, values, datatype="cf32_le", annotations=(), captures=((0, {}),), **fields):
    values.tofile(f"{stem}.sigmf-data")
    fields = {f"core:{name}": value for name, value in {"datatype": datatype, **fields}.items()}
    recording = sigmf.SigMFFile(data_file=f"{stem}.sigmf-data", global_info=fields)
    for start, metadata in captures:
        recording.add_capture(start, metadata)
    for start, count, label in annotations:
        recording.add_annotation(start, count, {"core:label": label})
    recording.tofile(f"{stem}.sigmf-meta", overwrite=True)
    return recording


@pytest.mark.parametrize("datatype", DATATYPES)
def test_samples_are_those_of_the_library(tmp_path, out, datatype):
    rng = np.random.default_rng(list(datatype.encode()))
    channels, frame = int(rng.integers(1, 3)), int(rng.integers(2, 50))
    values = rng.integers(-100, 100, 2 * channels * frame * 30).astype(DATATYPES[datatype])
    record(tmp_path / "a", values, datatype, num_channels=channels, sample_rate=1e6)
    dataset = convert(tmp_path, out, reader_options={"frame": frame}, shard_size=2000)
    expected = sigmf.fromfile(tmp_path / "a.sigmf-meta").read_samples()
    np.testing.assert_array_equal(
        dataset["samples"], expected.reshape(-1, frame, *expected.shape[1:]), strict=True
    )
    assert dataset.constants("a.sigmf-meta")["@core:sample_rate"] == 1e6
    assert verify(out) == []


def test_wide_samples_are_not_rounded_and_raw_ones_are_not_scaled(tmp_path):
    record(tmp_path / "a", np.array([2**31 - 1, -5], "<i4"), "ci32_le")
    for raw, scale in [(True, 1), (False, 2**31)]:
        dataset = convert(tmp_path / "a.sigmf-meta", tmp_path / f"{raw}", raw=raw)
        assert dataset["samples"].tolist() == [[(2**31 - 1 - 5j) / scale]]


def test_a_frame_has_the_labels_that_overlap_it_and_the_last_may_be_short(tmp_path, out):
    annotations = [(5, 6, "wifi"), (10, 10, "radar"), (12, 2, "radar"), (25, None, "noise")]
    captures = [(0, {"core:frequency": 1e9}), (30, {"core:frequency": 2e9})]
    record(tmp_path / "a", np.arange(90, dtype="<f4"), annotations=annotations, captures=captures)
    dataset = convert(tmp_path, out, reader_options={"frame": 10}, shard_size=200)
    table = dataset.to_arrow().to_pydict()
    assert table["labels"] == [["wifi"], ["wifi", "radar"], ["noise"], [], []]
    assert (table["sample_start"], table["frequency"]) == ([0, 10, 20, 30, 40], [1e9] * 3 + [2e9] * 2)
    assert np.concatenate(list(dataset["samples"])).view("f4").tolist() == list(range(90))
    assert len(json.loads(dataset.constants("a.sigmf-meta")["@annotations"])) == 4


@pytest.mark.parametrize("named", ["a.sigmf", "a.zip", "a.sigmf-data", "a.sigmf-meta a.sigmf-data"])
def test_a_recording_is_read_once_however_it_is_given(tmp_path, out, named):
    record(tmp_path / "a", np.arange(8, dtype="<f4")).archive(tmp_path / "a.sigmf")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("a.sigmf-meta", "a.sigmf-data"):
            archive.write(tmp_path / name, f"day/{name}")
    dataset = convert([tmp_path / name for name in named.split()], out)
    assert dataset["samples"].tolist() == [[1j, 2 + 3j, 4 + 5j, 6 + 7j]]
    assert verify(out) == []


def test_headers_among_the_samples_of_another_file_are_skipped(tmp_path, out):
    (tmp_path / "x.bin").write_bytes(b"HEAD\x01\x02HD\x03\x04END")
    fields = {"core:datatype": "ru8", "core:dataset": "x.bin", "core:trailing_bytes": 3}
    captures = [{"core:sample_start": at, "core:header_bytes": size} for at, size in [(0, 4), (2, 2)]]
    (tmp_path / "a.sigmf-meta").write_text(json.dumps({"global": fields, "captures": captures}))
    assert convert(tmp_path, out, raw=True)["samples"].tolist() == [[1, 2, 3, 4]]
    fields["core:dataset"] = "../x.bin"
    (tmp_path / "a.sigmf-meta").write_text(json.dumps({"global": fields}))
    with pytest.raises(JobError, match="not the name of a file beside it"):
        convert(tmp_path, out, mode="overwrite")


@pytest.mark.parametrize(("size", "cause"), [(30, "end before"), (24, "sha512"), (None, "missing")])
def test_lost_samples_fail_the_recording(tmp_path, out, size, cause):
    record(tmp_path / "a", np.arange(8, dtype="<f4"))
    data = tmp_path / "a.sigmf-data"
    os.truncate(data, size) if size else data.unlink()
    with pytest.raises(JobError, match=f"a.sigmf-meta.*{cause}"):
        convert(tmp_path, out)


def test_a_change_to_the_samples_alone_is_a_change(tmp_path, out):
    (tmp_path / "a.sigmf-meta").write_text(json.dumps({"global": {"core:datatype": "rf32_le"}}))
    for values in ([1.0, 2.0], [3.0, 4.0, 5.0]):
        np.array(values, "<f4").tofile(tmp_path / "a.sigmf-data")
        assert convert(tmp_path, out, mode="sync")["samples"][0].tolist() == values


@pytest.mark.parametrize("unpacked", ["in/a", "in/a/a"])
def test_an_archive_beside_its_unpacked_copy_is_a_question(tmp_path, out, unpacked):
    (tmp_path / unpacked).parent.mkdir(parents=True)
    record(tmp_path / unpacked, np.arange(8, dtype="<c8")).archive(tmp_path / "in/a.sigmf")
    with pytest.raises(UsageError, match="may hold the same rows"):
        convert(tmp_path / "in", out)
    assert len(convert(tmp_path / "in/*.sigmf", out)) == 1
    (tmp_path / "in/a.sigmf").unlink()
    with pytest.raises(UsageError, match="rows would repeat"):
        convert(tmp_path / "in", out, mode="append")
