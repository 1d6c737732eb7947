"""LeRobot's own writer and loader, for ALOHA-style episodes. It runs in an environment that has LeRobot."""

import os
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import h5py
import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

FPS, TASK = 50, "Transfer the cube"


def arrays_of(file):
    """Return an episode's HDF5 datasets by the names of their features."""
    cameras = {f"observation.images.{name}": frames for name, frames in file["observations/images"].items()}
    joints = {"observation.state": file["observations/qpos"], "observation.qvel": file["observations/qvel"]}
    return {"action": file["action"], **joints, **cameras}


def write(episodes, output, way):
    """Write with the default video settings. `way` is "default", "threads" or "streaming"."""
    with h5py.File(episodes[0]) as file:
        features = {
            name: {"dtype": "video", "shape": array.shape[1:], "names": ["height", "width", "channels"]}
            if array.ndim == 4
            else {"dtype": array.dtype.name, "shape": array.shape[1:], "names": None}
            for name, array in arrays_of(file).items()
        }
    options = {
        "default": {},
        "threads": {"image_writer_threads": 2 * os.cpu_count()},
        "streaming": {"streaming_encoding": True, "encoder_drop_on_full": False},
    }[way]
    dataset = LeRobotDataset.create("local/aloha", FPS, features, output, **options)
    for path in episodes:
        with h5py.File(path) as file:
            arrays = arrays_of(file)
            for step in range(len(arrays["action"])):
                dataset.add_frame({name: array[step] for name, array in arrays.items()} | {"task": TASK})
        dataset.save_episode()
    dataset.finalize()


def check(episodes, output):
    """Fail unless the loader gives each frame's numbers exactly. Print the pixels' mean error."""
    dataset, index, errors = LeRobotDataset("local/aloha", output, video_backend="pyav"), 0, []
    for number, path in enumerate(episodes):
        with h5py.File(path) as file:
            arrays = arrays_of(file)
            for step in range(len(arrays["action"])):
                frame, index = dataset[index], index + 1
                assert (frame["episode_index"], frame["frame_index"], frame["task"]) == (number, step, TASK)
                for name, array in arrays.items():
                    if array.ndim == 4:
                        pixels = (frame[name].permute(1, 2, 0).numpy() * 255).round()
                        errors.append(np.abs(pixels - array[step]).mean())
                    else:
                        np.testing.assert_array_equal(frame[name].numpy(), array[step], strict=True)
    assert index == len(dataset)
    print(f"{index} frames have equal states and actions; the worst is {max(errors):.2f} levels off")


if __name__ == "__main__":
    command, folder, *arguments = sys.argv[1:]
    {"write": write, "check": check}[command](sorted(Path(folder).glob("*.hdf5")), *arguments)
