import io
import json
import subprocess
import tarfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from support import convert, verify
from support.contract import ReaderContract
from support.media import check_cuts_fail, failure_of, notes_of, rows_of


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return path


def png(pixels):
    Image.fromarray(pixels).save(sink := io.BytesIO(), "PNG")
    return sink.getvalue()


def npy(values):
    np.save(sink := io.BytesIO(), values)
    return sink.getvalue()


class TestTar(ReaderContract):
    reader, suffix = "webdataset", ".tar"

    def write(self, path, numbers, extensions=("cls",)):
        write_tar(path, [(f"{at}.{e}", b"%d" % n) for at, n in enumerate(numbers) for e in extensions])

    def write_wider(self, path, numbers):
        self.write(path, numbers, ("cls", "txt"))

    def numbers(self, dataset):
        return list(dataset["cls"])


class TestGzippedTar(TestTar):
    suffix = ".tar.gz"


def test_members_are_decoded_by_extension(tmp_path, out):
    pixels, vector = np.arange(24, dtype="u1").reshape(2, 4, 3), np.array([1j, 2], "c8")
    members = {"seg.PNG": png(pixels), "npy": npy(vector), "json": b'{"a": [1]}', "txt": "é".encode()}
    members |= {"cls": b"3\n", "pyd": b"\x80\x04K\x01."}
    path = write_tar(tmp_path / "a.tar", [(f"v1.0/x.{name}", data) for name, data in members.items()])
    row = convert(path, out)[0]
    assert_array_equal(row["seg.png"], pixels, strict=True)
    assert_array_equal(row["npy"], vector, strict=True)
    assert [row[name] for name in ("__key__", "txt", "cls", "pyd")] == ["v1.0/x", "é", 3, members["pyd"]]
    assert list(row["json"]["a"]) == [1]
    assert ".pyd are kept as bytes" in notes_of(path)
    (kept,) = rows_of(convert(path, tmp_path / "kept", reader_options={"decode": "false"}))
    assert kept == {"__key__": "v1.0/x", **{name.lower(): data for name, data in members.items()}}


def test_late_changes_of_shape_type_and_members_lose_nothing(tmp_path, out):
    members = []
    for n in range(30):
        members.append((f"{n}.json", json.dumps({"score": n if n < 20 else n + 0.5}).encode()))
        members += [(f"{n}.png", png(np.full((2 + n // 20, 3), n, "u1")))] * (n != 25)
    dataset = convert(write_tar(tmp_path / "a.tar", members), out)
    assert list(dataset["json"]["score"][19:21]) == [19, 20.5]
    assert [dataset[n]["png"].shape for n in (0, 29)] == [(2, 3), (3, 3)]
    assert dataset[25]["png"] is None
    assert verify(out) == []


def test_arrays_are_never_rounded_to_agree(tmp_path, out):
    members = [(f"{n}.npy", npy(np.full(40_000, 2**60 + 1, "i8" if n < 14 else "f8"))) for n in range(21)]
    assert "no type is exact" in failure_of(write_tar(tmp_path / "a.tar", members), out)


def test_a_tar_made_by_tar_keeps_its_loose_files_as_constants(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    for name in ("README", "a.txt", "a.cls", "b" * 120 + ".txt"):
        (folder / name).write_text("1")
    names = sorted(path.name for path in folder.iterdir())
    subprocess.run(["tar", "-cf", tmp_path / "a.tar", "-C", folder, *names], check=True)
    dataset = convert(tmp_path / "a.tar", out)
    assert [(row["__key__"], row["cls"]) for row in rows_of(dataset)] == [("a", 1), ("b" * 120, None)]
    assert dataset.constants("a.tar") == {"README": b"1"}


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([("a.txt", b""), ("b.txt", b""), ("a.cls", b"1")], "--sort=name"),
        ([("a.txt", b""), ("a.txt", b"")], "two of its members"),
        ([("a.npy", npy(np.array([{}], object)))], "a.npy cannot be decoded"),
        ([("a.png", png(np.eye(99, dtype="u1"))[:70])], "a.png cannot be decoded"),
    ],
)
def test_faults_name_their_cause(tmp_path, out, members, cause):
    assert cause in failure_of(write_tar(tmp_path / "a.tar", members), out)


def test_a_cut_at_any_block_fails(tmp_path):
    path = write_tar(tmp_path / "a.tar", [(f"{n}.txt", b"x" * 600) for n in range(3)])
    check_cuts_fail(path, [100, *range(512, 3 * 1536 + 1, 512), 1600])


def test_archives_joined_end_to_end_are_not_read_in_part(tmp_path, out):
    path = write_tar(tmp_path / "a.tar", [("a.txt", b"x")])
    path.write_bytes(path.read_bytes() * 2)
    assert "--concatenate" in failure_of(path, out)


def test_a_bomb_is_refused_from_its_header(tmp_path, out):
    header = tarfile.TarInfo("a.bin")
    header.size = 1 << 40
    (path := tmp_path / "a.tar").write_bytes(header.tobuf() + bytes(2048))
    assert "max_expansion" in failure_of(path, out)


def test_loose_files_of_one_name_are_all_kept(tmp_path, out):
    path = write_tar(tmp_path / "a.tar", [("README", b"1"), ("a.txt", b""), ("README", b"2")])
    assert convert(path, out).constants("a.tar") == {"README": b"1", "README#2": b"2"}
    assert verify(out) == []
