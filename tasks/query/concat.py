"""The rows of several frames, one frame after another."""

import functools
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from shardmill.storage.inputs import InputFile
from shardmill.tasks.query.sides import CombinedReader, inner, joined_layout, outer_name, renamed, via
from shardmill.tasks.readers.base import Constant, Cut, Layout, Probed, Reading, Rows, Split


@functools.lru_cache(maxsize=4)
def _layouts(decision: bytes) -> list[Layout | None]:
    """Decode the layout of each side. A side that has had no file yet has none."""
    return msgspec.msgpack.decode(decision, type=list[Layout | None])


def _decision_for(file: InputFile, decision: bytes) -> bytes:
    layout = _layouts(decision)[via(file).side]
    assert layout
    return layout.decision


class ConcatReader(CombinedReader):
    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        before = _layouts(earlier.decision) if earlier else [None] * len(self.sides)
        layouts = [
            self.arrange_side(side, layout) if side else layout
            for side, layout in zip(self.by_side(files), before, strict=True)
        ]
        # Parts are redone when the decision changes, so it leaves out the words, which count files.
        decision = msgspec.msgpack.encode(
            [layout and Layout("", layout.decision, fills=layout.fills) for layout in layouts]
        )
        return joined_layout(f"The rows of {len(layouts)} frames follow one another.", decision, layouts)

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        file = probed.file
        schema, splits = self.reader_of(file).cut(inner(probed), _decision_for(file, decision), size)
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
        return renamed(file, self.reader_of(file).read(via(file).file, own, reading))
