"""Train an action-chunking policy on ALOHA-style episodes: python examples/train_policy.py FOLDER

It first writes small episodes into FOLDER, in which an arm follows a light that a JPEG camera sees.
"""

import io
import sys
from pathlib import Path

import h5py
import numpy as np
import torch
from PIL import Image
from torch import nn

import shardmill as sm

CAMERA, CHUNK = "observations/images/top", 8


def write_episodes(folder: Path) -> None:
    folder.mkdir(parents=True)
    for number, start in enumerate(np.linspace(0, 6, 8)):
        light = np.stack([np.cos(angle := start + np.arange(40) / 6), np.sin(angle)], axis=1)
        jpegs = np.zeros((len(light), 1500), np.uint8)  # ALOHA pads its JPEGs to one length.
        for jpeg, (x, y) in zip(jpegs, 7.5 + 5 * light, strict=True):
            glow = 255 * np.exp(-((np.arange(16) - x) ** 2 + (np.arange(16)[:, None] - y) ** 2) / 8)
            Image.fromarray(glow.astype(np.uint8)).convert("RGB").save(stream := io.BytesIO(), "JPEG")
            jpeg[: stream.tell()] = np.frombuffer(stream.getvalue(), np.uint8)
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file.update({CAMERA: jpegs, "action": light.astype(np.float32)})


def main(folder: str) -> float:
    write_episodes(Path(folder, "episodes"))
    dataset = sm.convert(f"{folder}/episodes", f"{folder}/dataset").select([CAMERA, "action"])
    train, test = (
        side.windows({CAMERA: [-1, 0], "action": range(CHUNK)}, pad="edge").with_format(
            "torch", decode=[CAMERA]
        )
        for side in dataset.split(0.75, by="_source")
    )

    torch.manual_seed(0)
    policy = nn.Sequential(nn.Flatten(), nn.Linear(2 * 16 * 16 * 3, CHUNK * 2), nn.Unflatten(1, (CHUNK, 2)))
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.001)

    def error(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return (policy(batch[CAMERA] / 255) - batch["action"])[~batch["action.is_pad"]].abs().mean()

    for epoch in range(3):
        for batch in train.batches(16, shuffle=True, seed=0, epoch=epoch):
            optimizer.zero_grad()
            error(batch).backward()
            optimizer.step()
    return error(test[:]).item()


if __name__ == "__main__":
    print(f"mean error on held-out episodes: {main(sys.argv[1]):.3f}")
