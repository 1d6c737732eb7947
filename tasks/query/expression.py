"""The earlier place of these names."""

from shardmill.tasks.query.expressions.expr import Expr as Expr
from shardmill.tasks.query.expressions.expr import as_expression as as_expression
from shardmill.tasks.query.expressions.expr import check_lineage as check_lineage
from shardmill.tasks.query.expressions.expr import col as col
from shardmill.tasks.query.expressions.expr import node_of as node_of
from shardmill.tasks.query.expressions.expr import row_index as row_index
