"""Fine-tunes the last stage of microsoft/resnet-50 on the handwritten digits, and loads the result back."""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from transformers import ResNetForImageClassification

import trainexport

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--out", type=Path, default=Path("out/resnet50"))
options = parser.parse_args()

torch.manual_seed(0)
digits, order = load_digits(), torch.randperm(1797)
images = torch.nn.functional.interpolate(torch.tensor(digits.images[:, None] / 8 - 1).float(), 64, mode="bilinear")
images, labels = images.expand(-1, 3, -1, -1)[order], torch.tensor(digits.target)[order]
training, held_out = torch.arange(1440), torch.arange(1440, 1797)

model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50", num_labels=10, ignore_mismatched_sizes=True)
model.train().resnet.eval().requires_grad_(False)  # the frozen layers keep their BatchNorm statistics too
model.resnet.encoder.stages[-1].train().requires_grad_(True)
example = {"pixel_values": images[:8], "labels": labels[:8]}
schedule = {"scheduler": "cosine", "total_steps": options.epochs * 45}
trainexport.build(model, options.out, kwargs=example, optimizer={"name": "adamw", "lr": 1e-3}, **schedule)

trainer = trainexport.load(options.out)
for epoch in range(1, options.epochs + 1):
    batches = training[torch.randperm(len(training))].split(32)
    losses = [float(trainer.step(pixel_values=images[rows], labels=labels[rows]).loss) for rows in batches]
    print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")

model.load_state_dict(trainer.state_dict(), strict=True)
with torch.no_grad():
    accuracy = (model.eval()(images[held_out]).logits.argmax(1) == labels[held_out]).float().mean()
print(f"Held-out accuracy of the Hugging Face class, with the trained weights: {accuracy:.1%}")
raise SystemExit(bool(accuracy < 0.9))
