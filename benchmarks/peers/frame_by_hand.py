"""A frame's NumPy written by hand, a file to a process: frame_by_hand.py INPUT OUTPUT"""

from pathlib import Path

import h5py
import pyarrow as pa
from script import run, to_arrow

BLOCK_BYTES = 2 << 20  # As ours are. Blocks that outgrow the processor's cache would slow this script.


def convert(source: Path, target: Path) -> None:
    with h5py.File(source) as file:
        datasets = dict(file)
        step, writer = BLOCK_BYTES // datasets["x"][0].nbytes, None
        for start in range(0, len(datasets["x"]), step):
            block = {name: dataset[start : start + step] for name, dataset in datasets.items()}
            block["power"] = (abs(block["x"]) ** 2).mean(axis=1)
            kept = block["snr"] > 0
            batch = pa.record_batch({name: to_arrow(values[kept]) for name, values in block.items()})
            writer = writer or pa.ipc.new_file(target, batch.schema)
            writer.write_batch(batch)
        writer.close()


if __name__ == "__main__":
    run(convert)
