"""Search long lists, and cut them into pages."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from shardmill.dashboard.datasets.questions import ListName, Viewport

T = TypeVar("T")

_NAMES_PER_PAGE = 200


class Lists:
    """Cuts a page from each of several lists. The viewport searches and pages one of them."""

    def __init__(self, viewport: Viewport) -> None:
        self._viewport = viewport
        self.pages: dict[str, dict[str, Any]] = {}

    def page(self, name: ListName, items: Iterable[T], text_of: Callable[[T], str]) -> list[T]:
        """Return a list's page, and note in `pages` where it lies."""
        viewport = self._viewport if self._viewport.list == name else Viewport()
        first, end = viewport.offset, viewport.offset + _NAMES_PER_PAGE
        kept, total, matching = [], 0, 0
        for item in items:
            total += 1
            if matches(text_of(item), viewport.q):
                if first <= matching < end:
                    kept.append(item)
                matching += 1
        self.pages[name] = {
            "total": total,
            "matching": matching,
            "offset": first,
            "shown": len(kept),
            "previous": max(min(first, matching) - _NAMES_PER_PAGE, 0) if first else None,
            "next": end if end < matching else None,
        }
        return kept


def matches(text: str, search: str) -> bool:
    """Whether the text has the search in it, in any case."""
    return search.strip().casefold() in text.casefold()
