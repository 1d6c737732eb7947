"""Refuse rows that are too large, and trees that are too deep."""

import math
from collections.abc import Iterable, Sequence

from shardmill.storage.errors import InputError
from shardmill.tasks.layout.variables import Variable

MAX_DEPTH = 100
MAX_NESTED_DEPTH = 32  # Arrow reads types up to 64 deep, and a column has levels of its own.
MAX_ROW_BYTES = 4 << 30
MAX_ROW_CELLS = 2**31 - 1  # Of one array. Arrow counts a fixed-size list's cells in 32 bits.


def check_depth(path: str) -> None:
    if path.count("/") >= MAX_DEPTH:
        top = path.partition("/")[0]
        raise InputError(f"its groups nest more than the limit of {MAX_DEPTH} deep: --exclude {top!r}")


def check_nesting(columns: Iterable[str]) -> None:
    if deep := next((name for name in columns if name.count("/") > MAX_NESTED_DEPTH), None):
        raise InputError(f"{deep!r} is deeper than the limit of {MAX_NESTED_DEPTH} structs: leave out --nest")


def check_row(sliced: Sequence[Variable], whole: Sequence[Variable]) -> None:
    """Refuse a row that would be too large, holding a slice of each of `sliced` and all of `whole`."""
    sizes = [_size(variable, 1) for variable in sliced] + [_size(variable, 0) for variable in whole]
    if excess := _excess(sizes):
        remedy = "cut it with --rows slices or --groups, or" if whole and not sliced else "leave it out with"
        raise InputError(f"a row would hold {excess}: {remedy} --exclude {max(sizes)[2]!r}")


def check_constant(variable: Variable) -> None:
    if excess := _excess([_size(variable, 0)]):
        name = variable.name
        raise InputError(
            f"the constant {name!r} would hold {excess}: --exclude it, and convert it alone with --include"
        )


def _size(variable: Variable, skipped_axes: int) -> tuple[int, int, str]:
    shape = variable.shape or ()
    nbytes = variable.nbytes // max(1, math.prod(shape[:skipped_axes]))
    return nbytes, math.prod(shape[skipped_axes:]), variable.name


def _excess(sizes: list[tuple[int, int, str]]) -> str:
    if (nbytes := sum(size[0] for size in sizes)) > MAX_ROW_BYTES:
        return f"{nbytes / 2**30:,.1f} GiB, past the row size limit of {MAX_ROW_BYTES >> 30} GiB"
    if (cells := max((size[1] for size in sizes), default=0)) > MAX_ROW_CELLS:
        return f"an array of {cells:,} values, past the row size limit of {MAX_ROW_CELLS:,}"
    return ""
