"""The error of a step that does not fit its rows, and hints for a wrong name."""

from collections.abc import Collection, Iterable

from shardmill.storage.errors import InputError
from shardmill.storage.inputs import some_of


class StepError(InputError):
    """A step cannot be applied to these rows."""


def suggest(name: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """Return a question that offers the known name nearest to `name`, or nothing."""
    import difflib

    by_lower = {other.lower(): other for other in known}
    close = difflib.get_close_matches(name.lower(), by_lower, 1, likeness)
    close += [other for other in by_lower if name.lower() in other.split("/")]
    return f"did you mean {by_lower[close[0]]!r}?" if close else ""


def no_such_column(name: str, purpose: str, columns: Collection[str], hint: str = "") -> str:
    """Word the error for a name that is none of the columns. The default hint is the nearest of them."""
    hint = hint or suggest(name, columns) or "if it is a constant of its file, use --attach"
    return f"there is no column {name!r} for {purpose}: {hint} (the columns are {some_of(columns, 20)})"
