"""The Mamba paper's induction heads at their published size: trained at 256 tokens, tested to a million."""

from collections.abc import Sequence

from ...eval.synthetic import Cell, curve
from ...models.formats.json_file import read_json
from .lab import Experiment, Figure, Findings, Lab, Run, Table

NEEDED = 0.99
EPOCH = 8192  # updates, as the paper counts them
RECIPE = dict(
    task="induction", seq_length=256, global_batch_size=8, lr_schedule="constant", warmup_steps=0, weight_decay=0,
    beta2=0.999, grad_clip=0,
)  # fmt: skip
MAMBA = dict(model="mamba-tiny", set=["d_model=64", "n_layer=2"], learning_rate=1e-3)
ATTENTION = dict(
    set=["layers=attention", "n_layer=2", "d_model=128", "mlp_width=0", "mixers.attention.head_dim=16"],
    learning_rate=2e-4,
)
PUBLISHED_ROPE = {512: 83.6, 1024: 31.3, 16384: 5.5}


def train_attention(lab: Lab, epoch: int) -> Run:
    """An epoch at a time, until it has solved the training length or had the paper's 50."""
    flags = {**RECIPE, **ATTENTION, "eval_every": 0, "save_every": 2048, "eval_tokens": lab.pick(2**18, smoke=512)}
    last: Run | None = None
    for epochs in range(1, lab.pick(50, smoke=2) + 1):
        last = lab.train(f"attention-{epochs}", "lm", **flags, max_steps=epochs * epoch, branch_from=last)
        if last.curve("eval_accuracy")[1][-1] >= NEEDED:
            break
    assert last is not None
    return last


def run(lab: Lab) -> Findings:
    epoch, epochs = lab.pick((EPOCH, 25), smoke=(2, 1))
    saving = {"eval_every": epoch, "save_every": epoch, "keep_checkpoints": 0}
    mamba = lab.train("mamba", "lm", **RECIPE, **MAMBA, **saving, max_steps=epochs * epoch)
    attention = train_attention(lab, epoch)

    def score(name: str, model: Run, *plan: tuple[range, int]) -> list[Cell]:
        """The plan has powers of two, and the rows for each."""
        parts = lab.pick(plan, smoke=((range(8, 10), 2),))
        return [
            cell
            for powers, rows in parts
            for cell in accuracies(lab, f"{name}-{rows}-rows", model, "induction", [2**n for n in powers], rows)
        ]

    results = {
        "Mamba": score("mamba", mamba, (range(6, 17), 256), (range(17, 21), 32)),
        "Attention with RoPE": score("attention", attention, (range(6, 13), 256), (range(13, 15), 32)),
    }
    ours, theirs = ({cell.length: cell for cell in cells} for cells in results.values())
    worst = min(reversed(ours.values()), key=lambda cell: cell.accuracy)
    reach = next((length // 2 for length, cell in ours.items() if cell.accuracy < NEEDED), max(ours))
    shown = [length for length in PUBLISHED_ROPE if length in theirs]
    table = [[f"{n:,}", with_interval(ours[n]), with_interval(theirs[n]) if n in theirs else None] for n in ours]
    steps = attention.curve("eval_accuracy")[0][-1]
    return Findings(
        claim="A two-layer Mamba that learns induction heads at 256 tokens solves them at a million. Attention fails "
        "soon after its training length.",
        verdict="held" if worst.accuracy >= NEEDED else "partly held" if reach >= 4096 else "did not hold",
        reason=f"Mamba's lowest accuracy is {worst.accuracy:.1%}, at {worst.length:,} tokens. Attention has "
        f"{theirs[256].accuracy:.1%} at 256 and {theirs[max(theirs)].accuracy:.1%} at {max(theirs):,}.",
        figures=[
            Figure("Mamba, lowest from 64 to 1,048,576", "100 %", f"{100 * worst.accuracy:.1f} %"),
            *(
                Figure(f"Attention with RoPE at {n:,}", f"{PUBLISHED_ROPE[n]} %", f"{100 * theirs[n].accuracy:.1f} %")
                for n in shown
            ),
        ],
        tables=[
            Table("Accuracy in %, with 95 % intervals", ["Tokens", *results], table),
            Table("Mamba by distance, over all lengths", ["Up to", "Right", "Of"], _by_distance(results["Mamba"])),
        ],
        plots=[
            lab.plot(
                "induction",
                {name: curve(cells) for name, cells in results.items()},
                xlabel="length (tokens)",
                ylabel="accuracy (%)",
                logx=True,
                marks={"training length": 256},
            )
        ],
        notes=[
            f"Mamba makes {epochs * epoch:,} updates and attention {steps:,}, where it stops on reaching "
            f"{NEEDED:.0%} at 256 tokens; the paper gives it 409,600. One seed each. A guess scores 6.7 %.",
            "The paper published no generator, so this one follows its description. Nor does it give Adam's settings: "
            "these are torch's defaults, without clipping.",
            "Our Mamba has the default block and a tied head, and so 66,496 parameters for the paper's 74K.",
        ],
    )


def accuracies(lab: Lab, stage: str, model: Run, task: str, lengths: Sequence[int], rows: int) -> list[Cell]:
    flags = {"model": model, "task": task, "lengths": lengths, "trials": rows, "output_dir": lab.folder / stage}
    scored = lab.script(stage, "eval/synthetic.py", **flags)
    return [Cell(**cell) for cell in read_json(scored.folder / "synthetic.json")["cells"]]


def with_interval(cell: Cell) -> str:
    low, high = cell.interval
    return f"{100 * cell.accuracy:.1f} ({100 * low:.1f} to {100 * high:.1f})"


def _by_distance(cells: Sequence[Cell]) -> list[list[object]]:
    ranges = [found for cell in cells for found in cell.by_distance]
    return [
        [f"{most:,}", *(sum(own[key] for own in ranges if own["up_to"] == most) for key in ("hits", "answers"))]
        for most in sorted({found["up_to"] for found in ranges})
    ]


EXPERIMENT = Experiment("Induction heads to a million tokens", run, reads_text=False)
