"""MEGABYTE beside a byte-level Transformer at equal FLOPs, both scored at 1, 2 and 8 times the training length."""

from ...eval.scoring.held_out import spread
from ...eval.scoring.rows import Row, score_rows
from ...models.loading import load_model, plan_model
from ...utils.errors import UserError
from ...utils.tokenizer import ByteTokenizer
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
    runs = {
        "MEGABYTE": lab.train(
            "megabyte", "megabyte", model=models["MEGABYTE"], max_steps=steps, learning_rate=0.04, **shared
        ),
        "Llama": lab.train("llama", "amber", model=models["Llama"], max_steps=updates["Llama"], **shared),
    }
    spans = lab.pick(48, smoke=2)
    scores = {name: lab.measure(f"{name.lower()}-score", score, lab, runs[name], length, spans) for name in runs}

    (short, _), _, (long, _) = scores["MEGABYTE"]
    rival = scores["Llama"][0][0]
    held = (short < rival) + (long <= short)
    table = [
        [
            f"{name} ({models[name]})",
            f"{sum(weight.numel() for weight in plans[name].parameters()):,}",
            f"{updates[name] * rows * length:,}",
            f"{updates[name] * rows * length * flops[name]:.2e}",
            *(f"{bits:.3f}" + (f" ± {error:.3f}" if error else "") for bits, error in scores[name]),
        ]
        for name in models
    ]
    lengths = [length * multiple for multiple in MULTIPLES]
    curves = {name: (lengths, *zip(*scores[name], strict=True)) for name in models}
    return Findings(
        claim="At equal compute MEGABYTE beats a byte-level Transformer, and with ALiBi it keeps its loss on rows "
        "longer than those it was trained on.",
        verdict="held" if held == 2 else "partly held" if held else "did not hold",
        reason=f"At {length} bytes MEGABYTE needs {short:.3f} bits per byte and the Llama {rival:.3f}. "
        f"At {lengths[-1]:,} MEGABYTE needs {long:.3f}.",
        figures=[
            Figure("MEGABYTE, bits per byte", "1.000 (PG-19; 1.0 B parameters)", f"{short:.3f}", "second-hand"),
            Figure("Transformer, bits per byte", "1.057 (PG-19; 320 M parameters)", f"{rival:.3f}", "second-hand"),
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
            "One seed each. MEGABYTE uses Adafactor and the Llama AdamW, both on a cosine schedule.",
            "Every cell scores the same bytes. ± is the standard error between rows, which overstates that of a gap.",
        ],
    )


def score(lab: Lab, trained: Run, length: int, spans: int) -> list[tuple[float, float | None]]:
    """Bits per byte and its error at each multiple of `length`, on `spans` stretches of the held-out text."""
    model, corpus, longest = load_model(trained), lab.corpora[1], length * MULTIPLES[-1]
    if len(corpus) <= longest:
        raise UserError(f"scoring needs over {longest:,} held-out bytes, but there are {len(corpus):,}")
    starts = [span * longest for span in spread((len(corpus) - 1) // longest, spans)]
    results = []
    for size in (length * multiple for multiple in MULTIPLES):
        rows = [Row(corpus, at, at + size + 1) for start in starts for at in range(start, start + longest, size)]
        found = score_rows(model, rows, ByteTokenizer().token_bytes, batch_size=longest // size).score()
        results.append((found.bits_per_byte, found.bits_per_byte_error))
    return results


EXPERIMENT = Experiment(
    "MEGABYTE",
    run,
    paper_commands=[
        "torchrun --nproc-per-node 8 train/megabyte.py --preset paper --dataset_name Salesforce/wikitext "
        "--dataset_config_name wikitext-103-v1 --length-extrapolation-eval"
    ],
)
