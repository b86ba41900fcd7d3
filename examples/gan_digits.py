"""A GAN on scikit-learn's 8x8 digits, trained and then sampled through its artifact: python examples/gan_digits.py"""

import argparse
import tempfile

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.svm import SVC
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import trainexport

BATCH, NOISE = 64, 16


def export(folder: str, onnx: bool) -> None:
    maker = nn.Sequential(nn.Linear(NOISE, 128), nn.ReLU(), nn.Linear(128, 64), nn.Sigmoid())
    critic = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))
    average = AveragedModel(maker, multi_avg_fn=get_ema_multi_avg_fn(0.995))
    make_opt, critic_opt = (torch.optim.Adam(each.parameters(), 1e-3, betas=(0.5, 0.999)) for each in (maker, critic))

    def step(real: torch.Tensor) -> dict[str, float]:
        fake = maker(torch.randn(real.shape[0], NOISE))
        critic_opt.zero_grad()
        judged = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
        judged.backward()
        critic_opt.step()
        make_opt.zero_grad()
        fooled = F.softplus(-critic(fake)).mean()
        fooled.backward()
        make_opt.step()
        average.update_parameters(maker)
        return {"critic": judged.item(), "maker": fooled.item()}

    trainexport.build_step(
        step,
        folder,
        args=(torch.rand(BATCH, 64),),
        state={"maker": maker, "critic": critic, "average": average, "make_opt": make_opt, "critic_opt": critic_opt},
        methods={"sample": trainexport.Method(average, args=(torch.randn(4, NOISE),))},
        onnx=onnx,
    )


def show(images: np.ndarray) -> None:
    for row in range(8):
        print(
            "  ".join("".join(" .+#"[min(3, int(pixel * 4))] for pixel in image.reshape(8, 8)[row]) for image in images)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12_000)
    parser.add_argument("--backend", choices=("fx", "onnx"), default="fx")
    options, digits, generator = parser.parse_args(), load_digits(), np.random.default_rng(0)
    images = (digits.data / 16).astype(np.float32)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        export(folder, onnx=options.backend == "onnx")
        trainer = trainexport.load(folder, backend=options.backend)

    for number in range(1, options.steps + 1):
        losses = trainer.step(images[generator.integers(len(images), size=BATCH)]).outputs
        if number % 2000 == 0:
            print(f"step {number}: critic {float(losses['critic']):.2f}, maker {float(losses['maker']):.2f}")

    samples = np.asarray(trainer.call("sample", generator.standard_normal((1000, NOISE), np.float32)))
    show(samples[:8])
    counts = np.bincount(SVC().fit(images, digits.target).predict(samples), minlength=10)
    distance = np.linalg.norm(samples[:, None] - images, axis=2).min(1).mean()
    print(f"A classifier reads the rarest digit in {counts.min() / 10:.1f}% of the samples.")
    print(f"The nearest real image is {distance:.2f} away on average.")


if __name__ == "__main__":
    main()
