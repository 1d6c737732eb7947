"""Names from release 0.1. New code imports `shardmill.plugin`."""

from shardmill.tasks.layout.reader import TreeReader
from shardmill.tasks.readers.tree import *  # noqa: F403

TreeSource = TreeReader
