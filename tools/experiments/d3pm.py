"""D3PM: is absorbing diffusion better than uniform on text, and what do fewer steps cost?"""

from functools import partial
from statistics import fmean

import numpy as np

from ...eval.scoring.bound import Pieces, score_bound
from ...utils.data import DataSettings, load_corpora
from ...utils.inference import open_model
from ...utils.ranks import Ranks
from .findings import is_lower, line_over_seeds, with_spread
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


def bounds(lab: Lab, run: Run, rows: int, seed: int) -> list[float]:
    """Bits per byte at each number of steps."""
    model, tokenizer = open_model(str(run.folder))
    settings = DataSettings(data=tuple(lab.data), valid_data=tuple(lab.valid_data))
    pieces = Pieces(load_corpora(settings, tokenizer)[1], model.config.seq_length)
    bound = partial(score_bound, model, pieces, tokenizer, Ranks(), rows=rows, seed=seed, batch_size=32)
    return [bound(steps=steps).bits_per_byte for steps in STEPS]


def run(lab: Lab) -> Findings:
    flags = {"max_steps": lab.pick(3300, smoke=2), "global_batch_size": 32, "dim": 96, "n_heads": 3}
    flags |= {"eval_every": 300, "eval_tokens": lab.pick(8192, smoke=128), "sample_every": 0}
    bits, curves, rows = {}, {}, lab.pick(2048, smoke=4)
    for chain in TEXT8:
        stages = {f"{chain}-seed-{seed}": seed for seed in lab.seeds}
        runs = {stage: lab.train(stage, "d3pm", chain=chain, seed=seed, **flags) for stage, seed in stages.items()}
        scores = [lab.measure(f"{stage}-bounds", bounds, lab, runs[stage], rows, stages[stage]) for stage in runs]
        bits[chain] = list(zip(*scores, strict=True))  # by steps, then seed
        steps, values = zip(*(trained.curve("eval_bits_per_byte") for trained in runs.values()), strict=True)
        curves[chain] = line_over_seeds(dict(zip(steps[0], zip(*values, strict=True), strict=True)))
    entropy = lab.measure("unigram", unigram_entropy, lab)

    uniform, absorbing = bits["uniform"][0], bits["absorbing"][0]
    learnt = max(*uniform, *absorbing) < entropy
    return Findings(
        claim="On text, absorbing diffusion reaches a lower bound than uniform diffusion, and 20 steps cost little.",
        verdict=is_lower(absorbing, uniform) if learnt else "inconclusive",
        reason=f"At 1,000 steps the bound is {with_spread(absorbing)} bits per byte for absorbing and "
        f"{with_spread(uniform)} for uniform. The unigram entropy is {entropy:.3f}.",
        figures=[
            Figure(
                f"{chain}, 1,000 / 256 / 20 steps",
                f"{published} bits per character of text8",
                " / ".join(f"{fmean(seeds):.2f}" for seeds in bits[chain]) + " bits per byte",
                mark="second-hand",
            )
            for chain, published in TEXT8.items()
        ],
        tables=[
            Table(
                "Upper bounds in held-out bits per byte",
                ["Chain", *(f"{steps:,} steps" for steps in STEPS), "Unigram entropy"],
                [[chain, *map(with_spread, bits[chain]), f"{entropy:.3f}"] for chain in bits],
            )
        ],
        plots=[lab.plot("bounds", curves, xlabel="update", ylabel="held-out bits per byte (upper bound)")],
        notes=[
            "Both chains get the same model, updates and rows of 64 bytes. ± is the standard deviation between seeds. "
            "Each seed is scored on the same rows with noise of its own.",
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
