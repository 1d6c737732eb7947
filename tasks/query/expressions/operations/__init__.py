"""Everything that an expression may call. Each operation does to a batch what NumPy does to one row."""

from shardmill.tasks.query.expressions.operations import axes, cells, shapes, text, times  # noqa: F401 (they register)
from shardmill.tasks.query.expressions.operations.base import OPERATIONS as OPERATIONS
