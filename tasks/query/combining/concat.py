"""Give the rows of several frames, one frame after another."""

import functools
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from shardmill.storage.inputs import InputFile
from shardmill.tasks.layout.alignment.comparing import common_meanings
from shardmill.tasks.query.combining.sides import (
    CombinedReader,
    joined_layout,
    outer_name,
    via,
)
from shardmill.tasks.readers.base import Constant, Cut, Layout, Probed, Reading, Role, Rows, Split


@functools.lru_cache(maxsize=4)
def _layouts(decision: bytes) -> list[Layout | None]:
    """Decode the layout of each side. A side that has had no file yet has none."""
    return msgspec.msgpack.decode(decision, type=list[Layout | None])


def _decision_for(file: InputFile, decision: bytes) -> bytes:
    layout = _layouts(decision)[via(file).side]
    assert layout
    return layout.decision


def _without_words(layout: Layout) -> Layout:
    """Drop the sentences from a side's layout. They count files, so each append would change the decision."""
    roles = sorted({(role.name, role.role) for role in layout.roles})
    return replace(layout, sentence="", notes=(), roles=tuple(Role(name, role, "") for name, role in roles))


class ConcatReader(CombinedReader):
    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        before = _layouts(earlier.decision) if earlier else [None] * len(self.sides)
        layouts = [
            self.arrange_side(side, layout) if side else layout
            for side, layout in zip(self.by_side(files), before, strict=True)
        ]
        places = {f"frame {number}": each.meanings for number, each in enumerate(layouts, 1) if each}
        meanings = common_meanings({"the rows already stored": earlier.meanings if earlier else {}} | places)
        decision = msgspec.msgpack.encode([layout and _without_words(layout) for layout in layouts])
        sentence = f"The rows of {len(layouts)} frames follow one another."
        return replace(joined_layout(sentence, decision, layouts), meanings=meanings)

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        file = probed.file
        schema, splits = self.cut_side(probed, _decision_for(file, decision), size)
        return Cut(
            schema,
            [
                replace(
                    split,
                    sources=[outer_name(file, source) for source in split.sources],
                    detail=msgspec.msgpack.encode(split),
                )
                for split in splits
            ],
        )

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        reading = reading._replace(decision=_decision_for(file, reading.decision))
        own = msgspec.msgpack.decode(split.detail, type=Split)
        return self.read_side(file, own, reading)
