"""Steps that `build_step` takes, beside the same steps in eager PyTorch: python -m benchmarks.loops

It needs lion-pytorch. Run it on an idle machine. The contenders take turns, and each figure is the median round.
"""

import argparse
import statistics
import tempfile
import time
import warnings

import torch
import torch.nn.functional as F
from lion_pytorch import Lion
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import trainexport
from cases.workloads import WORKLOADS

_ROUND_SECONDS = 0.15


def gan():
    """The GAN of examples/gan_digits.py, on batches of 64."""
    maker = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 64), nn.Sigmoid())
    critic = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))
    make_opt, critic_opt = (torch.optim.Adam(each.parameters(), 1e-3, betas=(0.5, 0.999)) for each in (maker, critic))

    def step(real, noise):
        fake = maker(noise)
        critic_opt.zero_grad()
        judged = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
        judged.backward()
        critic_opt.step()
        make_opt.zero_grad()
        fooled = F.softplus(-critic(fake)).mean()
        fooled.backward()
        make_opt.step()
        return fooled

    state = {"maker": maker, "critic": critic, "make_opt": make_opt, "critic_opt": critic_opt}
    return state, step, (torch.rand(64, 64), torch.randn(64, 16))


def _mlp(make_optimizer, has_average):
    model, make_batch = WORKLOADS["mlp"]()
    state = {"model": model, "optimizer": make_optimizer(model.parameters())}
    if has_average:
        state["average"] = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))

    def step(x, y):
        state["optimizer"].zero_grad()
        loss = model(x, y)
        loss.backward()
        state["optimizer"].step()
        if has_average:
            state["average"].update_parameters(model)
        return loss

    return state, step, make_batch()


LOOPS = {
    "gan": gan,
    "mlp, Lion, average": lambda: _mlp(lambda parameters: Lion(parameters, 1e-4, weight_decay=0.01), True),
    "mlp, AdamW, average": lambda: _mlp(torch.optim.AdamW, True),
    "mlp, AdamW": lambda: _mlp(torch.optim.AdamW, False),
}


def contenders(name, folder, backends):
    torch.manual_seed(0)
    state, step, batch = LOOPS[name]()
    extras = {"onnx": "onnx" in backends, "native": "native" in backends}
    paths = {"": trainexport.build_step(step, f"{folder}/step", batch, state=state, **extras)}
    if name == "mlp, AdamW":
        paths[", from build"] = trainexport.build(state["model"], f"{folder}/model", batch, optimizer="adamw", **extras)
    found = {"eager": (step, batch)}
    for backend in backends:
        given = [tensor.numpy() for tensor in batch] if backend == "onnx" else batch
        found |= {backend + how: (trainexport.load(path, backend=backend).step, given) for how, path in paths.items()}
    return found


def seconds_each(step, batch):
    started, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < _ROUND_SECONDS:
        step(*batch)
        count += 1
    return elapsed / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=list(LOOPS))
    parser.add_argument("--backends", nargs="+", default=["fx", "native", "onnx"])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.loops:
        with tempfile.TemporaryDirectory() as folder:
            steps = contenders(name, folder, options.backends)
            rounds = {contender: [] for contender in steps}
            for _ in range(options.rounds + 1):
                for contender, (step, batch) in steps.items():
                    time.sleep(0.05)  # the last contender's threads stop spinning
                    rounds[contender].append(seconds_each(step, batch))
        medians = {contender: statistics.median(times[1:]) for contender, times in rounds.items()}
        for contender, seconds in medians.items():
            print(f"{name:22}{contender:22}{seconds * 1e6:8.0f} us{medians['eager'] / seconds:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
