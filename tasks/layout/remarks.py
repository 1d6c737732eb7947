"""Complete a tree's remarks with what the walk found."""

from collections.abc import Sequence

from shardmill.tasks.layout.selection import Selection, lineage
from shardmill.tasks.layout.variables import Variable, last_name_of
from shardmill.tasks.readers.remarks import Remarks


def complete_remarks(remarks: Remarks, variables: Sequence[Variable], selection: Selection) -> Remarks:
    """Add the broken links and what the others lead to, and forget the chunks of what is not kept."""
    broken = {each.path: each.marks.note for each in variables if each.marks.use == "link"}
    if not remarks.followed_links and not remarks.unwritten:
        return Remarks(remarks.needs, broken)
    datasets = [each for each in variables if each.attribute is None and each.marks.use != "bookkeeping"]
    followed: dict[str, set[str]] = {}
    stored: set[str] = set()
    for dataset in selection.likely_columns(datasets):
        stored.update(array.path for array in dataset.stored)
        for link in remarks.followed_links.keys() & set(lineage(dataset.path)):
            followed.setdefault(link, set()).add(last_name_of(dataset.path))
    unwritten = {path: counts for path, counts in remarks.unwritten.items() if path in stored}
    return Remarks(
        remarks.needs, broken, {link: sorted(names) for link, names in followed.items()}, unwritten
    )
