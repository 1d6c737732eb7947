"""From the items that each probe guessed, the patterns worth trying on all the files."""

from collections import Counter
from collections.abc import Iterator, Sequence

from shardmill.storage.columns.types import MAX_COLUMNS
from shardmill.tasks.layout.blocks import Member, decode_form
from shardmill.tasks.layout.patterns import Pattern, generalise, literal
from shardmill.tasks.layout.shapes import Cohort, count_forms
from shardmill.tasks.layout.siblings import MOST
from shardmill.tasks.layout.survey import Survey, SurveyedFile


def sibling_patterns(files: Sequence[SurveyedFile]) -> Iterator[Pattern]:
    weights, declined = Counter[Pattern](), Counter[tuple[str, ...]]()
    silent = []
    for file in files:
        guessing = [survey for survey in file.surveys if survey.pattern]
        for survey in guessing:
            weights[survey.pattern] += survey.inside_bytes
        if not guessing:
            silent.append((file.name, [file.surveys[0].outside]))
            declined[file.surveys[0].declined.segments] += 1
    if not weights:
        return
    heaviest = weights.most_common(1)[0][0].segments
    if declined[heaviest] > len(files) - len(silent):
        return
    peers = [pattern for pattern in weights if len(pattern.segments) == len(heaviest)]
    if heaviest[-1] != "*":
        peers += filter(None, (_only_child(cohort, heaviest) for cohort in count_forms(silent)))
    widest = generalise(peers)
    alike = generalise([pattern for pattern in peers if pattern.segments[-1] == heaviest[-1]])
    # One family's pattern is not widened, for the sake of an unrelated one, to match at every level.
    yield from dict.fromkeys([alike, widest] if "*" in widest.segments[:-1] else [widest, alike])


def _only_child(file: Cohort, segments: tuple[str, ...]) -> Pattern | None:
    """A file that has just one of the siblings could not tell that it is one."""
    names = (file.main or "").split("/")[: len(segments)]
    if len(names) == len(segments) and Pattern(segments[-1:]).item_of(names[-1]):
        return Pattern((*literal(names[:-1]), segments[-1]))
    return None


def unlike_items(cohorts: Sequence[Cohort], surveys: Sequence[Survey]) -> frozenset[str]:
    """Items that have no dataset that most have. A probe that saw only some of them could not tell."""
    holders = Counter[tuple[str, int]]()
    for cohort in cohorts:
        holders.update(dict.fromkeys(_datasets(cohort), cohort.count))
    half = sum(cohort.count for cohort in cohorts) / 2
    usual = {dataset for dataset, count in holders.items() if count > half}
    unlike = {cohort.form for cohort in cohorts if usual and usual.isdisjoint(_datasets(cohort))}
    blocks = (block for survey in surveys for block in survey.blocks if unlike.intersection(block.forms))
    return frozenset(
        item.path for block in blocks for item in block.items if block.forms[item.form] in unlike
    )


def hold_most(items: Sequence[Cohort], surveys: Sequence[Survey]) -> bool:
    """Whether most files have items, which hold nearly all the bytes of those that do."""
    having = [("", [survey.outside]) for survey in surveys if survey.blocks]
    lacking = count_forms(("", [survey.outside]) for survey in surveys if not survey.blocks)
    inside = sum(cohort.data_bytes() for cohort in items)
    outside = sum(cohort.data_bytes(with_text=False) for cohort in count_forms(having))
    others = sum(cohort.count for cohort in lacking if cohort.data_bytes())
    return inside > 0 and len(having) >= others and inside >= MOST * (inside + outside)


def are_wide_tables(surveys: Sequence[Survey]) -> bool:
    """Whether a crowd is 1-D datasets of one length in each file, and few enough to be its columns."""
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


def _datasets(cohort: Cohort) -> list[tuple[str, int]]:
    """An item that is itself a dataset has no name for it, so there its rank must do."""
    return [(each.path, 0 if each.path else len(each.slots or ())) for each in cohort.datasets.values()]


def wrapper_pattern(files: Sequence[Cohort]) -> Pattern:
    """Where each file keeps the same datasets in a group with a name of its own, such as a date."""
    files = [file for file in files if file.main and file.nbytes[file.main]]
    mains = {file.main: file.datasets[file.main] for file in files if file.main}
    kinds = {
        (name.count("/"), name.rpartition("/")[2], main.element, len(main.slots or ()))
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
