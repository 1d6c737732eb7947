"""What `--include`, `--exclude`, `--constant` and `--attach` ask for each variable."""

import fnmatch
from collections.abc import Collection, Iterator, Sequence

import msgspec

from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import some_of
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.layout.variables import Variable, name_of, parent_of

_MOST_COMPARED = 2000


class Selected(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, cache_hash=True):
    """What the globs ask for one variable."""

    globs: tuple[int, ...] = ()  # Those that matched, by their place in `Selection.globs`.
    excluded: bool = False
    constant: bool = False
    attached: bool = False


UNSELECTED = Selected()


class Selection:
    """The user's globs.

    A glob matches a whole path, a name within its item or table, or a group above either.
    """

    def __init__(self, options: ReadOptions) -> None:
        asked = ("include", "exclude", "constant", "attach")
        self.globs = [(option, glob.strip("/")) for option in asked for glob in getattr(options, option)]
        self._includes_all = not options.include

    def of(self, variable: Variable, relative: str) -> Selected:
        """Return what the globs ask for a variable whose path within its item is `relative`."""
        if not self.globs:
            return UNSELECTED
        own = {name_of(path, variable.attribute) for path in (variable.path, relative)}
        own |= {variable.marks.label} - {""}
        above = {*lineage(variable.path), *lineage(relative)}
        matched = [
            place
            for place, (option, glob) in enumerate(self.globs)
            if _matches(glob, self._names(option, glob, variable, own, above))
        ]
        options = {self.globs[place][0] for place in matched}
        # `--attach 'meta/*'` leaves the columns under meta as they are, but a name given outright does not.
        is_named = any(self.globs[place] == ("attach", name) for place in matched for name in own)
        excluded = "exclude" in options or not (self._includes_all or options)
        return Selected(tuple(matched), excluded, "constant" in options or is_named, "attach" in options)

    @staticmethod
    def _names(option: str, glob: str, variable: Variable, own: set[str], above: set[str]) -> set[str]:
        if not variable.stored and option != "exclude":
            return set()
        if variable.attribute is None:
            return own | above
        if "@" in glob:
            return own
        return set() if option == "attach" else above

    def likely_columns(self, datasets: list[Variable]) -> list[Variable]:
        """Keep the datasets that the globs may leave as columns, whichever groups are the items."""
        likely = []
        for dataset in datasets:
            names = dataset.path.split("/")
            selection = [self.of(dataset, "/".join(names[depth:])) for depth in range(len(names) + 1)]
            options = {self.globs[place][0] for selected in selection for place in selected.globs}
            if options.isdisjoint(("exclude", "constant")) and (self._includes_all or "include" in options):
                likely.append(dataset)
        return likely

    def excludes_group(self, path: str) -> bool:
        return any(option == "exclude" and _matches(glob, [path]) for option, glob in self.globs)

    def check(self, matched: Collection[int], names: Sequence[str]) -> None:
        """Refuse a glob that matched nothing, which is most likely mistyped."""
        for place, (option, glob) in enumerate(self.globs):
            if place not in matched:
                raise nothing_matches(option, glob, names)


def nothing_matches(option: str, glob: str, names: Sequence[str]) -> UsageError:
    """Make the error for a glob that matches none of these names, suggesting a close one."""
    import difflib

    names = list(dict.fromkeys(names))
    ending = [name for name in names if name.lower().endswith((f"/{glob.lower()}", f"@{glob.lower()}"))]
    close = ending or difflib.get_close_matches(glob, names[:_MOST_COMPARED], 1)
    remedy = (
        f"did you mean {close[0]!r}?" if close else f"there is {some_of(names, 8) or 'nothing to choose'}"
    )
    return UsageError(f"--{option} {glob!r} matches nothing in any file: {remedy}")


def lineage(path: str) -> Iterator[str]:
    """Yield a path, and then each group above it."""
    while path:
        yield path
        path = parent_of(path)


def _matches(glob: str, names: Collection[str]) -> bool:
    return glob in names or any(fnmatch.fnmatchcase(name, glob) for name in names)
