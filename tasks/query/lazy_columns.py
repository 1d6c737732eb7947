"""The earlier place of these names."""

from shardmill.tasks.query.columns import source_column as source_column
