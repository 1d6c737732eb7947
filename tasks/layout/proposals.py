"""Propose patterns for the items of all the files, from what the probe of each file guessed."""

from collections import Counter
from collections.abc import Iterator, Sequence

from shardmill.storage.columns.types import MAX_COLUMNS
from shardmill.tasks.layout.blocks import Member, decode_form
from shardmill.tasks.layout.forms import CountedForm, count_forms
from shardmill.tasks.layout.patterns import Pattern, generalise, literal
from shardmill.tasks.layout.siblings import ROW_SHARE
from shardmill.tasks.layout.survey import Survey, SurveyedFile
from shardmill.tasks.layout.variables import last_name_of


def sibling_patterns(files: Sequence[SurveyedFile]) -> Iterator[Pattern]:
    """Yield the patterns that are worth trying, best first, widened to cover the guesses of all files."""
    weights, declined = Counter[Pattern](), Counter[tuple[str, ...]]()
    without_items = []
    for file in files:
        guessing = [survey for survey in file.surveys if survey.pattern]
        for survey in guessing:
            weights[survey.pattern] += survey.inside_bytes
        if not guessing:
            without_items.append((file.name, [file.surveys[0].outside]))
            declined[file.surveys[0].declined.segments] += 1
    if not weights:
        return
    heaviest = weights.most_common(1)[0][0].segments
    if declined[heaviest] > len(files) - len(without_items):
        return
    peers = [pattern for pattern in weights if len(pattern.segments) == len(heaviest)]
    if heaviest[-1] != "*":
        peers += filter(None, (_lone_sibling(form, heaviest) for form in count_forms(without_items)))
    widest = generalise(peers)
    alike = generalise([pattern for pattern in peers if pattern.segments[-1] == heaviest[-1]])
    # A pattern with `*` at an upper level may match unrelated groups, so the narrower one is tried first.
    yield from dict.fromkeys([alike, widest] if "*" in widest.segments[:-1] else [widest, alike])


def _lone_sibling(file: CountedForm, segments: tuple[str, ...]) -> Pattern | None:
    """Return the pattern for a file that has just one sibling, which its own probe could not recognise."""
    names = (file.main or "").split("/")[: len(segments)]
    if len(names) == len(segments) and Pattern(segments[-1:]).item_of(names[-1]):
        return Pattern((*literal(names[:-1]), segments[-1]))
    return None


def unlike_items(forms: Sequence[CountedForm], surveys: Sequence[Survey]) -> frozenset[str]:
    """Find the items that have none of the usual datasets, which the probe of one section cannot see."""
    holders = Counter[tuple[str, int]]()
    for form in forms:
        holders.update(dict.fromkeys(_datasets(form), form.count))
    half = sum(form.count for form in forms) / 2
    usual = {dataset for dataset, count in holders.items() if count > half}
    unlike = {form.encoded for form in forms if usual and usual.isdisjoint(_datasets(form))}
    blocks = (block for survey in surveys for block in survey.blocks if unlike.intersection(block.forms))
    return frozenset(
        item.path for block in blocks for item in block.items if block.forms[item.form] in unlike
    )


def hold_most(items: Sequence[CountedForm], surveys: Sequence[Survey]) -> bool:
    """Whether most files have items, which hold nearly all the bytes of those that do."""
    having = [("", [survey.outside]) for survey in surveys if survey.blocks]
    lacking = count_forms(("", [survey.outside]) for survey in surveys if not survey.blocks)
    inside = sum(form.data_bytes() for form in items)
    outside = sum(form.data_bytes(with_text=False) for form in count_forms(having))
    others = sum(form.count for form in lacking if form.data_bytes())
    return inside > 0 and len(having) >= others and inside >= ROW_SHARE * (inside + outside)


def are_wide_tables(surveys: Sequence[Survey]) -> bool:
    """Whether the supposed items are really columns: 1-D, of one length in each file, and not too many."""
    for survey in surveys:
        if sum(len(block.items) for block in survey.blocks) > MAX_COLUMNS:
            return False
        lengths = Counter[int]()
        for block in survey.blocks:
            firsts = [decode_form(form)[0] for form in block.forms]
            slots = [each.slots[0] for each in firsts if _is_bare_series(each) and each.slots]
            if len(slots) < len(firsts):
                return False
            lengths.update(item.sizes[slots[item.form]] for item in block.items)
        # A few of them may be constants.
        if max(lengths.values(), default=0) < 0.99 * lengths.total():
            return False
    return True


def _is_bare_series(member: Member) -> bool:
    return not member.path and member.attribute is None and len(member.slots or ()) == 1


def _datasets(form: CountedForm) -> list[tuple[str, int]]:
    """Identify a form's datasets by path, or by rank where the item is itself a nameless dataset."""
    return [(each.path, 0 if each.path else len(each.slots or ())) for each in form.datasets.values()]


def wrapper_pattern(files: Sequence[CountedForm]) -> Pattern:
    """Find the pattern for files that each keep the same datasets in one differently named group.

    The group may be named for a date, say. The pattern is empty if the files are not like that.
    """
    files = [file for file in files if file.main and file.nbytes[file.main]]
    mains = {file.main: file.datasets[file.main] for file in files if file.main}
    kinds = {
        (name.count("/"), last_name_of(name), main.element, len(main.slots or ()))
        for name, main in mains.items()
    }
    if len(mains) < 2 or len(kinds) > 1 or any(len(mains.keys() & file.datasets) > 1 for file in files):
        return Pattern()
    levels = zip(*(name.split("/") for name in mains), strict=True)
    depth = max(level for level, names in enumerate(levels, 1) if len(set(names)) > 1)
    pattern = generalise([Pattern(literal(name.split("/")[:depth])) for name in mains])
    for file in files:
        main = file.main or ""
        beside = (name for name in file.arrays if pattern.item_of(name) != pattern.item_of(main))
        if any(file.slot(name) == file.slot(main) for name in beside):
            return Pattern()  # These are optional columns of one table.
    matching = {pattern.item_of(member.path) for file in files for member in file.members}
    others = matching - {pattern.item_of(name) for name in mains}
    return Pattern(pattern.segments, frozenset(filter(None, others)))
