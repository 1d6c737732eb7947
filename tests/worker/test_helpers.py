"""Which process runs a job that a Python call starts. Nothing that the caller has loaded changes it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import pytest

import shardmill as sm
from shardmill import api


@pytest.fixture
def helpers(monkeypatch):
    """The name of each kind of helper that has been started."""
    started = []

    def noting(helper):
        return lambda *arguments: started.append(helper.__name__) or helper(*arguments)

    for helper in (api.in_fork, api.in_helper):
        monkeypatch.setattr(api, helper.__name__, noting(helper))
    return started


def test_files_and_frames_from_other_threads_get_a_fresh_interpreter(helpers, folder, tmp_path):
    sm.convert(folder, tmp_path / "files")
    with ThreadPoolExecutor(2) as pool:
        counts = pool.map(lambda name: len(sm.read(folder, where="n > 3").convert(tmp_path / name)), "ab")
    assert (list(counts), helpers) == ([5, 5], ["in_helper"] * 3)


def test_a_frame_converts_while_another_thread_is_inside_h5py(helpers, folder, out):
    done = threading.Event()

    def read():
        with h5py.File(folder / "a.h5") as file:
            while not done.is_set():
                file.visit(lambda _: done.wait(0.01) and None)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(read)
        try:
            assert len(sm.read(folder, where="n > 3").convert(out, time_limit=20)) == 5
        finally:
            done.set()
    assert helpers == ["in_helper"]
