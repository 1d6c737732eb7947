"""Act on the values that the probes found to be absent: behind broken links, or in unwritten chunks."""

from collections.abc import Sequence

from shardmill.storage.inputs import Failure, some_of
from shardmill.tasks.readers.base import Layout, Probed


def missing_columns(probed: Sequence[Probed], layout: Layout) -> list[Failure]:
    """Fail each file with a link that cannot be followed, where the other files have a column."""
    broken: dict[str, dict[str, str]] = {}
    for file, probes in probed:
        for probe in (probe for probe in probes if probe.remarks.broken_links):
            broken.setdefault(file.name, {}).update(probe.remarks.broken_links)
    if not broken:
        return []
    columns = {role.name for role in layout.roles if role.role == "column"}
    groups = {name[:at] for name in columns for at, character in enumerate(name) if character == "/"}
    last_names = {name.rpartition("/")[2] for name in columns}
    followed = {
        path
        for each in probed
        for probe in each.probes
        for path, datasets in probe.remarks.followed_links.items()
        if not last_names.isdisjoint(datasets)
    }

    def is_needed(path: str) -> bool:
        # A column's name leaves out the path of its item. A link that no file can follow is no such path.
        names = path.split("/")
        is_universal = len(broken) == len(probed) and all(path in links for links in broken.values())
        tails = ["/".join(names[depth:]) for depth in range(1 if is_universal else len(names))]
        return path in followed or any(tail in columns or tail in groups for tail in tails)

    needed = set(filter(is_needed, {path for links in broken.values() for path in links}))
    return [
        Failure(
            name, f"{path} is {links[path]}, though other files have its values: restore it, or --exclude it"
        )
        for name, links in broken.items()
        if (path := min(needed & links.keys(), default=None))
    ]


def unwritten_note(probed: Sequence[Probed]) -> list[str]:
    """Write the plan's note of the chunks that were never written, if there are any."""
    counts = {
        f"{each.file.name}::{path}": count
        for each in probed
        for probe in each.probes
        for path, count in probe.remarks.unwritten.items()
    }
    if not counts:
        return []
    unwritten, total = map(sum, zip(*counts.values(), strict=True))
    return [f"{unwritten:,} of {total:,} chunks were never written, and read as fill: {some_of(counts)}."]
