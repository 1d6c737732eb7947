"""The earlier place of these names."""

from shardmill.tasks.query.errors import StepError as StepError
from shardmill.tasks.query.expressions.nodes import MAX_LITERAL_VALUES as MAX_LITERAL_VALUES
from shardmill.tasks.query.expressions.nodes import columns_in as columns_in
from shardmill.tasks.query.expressions.nodes import input_columns as input_columns
