"""Inputs that a reader lists, and the secrets in their URLs."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.storage.secrets import remove_secrets, secret_variable, secrets_of
from shardmill.tasks.formats import FORMATS
from support import cli, convert, inspect, paged_reader, run, verify
from support.datasets import numbers
from support.paged_reader import PagedReader, commit


@pytest.fixture(autouse=True)
def _registered():
    with mock.patch.dict(FORMATS, paged=paged_reader.FORMAT), mock.patch.dict(os.environ):
        yield


@pytest.fixture
def table(tmp_path):
    commit(tmp_path / "table", {"a": [0, 1], "b": [2]})
    return tmp_path / "table"


@pytest.mark.parametrize("spelling", ["{}", "paged://host{}"])
def test_a_table_goes_through_every_mode(table, out, spelling):
    address = spelling.format(table)
    assert inspect(address).reader == "paged"
    assert convert(address, out).sources == ["a", "b"]
    commit(table, {"a": [0, 1], "b": [2]})
    assert run(make_spec("convert", address, out)).state == "unchanged"
    commit(table, {"a": [0, 1], "b": [2], "c": [3]})
    assert convert(address, out, mode="append")["n"].tolist() == [0, 1, 2, 3]
    commit(table, {"a": [1], "b": [2], "c": [3]})
    with pytest.raises(sm.UsageError, match=r"changed \(a\).*sync"):
        convert(address, out, mode="append")
    commit(table, {"compacted": [1, 2, 3]}, keep_history=False)
    with pytest.raises(sm.UsageError, match="no longer has a, b, c"):
        convert(address, out, mode="append")
    assert convert(address, out, mode="sync")["n"].tolist() == [1, 2, 3]
    assert verify(out) == []


def test_a_table_that_has_moved_is_the_same_table(table, tmp_path, out):
    convert(table, out)
    commit(moved := table.rename(tmp_path / "moved"), {"a": [0, 1], "compacted": [2]})
    with pytest.raises(sm.UsageError, match="no longer has b"):
        convert(moved, out, mode="append")
    commit(moved, {"a": [0, 1], "b": [2], "c": [3]})
    assert convert(moved, out, mode="append")["n"].tolist() == [0, 1, 2, 3]
    assert verify(out) == []


def test_a_frame_reads_a_table(table, out):
    assert convert(table, out, where="n > 0")["n"].tolist() == [1, 2]
    both = sm.read(table).concat(sm.read(f"paged://host{table}"))
    assert both.head(9)["n"].tolist() == [0, 1, 2] * 2


@pytest.mark.parametrize("keep_history", [True, False])
def test_rows_of_two_versions_never_mix(table, out, keep_history):
    batches = PagedReader.batches

    def read_while_written(*arguments):
        rows = list(batches(*arguments))
        commit(table, {"a": [7], "b": [8]}, keep_history=keep_history)
        yield from rows

    with mock.patch.object(PagedReader, "batches", read_while_written):
        outcome = run(make_spec("convert", table, out, on_error="skip"))
    if keep_history:
        assert numbers(out) == [0, 1, 2]
    else:
        assert "is gone: run again" in outcome.message
        assert convert(table, out)["n"].tolist() == [7, 8]


def test_a_table_and_files_do_not_share_a_job(table, tmp_path, out):
    (tmp_path / "a.csv").write_text("n\n1\n")
    with pytest.raises(sm.UsageError, match="need different readers"):
        convert([table, tmp_path / "a.csv"], out)


def test_a_password_reaches_the_reader_and_nothing_else(table, tmp_path, out):
    (info := tmp_path / "site/paged-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: paged\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[shardmill.sources]\npaged = paged_reader:FORMAT\n")
    (info.parent / "paged_reader.py").write_text(Path(paged_reader.__file__).read_text())
    environment = os.environ | {"PYTHONPATH": str(info.parent)}
    commit(table, {"a": [0]}, password="hunter/2")

    refused = cli("convert", f"paged://me:hunter3@host{table}", "-o", out, env=environment)
    assert "the password *** is wrong" in refused.stderr
    done = cli("convert", f"paged://me:hunter%2F2@host{table}", "-o", out, env=environment)
    assert numbers(out) == [0]
    assert "hunter" not in refused.stdout + refused.stderr + done.stdout + done.stderr
    assert not [path for path in out.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]

    os.environ[secret_variable("paged://me@host")] = "hunter/2"
    assert verify(out) == []


@pytest.mark.parametrize(
    ("url", "public", "secrets"),
    [
        ("DB://me:p%40ss@host:5/db", "db://me@host:5/db", {"password": "p@ss"}),
        ("db://me:p@s:s@[::1]:5/db", "db://me@[::1]:5/db", {"password": "p@s:s"}),
        ("db://:pw@host", "db://host", {"password": "pw"}),
        (
            "db://host/db?ssl=1&Password=a&access_token=b",
            "db://host/db?ssl=1",
            {"Password": "a", "access_token": "b"},
        ),
        ("db:///a@b.db", "db:///a@b.db", {}),
    ],
)
def test_secrets_are_kept_for_their_own_server(url, public, secrets):
    assert remove_secrets(url) == public
    assert secrets_of(public) == secrets
    assert secrets_of("db://me@elsewhere:5/db") == {}


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("paged://me:hunter/2@host/db", {}),
        ("other://me:hunter2@host", {}),
        ("paged://host", {"password": "hunter2"}),
    ],
)
def test_a_secret_that_cannot_be_set_aside_is_refused_unquoted(url, options, out):
    with pytest.raises(sm.UsageError) as caught:
        make_spec("convert", url, out, reader_options=options)
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize(
    "given", ["lake", "lake/t", "lake/t/data", "lake/t/data/day=1", "**/*.parquet", "lake.zip"]
)
@pytest.mark.parametrize(
    ("kind", "mark"),
    [
        ("Delta", "_delta_log/00000000000000000000.json"),
        ("Iceberg", "metadata/00001-5d1c.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
    ],
)
def test_a_tables_files_are_never_read_as_plain_parquet(tmp_path, out, given, kind, mark):
    for name in (mark, "data/day=1/a.parquet"):
        (path := tmp_path / "lake/t" / name).parent.mkdir(parents=True)
        path.touch()
    pq.write_table(pa.table({"n": [1]}), path)
    shutil.make_archive(tmp_path / "lake", "zip", tmp_path, "lake")
    with pytest.raises(sm.UsageError, match=f"lake/t is an? {kind} table"):
        convert(tmp_path / given, out, reader="parquet")
    assert len(convert(path, out)) == 1
