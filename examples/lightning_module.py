"""A LightningModule's own training_step and optimizers, as an artifact: python examples/lightning_module.py"""

import tempfile
import warnings
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import trainexport


class Digits(lightning.LightningModule):
    """It is written for Lightning's own Trainer, and knows nothing of trainexport."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 10))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        loss = F.cross_entropy(self(x), y)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=5, gamma=0.5)]


def objects() -> dict[str, Any]:
    module = Digits()
    (optimizer,), (scheduler,) = module.configure_optimizers()
    return {"module": module, "optimizer": optimizer, "scheduler": scheduler}


def export(folder: str, x: Tensor, y: Tensor) -> None:
    """These functions are what Lightning's Trainer does for a batch, at the end of an epoch, and to predict."""
    state = objects()
    module, optimizer, scheduler = state.values()

    def step(x: Tensor, y: Tensor) -> Tensor:
        loss = module.training_step((x, y), 0)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    @torch.no_grad()
    def predict(x: Tensor) -> Tensor:
        logits = module.eval()(x)
        module.train()
        return logits

    methods = {"end_epoch": trainexport.Method(scheduler.step), "predict": trainexport.Method(predict, args=(x,))}
    trainexport.build_step(step, folder, args=(x, y), state=state, methods=methods)


def main() -> None:
    warnings.filterwarnings("ignore", "You are trying to `self.log")  # without Lightning's Trainer it logs nothing
    torch.manual_seed(0)
    digits, order = load_digits(), torch.randperm(1797)
    x, y = torch.tensor(digits.data / 16, dtype=torch.float32)[order], torch.tensor(digits.target)[order]
    with tempfile.TemporaryDirectory() as folder:
        export(folder, x[:32], y[:32])
        trainer = trainexport.load(folder)

    for _ in range(15):
        for rows in torch.randperm(1500).split(32):
            trainer.step(x[rows], y[rows])
        trainer.call("end_epoch")

    trainer.copy_to(state := objects())
    in_artifact, in_module = trainer.call("predict", x[1500:]), state["module"].eval()(x[1500:])
    for where, logits in (("artifact", in_artifact), ("module", in_module)):
        print(f"accuracy {(logits.argmax(1) == y[1500:]).float().mean():.1%} in the {where}")
    print(f"learning rate {state['scheduler'].get_last_lr()[0]}")


if __name__ == "__main__":
    main()
