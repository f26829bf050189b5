"""Passkey recall far beyond the training length: a tiny RAMba beside a Mamba-2 given the same training."""

from collections.abc import Sequence

from ...eval.passkey import DEPTHS, Cell
from ...files import write_file
from ...models.formats.json_file import read_json
from .findings import by_seed, line_over_seeds
from .lab import Experiment, Figure, Findings, Lab, Run, Table

NEEDED = 0.95  # of the keys
STRETCH = 64  # times the training length
FIVE_SEEDS = (10, 11, 12, 13, 14)  # the preset was tuned on earlier ones
FEW_DEPTHS = (0, 0.25, 0.5, 0.75, 1)
SMOKE = dict(seq_length=64, max_steps=2, global_batch_size=2, answer_jitter=0, eval_tokens=128)


def run(lab: Lab) -> Findings:
    length = lab.pick(256, smoke=64)
    flags = lab.pick({}, smoke=SMOKE | {"primer_steps": 1})
    cells: dict[str, dict[int, list[list[Cell]]]] = {}  # model -> length -> seed -> depth
    for name, kind, seeds, trials in (("RAMba", "ramba", FIVE_SEEDS, 40), ("Mamba-2", "mamba2", FIVE_SEEDS[:3], 10)):
        for seed in lab.pick(seeds, smoke=seeds[:1]):
            stage = f"{kind}-seed-{seed}"
            model = lab.train(stage, "ramba_passkey", model_type=kind, seed=seed, **flags)
            grids = [(stretch, trials, DEPTHS) for stretch in (1, 4, STRETCH)]
            grids += [(1024, 2, FEW_DEPTHS)] if kind == "ramba" else []
            for stretch, count, depths in lab.pick(grids, smoke=[(STRETCH, 1, DEPTHS[5:6])]):
                found = hide_keys(lab, f"{stage}-{stretch}x", model, length * stretch, count, depths=depths)
                cells.setdefault(name, {}).setdefault(length * stretch, []).append(found)

    shares = {name: {n: list(map(share, seeds)) for n, seeds in own.items()} for name, own in cells.items()}
    ours, theirs = (own[length * STRETCH] for own in shares.values())
    longest, farthest = max(shares["RAMba"].items())
    table = [
        [name, f"{n:,}", sum(cell.trials for cell in seeds[0]), by_seed(shares[name][n]), _worst(seeds)]
        for name, own in cells.items()
        for n, seeds in own.items()
    ]
    curves = {name: line_over_seeds(own, 100) for name, own in shares.items()}
    return Findings(
        claim="RAMba recalls a passkey at lengths far beyond those it was trained on, where Mamba-2 cannot.",
        verdict="held" if min(ours) >= NEEDED > max(theirs) else "partly held" if max(ours) > 0.5 else "did not hold",
        reason=f"At {STRETCH}× its training length, RAMba's seeds give the whole key in {by_seed(ours)} of the trials, "
        f"where each needs {NEEDED:.0%}, and Mamba-2's in {by_seed(theirs)}.",
        figures=[
            Figure(
                "Passkey at the longest length tried",
                "100 % at 64M tokens (370M, pre-trained at 4K)",
                f"{by_seed(farthest)} at {longest:,} tokens (trained at {length})",
                mark="second-hand",
            ),
            Figure(
                "One needle, RAMba against Mamba-2",
                "85.07 % against 10.45 % (RULER at 64K, 16× the training length)",
                f"{by_seed(ours)} against {by_seed(theirs)} (passkey at {length * STRETCH:,})",
                mark="second-hand",
            ),
        ],
        tables=[Table("Whole keys recalled", ["Model", "Tokens", "Keys", "By seed", "Worst cell"], table)],
        plots=[lab.plot("recall", curves, xlabel="length (tokens)", ylabel="whole keys recalled (%)", logx=True)],
        notes=[
            "The paper tunes a pre-trained model with a loss on every token, as `reproduce ramba_reader` does. These "
            "start from random weights and learn from the answers alone, so they do not model text.",
            "A key is ten random bytes, which stand out from prose more than ten random tokens do.",
            "Mamba-2 has one more block in place of retrieval, and no memory reset, which would leave it nothing to "
            "learn from. It sees the same rows in the same order.",
        ],
    )


def hide_keys(lab: Lab, stage: str, model: Run, length: int, trials: int, **flags: object) -> list[Cell]:
    """`eval passkey` in the held-out text: a cell for each depth."""
    source: dict[str, object] = {"data": lab.valid_data}
    if not lab.valid_data:  # the part of --data that training left out
        valid, file = lab.corpora[1], lab.folder / "held-out.bin"
        ids = valid.read(0, len(valid))[0]
        write_file(file, ids[ids < 256].astype("uint8").tobytes())
        source = {"data": file, "data_format": "raw"}
    flags |= {"model": model, "lengths": [length], "trials": trials, "output_dir": lab.folder / stage}
    cells = read_json(lab.script(stage, "eval/passkey.py", **source, **flags).folder / "passkey.json")["cells"]
    return [Cell(**{name: cell[name] for name in Cell.__dataclass_fields__}) for cell in cells]


def share(cells: Sequence[Cell]) -> float:
    return sum(cell.hits for cell in cells) / sum(cell.trials for cell in cells)


def _worst(seeds: Sequence[Sequence[Cell]]) -> str:
    worst = min((cell for cells in seeds for cell in cells), key=lambda cell: cell.hits)
    return f"{worst.hits} of {worst.trials}"


_PAPER = (
    "torchrun --local-addr 127.0.0.1 --nproc-per-node 8 train/ramba_passkey.py --preset paper "
    "--vocab_dir EleutherAI/gpt-neox-20b --config_path ramba-370m --learning_rate 2e-3"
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
