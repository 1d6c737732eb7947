"""Train a next-step forecaster on monthly netCDF files: python examples/train_forecaster.py FOLDER

It first writes four months of a drifting temperature wave into FOLDER. March is missing.
"""

import sys
from pathlib import Path

import netCDF4
import numpy as np
import torch
from torch import nn

import shardmill as sm
from shardmill.preprocessors import StandardScaler


def write_months(folder: Path) -> None:
    folder.mkdir(parents=True)
    for month in np.datetime64("2020-01") + np.array([0, 1, 3, 4]):
        hours = np.arange(month, month + 1, 6, "M8[h]").astype(int)
        with netCDF4.Dataset(folder / f"{month}.nc", "w") as file:
            for name, values in {"time": hours, "lat": np.arange(8), "lon": np.arange(16)}.items():
                file.createDimension(name, None if name == "time" else len(values))
                file.createVariable(name, "i4", name)[:] = values
            file["time"].units = "hours since 1970-01-01"
            wave = np.sin(hours[:, None, None] / 9 + np.arange(8)[:, None] + np.arange(16) / 2)
            file.createVariable("t2m", "f4", ("time", "lat", "lon"))[:] = 280 + 10 * wave


def main(folder: str) -> float:
    write_months(Path(folder, "months"))
    dataset = sm.convert(f"{folder}/months", f"{folder}/dataset").select(["t2m"])
    past, future = dataset.filter("time < '2020-05-01'"), dataset.filter("time >= '2020-05-01'")
    scaler = StandardScaler("t2m").fit(past)
    # Windows run from January into February, but not from February into April.
    train, test = (
        side.windows([-1, 0, 1], by=None, on="time", step="6h").map(scaler).with_format("torch")
        for side in (past, future)
    )

    torch.manual_seed(0)
    model = nn.Conv2d(2, 1, 3, padding=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

    def error(fields: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(model(fields[:, :2]), fields[:, 2:])

    for epoch in range(3):
        for batch in train.batches(16, shuffle=True, seed=0, epoch=epoch):
            optimizer.zero_grad()
            error(batch["t2m"]).backward()
            optimizer.step()
    return error(test["t2m"]).item()


if __name__ == "__main__":
    print(f"squared error in May, as a share of the variance: {main(sys.argv[1]):.3f}")
