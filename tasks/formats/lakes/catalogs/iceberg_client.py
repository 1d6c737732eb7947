"""Find a table in its catalog, for reading or for writing. Importing this module loads pyiceberg.

Only the user's own settings may name a class to import. pyiceberg also takes such names from a table's
properties and from a REST catalog's replies, so two of its private methods are replaced.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pyiceberg import exceptions
from pyiceberg.catalog import PY_CATALOG_IMPL, CatalogType, infer_catalog_type, load_catalog
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.utils.config import Config

from shardmill.storage.errors import StorageError, TransientError, UsageError

_PASSING_ERRORS = (OSError, exceptions.ServerError, exceptions.ServiceUnavailableError)


@contextlib.contextmanager
def table_in_catalog(address: str) -> Iterator[tuple[Any, str, Any]]:
    """Give the catalog of `iceberg://CATALOG/NAMESPACE.TABLE`, the table's name, and the table or None."""
    if not (match := re.fullmatch(r"\w+://([^/]+)/([^/]+\.[^/]+)", address)):
        raise UsageError(
            f"{address} is not the name of a table: write it as iceberg://CATALOG/NAMESPACE.TABLE"
        )
    catalog_name, name = match.groups()
    if not (settings := Config().get_catalog_config(catalog_name)):
        raise UsageError(
            f"pyiceberg knows no catalog {catalog_name}: "
            f"add it to ~/.pyiceberg.yaml, or set PYICEBERG_CATALOG__{catalog_name.upper()}__URI"
        )
    with contextlib.ExitStack() as stack:
        try:
            catalog = stack.enter_context(_guarded_catalog(catalog_name, settings))
            table = catalog.load_table(name)
        except (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
            table = None
        except Exception as error:  # Its text is left out: it may quote a token, or a reply with keys in it.
            kind = TransientError if isinstance(error, _PASSING_ERRORS) else StorageError
            cause = f"pyiceberg cannot load {address} ({type(error).__name__})"
            raise kind(f"{cause}: check the catalog and its settings") from None
        yield catalog, name, table


def _guarded_catalog(name: str, settings: Any) -> Any:
    is_rest = PY_CATALOG_IMPL not in settings and (
        str(settings["type"]).lower() == CatalogType.REST.value
        if "type" in settings
        else infer_catalog_type(name, settings) == CatalogType.REST
    )
    catalog: Any = _RestCatalog(name, **settings) if is_rest else load_catalog(name)
    load_file_io = catalog._load_file_io
    catalog._load_file_io = lambda properties={}, location=None: load_file_io(_inert(properties), location)
    return catalog


class _RestCatalog(RestCatalog):
    def _fetch_config(self) -> None:
        own = {name: value for name, value in self.properties.items() if _names_code(name)}
        super()._fetch_config()
        self.properties = _inert(self.properties) | own


def _inert(properties: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in properties.items() if not _names_code(name)}


def _names_code(name: str) -> bool:
    """Whether a property can name a class: `py-io-impl` and its like, or `auth`, which may hold an `impl`."""
    return name.endswith("impl") or name == "auth"
