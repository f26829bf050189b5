"""Amber: the trajectory of a chunked run, and what equally mixed chunks are for."""

import csv
import itertools
import json
import shutil
import sysconfig
from pathlib import Path

from ...eval.chunks.files import read_manifest
from ...files import remove
from ...utils.data import DataSettings, load_corpus, write_store
from ...utils.errors import UserError
from ...utils.tokenizer import ByteTokenizer
from .findings import is_lower, line_over_seeds, verdict_of, with_spread
from .lab import Experiment, Figure, Findings, Lab, Run, Table

SOURCES = ("text", "code")
ORDERS = {"mixed": "equally mixed", "sorted": "one source after the other"}
BATCH = 16


def make_chunks(lab: Lab, length: int, chunks: int, chunk_rows: int) -> dict[str, float]:
    """The same rows twice: as `prepare-data` deals them, and sorted by source. Returns each source's share."""
    from ..prepare_data import main as prepare

    library, home = Path(sysconfig.get_path("stdlib")), lab.folder / "data"
    stand_in = lab.pick("encodings", smoke="encodings/cp125*.py")  # as unlike code as the library gets
    names = {"text": lab.data or [str(library / stand_in)], "code": [str(library / lab.pick("*.py", smoke="b*.py"))]}
    present = {path.name for path in home.glob("[!.]*")}
    if present - {"stores", "mixed", "sorted"} or (present - {"stores"} and not read_manifest(home / "mixed")):
        raise UserError(f"{home} holds files that this experiment did not make; choose another --output-dir")
    remove(*(home / name for name in ("sorted", "mixed", "stores")))
    stores = [home / "stores" / source for source in SOURCES]
    for source, store in zip(SOURCES, stores, strict=True):
        write_store(DataSettings(data=tuple(names[source])), ByteTokenizer(), store)
    rows = len(load_corpus(DataSettings(data=tuple(map(str, stores))), ByteTokenizer())) // (length + 1)
    count = lab.pick(max(chunks, rows // chunk_rows), smoke=rows // 100)
    dealing = ["--n-chunks", count, "--seq-length", length, "--valid-rows", lab.pick(128, smoke=2)]
    prepare(list(map(str, ["--data", *stores, *dealing, "--output-dir", home / "mixed"])))
    shutil.rmtree(home / "stores")

    files = [home / "mixed" / "train" / f"train_{chunk}.jsonl" for chunk in range(chunks)]
    lines = [line for file in files for line in file.read_text().splitlines(keepends=True)]
    by_source = {name: [line for line in lines if json.loads(line)["source"] == name] for name in SOURCES}
    in_turn, size = [*itertools.chain(*by_source.values())], len(lines) // chunks
    shutil.copytree(home / "mixed" / "valid", home / "sorted" / "valid")
    for chunk, file in enumerate(files):
        (home / "sorted" / file.name).write_text("".join(in_turn[chunk * size : (chunk + 1) * size]))
    return {name: len(own) / len(lines) for name, own in by_source.items()}


def read_trajectory(scores: Run) -> dict[str, list[float]]:
    rows = list(csv.DictReader((scores.folder / "trajectory.csv").read_text().splitlines()))
    return {name: [float(row[name] or "nan") for row in rows] for name in rows[0]}


def run(lab: Lab) -> Findings:
    length, chunks = lab.pick(256, smoke=16), lab.pick(10, smoke=2)
    shares = lab.measure("chunks", make_chunks, lab, length, chunks, 100 * BATCH)
    paths: dict[str, list[dict[str, list[float]]]] = {order: [] for order in ORDERS}  # by seed
    for order, seed in itertools.product(ORDERS, lab.seeds):
        trained = lab.train(
            f"{order}-seed-{seed}", "amber", data=lab.folder / "data" / order, valid_data=(), n_chunks=chunks,
            seq_length=length, model="llama-tiny", global_batch_size=lab.pick(BATCH, smoke=64), seed=seed,
            eval_tokens=lab.pick(4096, smoke=32),
        )  # fmt: skip
        stage = f"{order}-seed-{seed}-scores"
        scores = lab.script(stage, "eval/trajectory.py", workdir=trained, output_dir=lab.folder / stage)
        paths[order].append(read_trajectory(scores))

    def losses(order: str, source: str) -> list[tuple[float, ...]]:
        """By chunk, then seed."""
        return list(zip(*(path[f"loss/{source}"] for path in paths[order]), strict=True))

    def falls(order: str) -> int:
        curves = (path[f"loss/{name}"] for path in paths[order] for name in SOURCES)
        return sum(b < a for curve in curves for a, b in itertools.pairwise(curve))

    def final(order: str) -> list[float]:
        return [sum(shares[name] * path[f"loss/{name}"][-1] for name in SOURCES) for path in paths[order]]

    moves, mixed = len(paths["mixed"]) * len(SOURCES) * (chunks - 1), paths["mixed"][0]
    columns = {f"{name}, {ORDERS[order]}": losses(order, name) for order, name in itertools.product(ORDERS, SOURCES)}
    curves = {name: line_over_seeds(dict(zip(mixed["tokens"], own, strict=True))) for name, own in columns.items()}
    return Findings(
        claim="With a loadable model after each of many equally mixed chunks, a pre-training run can be followed as "
        "one steady trajectory: it improves from checkpoint to checkpoint, on every source.",
        verdict=verdict_of(falls("mixed") == moves, is_lower(final("mixed"), final("sorted")) == "held"),
        reason=f"With mixed chunks, a source's held-out loss fell in {falls('mixed')} of {moves} moves from one "
        f"checkpoint to the next, and ended at {with_spread(final('mixed'))} nats per token, weighted by the mix. With "
        f"the same rows sorted by source it fell in {falls('sorted')} and ended at {with_spread(final('sorted'))}.",
        figures=[
            Figure("Checkpoints", "360, one per 3.5 billion tokens", f"{chunks}, one per {mixed['tokens'][0]:,.0f}"),
            Figure(
                "From the first checkpoint to the last",
                "HellaSwag rises from 25 % to 74 %, read off a plot",
                f"held-out bits per byte go from {mixed['bits_per_byte'][0]:.2f} to {mixed['bits_per_byte'][-1]:.2f}",
            ),
        ],
        tables=[
            Table(
                "Held-out loss after each chunk, in nats per token",
                ["Chunk", *curves],
                [[chunk, *(with_spread(own[chunk]) for own in columns.values())] for chunk in range(chunks)],
            )
        ],
        plots=[lab.plot("trajectory", curves, xlabel="training tokens", ylabel="held-out loss (nats per token)")],
        notes=[
            f"The mix is {shares['text']:.0%} text (--data, or else Python's encoding tables) and {shares['code']:.0%} "
            "code (the top-level modules of Python's library). Random rows of each are held out, not --valid-data.",
            "± is the standard deviation between seeds. The byte-level model is too small for benchmark tasks. The "
            "sorted run is our control: the paper has none.",
        ],
    )


EXPERIMENT = Experiment(
    "Amber",
    run,
    paper_commands=[
        "python tools/prepare_data.py --data arxiv book c4 refinedweb starcoder stackexchange wikipedia "
        "--tokenizer huggyllama/llama-7b --n-chunks 360 --valid-rows 102400 --output-dir data",
        "python train/amber.py --preset paper --n_nodes 56 --n_devices_per_node 4 --train-examples-per-chunk 1706976",
        "python eval/trajectory.py --workdir runs/amber-paper --watch --batch-size 32 --eval-tokens 16777216 "
        "--tasks arc_challenge:25 hellaswag:10 mmlu:5 truthfulqa_mc2:0",
    ],
)
