"""Teaches SmolLM2 the chats of a JSON Lines file, as a LoRA adapter: python finetune.py CHATS FOLDER"""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 60
BATCH = 4
IGNORED = -100  # a label that the loss leaves out


def main(chats: str, folder: str) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    records = [json.loads(line)["messages"] for line in Path(chats).read_text("utf-8").splitlines()]
    for step in range(STEPS):
        batch = [records[(step * BATCH + row) % len(records)] for row in range(BATCH)]
        inputs = tokenizer.apply_chat_template(batch, padding=True, return_tensors="pt")
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, IGNORED)
        for row, messages in enumerate(batch):
            question = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
            labels[row, : len(question["input_ids"])] = IGNORED
        loss = model(**inputs, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    print(f"Saved {folder}; the last loss was {loss.item():.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
