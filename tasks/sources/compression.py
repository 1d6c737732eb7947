"""Names from release 0.1. New code imports `shardmill.plugin`."""

from shardmill.tasks.readers.compression import open_stream as open_stream
