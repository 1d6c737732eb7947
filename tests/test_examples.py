"""The examples of training on samples run, and their models learn."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    ("name", "least", "most"), [("policy", 0, 0.15), ("forecaster", 0, 0.05), ("cells", 0.95, 1)]
)
def test_an_example_learns(tmp_path, name, least, most):
    assert least <= runpy.run_path(str(EXAMPLES / f"train_{name}.py"))["main"](str(tmp_path)) <= most
