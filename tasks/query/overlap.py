"""The earlier place of these names."""

from shardmill.tasks.query.columns import columns_of as columns_of
from shardmill.tasks.query.combining.overlap import Overlap as Overlap
