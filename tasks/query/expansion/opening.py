"""Choose the reader that makes a query's new rows."""

from shardmill.tasks.jobs.expansions import Explode, Patches, Take, Windows
from shardmill.tasks.jobs.query import Expand, is_linear, reader_name
from shardmill.tasks.query.expansion.row_readers import ExplodeReader, PatchReader
from shardmill.tasks.query.expansion.take import TakeReader
from shardmill.tasks.query.expansion.window_reader import WindowReader
from shardmill.tasks.query.expansion.windows import check_gaps_are_known
from shardmill.tasks.query.workspace import Workspace
from shardmill.tasks.readers.base import Reader


def open_expansion(inner: Reader, query: Expand, workspace: Workspace) -> Reader:
    match query.how:
        case Explode():
            return ExplodeReader(inner, query.how)
        case Patches():
            return PatchReader(inner, query.how)
        case Take():
            return TakeReader(inner, query.how)
        case Windows():
            check_gaps_are_known(query.how, query.query)
            may_have_gaps = not is_linear(query) or reader_name(query) == "dataset"
            return WindowReader(inner, query.how, workspace, may_have_gaps)
