"""Tell noisy tones apart with a small torch model: python examples/train_signals.py SAMPLES OUT

SAMPLES is a folder from make_samples.py, whose files hold complex signals `x` and their `label`.
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

import shardmill as sm

EPOCHS = 5


def predict(model: nn.Module, signals: torch.Tensor) -> torch.Tensor:
    """The signals arrive as complex64, just as they were recorded."""
    return model(torch.fft.fft(signals, norm="ortho").abs())


def main(samples: str, output: str) -> None:
    dataset = sm.convert(samples, output).select(["x", "label"])
    # A whole capture is held out, as rows of one recording are more alike than rows of two.
    train, test = dataset.split(0.75, seed=0, by="_source")
    classes = dataset.select("label").summary()["label"]["max"] + 1

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(len(dataset[0]["x"]), 32), nn.ReLU(), nn.Linear(32, classes))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    batches = train.to_torch(32, shuffle=True, seed=0)
    loader = DataLoader(batches, batch_size=None)
    for epoch in range(EPOCHS):
        batches.set_epoch(epoch)
        for batch in loader:
            loss = nn.functional.cross_entropy(predict(model, batch["x"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    with torch.no_grad():
        correct = sum(
            int((predict(model, batch["x"]).argmax(1) == batch["label"]).sum())
            for batch in test.batches(256, format="torch")
        )
    print(f"accuracy on {', '.join(test.sources)}: {correct / len(test):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
