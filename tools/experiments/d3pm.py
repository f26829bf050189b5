"""D3PM: is absorbing diffusion better than uniform on text, and what do fewer steps cost?"""

import math
from typing import Any

import numpy as np

from ...eval.scoring.bound import Pieces, score_bound
from ...utils.data import DataSettings, load_corpora
from ...utils.inference import open_model
from ...utils.ranks import Ranks
from .lab import Experiment, Figure, Findings, Lab, Run, Table

STEPS = (1000, 256, 20)
TEXT8 = {"uniform": "1.61 / 1.68 / 1.79", "absorbing": "1.45 / 1.47 / 1.56"}


def unigram_entropy(lab: Lab) -> float:
    """Of the held-out bytes themselves, in bits: no model without context can do better."""
    valid, counts = lab.corpora[1], np.zeros(257)
    for start in range(0, len(valid), 2**20):
        counts += np.bincount(valid.read(start, min(2**20, len(valid) - start))[0], minlength=257)
    shares = counts[:256][counts[:256] > 0] / counts[:256].sum()
    return float(-(shares * np.log2(shares)).sum())


def bounds(lab: Lab, run: Run, rows: int) -> list[tuple[float, float]]:
    """(bits per byte, standard error) at each number of steps."""
    trained, tokenizer = open_model(str(run.folder))
    model: Any = trained
    settings = DataSettings(data=tuple(lab.data), valid_data=tuple(lab.valid_data))
    pieces = Pieces(load_corpora(settings, tokenizer)[1], model.config.seq_length)
    scores = [score_bound(model, pieces, tokenizer, Ranks(), rows=rows, steps=steps, batch_size=32) for steps in STEPS]
    return [(score.bits_per_byte, score.bits_per_byte_error or math.inf) for score in scores]


def run(lab: Lab) -> Findings:
    budget = {"max_steps": lab.pick(3300, smoke=2), "global_batch_size": 32, "dim": 96, "n_heads": 3}
    logging = {"eval_every": 300, "eval_tokens": lab.pick(8192, smoke=128), "sample_every": lab.pick(1200, smoke=0)}
    runs = {chain: lab.train(chain, "d3pm", chain=chain, **budget, **logging) for chain in TEXT8}
    bits = {chain: lab.measure(f"{chain}-bounds", bounds, lab, runs[chain], lab.pick(2048, smoke=4)) for chain in runs}
    entropy = lab.measure("unigram", unigram_entropy, lab)

    (uniform, uniform_error), (absorbing, absorbing_error) = bits["uniform"][0], bits["absorbing"][0]
    lead, error = uniform - absorbing, math.hypot(uniform_error, absorbing_error)
    learnt = all(value + 3 * spread < entropy for scores in bits.values() for value, spread in scores)
    decided = learnt and abs(lead) > 3 * error
    curves = {chain: trained.curve("eval_bits_per_byte", errors=True) for chain, trained in runs.items()}
    return Findings(
        claim="On text, absorbing diffusion reaches a lower bound than uniform diffusion, and 20 steps cost little.",
        verdict="inconclusive" if not decided else "held" if lead > 0 else "did not hold",
        reason=(
            f"At 1,000 steps the bound is {absorbing:.3f} bits per byte for absorbing and {uniform:.3f} for uniform, "
            f"a difference of {lead:.3f} ± {error:.3f}. The unigram entropy is {entropy:.3f}."
        ),
        figures=[
            Figure(
                f"{chain}, 1,000 / 256 / 20 steps",
                f"{published} bits per character of text8",
                " / ".join(f"{value:.2f}" for value, _ in bits[chain]) + " bits per byte",
                mark="second-hand",
            )
            for chain, published in TEXT8.items()
        ],
        tables=[
            Table(
                "Upper bounds in held-out bits per byte, with standard errors",
                ["Chain", *(f"{steps:,} steps" for steps in STEPS), "Unigram entropy"],
                [[chain, *(f"{v:.3f} ± {e:.3f}" for v, e in bits[chain]), f"{entropy:.3f}"] for chain in bits],
            )
        ],
        plots=[lab.plot("bounds", curves, xlabel="update", ylabel="held-out bits per byte (upper bound)")],
        notes=[
            "Both chains get the same model, updates and rows of 64 bytes, and one seed. The errors cover the held-out "
            "text and the noise, not the seed.",
            "Uniform trains on cross-entropy, as the original program does; absorbing on the paper's hybrid loss.",
            "text8 has 27 symbols and the paper's models have 12 layers, so only the order of the figures compares.",
        ],
    )


EXPERIMENT = Experiment(
    "D3PM: uniform against absorbing diffusion",
    run,
    paper_commands=[
        *(f"deepspeed train/d3pm.py --preset paper --chain {chain} --output-dir runs/d3pm-{chain}" for chain in TEXT8),
        "python eval/perplexity.py -m runs/d3pm-uniform -m runs/d3pm-absorbing --steps 1000 256 20 --data HELD_OUT",
    ],
)
