"""What the exact gradient buys: recalling a cue from three windows earlier, against truncated training."""

import json
import statistics
from pathlib import Path

import numpy as np
import torch

from ...files import write_file
from ...models.loading import load_model
from .findings import SEEDS
from .lab import Experiment, Findings, Lab, Run, Table

LETTERS = "abcdefgh"
WINDOW, WINDOWS = 16, 4


def documents(count: int, seed: int) -> list[str]:
    """A marked cue, the alphabet over and over from a random letter, a question mark and the cue.

    With its end token, a document fills four windows.
    """
    filler = WINDOW * WINDOWS - 5
    draws = np.random.default_rng(seed).integers(len(LETTERS), size=(count, 2))
    return [f"<{LETTERS[cue]}{(LETTERS * filler)[start : start + filler]}?{LETTERS[cue]}" for cue, start in draws]


def write_documents(file: Path, count: int, seed: int) -> str:
    write_file(file, "".join(json.dumps({"text": text}) + "\n" for text in documents(count, seed)))
    return str(file)


def run(lab: Lab) -> Findings:
    # An odd number of updates staggers the truncated lanes, so that each of its updates holds as many answers.
    steps, rows, seeds = lab.pick((1501, 16, SEEDS), smoke=(3, 2, SEEDS[:1]))
    data = write_documents(lab.folder / "train.jsonl", steps * rows + 1, seed=0)
    valid = write_documents(lab.folder / "valid.jsonl", 8, seed=1)
    shared = {"data": [data], "valid_data": [valid], "seq_length": WINDOW, "max_steps": steps, "learning_rate": 0.01}
    shared |= {"d_model": 32, "n_layer": 2, "reset_schedule": "never", "document_resets": True, "weight_decay": 0}
    shared |= {"eval_every": 0, "sample_tokens": 0}
    hits: dict[str, list[float]] = {}
    for name, windows in (("exact", WINDOWS), ("truncated", 1)):
        lanes = rows * WINDOWS // windows  # the same tokens per update
        for seed in seeds:
            flags = {"bptt_windows": windows, "global_batch_size": lanes, "micro_batch_size": lanes, "seed": seed}
            trained = lab.train(f"{name}-{seed}", "mamba_infinite", **flags, **shared)
            hits.setdefault(name, []).append(lab.measure(f"{name}-{seed}-recall", recall, trained))

    exact, truncated = hits.values()
    mean = {name: statistics.mean(shares) for name, shares in hits.items()}
    better = "partly held" if mean["exact"] > mean["truncated"] + 0.1 else "did not hold"
    return Findings(
        claim="A gradient cut at each window cannot teach a model what to store for later; the exact one can.",
        verdict="held" if min(exact) > max(truncated) + 0.1 else better,  # type: ignore[arg-type]
        reason=f"Exact training recalls {mean['exact']:.1%} of cues and truncated training {mean['truncated']:.1%}; "
        f"chance is {1 / len(LETTERS):.1%}.",
        tables=[
            Table(
                "Cues recalled in 1,000 fresh documents",
                ["Gradient", *(f"seed {seed}" for seed in seeds)],
                [[name, *(f"{share:.1%}" for share in shares)] for name, shares in hits.items()],
            )
        ],
        notes=[
            f"Both get {steps} updates of {rows * WINDOW * WINDOWS} tokens of the same documents, carry the state "
            f"between windows of {WINDOW}, and differ in --bptt-windows (1 or {WINDOWS}) and so in lanes.",
            "The letters between cue and question come from the cue's alphabet, so the model must choose what to keep.",
            "The task is synthetic: --data is not used.",
        ],
    )


@torch.no_grad()
def recall(trained: Run) -> float:
    ids = torch.tensor([list(text.encode()) for text in documents(1000, seed=2)])
    logits = load_model(trained)(ids[:, :-1], last_only=True).logits
    return float((logits[:, -1].argmax(-1) == ids[:, -1]).float().mean())


EXPERIMENT = Experiment("Exact against truncated gradients", run)
