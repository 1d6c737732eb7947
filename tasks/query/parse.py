"""The earlier place of these names."""

from shardmill.tasks.query.expressions.parse import parse as parse
from shardmill.tasks.query.options import parse_steps as parse_steps
