"""Mamba's loss far beyond its training window, before and after a short tuning from each kind of initial state."""

from ...eval.scoring.held_out import spread
from ...eval.scoring.rows import Row, position_buckets, score_rows
from ...models.loading import load_model
from ...utils.errors import UserError
from ...utils.tokenizer import ByteTokenizer
from .lab import Experiment, Figure, Findings, Lab, Run, Table

# name: (model type, state size, window, rows). Collapse is expected where the state is large beside the window.
SETTINGS = {
    "Mamba, window 64": ("mamba", 16, 64, 32),
    "Mamba, window 16": ("mamba", 16, 16, 128),
    "Mamba-2, window 16": ("mamba2", 32, 16, 128),
    "Mamba-2, window 4": ("mamba2", 32, 4, 64),
}
INITIAL_STATES = ("zero", "carried", "passed", "noise")
UNTUNED, HALVED = "not tuned", "not tuned, delta_ratio 0.5"
COLLAPSE = 0.1  # bits per byte lost between the window's second half and the far positions


def run(lab: Lab) -> Findings:
    steps, tuning, length, rows = lab.pick((1500, 500, 16384, 12), smoke=(2, 2, 256, 2))
    settings = lab.pick(SETTINGS, smoke=dict(list(SETTINGS.items())[-1:]))
    shared = {"eval_every": 0, "eval_windows": 2, "eval_tokens": 256, "sample_tokens": 0, "weight_decay": 0}
    near, far, table, plots = {}, {}, [], []
    for name, (model_type, d_state, window, lanes) in settings.items():
        stage = f"{model_type}-{window}"
        flags = {"seq_length": window, "global_batch_size": lanes, "micro_batch_size": lanes}
        sizes = {"model_type": model_type, "d_model": lab.pick(64, smoke=16), "n_layer": 3, "d_state": d_state}
        flags |= shared
        base = lab.train(
            stage, "mamba_infinite", initial_state="zero", max_steps=steps, learning_rate=0.01, **sizes, **flags
        )
        models: dict[str, tuple[Run, float]] = {UNTUNED: (base, 1.0), HALVED: (base, 0.5)}
        for state in INITIAL_STATES:
            options = {"initial_state": state, "reset_schedule": "never", "max_steps": tuning, "learning_rate": 1e-3}
            models[state] = lab.train(f"{stage}-{state}", "mamba_infinite", model=base, **options, **flags), 1.0

        buckets = [(window // 2, window), (length // 4, length), *position_buckets(length, first=4)]
        curves = {}
        for index, (label, (model, ratio)) in enumerate(models.items()):
            [start] = lab.measure(f"{stage}-near-{index}", bits_by_position, lab, model, ratio, buckets[:1], 128 * rows)
            _, end, *curve = lab.measure(f"{stage}-far-{index}", bits_by_position, lab, model, ratio, buckets, rows)
            near[name, label], far[name, label] = start[0], end[0]
            curves[label] = ([stop for _, stop in buckets[2:]], *zip(*curve, strict=True))
            table.append([name, label, f"{start[0]:.3f}", f"{end[0]:.3f}"])
        labels = {"xlabel": "position (bytes, end of range)", "ylabel": "loss (bits per byte)", "title": name}
        plots.append(lab.plot(f"{stage}-by-position", curves, logx=True, marks={"window": window}, **labels))

    worst = max(settings, key=lambda name: far[name, UNTUNED] - near[name, UNTUNED])
    collapsed = far[worst, UNTUNED] > near[worst, UNTUNED] + COLLAPSE
    cured = far[worst, "carried"] <= near[worst, UNTUNED] + COLLAPSE
    untuned, halved, carried = (
        f"{near[worst, label]:.2f} → {far[worst, label]:.2f} bits per byte" for label in (UNTUNED, HALVED, "carried")
    )
    return Findings(
        claim="A Mamba trained on short rows from a zero state degrades far beyond their length. Scaling the step "
        "size helps; tuning on a longer context cures it.",
        verdict="did not hold" if not collapsed else "held" if cured else "partly held",
        reason=f"From inside the window to far beyond it, {worst} goes {untuned} untuned, and {carried} after "
        f"{tuning} updates with carried state.",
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
            f"Width 64, 3 layers, {steps} updates from a zero state, then {tuning} more, each of 2,048 bytes (256 at "
            "window 4). One seed.",
            "Within a column all rows of one model score the same bytes; the two columns score different ones.",
        ],
    )


def bits_by_position(
    lab: Lab, trained: Run, delta_ratio: float, buckets: list[tuple[int, int]], rows: int
) -> list[tuple[float, float | None]]:
    """Bits per byte in each range of positions and their standard error, over `rows` held-out rows."""
    corpus, length = lab.corpora[1], max(stop for _, stop in buckets)
    if len(corpus) < length:
        raise UserError(f"scoring needs {length:,} held-out bytes, but there are {len(corpus):,}")
    spans = [Row(corpus, at * length, (at + 1) * length) for at in spread(len(corpus) // length, rows)]
    model = load_model(trained, delta_ratio=delta_ratio)
    tally = score_rows(model, spans, ByteTokenizer().token_bytes, buckets, batch_size=128, slice_length=256)
    return [(found.bits_per_byte, found.bits_per_byte_error) for found in tally.scores()]


_PAPER = "torchrun --nproc-per-node 8 train/mamba_infinite.py"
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
