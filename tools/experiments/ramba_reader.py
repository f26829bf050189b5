"""One RAMba that both models text and recalls a passkey: pre-trained, then tuned with a loss on every token."""

from typing import Any

from ...eval.scoring.held_out import tile
from ...eval.scoring.rows import score_rows
from ...models.loading import load_model, plan_model
from ...utils.tokenizer import ByteTokenizer
from ..comparing.runs import read_run
from .findings import verdict_of
from .lab import Experiment, Figure, Findings, Lab, Run, Table
from .ramba import FEW_DEPTHS, NEEDED, hide_keys, share

MARGIN = 0.05  # bits per byte behind Mamba-2
SHARED = dict(seq_length=512, global_batch_size=8, weight_decay=0.05, eval_every=0, eval_tokens=2**17)
RAMBA = (
    "hidden_size=128 num_heads=8 num_lower_layers=3 num_upper_layers=3 num_mamba_per_gca=3 segment_size=256 "
    "tie_word_embeddings=false"  # tied, the bytes that the text lacks all get one embedding, and keys are made of them
)
TUNING = dict(primer_steps=0, text_fraction=1, needle_piece=256, warmup_steps=30)
STAGES: dict[str, dict[str, Any]] = {
    "pretrained": dict(
        task="lm", set=RAMBA.split(), max_steps=1000, learning_rate=5e-3, warmup_steps=100, lr_schedule="constant"
    ),
    # Copying is found sooner where there is little else to attend to.
    "short-rows": dict(
        TUNING, seq_length=96, global_batch_size=24, answer_weight=10, decoys=0, max_steps=700, learning_rate=3e-3,
        lr_schedule="constant",
    ),
    # Needles, decoys and memory resets all break into the text, so long rows and pieces dilute them.
    "tuned": dict(
        TUNING, seq_length=1024, global_batch_size=4, answer_weight=8, decoys=1, max_steps=6000, learning_rate=4e-3,
        lr_schedule="linear", needle_piece=512, set=["segment_size=512"],
    ),
}  # fmt: skip
SMOKE = dict(max_steps=2, global_batch_size=2, eval_tokens=128)


def train_ramba(lab: Lab) -> dict[str, Run]:
    runs: dict[str, Run] = {}
    for stage, flags in STAGES.items():
        start = {"checkpoint_path": [*runs.values()][-1]} if runs else {}
        runs[stage] = lab.train(stage, "ramba_passkey", **SHARED | flags | start | lab.pick({}, smoke=SMOKE))
    return runs


def train_mamba(lab: Lab, flops: float) -> Run:
    """On text alone, in one run, with rows drawn as RAMba's are. A seventh block takes the place of retrieval."""
    sizes: dict[str, Any] = dict(hidden_size=128, num_heads=8, num_hidden_layers=7)
    rows, length = lab.pick(8, smoke=2), 512
    steps = round(flops / (rows * length * plan_model("mamba2-tiny", **sizes).flops_per_token(length)))
    return lab.train(
        "mamba2", "ramba_passkey", **SHARED | dict(global_batch_size=rows, eval_tokens=length), task="lm",
        model_type="mamba2", config_path="mamba2-tiny", set=[f"{key}={size}" for key, size in sizes.items()],
        max_steps=steps, learning_rate=5e-3, warmup_steps=100, lr_schedule="linear",
    )  # fmt: skip


def bits_per_byte(lab: Lab, trained: Run) -> float:
    """Of the held-out text, in rows of 1,024 bytes."""
    rows = tile(lab.corpora[1], 1024, lab.pick(None, smoke=1024))
    return score_rows(load_model(trained), rows, ByteTokenizer().token_bytes).score().bits_per_byte


def spent(trained: Run) -> float:
    return float(read_run(trained.folder, ()).spent["flops"][-1])


def run(lab: Lab) -> Findings:
    stages = train_ramba(lab)
    runs = stages | {"Mamba-2": train_mamba(lab, flops := sum(map(spent, stages.values())))}
    bits = {name: lab.measure(f"{name}-bits", bits_per_byte, lab, trained) for name, trained in runs.items()}
    plan = lab.pick({1024: 40, 16_384: 20, 131_072: 8, 1_048_576: 8}, smoke={256: 1})
    recalled = {
        n: hide_keys(lab, f"keys-{n}", runs["tuned"], n, trials, depths=FEW_DEPTHS) for n, trials in plan.items()
    }

    gap, farthest = bits["tuned"] - bits["Mamba-2"], share(recalled[longest := max(plan)])
    minutes = sum(trained.cpu_seconds for trained in stages.values()) / 60
    return Findings(
        claim="One RAMba, trained on short rows, models text about as well as Mamba-2 and recalls a passkey at lengths "
        "a thousand times as great.",
        verdict=verdict_of(gap <= MARGIN, farthest >= NEEDED),
        reason=f"After {flops:.2e} FLOPs ({minutes:.0f} core-minutes) RAMba needs {bits['tuned']:.3f} bits per byte, "
        f"and Mamba-2 {bits['Mamba-2']:.3f}, where {MARGIN} more is allowed. It recalls {farthest:.1%} of the keys at "
        f"{longest:,} tokens, where {NEEDED:.0%} is needed.",
        figures=[
            Figure(
                "Passkey at the longest length tried",
                "100 % at 64M tokens (370M, pre-trained at 4K)",
                f"{farthest:.1%} at {longest:,} tokens (trained at 1,024)",
                mark="second-hand",
            )
        ],
        tables=[
            Table(
                "Held-out bits per byte in rows of 1,024",
                ["Run", "TFLOP", "Bits per byte"],
                [[name, spent(trained) / 1e12, f"{bits[name]:.3f}"] for name, trained in runs.items()],
            ),
            Table(
                "Whole keys recalled, by depth",
                ["Tokens", "Keys at each", *(f"{depth:.0%}" for depth in FEW_DEPTHS)],
                [[f"{n:,}", plan[n], *(cell.hits for cell in cells)] for n, cells in recalled.items()],
            ),
        ],
        notes=[
            "Each of RAMba's stages goes on from the one before. Mamba-2 spends the FLOPs of all three on text.",
            "Selection is exact, which takes most of the time at a million tokens. One seed each.",
        ],
    )


EXPERIMENT = Experiment("A RAMba that reads and recalls", run)
