"""MEGABYTE beside a byte-level Transformer at equal FLOPs, both scored at 1, 2 and 8 times the training length."""

from ...eval.scoring.held_out import spread
from ...eval.scoring.rows import Row, score_rows
from ...models.loading import load_model, plan_model
from ...utils.errors import UserError
from ...utils.tokenizer import ByteTokenizer
from .findings import is_lower, line_over_seeds, verdict_of, with_spread
from .lab import Experiment, Figure, Findings, Lab, Run, Table

MULTIPLES = (1, 2, 8)


def run(lab: Lab) -> Findings:
    length, rows, steps = lab.pick((512, 8, 1600), smoke=(16, 2, 4))
    models = {
        "MEGABYTE": lab.pick("megabyte-2m", smoke="megabyte-tiny"),
        "Llama": lab.pick("llama-1m", smoke="llama-tiny"),
    }
    plans = {name: plan_model(preset).model for name, preset in models.items()}
    flops = {name: model.flops_per_token(length) for name, model in plans.items()}
    updates = {name: round(steps * flops["MEGABYTE"] / flops[name]) for name in models}
    shared = {"seq_length": length, "global_batch_size": rows, "min_lr_ratio": 0.1, "warmup_steps": steps // 40}
    shared |= {"eval_every": 0, "eval_tokens": 8 * length, "save_every": 200}
    scripts = {"MEGABYTE": ("megabyte", 0.04), "Llama": ("amber", None)}  # with its rate, or the script's own
    scores = {}
    for name, (script, rate) in scripts.items():
        seeds = []
        for seed in lab.seeds:
            stage, own = f"{name.lower()}-seed-{seed}", {"max_steps": updates[name], "learning_rate": rate}
            trained = lab.train(stage, script, model=models[name], seed=seed, **own, **shared)
            seeds.append(lab.measure(f"{stage}-score", score, lab, trained, length, lab.pick(48, smoke=2)))
        scores[name] = list(zip(*seeds, strict=True))  # by length, then seed

    (short, _, long), rival = scores["MEGABYTE"], scores["Llama"][0]
    extrapolates = all(far <= near for near, far in zip(short, long, strict=True))
    table = [
        [
            f"{name} ({models[name]})",
            f"{sum(weight.numel() for weight in plans[name].parameters()):,}",
            f"{updates[name] * rows * length:,}",
            f"{updates[name] * rows * length * flops[name]:.2e}",
            *map(with_spread, scores[name]),
        ]
        for name in models
    ]
    lengths = [length * multiple for multiple in MULTIPLES]
    curves = {name: line_over_seeds(dict(zip(lengths, scores[name], strict=True))) for name in models}
    return Findings(
        claim="At equal compute MEGABYTE beats a byte-level Transformer, and with ALiBi it keeps its loss on rows "
        "longer than those it was trained on.",
        verdict=verdict_of(is_lower(short, rival) == "held", extrapolates),
        reason=f"At {length} bytes MEGABYTE needs {with_spread(short)} bits per byte and the Llama "
        f"{with_spread(rival)}. At {lengths[-1]:,} MEGABYTE needs {with_spread(long)}.",
        figures=[
            Figure("MEGABYTE, bits per byte", "1.000 (PG-19; 1.0 B parameters)", with_spread(short), "second-hand"),
            Figure("Transformer, bits per byte", "1.057 (PG-19; 320 M parameters)", with_spread(rival), "second-hand"),
        ],
        tables=[
            Table(
                "Held-out bits per byte by row length",
                ["Model", "Parameters", "Bytes trained on", "FLOPs", *(f"{n:,}" for n in lengths)],
                table,
            )
        ],
        plots=[lab.plot("bits-by-length", curves, xlabel="length (bytes)", ylabel="loss (bits per byte)", logx=True)],
        notes=[
            "The paper trains on 80 billion bytes, in patches of 8 and rows of 8,192 (the Transformer's: 1,024).",
            "MEGABYTE uses Adafactor and the Llama AdamW, both on a cosine schedule.",
            "Every cell scores the same bytes. ± is the standard deviation between seeds.",
        ],
    )


def score(lab: Lab, trained: Run, length: int, spans: int) -> list[float]:
    """Bits per byte at each multiple of `length`, on `spans` stretches of the held-out text."""
    model, corpus, longest = load_model(trained), lab.corpora[1], length * MULTIPLES[-1]
    if len(corpus) <= longest:
        raise UserError(f"scoring needs over {longest:,} held-out bytes, but there are {len(corpus):,}")
    starts = [span * longest for span in spread((len(corpus) - 1) // longest, spans)]
    results = []
    for size in (length * multiple for multiple in MULTIPLES):
        rows = [Row(corpus, at, at + size + 1) for start in starts for at in range(start, start + longest, size)]
        found = score_rows(model, rows, ByteTokenizer().token_bytes, batch_size=longest // size).score()
        results.append(found.bits_per_byte)
    return results


EXPERIMENT = Experiment(
    "MEGABYTE",
    run,
    paper_commands=[
        "torchrun --local-addr 127.0.0.1 --nproc-per-node 8 train/megabyte.py --preset paper "
        "--dataset_name Salesforce/wikitext --dataset_config_name wikitext-103-v1 --length-extrapolation-eval"
    ],
)
