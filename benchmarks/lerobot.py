"""Time an export of ALOHA-style episodes beside LeRobot's own writer, and open it with LeRobot's loader.

LeRobot needs Python 3.12 and PyTorch, so it has an environment of its own:

    python3.12 -m venv ENV && ENV/bin/pip install 'lerobot[dataset]' h5py
    python -m benchmarks.lerobot ENV/bin/python FOLDER
"""

import argparse
import subprocess
from pathlib import Path

import h5py
import numpy as np

from benchmarks.measure import SHARDMILL, measure, race
from benchmarks.media import photo

PEER = Path(__file__).parent / "peers/lerobot_own.py"
WAYS = ("default", "threads", "streaming")  # Of LeRobot's writer.
SETTINGS = ["--sink-option", "fps=50", "--sink-option", "task=Transfer the cube"]


def write_episode(path, steps, random):
    """Write two 640x480 cameras, each panning over a scene, and the joints of two arms."""
    with h5py.File(path, "w") as file:
        for name in ("action", "observations/qpos", "observations/qvel"):
            file[name] = random.standard_normal((steps, 14), np.float32)
        for camera in ("top", "wrist"):
            scene, shape = photo(random, 480, 640 + 2 * steps), (480, 640, 3)
            frames = file.create_dataset(
                f"observations/images/{camera}", (steps, *shape), "u1", chunks=(1, *shape)
            )
            for step in range(steps):
                frames[step] = scene[:, 2 * step : 2 * step + 640]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", help="that of LeRobot's environment")
    parser.add_argument(
        "folder", type=Path, help="for the episodes, which later runs use again, and the outputs"
    )
    parser.add_argument("--episodes", type=int, default=4)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--ways", nargs="*", choices=WAYS, default=WAYS)
    parser.add_argument(
        "--check", action=argparse.BooleanOptionalAction, default=True, help="with its loader"
    )
    options = parser.parse_args()
    episodes, ours = (
        options.folder / f"episodes-{options.episodes}x{options.steps}",
        options.folder / "shardmill",
    )
    episodes.mkdir(parents=True, exist_ok=True)
    for number in range(options.episodes):
        if not (path := episodes / f"episode_{number:04}.hdf5").exists():
            write_episode(path, options.steps, np.random.default_rng(number))
    commands = {
        "shardmill": ([*SHARDMILL, "export", episodes, "-o", ours, "--to", "lerobot", *SETTINGS], ours)
    }
    for way in options.ways:
        commands[way] = (
            [options.python, PEER, "write", episodes, options.folder / way, way],
            options.folder / way,
        )
    results = race(commands, options.repeats)
    for name, (seconds, cpu_seconds, megabytes) in results.items():
        stored = sum(path.stat().st_size for path in commands[name][1].rglob("*.mp4")) / 1e6
        print(
            f"{name:10} {seconds:6.1f} s, {seconds / results['shardmill'].seconds:.2f}x ours; "
            f"{cpu_seconds:.1f} s of CPU, {megabytes:.0f} MB of memory, {stored:.1f} MB of video"
        )
    imports = measure([options.python, "-c", "import lerobot.datasets.lerobot_dataset"])
    print(f"LeRobot's times include {imports.seconds:.1f} s of imports.", flush=True)
    if options.check:
        subprocess.run([options.python, PEER, "check", episodes, ours], check=True)


if __name__ == "__main__":
    main()
