"""Scripts that train: one for each kind of artifact, with the batches that it must refuse on the way."""

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import trainexport
from loaders.conformance.recorder import Recorder

NOTES = {"epoch": 3, "text": 'a "quoted" sha256 é\U0001f600', "rows": [1.5, None, {"deep": True}]}


def resume_twice(script, batch):
    """From the loader's own checkpoint, and from Python's."""
    script.do("save_checkpoint", file="saved.safetensors", notes=NOTES)
    for own in (True, False):
        script.do("step", batch())
        script.do("load", artifact="artifact", seed=99)
        script.do("load_checkpoint", file="saved.safetensors", own=own)
        script.do("progress")
    script.do("step", batch())


def images(folder):
    """Dropout, BatchNorm, two parameter groups, a schedule, accumulation, clipping and skipping."""
    features = nn.Sequential(nn.Conv2d(1, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(27, 8, bias=False))
    model = nn.Sequential(features, nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.25), nn.Linear(8, 4))
    groups = [{"params": features.parameters()}, {"params": model[1:].parameters(), "lr": 0.02}]
    optimizer = torch.optim.AdamW(groups, 0.01, eps=1e-4)

    def batch(rows=6):
        return {"input": torch.randn(rows, 1, 5, 5), "target": torch.randint(4, (rows,))}

    x, y = batch().values()
    options = {"accumulate": 2, "clip_grad_norm": 0.5, "skip_nonfinite": True, "onnx": True}
    options |= {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)}
    trainexport.build(model, folder / "artifact", (x,), loss="cross_entropy", target=y, **options)
    script = Recorder(folder)
    script.do("load", artifact="artifact", seed=-7)
    script.do("flush")
    for rows in (6, 5, 400):
        script.do("gradients", good := batch(rows))
        script.do("step", good)
    script.refuse("step", batch(1))
    script.refuse("step", batch(0))
    script.refuse("step", {"input": x, "target": y[:1]})
    script.refuse("step", {"input": x[:, :, :4], "target": y})
    script.refuse("step", {"input": x[:, 0], "target": y})
    script.refuse("step", {"input": x, "target": y + 4})
    script.refuse("step", {"input": x})
    script.refuse("step", {"input": x, "target": y, "mask": y})
    script.refuse("step", {"input": x.double(), "target": y}, says=["Expected 'input' to be", "float32", "float64"])
    script.refuse("evaluate", {"input": x, "target": y - 5})
    script.refuse("call", method="sample")
    script.do("step", {"input": x * torch.inf, "target": y})
    resume_twice(script, batch)
    script.do("evaluate", batch(1))
    script.do("predict", {"input": x})
    script.refuse("set_lr", lr=[-0.5])
    script.refuse("set_lr", lr=[0.1, 0.2, 0.3])
    for rates in ([0.03], [0.005, 0.04]):
        script.do("set_lr", lr=rates)
        script.do("step", batch())
        script.do("flush")
        script.do("progress")
    weights = script.do("state_dict", trainable=False)
    script.refuse("load_state_dict", {"4.bias": weights["4.bias"]}, strict=True, says=["lacks '0.0.weight'"])
    script.refuse("load_state_dict", {"4.bias": x}, strict=False)
    script.refuse("load_state_dict", {"zzz": x}, strict=False)
    script.refuse("load_state_dict", {"4.bias": y[:4]}, strict=False, says=["'4.bias'", "float32", "int64"])
    script.do("step", batch())
    script.do("reset_optimizer")
    script.do("progress")
    script.do("load_state_dict", model.state_dict(), strict=True)
    for _ in range(2):
        script.do("step", batch())
    script.do("state_dict", trainable=True)
    script.save()


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.table.weight
        self.up, self.down = nn.Linear(16, 70).requires_grad_(False), nn.Linear(70, 16).requires_grad_(False)
        self.prototype = nn.Parameter(torch.randn(8) / 8)

    def forward(self, ids, labels):
        pairs = self.table(ids).reshape(ids.shape[0], -1, 16)
        hidden = F.dropout(self.down(self.up(pairs).tanh()), 0.2, training=True).reshape(ids.shape[0], -1, 8)
        logits = self.head(hidden + self.prototype)
        return {"loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels.flatten()), "logits": logits}


def text(folder, frozen="int4", lacking=()):
    """Packed and tied weights, sizes that only the graph can check, and draws in eval mode."""

    def batch(rows=3, length=6):
        return {"ids": torch.randint(11, (rows, length)), "labels": torch.randint(11, (rows, length - 1))}

    rows, length = torch.export.Dim("batch"), torch.export.Dim("length", min=4, max=40)
    shapes = {"ids": {0: rows, 1: length}, "labels": {0: rows, 1: length - 1}}
    options = {
        "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9},
        "frozen": frozen,
        "outputs": True,
        "onnx": True,
    }
    trainexport.build(Text(), folder / "artifact", kwargs=batch(), dynamic_shapes=shapes, **options)
    script = Recorder(folder, lacking)
    script.do("load", artifact="artifact", seed=2**40)
    weights = script.do("state_dict", trainable=False, tolerance=0)
    script.do("step", good := batch(2, 10))
    script.refuse("step", batch(2, 7), says=["must be a multiple of 2"])
    script.refuse("step", batch(2, 42))
    script.refuse("step", {**good, "labels": good["ids"]}, says=["'labels'", "[batch, length - 1]", "[2, 10]"])
    script.refuse("step", {**good, "ids": good["ids"] + 11})
    for call in ("evaluate", "evaluate", "step", "evaluate"):
        script.do(call, good)
    script.do("load_state_dict", weights, strict=True)
    script.refuse(
        "load_state_dict", {"down.weight": weights["down.weight"] + 1}, strict=False, says=["'down.weight' in fewer"]
    )
    script.refuse("load_state_dict", weights | {"head.weight": weights["head.weight"] + 1}, strict=True)
    script.do("save_checkpoint", file="unreplaced.safetensors", notes={})
    script.do("load_state_dict", {"up.bias": weights["up.bias"] + 1}, strict=False)
    resume_twice(script, batch)
    script.do("load_checkpoint", file="unreplaced.safetensors", own=True)
    script.do("evaluate", good)
    script.do("state_dict", trainable=False, tolerance=0)
    script.save()


def text_in_bfloat16(folder):
    text(folder, "bfloat16", lacking=["js"])
    script = Recorder(folder.with_name("no_bfloat16"), lacking=["python", "c"])
    script.expect_refusal("load", "ArtifactError", ["bfloat16", "int8"], artifact=f"../{folder.name}/artifact", seed=0)
    script.save()


def loop(folder):
    """The user's own step, with paths on a counter and on the data, a moving average and methods."""
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Dropout(0.1), nn.Linear(5, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.02, eps=1e-4)
    state = {"model": model, "optimizer": optimizer, "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}
    state |= {"count": 0, "mean": torch.zeros(2)}

    def step(x, y):
        error = model(x) - y
        loss = error.abs().mean() if y.mean() > 0 else error.square().mean()
        loss.backward()
        state["count"] += 1
        if state["count"] % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
            state["schedule"].step()
        state["mean"].lerp_(error.detach().mean(0), 0.3)
        return {"loss": loss, "seen": (state["count"], state["mean"].clone())}

    def sample():
        return model(torch.randn(4, 3)).detach() + state["mean"]

    def batch(shift=0):
        return {"x": torch.randn(4, 3), "y": torch.randn(4, 2) + shift}

    methods = {"sample": trainexport.Method(sample)}
    trainexport.build_step(step, folder / "artifact", tuple(batch().values()), state=state, methods=methods, onnx=True)
    script = Recorder(folder)
    script.do("load", artifact="artifact", seed=3)
    for shift in (2, -2, -2, 2, 2):
        script.do("step", batch(shift))
        script.do("call", method="sample")
    script.refuse("call", method="draw")
    script.refuse("evaluate", batch(), says=["cannot evaluate: it is your own step"])
    resume_twice(script, batch)
    script.do("step", batch())
    script.do("reset_optimizer")
    for _ in range(2):
        script.do("progress")
        script.do("step", batch())
    script.do("state_dict", trainable=True)
    script.save()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(3, 2).double(), nn.Linear(3, 2).double()
        self.turn = nn.Parameter(torch.randn(2, dtype=torch.complex64))
        self.table = nn.Embedding(256, 70).half().requires_grad_(False)

    def forward(self, x, keep, codes, wave):
        hidden = self.left(x) if x.sum() > 0 else self.right(x)
        size = (wave * self.turn).abs() * self.table(codes.long()).float().mean(1, keepdim=True)
        return ((hidden - size) * keep[:, None]).square().mean()


def branches(folder):
    """An optimizer whose own code is captured, parameters that a path leaves out, and the rarer dtypes."""

    def batch(sign=1):
        x, codes = sign * torch.rand(4, 3, dtype=torch.float64), torch.randint(256, (4,), dtype=torch.uint8)
        return {"x": x, "keep": torch.arange(4) > 0, "codes": codes, "wave": torch.randn(4, 2, dtype=torch.complex64)}

    class Heavy(torch.optim.SGD):
        def step(self):
            self.taken = getattr(self, "taken", 0) + 1
            for group in self.param_groups:
                group["lr"] = 0.3 / self.taken
            return super().step()

    model = Branches()
    optimizer = Heavy([each for each in model.parameters() if each.requires_grad], 0.3, momentum=0.5)
    trainexport.build(model, folder / "artifact", kwargs=batch(), optimizer=optimizer, frozen="int8", onnx=True)
    script = Recorder(folder)
    script.do("load", artifact="artifact", seed=0)
    script.do("state_dict", trainable=False, tolerance=0)
    for sign in (1, -1, 1):
        script.do("gradients", good := batch(sign))
        script.do("step", good)
    resume_twice(script, batch)
    script.do("reset_optimizer")
    script.do("step", batch(-1))
    script.do("progress")
    script.do("state_dict", trainable=True)
    script.save()


def first_release(folder):
    """Needs a copy of format 1's golden files in the folder. Its ONNX models check no sizes, so the loader must."""
    script, data = Recorder(folder), load_file(folder / "expected.safetensors")
    script.do("load", artifact="artifact", seed=0)
    script.do("load_checkpoint", file="checkpoint.safetensors", own=False)
    script.refuse("step", {"x": data["x"][3], "y": data["y"][3][:1]})
    for number in (3, 4, 5):
        script.do("step", {"x": data["x"][number], "y": data["y"][number]})
    script.save()
