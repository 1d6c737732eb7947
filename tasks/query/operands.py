"""The earlier place of these names."""

from shardmill.tasks.query.columns import null_column as null_column
from shardmill.tasks.query.expressions.operands import decode as decode
