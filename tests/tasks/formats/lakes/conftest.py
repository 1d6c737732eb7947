import pytest

from shardmill.tasks.jobs import isolation


@pytest.fixture(autouse=True)
def _share_interpreters(monkeypatch):
    """Hide pytest's variable, or each test would start an interpreter and import its client anew."""
    setting = isolation._setting

    def without_test_name():
        (found := setting()).environment.pop("PYTEST_CURRENT_TEST", None)
        return found

    monkeypatch.setattr(isolation, "_setting", without_test_name)
