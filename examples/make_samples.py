"""Write a few small HDF5 files to try shardmill on: python examples/make_samples.py FOLDER"""

import sys
from pathlib import Path

import h5py
import numpy as np

ROWS = 200
SAMPLES = 256


def write_capture(path: Path, random: np.random.Generator) -> None:
    """Noisy tones, each with a picture of its spectrum over time and a varying number of peaks."""
    label = random.integers(4, size=ROWS)
    snr = random.integers(-5, 20, ROWS, np.int16)
    tone = np.exp(2j * np.pi * (label[:, None] + 1) * np.arange(SAMPLES) / 16)
    noise = random.standard_normal((ROWS, SAMPLES, 2)) @ [1, 1j] * 10 ** (-snr[:, None] / 20) / np.sqrt(2)
    signal = (tone + noise).astype(np.complex64)
    spectra = np.abs(np.fft.fft(signal.reshape(ROWS, 16, 16)))
    peaks = (np.flatnonzero(row > 1.2).astype(np.int32) for row in signal.real)
    with h5py.File(path, "w") as file:
        file["x"], file["label"], file["snr"] = signal, label, snr
        file.create_dataset(
            "image", data=(spectra / spectra.max() * 255).astype(np.uint8), compression="gzip"
        )
        file.create_dataset("peaks", data=np.fromiter(peaks, object), dtype=h5py.vlen_dtype(np.int32))
        file["x"].attrs["units"] = "V"
        file.attrs["sample_rate"] = 2.4e6


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(4):
        write_capture(folder / f"capture{number}.h5", np.random.default_rng(number))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
