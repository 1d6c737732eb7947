"""A reader whose inputs are not files: pages of a versioned table, which a JSON file stands in for."""

import json
from pathlib import Path
from urllib.parse import urlsplit

import pyarrow as pa

from shardmill.plugin import Format, ListedInput, ListingReader, secrets_of

FORMAT = Format(f"{__name__}:PagedReader", schemes=("paged",), table_marks=("_pages/*.json",))


def state_file(address):
    return Path(urlsplit(address).path, "_pages/state.json")


def commit(folder, pages, *, keep_history=True, password=None):
    """Make `pages`, a list of numbers under each name, the table's newest version."""
    path = state_file(str(folder))
    path.parent.mkdir(parents=True, exist_ok=True)
    versions = json.loads(path.read_text())["versions"] if path.exists() else []
    versions = [*(versions if keep_history else [None] * len(versions)), pages]
    path.write_text(json.dumps({"password": password, "versions": versions}))


def connect(address):
    state, given = json.loads(state_file(address).read_text()), secrets_of(address).get("password")
    if given != state["password"]:
        raise RuntimeError(f"the password {given} is wrong")
    return state["versions"]


class PagedReader(ListingReader):
    def list_inputs(self, request):
        *earlier, pages = connect(request.address)
        return [ListedInput(name, str(rows), b"%d" % len(earlier)) for name, rows in pages.items()]

    def has_changed(self, file):
        return connect(file.address)[int(file.pin)] is None

    def batches(self, file, detail, reading):
        yield pa.record_batch({"n": connect(file.address)[int(file.pin)][file.name]})
