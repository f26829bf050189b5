"""Mamba's loss far beyond its training window, before and after a short tuning from each kind of initial state."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from ...eval.scoring.held_out import spread
from ...eval.scoring.rows import Row, position_buckets, score_rows
from ...models.loading import load_model
from ...utils.errors import UserError
from ...utils.tokenizer import ByteTokenizer
from .findings import is_lower, line_over_seeds, with_spread
from .lab import Experiment, Figure, Findings, Lab, Run, Table


class Setting(NamedTuple):
    model_type: str
    d_state: int
    window: int
    lanes: int
    steps: int = 1500
    states: Sequence[str] = ("zero", "carried", "passed", "noise")  # to tune from


# Collapse is expected where the state is large beside the window, and to grow with training (arXiv 2410.07145).
SETTINGS = {
    "Mamba, window 64": Setting("mamba", 16, 64, 32),
    "Mamba, window 16": Setting("mamba", 16, 16, 128),
    "Mamba-2, window 16": Setting("mamba2", 32, 16, 128),
    "Mamba-2, state 256, window 8, trained longer": Setting("mamba2", 256, 8, 64, 12_000, ("zero", "carried")),
    "Mamba-2, window 4": Setting("mamba2", 32, 4, 64),
}
UNTUNED, HALVED = "not tuned", "not tuned, delta_ratio 0.5"
COLLAPSE = 0.1  # bits per byte lost between the window's second half and the far positions
TUNING = 500  # updates


def train_and_score(lab: Lab, s: Setting, seed: int, length: int) -> dict[str, list[float]]:
    """For each model, its bits per byte in the window's second half, at the far positions, and then by position."""
    stage, rows = f"{s.model_type}-{s.window}-seed-{seed}", lab.pick(12, smoke=2)
    flags = {"seq_length": s.window, "global_batch_size": s.lanes, "micro_batch_size": s.lanes, "seed": seed}
    flags |= {"eval_every": 0, "eval_windows": 2, "eval_tokens": 256, "sample_tokens": 0, "weight_decay": 0}
    sizes = {"model_type": s.model_type, "d_model": lab.pick(64, smoke=16), "n_layer": 3, "d_state": s.d_state}
    first = {"initial_state": "zero", "max_steps": lab.pick(s.steps, smoke=2), "learning_rate": 0.01}
    base = lab.train(stage, "mamba_infinite", **first, **sizes, **flags)
    models = {UNTUNED: (base, 1.0), HALVED: (base, 0.5)}
    tuning = {"model": base, "max_steps": lab.pick(TUNING, smoke=2), "learning_rate": 1e-3}
    for state in s.states:
        start = {"initial_state": state, "reset_schedule": "never" if state == "carried" else None}
        models[state] = lab.train(f"{stage}-{state}", "mamba_infinite", **start, **tuning, **flags), 1.0
    near, far = [(s.window // 2, s.window)], [(length // 4, length), *position_buckets(length, first=4)]
    return {
        label: lab.measure(f"{stage}-near-{index}", bits_by_position, lab, *model, near, 128 * rows)
        + lab.measure(f"{stage}-far-{index}", bits_by_position, lab, *model, far, rows)
        for index, (label, model) in enumerate(models.items())
    }


def run(lab: Lab) -> Findings:
    length, settings = lab.pick((16384, SETTINGS), smoke=(256, dict(list(SETTINGS.items())[-1:])))
    stops = [stop for _, stop in position_buckets(length, first=4)]
    near, far, table, plots = {}, {}, [], []
    for name, s in settings.items():
        seeds, curves = [train_and_score(lab, s, seed, length) for seed in lab.seeds], {}
        for label in seeds[0]:
            near[name, label], far[name, label], *curve = zip(*(own[label] for own in seeds), strict=True)
            curves[label] = line_over_seeds(dict(zip(stops, curve, strict=True)))
            table.append([name, label, with_spread(near[name, label]), with_spread(far[name, label])])
        labels: dict[str, Any] = {"xlabel": "position (bytes, end of range)", "ylabel": "loss (bits per byte)"}
        labels |= {"title": name, "logx": True, "marks": {"window": s.window}}
        plots.append(lab.plot(f"{s.model_type}-{s.window}-by-position", curves, **labels))

    worst = max(settings, key=lambda name: fmean(far[name, UNTUNED]) - fmean(near[name, UNTUNED]))
    limit = fmean(near[worst, UNTUNED]) + COLLAPSE
    collapsed, cured = min(far[worst, UNTUNED]) > limit, max(far[worst, "carried"]) <= limit
    ahead = sum(is_lower(far[name, "carried"], far[name, "zero"]) == "held" for name in settings)
    untuned, halved, carried = (
        f"{with_spread(near[worst, label], 2)} → {with_spread(far[worst, label], 2)} bits per byte"
        for label in (UNTUNED, HALVED, "carried")
    )
    return Findings(
        claim="A Mamba trained on short rows from a zero state degrades far beyond their length. Scaling the step "
        "size helps; tuning on a longer context cures it.",
        verdict="did not hold" if not collapsed else "held" if cured else "partly held",
        reason=f"From inside the window to far beyond it, {worst} goes {untuned} untuned, and {carried} after "
        f"tuning with carried state. Far out, every seed tuned so beats every seed tuned from zero in {ahead} of "
        f"{len(settings)} settings.",
        figures=[
            Figure("Not tuned, short → long", "perplexity 4.53 → 70.0 (2.8B; 2,048 → 12,288 tokens)", untuned),
            Figure("delta_ratio 0.5, not tuned", "5.44 → 9.81", halved),
            Figure("Tuned", "4.56 → 3.23 (on rows of 16,384; none is published for carried state)", carried),
        ],
        tables=[
            Table(
                "Held-out bits per byte by position",
                ["Model", "Tuned from state", "Second half of the window", f"{length // 4:,} to {length:,}"],
                table,
            )
        ],
        plots=plots,
        notes=[
            "The published figures are LongMamba's, on Proof-Pile.",
            f"Width 64 and 3 layers, trained from a zero state and then tuned for {TUNING} updates. ± is the standard "
            "deviation between seeds.",
            *(
                f"{name}: state size {s.d_state}, {s.steps:,} updates of {s.lanes * s.window:,} bytes."
                for name, s in settings.items()
            ),
            "Within a column all rows of one model score the same bytes; the two columns score different ones.",
        ],
    )


def bits_by_position(
    lab: Lab, trained: Run, delta_ratio: float, buckets: list[tuple[int, int]], rows: int
) -> list[float]:
    """Bits per byte in each range of positions, over `rows` held-out rows."""
    corpus, length = lab.corpora[1], max(stop for _, stop in buckets)
    if len(corpus) < length:
        raise UserError(f"scoring needs {length:,} held-out bytes, but there are {len(corpus):,}")
    spans = [Row(corpus, at * length, (at + 1) * length) for at in spread(len(corpus) // length, rows)]
    model = load_model(trained, delta_ratio=delta_ratio)
    tally = score_rows(model, spans, ByteTokenizer().token_bytes, buckets, batch_size=128, slice_length=256)
    return [found.bits_per_byte for found in tally.scores()]


_PAPER = "torchrun --local-addr 127.0.0.1 --nproc-per-node 8 train/mamba_infinite.py"
EXPERIMENT = Experiment(
    "Mamba with carried state",
    run,
    paper_commands=[
        f"{_PAPER} --model state-spaces/mamba-130m --dataset PY007/tokenized_slim6B_train_neox_1024 --seq-length 1024 "
        "--gradient-accumulate-every 2 --max-train-steps 200 --learning-rate 6e-5 --output-dir runs/mamba-carried",
        f"{_PAPER} --model state-spaces/mamba-2.8b-slimpj --dataset PY007/tokenized_slim6B_train_neox_16384 "
        "--seq-length 16384 --reset-schedule every-window --gradient-accumulate-every 16 --max-train-steps 400 "
        "--learning-rate 3e-5 --activation-checkpointing --output-dir runs/mamba-16384",
    ],
)
