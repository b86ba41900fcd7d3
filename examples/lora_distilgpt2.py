"""Fine-tunes distilgpt2 with LoRA from an artifact, and loads the result back into peft.

The text is the language reference that ships with Python, unless --text names a file.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import trainexport

NAME, LENGTH, BATCH = "distilbert/distilgpt2", 128, 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--out", type=Path, default=Path("out/lora"))
options = parser.parse_args()

text = options.text.read_text() if options.text else " ".join(" ".join(dict.fromkeys(topics.values())).split())
ids = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False).input_ids[0]
rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
rows, held_out = rows[:-8], rows[-8:]

torch.manual_seed(0)
config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), config).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
shape = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
trainexport.build(
    model,
    options.out / "artifact",
    kwargs={"input_ids": rows[:2, :32], "labels": rows[:2, :32]},
    dynamic_shapes={"input_ids": shape, "labels": shape},
    optimizer=optimizer,
    scheduler=get_linear_schedule_with_warmup(optimizer, options.steps // 10, options.steps),
    clip_grad_norm=1.0,
)

# From here to the checkpoint, neither transformers nor peft is needed.
trainer = trainexport.load(options.out / "artifact")
before = float(trainer.evaluate(input_ids=held_out, labels=held_out).loss)
for step in range(1, options.steps + 1):
    batch = rows[torch.randint(len(rows), (BATCH,))]
    result = trainer.step(input_ids=batch, labels=batch)
    if step % 10 == 0:
        print(f"step {step}: loss {float(result.loss):.3f}, gradient norm {float(result.grad_norm):.2f}")
trainer.save_checkpoint(checkpoint := options.out / "checkpoint.safetensors")

model.load_state_dict(trainer.state_dict(), strict=True)
model.save_pretrained(options.out / "adapter")
reloaded = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(NAME), options.out / "adapter")
with torch.no_grad():
    after = float(reloaded.eval()(input_ids=held_out, labels=held_out).loss)
print(f"The checkpoint is {checkpoint.stat().st_size / 1e6:.1f} MB.")
print(f"Held-out loss: {before:.3f} before, and {after:.3f} in peft with the trained adapter.")
raise SystemExit(after >= before)
