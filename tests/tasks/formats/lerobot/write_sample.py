"""Write the dataset in sample/ with LeRobot itself. The kept one is from LeRobot 0.7.1."""

from pathlib import Path

import numpy as np

LENGTHS = (3, 5)


def frame(index):
    return {
        "observation.images.top": np.full((32, 48, 3), (30 + 25 * index, 90, 140), "u1"),
        "observation.images.wrist": np.arange(index, index + 60, dtype="u1").reshape(4, 5, 3),
        "action": np.array([index / 3, -1], "f4"),
        "grid": np.arange(index, index + 6).reshape(2, 3),
        "next.done": np.array([index in (2, 7)]),
        "task": "Lift" if index < 4 else "Drop",
    }


if __name__ == "__main__":
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    cameras = {"observation.images.top": "video", "observation.images.wrist": "image"}
    features = {
        name: {"dtype": cameras.get(name, value.dtype.name), "shape": value.shape, "names": None}
        for name, value in frame(0).items()
        if name != "task"
    }
    features["action"]["names"] = ["x", "y"]
    dataset = LeRobotDataset.create("local/sample", 10, features, Path(__file__).parent / "sample", "so101")
    for indices in np.split(np.arange(sum(LENGTHS)), LENGTHS[:1]):
        for index in indices:
            dataset.add_frame(frame(index))
        dataset.save_episode()
    dataset.finalize()
