"""Read a long document once, save the state, and continue three questions from that file.

python examples/long_document.py MODEL DOCUMENT
"""

import argparse
from pathlib import Path

import longzoo
from longzoo.models.generation import prefill
from longzoo.utils.tokenizer import tokenizer_of

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("document", type=Path)
args = parser.parse_args()
file = Path("runs", f"{args.document.stem}.state")

model = longzoo.load_model(args.model).requires_grad_(False)
ids = tokenizer_of(model).encode(args.document.read_text("utf-8"))
_, state = prefill(model, [ids])  # in slices, so a recurrent model's memory does not grow with the document
model.save_state(state, file)
print(f"{len(ids):,} tokens are in {file}, which has {file.stat().st_size:,} bytes")

# From here on the document is not needed, and this could be another process.
questions = ["\nQ: What is it about?\nA:", "\nQ: Who speaks first?\nA:", "\nQ: How does it end?\nA:"]
answers = longzoo.generate(model, questions, 40, state=model.load_state(file), temperature=0)
for question, answer in zip(questions, answers, strict=True):
    print(repr(question + answer))
