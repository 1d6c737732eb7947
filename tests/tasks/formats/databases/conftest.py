import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def _forget_secrets():
    with mock.patch.dict(os.environ):
        yield
