"""Builds the artifact that every client trains, and deals the digits out to three clients. run.py then needs no torch.

The data is scikit-learn's copy of the UCI handwritten digits (E. Alpaydin and C. Kaynak).
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import trainexport


class Proximal(nn.Module):
    """A classifier whose training loss has FedProx's mu / 2 * ||w - anchor||^2. A client sets mu and the anchor."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.anchor = copy.deepcopy(model).requires_grad_(False)
        self.register_buffer("mu", torch.tensor(0.0))

    def forward(self, x, y):
        logits = self.model(x)
        loss = nn.functional.cross_entropy(logits, y)
        if self.training:
            pairs = zip(self.model.parameters(), self.anchor.parameters(), strict=True)
            loss = loss + self.mu / 2 * sum((weight - anchor).square().sum() for weight, anchor in pairs)
        return {"loss": loss, "logits": logits}


def classifier():
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.GELU(),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(32 * 8 * 8, 64),
        nn.GELU(),
        nn.Linear(64, 10),
    )


def write_data(folder):
    digits = load_digits()
    images = (digits.images[:, None] / 8 - 0.6).astype(np.float32)  # centred on zero
    x, x_test, y, y_test = train_test_split(
        images, digits.target, test_size=0.2, random_state=0, stratify=digits.target
    )
    np.savez(folder / "test.npz", x=x_test, y=y_test)
    for client, rows in enumerate((slice(0, 380), slice(380, 860), slice(860, None))):
        np.savez(folder / f"client{client}.npz", x=x[rows], y=y[rows])
    return torch.from_numpy(x), torch.from_numpy(y)


def build(folder):
    folder.mkdir(parents=True, exist_ok=True)
    x, y = write_data(folder)
    torch.manual_seed(0)
    model = Proximal(classifier())
    optimizer = torch.optim.SGD(model.model.parameters(), lr=0.05, momentum=0.9)
    trainexport.build(model, folder / "artifact", args=(x[:32], y[:32]), optimizer=optimizer, onnx=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/federated"))
    build(parser.parse_args().out)
