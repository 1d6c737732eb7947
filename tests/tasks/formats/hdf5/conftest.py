import h5py
import pytest


@pytest.fixture
def path(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in" / "a.h5"


@pytest.fixture(params=["earliest", "latest"])
def file(request, path):
    """A new file at `path`, in the oldest layout and in the newest. Tests close it."""
    with h5py.File(path, "w", libver=request.param) as opened:
        yield opened
