"""The members of zip archives are inputs like files."""

import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.io
import zarr

from shardmill import JobError
from shardmill.storage.errors import UsageError
from support import convert, inspect, s3, verify, write_h5


def pack(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_netcdf(path, n):
    with scipy.io.netcdf_file(path, "w") as file:
        file.createDimension("step", len(n))
        file.createVariable("n", "i4", ("step",))[:] = n


WRITERS = {
    "h5": lambda path, n: write_h5(path, {"n": n}, shuffle=True),
    "nc": write_netcdf,
    "npz": lambda path, n: np.savez(path, n=n),
    "parquet": lambda path, n: pyarrow.parquet.write_table(pa.table({"n": n}), path),
    "csv": lambda path, n: path.write_text("\n".join(map(str, ["n", *n]))),
}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("method", "in_memory"), [(zipfile.ZIP_STORED, 0), (zipfile.ZIP_DEFLATED, 0), (zipfile.ZIP_LZMA, 1 << 20)]
)
def test_members_are_read_in_natural_order(tmp_path, out, monkeypatch, suffix, method, in_memory):
    monkeypatch.setattr("shardmill.storage.stores.archives._IN_MEMORY_BYTES", in_memory)
    members = {"README.md": "", f"__MACOSX/._2.{suffix}": "junk"}
    for name, first in [(f"day/10.{suffix}", 1000), (f"day/2.{suffix}", 0)]:
        WRITERS[suffix](path := tmp_path / f"file.{suffix}", np.arange(first, first + 1000))
        members[name] = path.read_bytes()
    dataset = convert(pack(tmp_path / "download", members, method), out, shard_size=3000)
    assert dataset["n"].tolist() == list(range(2000))
    assert dataset.sources == [f"download/day/2.{suffix}", f"download/day/10.{suffix}"]
    assert verify(out) == []


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("inside", ["", "run.zarr"])
@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_zipped_zarr_store_is_one_input(tmp_path, out, version, inside):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        values = np.arange(9)
        zarr.create_array(store, name=f"{inside}/data/n", data=values, chunks=(2,), zarr_format=version)
    dataset = convert(tmp_path, out)
    assert dataset[f"{inside}/data/n".lstrip("/")].tolist() == list(range(9))
    assert (dataset.sources, verify(out)) == (["a.zip"], [])


def test_an_archive_in_a_bucket(tmp_path, out, bucket):
    (folder := tmp_path / "in").mkdir()
    pack(folder / "a.zip", {"a.csv": "n\n1\n", "b.csv": "n\n2\n"})
    assert convert(s3.upload(folder, f"{bucket}/in"), out)["n"].tolist() == [1, 2]


def test_only_new_members_of_an_archive_made_again_are_appended(tmp_path, out):
    convert(pack(tmp_path / "a.zip", {"a.csv": "n\n1\n"}), out)
    pack(tmp_path / "a.zip", {"b.csv": "n\n2\n", "a.csv": "n\n1\n"})
    assert convert(tmp_path / "a.zip", out, mode="append")["n"].tolist() == [1, 2]
    pack(tmp_path / "a.zip", {"b.csv": "n\n3\n", "a.csv": "n\n1\n"}, zipfile.ZIP_STORED)
    assert convert(tmp_path / "a.zip", out, mode="sync")["n"].tolist() == [1, 3]


def test_what_is_unpacked_beside_its_archive_is_read_once(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    pack(folder / "a.zip", {"a.csv": "n\n1\n", "b.csv": "n\n2\n"})
    (folder / "a.csv").write_text("n\n1\n")
    assert sorted(convert(folder, out)["n"].tolist()) == [1, 2]
    (folder / "b.csv").write_text("n\n3\n")
    with pytest.raises(UsageError, match=r"a\.zip/b\.csv and .*in/b\.csv may hold the same rows"):
        convert(folder, out, mode="append")


def test_what_came_out_of_one_archive_is_no_copy_of_its_namesake_in_another(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    pack(folder / "1.zip", {"a.csv": "n\n1\n", "README": "first"})
    shutil.unpack_archive(pack(folder / "2.zip", {"a.csv": "n\n2\n"}), folder)
    (folder / "README").write_text("edited")
    assert convert(folder, out)["n"].tolist() == [1, 2]


@pytest.mark.parametrize("suffix", ["csv", "npz", "h5"])
def test_an_archive_inside_another_fails_by_name_and_can_be_skipped(tmp_path, out, suffix):
    WRITERS[suffix](path := tmp_path / f"a.{suffix}", np.arange(2))
    inner = pack(tmp_path / "inner.zip", {path.name: path.read_bytes()})
    outer = pack(tmp_path / "outer.zip", {each.name: each.read_bytes() for each in (path, inner)})
    with pytest.raises(JobError, match=r"outer\.zip/inner\.zip.*inside another: unpack"):
        convert(outer, out)
    assert convert(outer, out, on_error="skip").sources == [f"outer.zip/a.{suffix}"]


def test_a_small_archive_beside_the_data_does_not_choose_the_reader(tmp_path):
    write_h5(tmp_path / "a.h5", {"n": np.arange(9999)})
    pack(tmp_path / "code.zip", {"settings.json": "{}"})
    pack(tmp_path / "model.keras", {"model.weights.h5": "weights"})
    plan = inspect(tmp_path)
    assert (plan.reader, plan.files, plan.failures) == ("hdf5", 1, [])


@pytest.mark.parametrize(
    ("fault", "cause"), [("cut", "cut short"), ("flip", "damaged in its zip"), ("escape", "would leave")]
)
def test_a_bad_archive_fails_by_name_and_can_be_skipped(tmp_path, out, fault, cause):
    (folder := tmp_path / "in").mkdir()
    pack(folder / "good.zip", {"a.csv": "n\n1\n"})
    bad = pack(folder / "bad.zip", {"../" * (fault == "escape") + "a.csv": "n\n777\n"}, zipfile.ZIP_STORED)
    bad.write_bytes(
        {"cut": bad.read_bytes()[:-9], "flip": bad.read_bytes().replace(b"777", b"778")}.get(
            fault, bad.read_bytes()
        )
    )
    with pytest.raises(JobError, match=f"bad.zip.*{cause}"):
        convert(folder, out)
    assert convert(folder, out, on_error="skip")["n"].tolist() == [1]


def test_an_archive_may_not_expand_without_bound(tmp_path, out, monkeypatch):
    monkeypatch.setattr("shardmill.tasks.readers.settings.FREE_EXPANSION", 1 << 20)
    path = pack(tmp_path / "a.zip", {f"{n}.txt": "x" * 600_000 for n in range(3)})
    with pytest.raises(UsageError, match=r"a\.zip expands.*max_expansion"):
        convert(path, out)
    assert len(convert(path, out, reader_options={"max_expansion": 2000})) == 3


def test_a_folder_of_a_format_that_we_do_not_read_is_named(tmp_path, out):
    (tmp_path / "a.fits").write_bytes(b"SIMPLE  =                    T".ljust(2880))
    with pytest.raises(UsageError, match=r"a\.fits.*FITS"):
        convert(tmp_path, out)


def test_an_npz_file_with_no_suffix_is_still_one_input(tmp_path, out):
    with (tmp_path / "download").open("wb") as file:
        np.savez(file, x=np.arange(3), y=np.arange(3))
    assert convert(tmp_path, out).sources == ["download"]


def test_backups_in_an_archive_are_passed_over(tmp_path, out):
    content = write_h5(tmp_path / "a.h5", {"n": [1, 2]}).read_bytes()
    members = dict.fromkeys(["a.h5", "a.h5.bak", "a.h5~", "old.tmp/a.h5"], content)
    assert convert(pack(tmp_path / "all.zip", members), out).sources == ["all.zip/a.h5"]


def test_an_archive_that_is_unpacked_whole_in_any_folder_is_read_once(tmp_path, out):
    (tmp_path / "in").mkdir()
    archive = pack(tmp_path / "in/all.zip", {"a.csv": "n\n1\n", "day/b.csv": "n\n2\n"})
    convert(tmp_path / "in", out)
    shutil.unpack_archive(archive, tmp_path / "in/raw")
    assert convert(tmp_path / "in", out, mode="append")["n"].tolist() == [1, 2]
    assert convert(tmp_path / "in", out, mode="overwrite").sources == ["raw/a.csv", "raw/day/b.csv"]
    (tmp_path / "in/raw/day/b.csv").write_text("n\n3\n")
    with pytest.raises(UsageError, match="may hold the same rows"):
        convert(tmp_path / "in", out, mode="overwrite")
