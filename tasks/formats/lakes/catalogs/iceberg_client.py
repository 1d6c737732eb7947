"""Open a pyiceberg catalog so that only the user's own settings can name a class to import.

pyiceberg also takes such names from a table's properties and from a REST catalog's replies. It has no option
to stop that, so two of its private methods are replaced.
"""

from collections.abc import Mapping
from typing import Any

from pyiceberg.catalog import PY_CATALOG_IMPL, CatalogType, infer_catalog_type, load_catalog
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.utils.config import Config


def guarded_catalog(name: str) -> Any:
    """Return the catalog that pyiceberg's configuration has under this name."""
    settings: Any = Config().get_catalog_config(name) or {}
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
