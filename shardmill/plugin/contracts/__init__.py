"""Suites of pytest tests that every reader, sink and store must pass."""

import pytest

# So that a failed assertion shows its values, as it does in a test's own module.
pytest.register_assert_rewrite(f"{__name__}.readers", f"{__name__}.sinks", f"{__name__}.stores")
