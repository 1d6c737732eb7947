"""Expressions that reach beyond a row's columns: the names of its file and group, and `load`."""

import os
from collections.abc import Mapping
from typing import Any

from shardmill.storage.columns.types import SOURCE_COLUMN
from shardmill.storage.errors import UsageError
from shardmill.storage.stores import absolute
from shardmill.tasks.jobs.options import as_settings
from shardmill.tasks.jobs.steps import Call
from shardmill.tasks.query.expressions.expr import Expr, as_expression, call, col, node_of


def file_name(*, extension: bool = True) -> Expr:
    """Make the expression for the name of a row's file."""
    return call("file_name", col(SOURCE_COLUMN), **({} if extension else {"extension": False}))


def group_name() -> Expr:
    """Make the expression for the last name in the path of a row's group."""
    return call("group_name", col(SOURCE_COLUMN))


def load(
    file: Expr | str | os.PathLike[str],
    path: Expr | str | None = None,
    index: Expr | int | None = None,
    *,
    root: str | os.PathLike[str] | None = None,
    reader_options: Mapping[str, Any] | None = None,
) -> Expr:
    """Read, for each row of a frame, an array out of the file that the row names.

    Only the rows that the frame's filters keep are read. A row with a null argument gets a null.

    Args:
        file: The file's path from `root`. Like `path` and `index`, it is a column or a constant.
        path: The array within an HDF5, Zarr or npz file, which is read as stored, with no convention. It
            may end in an index such as `$3,:3,:6000`. Leave it out for a picture, a sound or an npy file.
        index: Read only this slice along the array's first axis, or this page or frame of the file.
        root: The folder or URL that the files must lie under. The default is the table's own folder.
        reader_options: Settings of the files' reader, such as `{"size": "224x224"}` for pictures.

    Example:
        df = sm.read("labels.csv")
        df["image"] = sm.load(df["file"], root="pictures")
    """
    if file is None:
        raise UsageError("load needs the name of a file, or a column of names")
    if not isinstance(root, str | os.PathLike | None):
        raise UsageError("root is one folder for all rows: put what differs between them in the file's name")
    options: dict[str, Any] = {} if root is None else {"root": absolute(root)}
    if reader_options:
        options["reader_options"] = as_settings("reader_options", reader_options)
    file = os.fspath(file) if isinstance(file, os.PathLike) else file
    operands = [as_expression(value) for value in (file, path, index)]
    return Expr(Call("load", tuple(map(node_of, operands)), options), operands)
