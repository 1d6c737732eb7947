"""The earlier place of these names."""

from shardmill.tasks.query.columns import row_bytes as row_bytes
from shardmill.tasks.query.steps.analysis import Needs as Needs
from shardmill.tasks.query.steps.numbering import Numbered as Numbered
from shardmill.tasks.query.steps.numbering import number as number
