"""Everything that an expression may call. Each operation does to a batch what NumPy does to one row."""

from shardmill.tasks.query.operations import (
    axes,  # noqa: F401 (they register)
    cells,  # noqa: F401 (they register)
    shapes,  # noqa: F401 (they register)
    text,  # noqa: F401 (they register)
    times,  # noqa: F401 (they register)
)
from shardmill.tasks.query.operations.base import OPERATIONS as OPERATIONS
from shardmill.tasks.query.operations.base import Value as Value
