"""Decode every chunk of some HDF5 files on all cores, and write nothing: decode.py INPUT

Each filter is undone by the quickest library known for it.
"""

import multiprocessing
import sys
from pathlib import Path

import deflate
import h5py
import imagecodecs
import numpy as np

HEAP_ID_BYTES = 16  # What a chunk holds for a value of variable length.


def decode_dataset(_: str, dataset: h5py.HLObject) -> None:
    if not isinstance(dataset, h5py.Dataset) or not (dataset.compression or dataset.fletcher32):
        return
    width = HEAP_ID_BYTES if dataset.dtype.hasobject else dataset.dtype.itemsize
    size = width * int(np.prod(dataset.chunks))
    compression, is_shuffled, is_checked = dataset.compression, dataset.shuffle, dataset.fletcher32
    chunks: list[h5py.h5d.StoreInfo] = []
    dataset.id.chunk_iter(chunks.append)
    with open(dataset.file.filename, "rb", buffering=0) as file:
        for chunk in chunks:
            file.seek(chunk.byte_offset)
            data = memoryview(file.read(chunk.size))
            if is_checked:
                imagecodecs.h5checksum_fletcher32(data := data[:-4])
            if compression == "gzip" and not chunk.filter_mask:
                data = deflate.zlib_decompress(data, size)
            elif compression == "lzf" and not chunk.filter_mask:
                data = imagecodecs.lzf_decode(data, out=size)
            if is_shuffled:
                cells = np.empty((size // width, width), np.uint8)
                for place, plane in enumerate(np.frombuffer(data, np.uint8).reshape(width, -1)):
                    cells[:, place] = plane


def decode(source: Path) -> None:
    with h5py.File(source) as file:
        file.visititems(decode_dataset)


def has_chunks(source: Path) -> bool:
    with h5py.File(source) as file:
        return bool(file.visititems(lambda _, node: getattr(node, "chunks", None)))


if __name__ == "__main__":
    sources = sorted(Path(sys.argv[1]).iterdir())
    if has_chunks(sources[0]):  # The files of a workload are alike.
        with multiprocessing.Pool() as pool:
            pool.map(decode, sources)
