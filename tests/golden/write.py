"""Writes the golden artifacts of a format version, with results from eager PyTorch: write.py FOLDER [VERSION].

Run it once for a new version. A released version's files never change.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import trainexport
from cases.oracle import same_draws

STEPS, SAVED_AT = 6, 3


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.Linear(8, 3)

    def forward(self, x, y):
        hidden = F.max_pool2d(self.norm(self.conv(x)).relu(), 2).flatten(1)
        return F.cross_entropy(self.head(F.dropout(hidden, 0.25, self.training)), y)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(256, 4), nn.LayerNorm(4)

    def forward(self, x, y):
        hidden = self.norm(self.table(x)).unsqueeze(1)
        hidden = F.gelu(F.scaled_dot_product_attention(hidden, hidden, hidden, is_causal=True))
        return F.cross_entropy(F.linear(hidden, self.table.weight).flatten(0, 2), y.flatten())


class Optimizers(nn.Module):
    """One matrix for each update operator."""

    def __init__(self):
        super().__init__()
        self.matrices = nn.ParameterList(torch.randn(3, 3) for _ in range(9))

    def forward(self, x, y):
        return F.mse_loss(sum((x @ matrix).tanh() for matrix in self.matrices) + torch.rand_like(y), y)


class Speech(nn.Module):
    """A recurrent layer, a grouped product and CTC."""

    def __init__(self):
        super().__init__()
        self.lstm, self.experts = nn.LSTM(3, 4, bidirectional=True), nn.Parameter(torch.randn(2, 8, 4))

    def forward(self, x, y):
        hidden = self.lstm(x.transpose(0, 1))[0]
        scores = F.grouped_mm(hidden.flatten(0, 1), self.experts, offs=torch.tensor([7, 20], dtype=torch.int32))
        return F.ctc_loss(
            scores.view(5, 4, 4).log_softmax(2), y, torch.tensor([5, 4, 5, 5]), torch.tensor([2, 1, 2, 2])
        )


class Adapter(nn.Module):
    """A frozen layer, which is stored in 4 bits, beside one that trains."""

    def __init__(self):
        super().__init__()
        self.first, self.frozen = nn.Linear(3, 40), nn.Linear(40, 3).requires_grad_(False)

    def forward(self, x, y):
        return F.mse_loss(self.frozen(self.first(x).tanh()), y)


def write(folder, model, optimizers, schedulers, x, y, **options):
    trainexport.build(model, folder / "artifact", (x[0], y[0]), optimizer=optimizers, scheduler=schedulers, **options)
    trainer, losses, accumulate = trainexport.load(folder / "artifact"), [], options.get("accumulate", 1)
    if "frozen" in options:
        model.load_state_dict(trainer.state_dict())  # the rounded weights
    for step in range(STEPS):
        if step == SAVED_AT:
            trainer.save_checkpoint(folder / "checkpoint.safetensors", {"step": step})
        trainer.step(x[step], y[step])
        with same_draws(step):
            losses.append(model(x[step], y[step]))
        (losses[-1] / accumulate).backward()
        if (step + 1) % accumulate == 0:
            nn.utils.clip_grad_norm_(model.parameters(), options.get("clip_grad_norm", 1e30))
            for each in (*optimizers, *schedulers):
                each.step()
            model.zero_grad()
    weights = {f"weights/{key}": tensor for key, tensor in model.state_dict().items()}
    save_file({"x": x, "y": y, "losses": torch.stack(losses).detach(), **weights}, folder / "expected.safetensors")


def first_version(folder):
    torch.manual_seed(0)
    model, batches = Images(), (torch.randn(STEPS, 4, 1, 6, 6), torch.randint(3, (STEPS, 4)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    write(folder / "images", model, [optimizer], [schedule], *batches, accumulate=2, clip_grad_norm=0.5, onnx=True)

    model = Text()
    write(
        folder / "text",
        model,
        [torch.optim.SGD(model.parameters(), 0.1, 0.9)],
        [],
        *torch.randint(256, (2, STEPS, 2, 5)),
    )

    model, kinds = Optimizers(), "Adam Adagrad Adadelta Adamax NAdam RAdam RMSprop Adafactor Muon".split()
    optimizers = [
        getattr(torch.optim, k)([m], 1e-3 if k == "Muon" else 0.02) for k, m in zip(kinds, model.matrices, strict=True)
    ]
    write(folder / "optimizers", model, optimizers, [], *torch.randn(2, STEPS, 4, 3))

    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh()), torch.randn(5, 3, requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainexport.build_stage(model, folder / "stage/artifact", (x,), optimizer=optimizer, recompute=True)
    model(x).backward(tangent := torch.randn(5, 4))
    optimizer.step()
    save_file(
        {"x": x.detach(), "tangent": tangent, "x_grad": x.grad, **model.state_dict()},
        folder / "stage/expected.safetensors",
    )


def write_loop(folder, x, y):
    """It has a lazy optimizer, a counter, a branch on it, a guard and a method."""
    model = nn.Linear(3, 3)
    state = {"model": model, "average": torch.optim.swa_utils.AveragedModel(model), "count": 0}
    state["optimizer"] = torch.optim.Adam(model.parameters(), 0.05)

    def step(x, y):
        loss = -torch.distributions.Normal(model(x), 1.0, validate_args=True).log_prob(y).mean()
        state["optimizer"].zero_grad()
        loss.backward()
        state["optimizer"].step()
        state["count"] += 1
        if state["count"] % 2:
            state["average"].update_parameters(model)
        return loss

    methods = {"averaged": trainexport.Method(state["average"], (x[0],))}
    trainexport.build_step(step, folder / "artifact", (x[0], y[0]), state=state, methods=methods, onnx=True)
    trainer, expected, losses = trainexport.load(folder / "artifact"), {"x": x, "y": y}, []
    for number in range(STEPS):
        if number == SAVED_AT:
            trainer.save_checkpoint(folder / "checkpoint.safetensors", {"step": number})
            expected["averaged"] = state["average"](x[0]).detach()
        trainer.step(x[number], y[number])
        losses.append(step(x[number], y[number]).detach())
    weights = nn.ModuleDict({name: state[name] for name in ("model", "average")}).state_dict(prefix="weights/")
    save_file({**expected, "losses": torch.stack(losses), **weights}, folder / "expected.safetensors")


def second_version(folder):
    torch.manual_seed(0)
    write_loop(folder / "loop", *torch.randn(2, STEPS, 4, 3))
    model, batches = Images(), (torch.randn(STEPS, 4, 1, 6, 6), torch.randint(3, (STEPS, 4)))
    optimizer = torch.optim.ASGD(model.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    write(folder / "foreign", model, [optimizer], [schedule], *batches, accumulate=2, onnx=True)
    model, batches = Speech(), (torch.randn(STEPS, 4, 5, 3), torch.randint(1, 4, (STEPS, 4, 2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    write(folder / "speech", model, [optimizer], [], *batches, dynamic_shapes=(None, None), onnx=True)
    model, batches = Adapter(), torch.randn(2, STEPS, 4, 3)
    optimizer = torch.optim.SGD(model.first.parameters(), 0.05)
    write(folder / "packed", model, [optimizer], [], *batches, frozen="int4", onnx=True)
    # A plain model still gets version 1, but with ONNX models that check sizes and may write in place.
    model, batches = Images(), (torch.randn(STEPS, 4, 1, 6, 6), torch.randint(3, (STEPS, 4)))
    write(folder / "plain", model, [torch.optim.AdamW(model.parameters(), 0.05)], [], *batches, onnx=True)


if __name__ == "__main__":
    {"1": first_version, "2": second_version}[sys.argv[2] if sys.argv[2:] else "1"](Path(sys.argv[1]))
