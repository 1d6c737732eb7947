import pytest

from support import verify


@pytest.fixture(autouse=True)
def _every_output_matches_its_sources(out):
    yield
    if (out / "data").exists():
        assert verify(out) == []
