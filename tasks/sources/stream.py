"""Names from release 0.1. New code imports `shardmill.plugin`."""

from shardmill.tasks.readers.base import Constant as Constant
from shardmill.tasks.readers.base import Split
from shardmill.tasks.readers.stream import Outline as Outline
from shardmill.tasks.readers.stream import StreamReader

StreamSource = StreamReader
Stretch = Split.of
