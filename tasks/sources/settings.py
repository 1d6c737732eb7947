"""Names from release 0.1. New code imports `shardmill.plugin`."""

from shardmill.tasks.readers.settings import Settings as Settings
