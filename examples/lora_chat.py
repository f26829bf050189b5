"""Tune SmolLM2-135M with LoRA on chat rows, and load the result in stock transformers.

python examples/lora_chat.py [MODEL [UPDATES]]
"""

import argparse
import json
import random
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import longzoo

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("updates", nargs="?", default=30, type=int)
args = parser.parse_args()


def conversation(a: int, b: int) -> list[dict[str, str]]:
    answer = f"Of {a} and {b}, the larger is {max(a, b)}."
    return [{"role": "user", "content": f"Which is larger, {a} or {b}?"}, {"role": "assistant", "content": answer}]


folder, numbers = Path("runs/lora-chat"), random.Random(0).sample(range(1000), 700)
rows = [json.dumps({"messages": conversation(*pair)}) + "\n" for pair in zip(numbers[::2], numbers[1::2], strict=True)]
folder.mkdir(parents=True, exist_ok=True)
(train := folder / "train.jsonl").write_text("".join(rows[:-20]))
(valid := folder / "valid.jsonl").write_text("".join(rows[-20:]))

# A base model has no chat template. This one ends an answer with a token that the model knows, and the run keeps it.
(template := folder / "chat.jinja").write_text(
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token if m.role == 'assistant' else '\n' }}"
    "{% endfor %}{{ 'assistant:\n' if add_generation_prompt }}"
)
before = longzoo.perplexity(args.model, data=valid, chat_template=template)
run = longzoo.fit(
    args.model, train, valid_data=valid, chat_template=template, lora_rank=8, seq_length=128,
    global_batch_size=4, max_steps=args.updates, learning_rate=2e-3, warmup_steps=2, sample_tokens=0,
    output_dir=folder / "run",
)  # fmt: skip
after = longzoo.perplexity(run.model, data=valid)
print(f"Held-out loss on the answers: {before.loss:.3f} before, {after.loss:.3f} after")

model, tokenizer = AutoModelForCausalLM.from_pretrained(run.folder), AutoTokenizer.from_pretrained(run.folder)
prompt = tokenizer.apply_chat_template(conversation(17, 71)[:1], add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=24, do_sample=False)[0]))
