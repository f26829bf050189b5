"""Passkey recall far beyond the training length: a tiny RAMba beside a Mamba-2 given the same training."""

import json
from collections.abc import Sequence
from typing import Any

from ...eval.tasks.trials import percent
from ...files import write_file
from .lab import Experiment, Figure, Findings, Lab, Run, Table

NEEDED = 0.95  # of the trials, at every depth
STRETCH = 64  # times the training length
FEW_DEPTHS = (0, 0.25, 0.5, 0.75, 1)
Cells = list[dict[str, Any]]


def run(lab: Lab) -> Findings:
    length, steps, primer, rows = lab.pick((256, 5000, 4000, 32), smoke=(64, 2, 1, 2))
    flags = {"seq_length": length, "max_steps": steps, "primer_steps": primer, "global_batch_size": rows}
    flags |= lab.pick({}, smoke={"answer_jitter": 0, "eval_tokens": 128})
    ramba = lab.train("ramba", "ramba_passkey", model_type="ramba", **flags)
    mamba = lab.train("mamba2", "ramba_passkey", model_type="mamba2", **flags)

    held_out = lab.valid_data or ()
    if not held_out:  # the end of --data, which training left out
        valid, file = lab.corpora[1], lab.folder / "held-out.bin"
        ids = valid.read(0, len(valid))[0]
        write_file(file, ids[ids < 256].astype("uint8").tobytes())
    source = {"data": held_out} if held_out else {"data": file, "data_format": "raw"}

    def grid(stage: str, model: Run, stretches: Sequence[int], trials: int, **more: object) -> Cells:
        sizes = {"lengths": [length * stretch for stretch in stretches], "trials": trials}
        options = lab.pick({**sizes, **more}, smoke={"lengths": [length * stretches[-1]], "trials": 1, "depths": [0.5]})
        folder = lab.script(stage, "eval/passkey.py", model=model, output_dir=lab.folder / stage, **source, **options)
        cells: Cells = json.loads((folder.folder / "passkey.json").read_text())["cells"]
        return cells

    claimed = grid("ramba-grid", ramba, (1, 4, STRETCH), 100)
    baseline = grid("mamba2-grid", mamba, (1, 4, STRETCH), 20)

    # Longer rows hold more chunks that look a little like the needle, which is what fails at great lengths.
    longer = {"seq_length": 4 * length, "global_batch_size": rows // 2, "max_steps": lab.pick(400, smoke=1)}
    longer |= {"primer_steps": 0, "warmup_steps": 20, "eval_every": 0}
    tuned = lab.train("tuned", "ramba_passkey", checkpoint_path=ramba, learning_rate=5e-4, **flags | longer)

    def far(name: str, model: Run) -> Cells:
        plan = lab.pick(((256, 10), (1024, 4), (4096, 2)), smoke=((128, 1),))
        return [cell for n, trials in plan for cell in grid(f"{name}-{n}x", model, [n], trials, depths=FEW_DEPTHS)]

    further = f"RAMba, tuned at {4 * length:,}"
    measured = {further: far("tuned", tuned), "RAMba": claimed + far("ramba", ramba), "Mamba-2": baseline}
    results = {name: _by_length(measured[name]) for name in ("RAMba", further, "Mamba-2")}
    table = [[name, f"{n:,}", *_summary(cells)] for name in results for n, cells in results[name].items()]
    curves = {name: (list(rows), *zip(*map(_percent, rows.values()), strict=True)) for name, rows in results.items()}
    ours, theirs = (results[name][length * STRETCH] for name in ("RAMba", "Mamba-2"))
    worst = min(cell["exact_match"] for cell in ours)
    longest, farthest = max(results[further].items())
    return Findings(
        claim="RAMba recalls a passkey at lengths far beyond those it was trained on, where Mamba-2 cannot.",
        verdict="held" if worst >= NEEDED > _share(theirs) else "partly held" if _share(ours) > 0.5 else "did not hold",
        reason=f"At {STRETCH}× its training length, RAMba gives the whole key in {_share(ours):.1%} of the trials "
        f"({worst:.0%} at its worst depth, where {NEEDED:.0%} is needed), and Mamba-2 in {_share(theirs):.1%}.",
        figures=[
            Figure(
                "Passkey at the longest length tried",
                "100 % at 64M tokens (370M, pre-trained at 4K)",
                f"{_share(farthest):.0%} at {longest:,} tokens (trained at {length}, then {4 * length:,})",
                mark="second-hand",
            ),
            Figure(
                "One needle, RAMba against Mamba-2",
                "85.07 % against 10.45 % (RULER at 64K, 16× the training length)",
                f"{_share(ours):.1%} against {_share(theirs):.1%} (passkey at {length * STRETCH:,})",
                mark="second-hand",
            ),
        ],
        tables=[Table("Whole keys recalled", ["Model", "Tokens", "Hits", "Worst depth"], table)],
        plots=[
            lab.plot("recall", curves, xlabel="length (tokens)", ylabel="whole keys recalled (%)", logx=True),
            lab.folder / "ramba-grid" / "passkey.png",
        ],
        notes=[
            "The paper tunes a pre-trained model with a loss on every token. These start from random weights and "
            "learn from the answers alone, after a primer of short keys in short rows, so they do not model text.",
            "A key is ten random bytes, which stand out from prose more than ten random tokens do.",
            "Mamba-2 has one more block in place of retrieval, and no memory reset, which would leave it nothing to "
            "learn from. It sees the same rows in the same order.",
        ],
    )


def _by_length(cells: Cells) -> dict[int, Cells]:
    return {n: [cell for cell in cells if cell["length"] == n] for n in sorted({cell["length"] for cell in cells})}


def _percent(cells: Cells) -> tuple[float, float]:
    return percent(sum(cell["hits"] for cell in cells), sum(cell["trials"] for cell in cells))


def _share(cells: Cells) -> float:
    return float(sum(cell["hits"] for cell in cells) / sum(cell["trials"] for cell in cells))


def _summary(cells: Cells) -> tuple[str, str]:
    worst = min(cells, key=lambda cell: cell["exact_match"])
    hits, trials = (sum(cell[key] for cell in cells) for key in ("hits", "trials"))
    return f"{hits} of {trials}", f"{worst['hits']} of {worst['trials']}"


_PAPER = (
    "torchrun --nproc-per-node 8 train/ramba_passkey.py --preset paper --vocab_dir EleutherAI/gpt-neox-20b "
    "--config_path ramba-370m --learning_rate 2e-3"
)
EXPERIMENT = Experiment(
    "RAMba's passkey recall",
    run,
    paper_commands=[
        f"{_PAPER} --task lm --train_path data/pile --segment_len 16384 --global-batch-size 64 --total_steps 3932160 "
        "--output_dir runs/ramba-370m",
        f"{_PAPER} --train_path data/pg19/train --valid_path data/pg19/valid --segment_len 16384 --segment_size 1 "
        "--global-batch-size 32 --batch_size 2 --total_steps 192000 --checkpoint_path runs/ramba-370m "
        "--output_dir runs/ramba-passkey",
        "python eval/passkey.py --model runs/ramba-passkey --data data/pg19/valid --lengths 65536 1048576 67108864 "
        "--offloading-to-cpu",
    ],
)
