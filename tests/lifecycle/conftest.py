import pytest

from support.datasets import write_rows


@pytest.fixture(params=["posix", "s3"])
def place(request, tmp_path):
    """An empty location in each kind of store."""
    return f"{request.getfixturevalue('bucket')}/a/b" if request.param == "s3" else str(tmp_path / "place")


@pytest.fixture
def folder(tmp_path):
    """Files a.h5, b.h5 and c.h5, whose rows are numbered 0 to 8."""
    for index, name in enumerate("abc"):
        write_rows(tmp_path / "in" / f"{name}.h5", range(3 * index, 3 * index + 3))
    return tmp_path / "in"
