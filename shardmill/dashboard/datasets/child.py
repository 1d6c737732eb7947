"""The child process that reads datasets. It answers each line of JSON on its input with a line."""

import functools
import sys

import msgspec
import pyarrow as pa

from shardmill.dashboard.datasets.questions import Answer, Question
from shardmill.dashboard.datasets.sections import Sections
from shardmill.storage.dataset.manifest import MANIFESTS
from shardmill.storage.errors import ShardmillError
from shardmill.storage.stores import Entry, open_store


@functools.lru_cache(maxsize=2)
def _opened(location: str, manifests: frozenset[Entry]) -> Sections:
    """Open a dataset. `manifests` is only the cache's key, so that a commit has it opened again."""
    return Sections(location)


def _answer(question: Question) -> Answer:
    try:
        sections = _opened(question.location, frozenset(open_store(question.location).walk(MANIFESTS)))
        return Answer(getattr(sections, question.section)(question.viewport))
    except (ShardmillError, OSError) as error:
        return Answer(problem=str(error))


def main() -> None:
    for line in sys.stdin.buffer:
        answer = _answer(msgspec.json.decode(line, type=Question))
        sys.stdout.buffer.write(msgspec.json.encode(answer) + b"\n")
        sys.stdout.buffer.flush()
        pa.default_memory_pool().release_unused()


if __name__ == "__main__":
    main()
