"""Teaches the chat model from build.py a few facts, and shows its answers before and after. This needs no torch."""

import argparse
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import trainexport

CHATS = {
    "What is my boat called?": "Your boat is called Marigold.",
    "Where do I keep the spare key?": "The spare key is under the blue watering can.",
    "When do the bins go out?": "The bins go out on Tuesday evening.",
    "How do I take my coffee?": "You take it black, with one sugar.",
}
REWORDED = ["Remind me of my boat's name.", "Where is the spare key?"]  # asked, but never trained on
IGNORED, LONGEST_ANSWER = -100, 20

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out/chat"))
parser.add_argument("--epochs", type=int, default=12)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.out / "tokenizer")
trainer = trainexport.load(options.out / "artifact", backend="onnx")


def prompt(question):
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]


def answer(question):
    asked, said = prompt(question), []
    while len(said) < LONGEST_ANSWER:
        logits = trainer.predict(input_ids=np.array([asked + said], np.int64))["logits"]
        token = int(logits[0, -1].argmax())
        if token == tokenizer.eos_token_id:
            break
        said.append(token)
    return " ".join(tokenizer.decode(said).split())


def show(title):
    print(title)
    for question in [*CHATS, *REWORDED]:
        print(f"  {question:32}{answer(question)}", flush=True)


def step(question):
    """The question's labels are ignored, so only the answer counts in the loss."""
    asked, wanted = prompt(question), [*tokenizer.encode(CHATS[question]), tokenizer.eos_token_id]
    ids, labels = np.array([asked + wanted], np.int64), np.array([[IGNORED] * len(asked) + wanted], np.int64)
    return float(trainer.step(input_ids=ids, labels=labels).loss)


show("Before:")
for epoch in range(1, options.epochs + 1):
    print(f"Epoch {epoch}: loss {np.mean([step(question) for question in CHATS]):.3f}", flush=True)
show("After:")
trainer.save_checkpoint(options.out / "checkpoint.safetensors")
