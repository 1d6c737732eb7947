"""The earlier place of these names."""

from shardmill.tasks.query.combining.overlap import checked_suffix as checked_suffix
