"""SmolLM2-135M with every attention layer replaced by a window of 64 tokens, alone or beside a recurrence."""

import os
from pathlib import Path
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch

from ...models.formats.json_file import read_json
from ...models.loading import load_model
from ...models.state import state_bytes
from ...utils.data import DataSettings, load_corpora
from ...utils.tokenizer import choose_tokenizer
from .findings import verdict_of
from .lab import Experiment, Figure, Findings, Lab, Run, Table

TEACHER = "HuggingFaceTB/SmolLM2-135M"
# Each student's layers and its budget in tokens. The window alone shows how much of a gain needs no recurrence.
STUDENTS = {
    "gated_delta": ("window+gated_delta", 491_520),
    "kda": ("window+kda", 61_440),
    "window": ("window", 61_440),
}


def run(lab: Lab) -> Findings:
    small = dict(model="llama-tiny", max_steps=2, seq_length=16, global_batch_size=2, eval_tokens=64, sample_tokens=0)
    teacher: Any = lab.train("teacher", "lm", **small) if lab.smoke else TEACHER
    window, parts = lab.pick(64, smoke=4), lab.only or EXPERIMENT.parts
    tiny = dict(max_tokens=64, seq_length=16, eval_tokens=64, report_length=32)
    reports = {}
    for name in (name for name in STUDENTS if name in parts):
        layers, tokens = STUDENTS[name]
        student = [f"layers={layers}", f"mixers.window.size={window}"]
        sizes = lab.pick(dict(max_tokens=tokens), smoke=tiny)
        folder = lab.train(name, "distill", model=teacher, set=student, **sizes).folder
        reports[layers] = read_json(folder / "report.json")["models"]
    shares = {name: own["trained student"]["kl"] / own["untrained student"]["kl"] for name, own in reports.items()}
    figures = [Figure(f"KL of {name}, over the untrained student's", "", f"{x:.2f}") for name, x in shares.items()]
    checks, reason = [share < 1 for share in shares.values()], [f"{x.what}: {x.ours}." for x in figures]
    if "million" in parts:
        length, piece = lab.pick((2**20, 2048), smoke=(256, 16))
        far = lab.measure("million", read_far, lab, teacher, window, length, piece)
        checks += [far["far"] <= 1.01 * far["near"], far["late_memory"] <= 1.05 * far["early_memory"]]
        reason.append(
            f"After {length:,} tokens, the untrained window's loss is {far['far']:.3f}, against {far['near']:.3f} on "
            f"the same text near the start. The process holds {far['late_memory'] / 2**20:,.0f} MiB at the end and "
            f"{far['early_memory'] / 2**20:,.0f} in the first tenth."
        )
    return Findings(
        claim="A trained Transformer can be given a state of fixed size, and a short distillation brings it closer to "
        "the original.",
        verdict=verdict_of(*checks),
        reason=" ".join(reason),
        figures=figures,
        tables=[_table(name, models) for name, models in reports.items()],
        notes=["Published conversions train on 350 to 700 million tokens. Each student here has one seed."],
    )


def _table(name: str, models: dict[str, Any]) -> Table:
    rows = [
        [model, f"{x['kl']:.4f}", f"{x['loss']:.4f}", f"{x['recalled']} of {x['asked']}", x["state_bytes"] / 1e6]
        for model, x in models.items()
    ]
    return Table(name, ["Model", "KL", "Loss", "Passkeys recalled", "State (MB)"], rows)


@torch.no_grad()
def read_far(lab: Lab, teacher: Run | Path | str, window: int, length: int, piece: int) -> dict[str, float]:
    """The loss on the last `piece` of `length` training tokens: after all the others, and after just two pieces."""
    dtype = "bfloat16" if lab.precision == "bf16-mixed" else "float32"
    model = load_model(os.fspath(teacher), dtype, layers="window", mixers={"window": {"size": window}})
    corpus = load_corpora(DataSettings(data=tuple(lab.data)), choose_tokenizer(None, model))[0]
    text = torch.from_numpy(corpus.read(0, min(len(corpus), length + 1))[0])
    ids = text.repeat(-(-(length + 1) // len(text)))[None, : length + 1]
    state, memory = None, []
    for start in range(0, length - 2 * piece, piece):
        state = model(ids[:, start : start + piece], state, last_only=True).state
        memory.append(psutil.Process().memory_info().rss)

    def ending(state: Any) -> float:
        state = model(ids[:, length - 2 * piece : length - piece], state, last_only=True).state
        return float(model(ids[:, length - piece : length], state, targets=ids[:, length - piece + 1 :]).loss)

    tenth = max(1, len(memory) // 10)
    return {
        "far": ending(state),
        "near": ending(model(ids[:, :window], last_only=True).state),  # with the same sinks
        "early_memory": max(memory[:tenth]),
        "late_memory": max(memory[-tenth:]),
        "state_bytes": state_bytes(state),
    }


EXPERIMENT = Experiment("Converting a Transformer", run, parts=[*STUDENTS, "million"])
