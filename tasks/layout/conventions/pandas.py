"""pandas' HDFStore, in its fixed and table formats: a variable for each column, under its real name."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from shardmill.storage.columns.types import NULL, TEXT, Record, Type, arrow_type, scalar
from shardmill.storage.inputs import some_of
from shardmill.tasks.layout.conventions.columns import TableColumn, category_type, cell_type
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.conventions.pandas_values import as_periods, pickled_columns
from shardmill.tasks.layout.conventions.pickles import PickledCall, looks_pickled, read_plain
from shardmill.tasks.layout.conventions.pytables import PICKLE_NOTE, as_pickle, meant_type
from shardmill.tasks.layout.variables import Decoder, Marks, Variable, is_integer, is_readable, join_path

NAME = "pandas"

_TIME = re.compile(r"(datetime|timedelta)64(?:\[(s|ms|us|ns)(?:, *(.+))?\])?")
_GROUP_MARKS = re.compile(
    r"pandas_(type|version)|errors|ndim|nblocks|(axis\d|index|block\d+_items)_(variety|nlevels)"
    r"|table_type|(index|values)_cols|data_columns|non_index_axes|levels|nan_rep"
)
_DATASET_MARKS = re.compile(r".*_(kind|dtype|meta)|.*name.*|kind|transposed|value_type|shape|index_class")
_LEFT_AS_NUMBERS = ("date", "period")  # The attribute that names one of these is needed to read them.


class _Unknown(Exception):
    """Why an object is kept as stored."""


def apply(inventory: Inventory) -> None:
    for group, kind in inventory.texts("pandas_type").items():
        if inventory.is_claimed(inventory.attributes(group)["pandas_type"]):
            continue  # It holds the categories of another's column.
        frame = _Frame(inventory, group)
        try:
            frame.decode(kind)
        except (_Unknown, LookupError, TypeError, ValueError, AttributeError) as error:
            reason = (
                str(error) if isinstance(error, _Unknown) else "its description is not one that pandas writes"
            )
            for dataset in inventory.datasets_under(group):
                if "/_i_" not in dataset.path:
                    inventory.keep_stored(dataset, NAME, reason)
        else:
            frame.commit()


def _name(label: Any) -> str:
    """Spell a label as a column's name. The levels of a MultiIndex are joined as a path is."""
    levels = label if type(label) is tuple else (label,)
    if not all(isinstance(level, str | int | float | bytes) for level in levels):
        raise _Unknown("its column names are pickled objects")
    return "/".join(
        part.decode(errors="backslashreplace") if isinstance(part, bytes) else str(part)
        for part in levels
        if part != ""
    )


def _element(stored: Type, dtype: str, zone: Any) -> Type:
    """Return the type that a pandas dtype names. Times stay in UTC if their zone has no plain name."""
    if dtype == "bool" and is_integer(stored):
        return scalar(pa.bool_())
    if not (time := _TIME.fullmatch(dtype)) or str(stored) != "int64":
        return stored
    if time[1] == "timedelta":
        return scalar(pa.duration(time[2] or "ns"))
    if isinstance(zone, PickledCall):
        zone = next(iter(zone.arguments), "UTC") if type(zone.arguments) is tuple else "UTC"
    zone = zone or time[3]
    is_named = isinstance(zone, str) and re.fullmatch(r"[A-Z][\w/+-]*", zone)
    return scalar(pa.timestamp(time[2] or "ns", zone if is_named else "UTC" if zone else None))


class _Frame:
    """One stored frame or series. `decode` reads its description, and only `commit` changes the inventory."""

    def __init__(self, inventory: Inventory, group: str) -> None:
        self._inventory, self._group = inventory, group
        self._index: list[tuple[str, Variable]] = []
        self._columns: list[tuple[str, Variable]] = []
        self._pickles: list[tuple[Variable, str]] = []
        self._used: dict[str, Variable] = {}
        self._categories: list[str] = []

    def decode(self, kind: str) -> None:
        if kind in ("frame_table", "series_table"):
            order = self._table()
        elif kind == "frame":
            order = self._fixed_frame()
        elif kind == "series":
            self._fixed_index("index")
            name = self._plain(self._group, "name")
            self._block("values", order := ["values" if name in (None, "") else _name(name)])
        else:
            raise _Unknown(f"{kind!r} is not a kind of pandas object that is decoded")
        places = {name: place for place, name in enumerate(order)}
        self._columns.sort(key=lambda column: places[column[0]])
        self._columns[:0] = [(f"_{name}" if name in places else name, each) for name, each in self._index]
        names = [name for name, _ in self._columns]
        shapes = {each.shape for _, each in self._columns}
        if len(set(names) - {""}) < len(names) or len(shapes) > 1:
            raise _Unknown("its columns do not all have one length and a name of their own")

    def commit(self) -> None:
        inventory, group = self._inventory, self._group
        for path in self._categories:
            inventory.discard_as_one(inventory.under(path), path, NAME, "decoded into categories")
        for block, holding in self._pickles:
            marks = {"convention": NAME, "note": f"{PICKLE_NOTE}; it holds {holding}", "use": "aside"}
            inventory.replace(block, as_pickle(block).marked(**marks))
        columns = [
            each.but(path=join_path(group, name), marks=Marks(NAME, each.marks.note, "rows", label=name))
            for name, each in self._columns
        ]
        used, paths = list(inventory.unclaimed(self._used.values())), {each.path for each in columns}
        inventory.discard(used, NAME, "decoded into columns")
        for dataset in used:
            mention = [] if dataset.path in paths else inventory.current(dataset)
            inventory.replace(dataset, *(columns if dataset is used[0] else []), *mention)
        inventory.discard(filter(self._is_mark, inventory.under(group)), NAME)

    def _is_mark(self, attribute: Variable) -> bool:
        """Whether an attribute is pandas' own, and says nothing that the decoded columns do not."""
        path, name = attribute.path, attribute.attribute
        if name is None:
            return False
        text = self._inventory.text(path, name)
        if path == self._group:
            return bool(_GROUP_MARKS.fullmatch(name)) or (name, text) == ("encoding", "UTF-8") or text == "N."
        names_the_columns = name == "name" and "/axis0" in path and text != "N."
        is_needed = names_the_columns or text in _LEFT_AS_NUMBERS
        return path in self._used and bool(_DATASET_MARKS.fullmatch(name)) and not is_needed

    def _plain(self, path: str, attribute: str) -> Any:
        text = self._inventory.text(path, attribute)
        return read_plain(text) if text else next(iter(self._inventory.values(path, attribute)), None)

    def _dataset(self, name: str) -> Variable:
        dataset = self._inventory.datasets.get(join_path(self._group, name))
        if dataset is None or not is_readable(dataset) or not dataset.shape:
            raise _Unknown(f"{name} is missing or cannot be read")
        self._used[dataset.path] = dataset
        return dataset

    def _is_pickled(self, dataset: Variable) -> bool:
        return self._inventory.text(dataset.path, "PSEUDOATOM") == "object"

    def _is_empty(self, dataset: Variable) -> bool:
        """Whether a dataset stands for an empty array: one cell of no meaning, with a shape attribute."""
        return looks_pickled(self._inventory.text(dataset.path, "shape"))

    def _meant(self, dataset: Variable) -> Type:
        dtype = self._inventory.text(dataset.path, "value_type") or self._inventory.text(dataset.path, "kind")
        return _element(meant_type(self._inventory, dataset), dtype, self._plain(dataset.path, "tz"))

    def _fixed_frame(self) -> list[str]:
        self._fixed_index("axis1")
        for block in range(self._plain(self._group, "nblocks")):
            self._block(f"block{block}_values", self._labels(f"block{block}_items"))
        return self._labels("axis0")

    def _levels(self, key: str) -> Iterator[tuple[Variable, Variable | None]]:
        """The values of each level of an index and, if it has several, the codes that pick among them."""
        if self._plain(self._group, f"{key}_variety") != "multi":
            yield self._dataset(key), None
            return
        for level in range(self._plain(self._group, f"{key}_nlevels")):
            yield self._dataset(f"{key}_level{level}"), self._dataset(f"{key}_label{level}")

    def _labels(self, key: str) -> list[str]:
        """Read the names of columns from the index at `key`."""
        levels = []
        for values, codes in self._levels(key):
            if self._is_pickled(values):
                raise _Unknown("its column names are pickled objects")
            labels = [] if self._is_empty(codes or values) else self._inventory.read(values)
            if pa.types.is_timestamp(arrow := arrow_type(self._meant(values))):
                labels = [str(np.datetime64(label, arrow.unit)) for label in labels]
            levels.append(
                [labels[code] for code in self._inventory.read(codes)] if codes and labels else labels
            )
        return [_name(label) for label in zip(*levels, strict=True)]

    def _fixed_index(self, key: str) -> None:
        """Add a column for each level of the index at `key`, in the fixed format."""
        for level, (values, codes) in enumerate(self._levels(key)):
            label = self._plain(values.path, "name")
            name = _name(label) if label not in (None, "") else f"level_{level}" if codes else "index"
            if self._is_pickled(values):
                self._pickles.append((values, "the index"))
                if codes:
                    self._index.append((f"{name}_code", self._split(codes, 1)[0]))
            elif codes and not self._is_empty(codes):
                stored, decoder = (*codes.stored, *values.stored), TableColumn(is_coded=True)
                coded = codes.but(element=self._meant(values), stored=stored, decoder=decoder)
                self._index.append((name, self._with_periods(coded, self._frequency(values))))
            else:
                (counts,) = self._split(codes or values, 1)
                self._index.append((name, self._with_periods(counts, self._frequency(values))))

    def _frequency(self, index: Variable) -> object:
        is_periods = self._inventory.text(index.path, "index_class") == "period"
        return self._plain(index.path, "freq") if is_periods else None

    def _with_periods(self, counts: Variable, frequency: object) -> Variable:
        return as_periods(counts, frequency) if self._inventory.revision > 1 else counts

    def _block(self, key: str, names: list[str]) -> None:
        """Add the columns that the fixed format stores side by side at `key`."""
        block = self._dataset(key)
        if self._is_pickled(block):
            found = pickled_columns(self._inventory.tree, block) if self._inventory.revision > 1 else []
            columns = (
                dict(zip(names, found, strict=True)) if len(found) == len(set(names)) == len(names) else {}
            )
            self._columns += ((name, column) for name, column in columns.items() if column)
            if left := [name for name in names if not columns.get(name)]:
                remedy = "" if found else ' (text is a column if the frame is saved with format="table")'
                self._pickles.append((block, f"the columns {some_of(left, 8)}{remedy}"))
        elif self._is_empty(block) or math.prod((block.shape or ())[1:]) == len(names):
            self._columns += zip(names, self._split(block, len(names)), strict=True)
        else:
            raise _Unknown(f"{key} does not have a column for each of its names")

    def _split(self, block: Variable, width: int) -> list[Variable]:
        if self._is_empty(block):
            return [block.but(shape=(0,), element=NULL, nbytes=0, decoder=Decoder())] * width
        column = block.but(
            shape=(block.shape or ())[:1], element=self._meant(block), nbytes=block.nbytes // width
        )
        return [column.but(decoder=TableColumn(None, place, width)) for place in range(width)]

    def _table(self) -> list[str]:
        """Add the index and the columns of the table format, and return the columns' order."""
        table, info = self._dataset("table"), self._plain(self._group, "info") or {}
        ((_, index),) = self._plain(self._group, "index_cols")
        ((_, order),) = self._plain(self._group, "non_index_axes")
        fields = [index, *self._plain(self._group, "values_cols")]
        if not isinstance(table.element, Record) or sorted(fields) != sorted(table.element.names):
            raise _Unknown("its table has other fields than it lists")
        for field in fields:
            about = info.get(field, {})
            columns = self._field(table, field, about.get("tz"))
            if field == index:
                (counts,) = columns  # Only periods are integers that have a frequency.
                name = _name(about.get("index_name") or "index")
                self._index.append((name, self._with_periods(counts, about.get("freq"))))
            else:
                self._columns += zip(
                    map(_name, self._plain(table.path, f"{field}_kind")), columns, strict=True
                )
        if isinstance(self._plain(self._group, "levels"), list):
            self._index.clear()  # The levels of a MultiIndex are columns, and this one only counts the rows.
        return list(map(_name, order))

    def _field(self, table: Variable, field: str, zone: Any) -> list[Variable]:
        """Return a variable for each column in one field of a table."""
        inventory = self._inventory
        assert isinstance(table.element, Record)
        stored, width = cell_type(dict(table.element.fields)[field])
        dtype = inventory.text(table.path, f"{field}_dtype") or inventory.text(table.path, f"{field}_kind")
        nbytes = table.nbytes // sum(cell_type(kind)[1] for _, kind in table.element.fields)
        column = table.but(element=_element(stored, dtype, zone), nbytes=nbytes)
        decoder = TableColumn(field, 0, width)
        if inventory.text(table.path, f"{field}_meta") == "category":
            categories = self._dataset(f"meta/{field}/meta/table")
            self._categories.append(categories.path.removesuffix("/table"))
            (values,) = self._field(categories, "values", None)
            element = category_type(inventory.tree, categories.stored[0], "values", values.element)
            column = column.but(element=element, stored=(*table.stored, *categories.stored))
            decoder = replace(decoder, is_coded=True, category_field="values")
        elif stored == TEXT and f"{field}_dtype" in inventory.attributes(table.path):
            decoder = replace(decoder, missing_text=inventory.text(self._group, "nan_rep") or "nan")
        return [column.but(decoder=replace(decoder, place=place)) for place in range(width)]
