import pytest

from support.s3 import bucket, s3_server  # noqa: F401


@pytest.fixture(params=["posix", "s3"])
def place(request, tmp_path):
    """An empty location in each kind of store."""
    return f"{request.getfixturevalue('bucket')}/a/b" if request.param == "s3" else str(tmp_path / "place")
