"""The error of a step that does not fit its rows, and hints for a wrong name."""

from collections.abc import Iterable

from shardmill.storage.errors import InputError


class StepError(InputError):
    """A step cannot be applied to these rows."""


def suggest(name: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """Return a question that offers the known name nearest to `name`, or nothing."""
    import difflib

    by_lower = {other.lower(): other for other in known}
    close = difflib.get_close_matches(name.lower(), by_lower, 1, likeness)
    close += [other for other in by_lower if name.lower() in other.split("/")]
    return f"did you mean {by_lower[close[0]]!r}?" if close else ""
