"""Find the inputs of a query, and build the one reader that gives its rows.

A plain scan needs none of the modules that run steps, so they are imported only for a query that does.
"""

from collections.abc import Iterable

from shardmill.storage.inputs import InputFile
from shardmill.tasks.formats import open_reader
from shardmill.tasks.inputs.finding import Choice, find_inputs
from shardmill.tasks.jobs.query import Concat, Query, Scan, Steps, Zip, base_of, reader_name
from shardmill.tasks.readers.base import Reader


def find_query_inputs(query: Query, output: str, known: Iterable[InputFile] = ()) -> Choice:
    """List the query's inputs in order. `known` are those of the dataset that it is to extend."""
    base = base_of(query)
    if isinstance(base, Scan):
        return find_inputs(base.inputs, output, base.read, known)
    from shardmill.tasks.query.sides import join_choices

    held = [file.via for file in known if file.via]
    choices = [
        find_query_inputs(side, output, [via.file for via in held if via.side == number])
        for number, side in enumerate(base.sides)
    ]
    return join_choices(reader_name(base), choices)


def open_query(query: Query, *, reference: bool = False) -> Reader:
    """Return the query's reader. With `reference`, it reads through each format's own library alone."""
    match query:
        case Scan():
            return open_reader(query.read, reference=reference)
        case Steps():
            from shardmill.tasks.query.reader import FrameReader

            return FrameReader(open_query(query.query, reference=reference), query.steps)
        case Concat():
            from shardmill.tasks.query.concat import ConcatReader

            return ConcatReader(query.sides, open_query, reference=reference)
        case Zip():
            from shardmill.tasks.query.zip import ZipReader

            return ZipReader(query.sides, open_query, reference=reference)
