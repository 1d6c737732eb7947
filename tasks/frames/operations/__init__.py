"""Everything that an expression may call. Each operation does to a batch what NumPy does to one row."""

from shardmill.tasks.frames.operations import axes, cells, shapes, text  # noqa: F401 (they register)
from shardmill.tasks.frames.operations.base import OPERATIONS as OPERATIONS
from shardmill.tasks.frames.operations.base import Value as Value
