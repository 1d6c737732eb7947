"""Cut a relation into ranges of a key, each with a checksum that shows whether its rows have changed."""

from collections.abc import Iterator, Sequence

import msgspec

from shardmill.storage.errors import UsageError
from shardmill.tasks.formats.databases.pieces import KeySummary, rows_in_a_block
from shardmill.tasks.formats.databases.sql.dialect import Database, Relation, SqlColumn

_NULLS, _OUTSIDE = -1, -2


class KeyBlock(msgspec.Struct, frozen=True, array_like=True):
    """The rows whose keys are above the block before, up to `last`."""

    last: str | None  # None for the rows with a null key, or for all rows if there is no key.
    rows: int
    checksum: int  # The sum of the rows' hashes, so those of blocks add up.
    key_checksum: int = 0  # The same of their `split_by` keys alone.


class KeyRange(msgspec.Struct, frozen=True, array_like=True):
    """Consecutive blocks of a relation: an input, or a split of one."""

    relation: Relation
    key: SqlColumn | None
    after: str | None  # The key that the blocks begin above.
    blocks: list[KeyBlock]

    @property
    def last(self) -> str | None:
        return self.blocks[-1].last if self.blocks else self.after

    @property
    def totals(self) -> tuple[int, int]:
        return sum(block.rows for block in self.blocks), sum(block.checksum for block in self.blocks)

    def between(self, start: int, stop: int) -> "KeyRange":
        after = self.blocks[start - 1].last if start else self.after
        return KeyRange(self.relation, self.key, after, self.blocks[start:stop])


def survey(database: Database, after: str | None = None, *, has_nulls: bool = True) -> KeyRange:
    """Describe the rows as they are now, or those whose key is above `after`."""
    relation, name = database.describe(), database.settings.split_by
    if not name:
        if pages := database.page_sums(relation):
            return KeyRange(relation, pages[0], None, [KeyBlock(*sums) for sums in pages[1]])
        return KeyRange(relation, None, None, [KeyBlock(None, *_totals(database, relation, ""))])
    key = next((column for column in relation.columns if column.name == name), None)
    if key is None:
        names = ", ".join(column.name for column in relation.columns)
        raise UsageError(f"there is no column {name!r} for split_by: choose from {names}")
    bounds = _quantiles(database, key, after)
    where = "" if has_nulls else f"WHERE {_above(database, key, after)}"
    found = _sums(database, key, bounds, [database.row_hash(relation), database.key_hash(key)], where)
    # Rows above the last bound are for the next append, if they have only just come.
    if found.pop(_OUTSIDE, None) and _greatest(database, key, after) == bounds[-1:]:
        raise UsageError(f"{key.name!r} has values with no place in its order: split_by another column")
    blocks = [
        KeyBlock(None if number == _NULLS else bounds[number], *found[number]) for number in sorted(found)
    ]
    return KeyRange(relation, key, after, blocks)


def unsurveyed(database: Database) -> KeyRange:
    """Describe all the rows as one block, with no count or checksum."""
    relation = database.describe()
    # Pages are read in their order anyway, and to ask for it would sort the whole table.
    order = () if relation.file else relation.order
    return KeyRange(Relation(relation.columns, order), None, None, [KeyBlock(None, 0, 0)])


def keys_then_and_now(
    database: Database, key: SqlColumn, held: Sequence[KeyRange]
) -> list[tuple[KeySummary, KeySummary]]:
    """Summarise the null keys, and each held range, as they were read and as they are now."""
    keyed = [key_range for key_range in held if key_range.last is not None]
    groups = {_NULLS: [block for key_range in held for block in key_range.blocks if block.last is None]}
    groups |= enumerate(
        [block for block in key_range.blocks if block.last is not None] for key_range in keyed
    )
    bounds = [key_range.last for key_range in keyed if key_range.last is not None]
    found = _sums(database, key, bounds, [database.key_hash(key)], "")
    return [
        (
            KeySummary(sum(block.rows for block in blocks), sum(block.key_checksum for block in blocks)),
            KeySummary(*found.get(number, (0, 0))),
        )
        for number, blocks in groups.items()
    ]


def _sums(
    database: Database, key: SqlColumn, bounds: Sequence[str], hashes: Sequence[str], where: str
) -> dict[int, list[int]]:
    """Count the rows between each bound and the one before, and sum their hashes, by the bound's number."""
    column = database.quote(key.name)
    place = _search(column, [database.literal(key, bound) for bound in bounds], 0, len(bounds))
    named = {f"sm_hash{number}": sql for number, sql in enumerate(hashes)}
    rows = (
        f"SELECT CASE WHEN {column} IS NULL THEN {_NULLS} ELSE {place} END AS sm_block, "
        f"{', '.join(f'{sql} AS {name}' for name, sql in named.items())} FROM {database.source} {where}"
    )
    sums = ", ".join(f"sum({name})" for name in named)
    found = database.values(f"SELECT sm_block, count(*), {sums} FROM ({rows}) AS h GROUP BY sm_block")
    return {int(number): [int(cell or 0) for cell in cells] for number, *cells in found}


def filters(database: Database, key_range: KeyRange) -> Iterator[str]:
    """Yield the WHERE clauses that give a range's rows, in turn."""
    if key_range.key is None:
        yield ""
    elif key_range.blocks:
        if key_range.blocks[0].last is None:
            yield f"WHERE {database.quote(key_range.key.name)} IS NULL"
        if key_range.last is not None:
            above, below = (
                _above(database, key_range.key, key_range.after),
                _up_to(database, key_range.key, key_range.last),
            )
            yield f"WHERE {above} AND {below}"


def has_same_rows(database: Database, key_range: KeyRange) -> bool:
    """Whether a range's count and checksum are still as they were listed."""
    found = [_totals(database, key_range.relation, where) for where in filters(database, key_range)]
    return (sum(rows for rows, _ in found), sum(checksum for _, checksum in found)) == key_range.totals


def _totals(database: Database, relation: Relation, where: str) -> tuple[int, int]:
    sql = f"SELECT count(*), sum({database.row_hash(relation)}) FROM {database.source} {where}"
    ((rows, checksum),) = database.values(sql)
    return int(rows), int(checksum or 0)


def _above(database: Database, key: SqlColumn, text: str | None) -> str:
    column = database.quote(key.name)
    return f"{column} IS NOT NULL" if text is None else f"{column} > {database.literal(key, text)}"


def _up_to(database: Database, key: SqlColumn, text: str) -> str:
    return f"{database.quote(key.name)} <= {database.literal(key, text)}"


def _greatest(database: Database, key: SqlColumn, after: str | None) -> list[str]:
    column = database.quote(key.name)
    rows = f"{database.source} WHERE {_above(database, key, after)}"
    top = f"SELECT {column} FROM {rows} ORDER BY {column} DESC LIMIT 1"
    return [text for (text,) in database.values(f"SELECT {database.key_text(key)} FROM ({top}) AS t")]


def _quantiles(database: Database, key: SqlColumn, after: str | None) -> list[str]:
    """Return keys with equal numbers of rows between them. The last is the greatest."""
    if not database.reads_ranges:
        return _greatest(database, key, after)
    column, rows = database.quote(key.name), f"{database.source} WHERE {_above(database, key, after)}"
    step = rows_in_a_block(int(database.values(f"SELECT count(*) FROM {rows}")[0][0]))
    ranked = f"SELECT {column}, row_number() OVER (ORDER BY {column} DESC) AS sm_rank FROM {rows}"
    chosen = f"({ranked}) AS r WHERE sm_rank % {step} = 1 ORDER BY sm_rank DESC"
    sql = f"SELECT {database.key_text(key)} FROM {chosen}"
    return list(dict.fromkeys(text for (text,) in database.values(sql)))


def _search(column: str, bounds: Sequence[str], low: int, high: int) -> str:
    """SQL for a binary search: the number of the first bound that the column does not exceed."""
    if low == high:
        return str(low if low < len(bounds) else _OUTSIDE)
    middle = (low + high) // 2
    below, above = _search(column, bounds, low, middle), _search(column, bounds, middle + 1, high)
    return f"CASE WHEN {column} <= {bounds[middle]} THEN {below} ELSE {above} END"
