"""Exports LoRA training of a chat model whose own weights are stored in 4 bits. train.py then needs no torch."""

import argparse
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import trainexport

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out/chat"))
options = parser.parse_args()

torch.manual_seed(0)
config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), config).train()
model.config.use_cache = False
tokenizer = AutoTokenizer.from_pretrained(NAME)
ids = tokenizer("The example only shows the build what a batch looks like.", return_tensors="pt").input_ids

any_length = {1: torch.export.Dim.DYNAMIC}
trainexport.build(
    model,
    options.out / "artifact",
    kwargs={"input_ids": ids, "labels": ids},
    dynamic_shapes={"input_ids": any_length, "labels": any_length},
    optimizer={"name": "adamw", "lr": 2e-3},
    clip_grad_norm=1.0,
    frozen="int4",
    onnx=True,
)
tokenizer.save_pretrained(options.out / "tokenizer")
