"""What the dashboard asks of the child process that reads datasets, and how that answers."""

from typing import Annotated, Any, Literal, TypeAlias

import msgspec

Section: TypeAlias = Literal["schema", "rows", "statistics", "constants", "value"]
ListName: TypeAlias = Literal["constants", "sources", "skipped", "excluded", "notes"]
Place: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Words: TypeAlias = Annotated[str, msgspec.Meta(max_length=2000)]


class Viewport(msgspec.Struct, frozen=True):
    """The piece of a dataset that is on show."""

    start: Place = 0  # The first row.
    limit: Annotated[int, msgspec.Meta(ge=1, le=50)] = 10  # A single row gets larger pictures.
    where: Words = ""  # A condition on rows, as for `Dataset.filter`.
    find: Words = ""  # Part of the name of each column on show.
    column: Place = 0  # The first of those columns.
    source: str | None = None  # Whose constants. By default, those of the first row on show.
    list: ListName = "constants"  # The list that `q` searches and `offset` pages.
    q: Words = ""
    offset: Place = 0
    constant: str | None = None  # The value that is open in full: this constant, or `cell` of `row`.
    cell: str | None = None
    row: Place = 0
    line: Place = 0  # The first line of that value.


class Question(msgspec.Struct, frozen=True):
    section: Section
    location: str
    viewport: Viewport


class Answer(msgspec.Struct, frozen=True):
    found: Any = None
    problem: str | None = None
