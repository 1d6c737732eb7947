"""The earlier place of these names."""

from shardmill.tasks.query.expressions.evaluate import evaluate as evaluate
