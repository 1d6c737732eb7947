"""Classify sparse cells from several h5ad files: python examples/train_cells.py FOLDER

It first writes three donors into FOLDER. Each has measured other genes, in another order.
"""

import sys
from pathlib import Path

import anndata
import numpy as np
import scipy.sparse
import torch
from torch import nn

import shardmill as sm
from shardmill.preprocessors import LabelEncoder

TYPES = np.array(["B", "NK", "T"])


def write_donors(folder: Path) -> None:
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    rates = random.gamma(0.3, size=(len(TYPES), 200))
    for donor in range(3):
        kinds, genes = random.integers(len(TYPES), size=150), random.permutation(200)[: 180 - 10 * donor]
        cells = anndata.AnnData(scipy.sparse.csr_matrix(random.poisson(rates[kinds][:, genes]), dtype="f4"))
        cells.obs["cell_type"], cells.var_names = TYPES[kinds], [f"gene{gene}" for gene in genes]
        cells.write_h5ad(folder / f"donor{donor}.h5ad")


def main(folder: str) -> float:
    write_donors(Path(folder, "donors"))
    dataset = sm.convert(f"{folder}/donors", f"{folder}/dataset", align="outer").select(
        ["X", "obs/cell_type"]
    )
    cells = dataset.with_format("torch", dense=["X"]).map(LabelEncoder("obs/cell_type").fit(dataset))
    cells = cells.map(lambda batch, rng: {"X": np.log1p(batch["X"])})
    train, test = cells.split(0.8, stratify="obs/cell_type")

    torch.manual_seed(0)
    model = nn.Linear(len(cells[0]["X"]), len(TYPES))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(3):
        for batch in train.batches(32, shuffle=True, seed=0, epoch=epoch):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["X"]), batch["obs/cell_type"]).backward()
            optimizer.step()
    batch = test[:]
    return (model(batch["X"]).argmax(1) == batch["obs/cell_type"]).float().mean().item()


if __name__ == "__main__":
    print(f"accuracy on held-out cells: {main(sys.argv[1]):.3f}")
