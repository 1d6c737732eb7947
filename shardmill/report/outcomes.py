"""Plans and outcomes in words."""

from collections.abc import Iterable, Mapping, Sequence

from shardmill.storage.inputs import Failure, some_of
from shardmill.tasks.jobs.units import Outcome, PlanSummary, Role

_MOST_CAUSES = 20
_MOST_NAMES = 6
_MOST_UNFOLDED = 3
_MOST_ATTRIBUTES = 12
_MOST_LINES = 200  # For each role.


def count(number: int, noun: str) -> str:
    """Write a number with its noun, as in `1 row` or `2,000 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: float) -> str:
    """Write a number of bytes in decimal units, as in `1.5 GB`."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5 or unit == "TB":
            break
        nbytes /= 1000
    return f"{nbytes:.{int(unit != 'B' and nbytes < 99.95)}f} {unit}"


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lay out rows in aligned columns. An unusually long cell pushes only its own row along."""
    widths = [
        max((len(cell) for cell in cells if len(cell) <= 48), default=0) for cells in zip(*rows, strict=True)
    ]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def by_cause(failures: Iterable[Failure]) -> dict[str, list[str]]:
    """Group the files that failed by their cause, the commonest cause first."""
    files: dict[str, list[str]] = {}
    for failure in failures:
        files.setdefault(failure.cause, []).append(failure.file)
    return dict(sorted(files.items(), key=lambda entry: -len(entry[1])))


def blamed(files: str, cause: str) -> str:
    """Put the files before their cause, unless it begins with them."""
    return cause if cause.startswith(f"{files} ") else f"{files}: {cause}"


def failure_lines(failures: Iterable[Failure]) -> list[str]:
    """List failures with a line for each cause."""
    lines = [f"  {blamed(some_of(files, _MOST_NAMES), cause)}" for cause, files in by_cause(failures).items()]
    if len(lines) > _MOST_CAUSES:
        lines[_MOST_CAUSES:] = [
            f"  and {count(len(lines) - _MOST_CAUSES, 'more cause')}; --json lists them all"
        ]
    return lines


def short_plan(plan: PlanSummary) -> list[str]:
    """Sum up a plan in the few lines that a job prints as it starts."""
    lines = [plan.sentence]
    for role, heading in (("column", "Columns"), ("constant", "Constants"), ("excluded", "Excluded")):
        named = [f"{r.name} {r.type}" if role == "column" else r.name for r in plan.roles if r.role == role]
        if named:
            lines.append(f"  {heading}: {some_of(named, _MOST_NAMES)}")
    return [*lines, *(f"  {note}" for note in plan.notes), f"  {_totals(plan)}"]


def full_plan(plan: PlanSummary) -> list[str]:
    """Write out a plan as `inspect` prints it."""
    shown = _fold(plan.roles)
    lines = [
        plan.sentence,
        "",
        *table_lines([(each.role, each.name, each.type, each.note) for each in shown]),
    ]
    if len(shown) < len(plan.roles):
        lines.append(f"  --json lists all {len(plan.roles):,} names.")
    lines += ["", *plan.notes, _totals(plan)]
    if plan.failures:
        lines += [
            "",
            f"{count(len(plan.failures), 'file')} cannot be converted:",
            *failure_lines(plan.failures),
        ]
    return lines


def _fold(roles: Sequence[Role]) -> list[Role]:
    """Shorten a list of roles: like bookkeeping, and like attributes of many datasets, share a line."""
    attributes = {role for role in roles if role.role == "constant" and role.name.find("@") > 0}
    families: dict[str, dict[Role, list[Role]]] = {}
    for role in roles:
        family = role
        if role.role == "excluded" and role.note and (not role.type or "@" in role.name):
            family = Role("", role.role, "", role.note)
        elif role in attributes and len(attributes) > _MOST_ATTRIBUTES:
            family = Role(f"*@{role.name.rpartition('@')[2]}", role.role, "", role.note)
        families.setdefault(role.role, {}).setdefault(family, []).append(role)
    shown = []
    for name, found in families.items():
        lines = [line for family, members in found.items() for line in _family_lines(family, members)]
        shown += lines[:_MOST_LINES]
        if len(lines) > _MOST_LINES:
            shown.append(Role(f"… and {len(lines) - _MOST_LINES:,} more", name, ""))
    return shown


def _family_lines(family: Role, members: list[Role]) -> list[Role]:
    """Return the one line for a family of roles, or its members if they are few."""
    if len(members) <= (1 if family.name else _MOST_UNFOLDED):
        return members
    name = f"{family.name} ({len(members):,})" if family.name else some_of([each.name for each in members], 2)
    types = some_of(dict.fromkeys(each.type for each in members), 2) if family.name else ""
    return [Role(name, family.role, types, family.note)]


def _totals(plan: PlanSummary) -> str:
    rows = "rows counted while reading" if plan.rows is None else count(plan.rows, "row")
    files = f"{count(plan.files, 'file')}, " if plan.files else ""
    return f"{files}{rows}, about {size(plan.nbytes)} in {count(plan.shards, 'shard')}."


def success_line(outcome: Outcome, output: str) -> str:
    """Say what a job that succeeded has written or verified."""
    if outcome.state == "verified":
        compared = f", and every value matches its input in {count(outcome.compared, 'file')}"
        whole = f"{count(outcome.rows, 'row')} in {count(outcome.parts, 'part')} are whole"
        return f"OK: {whole}{compared if outcome.compared else ''}."
    if outcome.message:
        return outcome.message
    output = outcome.location or output
    contents = f"{count(outcome.rows, 'row')} in {count(outcome.parts, 'part')} ({size(outcome.nbytes)})"
    result = f"{'Nothing to do' if outcome.state == 'unchanged' else 'Done'}: {output} holds {contents}."
    return "\n".join([result, *change_lines(outcome)])


def change_lines(outcome: Outcome) -> list[str]:
    """List the files and rows that an append or a sync added, redid and dropped."""
    if not (changes := outcome.changes):
        return []
    kinds = (
        ("Added", changes.added, ""),
        ("Redid", changes.redone, f" in place of {changes.replaced_rows:,}"),
        ("Dropped", changes.dropped, ""),
    )
    return [
        f"  {verb} {count(len(files), 'file')}, {count(tally.rows, 'row')}{more}: {some_of(files)}"
        for verb, tally, more in kinds
        if (files := tally.files)
    ]


def unmatched_lines(unmatched: Mapping[str, int]) -> list[str]:
    """Say how many rows found no match in each join."""
    return [f"{count(rows, 'row')} found no match in {table}." for table, rows in unmatched.items() if rows]


def skipped_lines(failures: Sequence[Failure]) -> list[str]:
    return [f"Skipped {count(len(failures), 'file')}:", *failure_lines(failures)] if failures else []
