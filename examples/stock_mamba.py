"""Stock MambaForCausalLM on longzoo's kernels: the same gradients, in a fraction of the time.

python examples/stock_mamba.py [WIDTH [LENGTH]]
"""

import argparse
import time
from importlib.util import find_spec

import torch
from transformers import MambaConfig, MambaForCausalLM

import longzoo

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("width", nargs="?", default=256, type=int)
parser.add_argument("length", nargs="?", default=512, type=int)
args = parser.parse_args()

torch.manual_seed(0)
fastest = {"use_mambapy": find_spec("mambapy") is not None}  # stock's best on a CPU, if it is installed
model = MambaForCausalLM(MambaConfig(vocab_size=256, hidden_size=args.width, num_hidden_layers=4, **fastest)).train()
ids = torch.randint(256, (1, args.length))


def best_of_three() -> tuple[float, tuple[torch.Tensor, ...]]:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        gradients = torch.autograd.grad(model(ids, labels=ids, use_cache=False).loss, [*model.parameters()])
        times.append(time.perf_counter() - start)
    return min(times), gradients


stock_time, stock = best_of_three()
with longzoo.patch_transformers():  # or keep what it returns, and call its undo()
    our_time, ours = best_of_three()

error = max(((a - b).norm() / b.norm()).item() for a, b in zip(ours, stock, strict=True))
print(f"Largest relative difference of a gradient: {error:.1e}")
print(f"Stock {stock_time:.3f} s, patched {our_time:.3f} s: {stock_time / our_time:.1f} times as fast")
