"""The same data twice in one folder."""

import os
import shutil
import socket

import pytest

import shardmill as sm
from support import convert, inspect
from support.datasets import numbers, write_rows


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("in/run0/a.h5", [0])
    write_rows("in/run1/b.h5", [1])
    return tmp_path / "in"


def bind(path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)


@pytest.mark.parametrize("is_expanded", [False, True], ids=["folder", "as a shell's *"])
@pytest.mark.parametrize(
    ("make", "note"),
    [
        (lambda: os.symlink("run1", "in/latest"), "links to other inputs: "),
        (lambda: os.symlink("run1/b.h5", "in/best.h5"), "links to other inputs: best.h5."),
        (lambda: shutil.copy("in/run1/b.h5", "in/run1/b.h5.bak"), "backups or unfinished downloads: "),
        (lambda: shutil.copy("in/run1/b.h5", "in/run1/b.h5~"), "backups or unfinished downloads: "),
        (lambda: shutil.copy("in/run1/b.h5", "in/run1/b.h5.orig"), "backups or unfinished downloads: "),
        (lambda: write_rows("in/run1/c.h5.part", [7]), "backups or unfinished downloads: "),
        (lambda: write_rows("in/run1/next.tmp/c.h5", [7]), "backups or unfinished downloads: "),
        (lambda: os.mkfifo("in/pipe.h5"), "pipes, sockets or devices: pipe.h5."),
        (lambda: bind("in/socket"), "pipes, sockets or devices: socket."),
    ],
)
def test_what_would_double_rows_or_hang_is_passed_over_and_listed(runs, out, make, note, is_expanded):
    make()
    inputs = sorted(runs.iterdir()) if is_expanded else runs
    assert any(f"Passed over, as they are {note}" in line for line in inspect(inputs).notes)
    assert convert(inputs, out).sources == (["a.h5", "b.h5"] if is_expanded else ["run0/a.h5", "run1/b.h5"])


def test_a_backup_is_read_when_it_is_asked_for(runs, out):
    write_rows(runs / "c.h5.part", [7])
    assert len(convert(runs / "c.h5.part", out)) == len(convert(runs / "*.part", out, mode="overwrite")) == 1


def test_two_links_into_a_content_cache_are_two_files(runs, out):
    write_rows("cache/5d41", [7])
    for name, target in {"x.h5": "../cache/5d41", "y.h5": "../cache/5d41", "z.h5": "y.h5"}.items():
        os.symlink(target, runs / name)
    assert convert(runs, out).sources == ["run0/a.h5", "run1/b.h5", "x.h5", "y.h5"]


def test_a_file_that_is_moved_and_leaves_a_link_is_there_once(runs, out):
    convert(runs, out)
    os.rename("in/run0/a.h5", "in/c.h5")
    os.symlink("../c.h5", "in/run0/a.h5")
    convert(runs, out, mode="append")
    assert numbers(out) == [0, 1]


def test_a_pipe_alone_is_refused(runs, out):
    os.mkfifo("pipe.h5")
    with pytest.raises(sm.UsageError, match=r"pipe\.h5"):
        convert("pipe.h5", out)
