"""The steps of `gpu-check`, in their order: values first, so that a short loan of a GPU settles those."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from ...__main__ import main as longzoo
from ...kernels.runtime.selfcheck import CPU_ONLY, GPU_ONLY, OPS
from ...train.trainer.fit import fit
from ...train.trainer.loop import Loop
from ...utils.metrics import read_series
from ..tune import CANDIDATES

SCRIPTS = ("mamba-infinite", "ramba-passkey", "amber", "d3pm", "megabyte", "lm")
_EVERY_MIXER = "layers=mamba2,mamba3,gated_delta,attention,window mixers.window.sinks=4 mlp=swiglu,experts"
_SMALL = {  # what a rehearsal adds to a script's demo
    "ramba-passkey": "--seq-length 128 --needle-piece 64 --primer-steps 1",
    "d3pm": "--seq-length 32 --timesteps 8",
    "mamba-infinite": "--seq-length 32 --eval-windows 1 --sample-tokens 4",
    "lm": "--seq-length 32 --sample-tokens 4",
}


class Step(NamedTuple):
    name: str
    seconds: int  # its time limit, compilation included
    function: Callable[..., None]
    arguments: tuple[Any, ...]
    alone: bool = False  # it measures, or needs most of the memory
    env: Mapping[str, str] = MappingProxyType({})


class Skipped(Exception):
    """The step cannot run here."""


def plan(device: str, smoke: bool, folder: Path, text: Path) -> Iterator[Step]:
    def command(name: str, seconds: int, line: str, *more: object, smoky: bool = True, **options: Any) -> Step:
        words = [*line.split(), *map(str, more), "--device", device, *(["--smoke"] if smoke and smoky else [])]
        return Step(name, seconds, longzoo, (words,), **options)

    interpreted = {"TRITON_INTERPRET": "1"} if device == "cpu" else {}
    types = "--dtypes float32" if smoke else "--dtypes bfloat16 float32"
    ops = [op for op in OPS if op not in CPU_ONLY]
    for op in ops:
        env = interpreted if op in GPU_ONLY else {}
        yield command(f"values/{op}", 240, f"doctor --strict --ops {op} {types}", smoky=False, env=env)
    for script in SCRIPTS:
        line = f"train {script} --preset demo --max-steps {2 if smoke else 20} --eval-tokens {128 if smoke else 4096}"
        line += f" --set {_EVERY_MIXER} n_layer=5 --document-resets" if script == "lm" else ""
        line += f" --global-batch-size 2 {_SMALL.get(script, '--seq-length 32')}" if smoke else ""
        yield Step(f"train/{script}", 360, _train, ([*line.split(), "--data", str(text), "--device", device],))
    for strategy in ("ddp", "fsdp"):
        yield Step(f"resume/{strategy}", 300, _resume, (strategy, device, text))
    for op in sorted(ops, key=lambda op: op != "ssd"):  # whose backward is the likeliest to be miscompiled
        env = interpreted if op in GPU_ONLY else {}
        yield command(f"large/{op}", 480, f"doctor --strict --large --ops {op} {types}", alone=not smoke, env=env)
    for op in ("ssd", "scan"):
        yield Step(f"sanitizer/{op}", 300, _sanitize, (op, device))

    kernels = {"scan": "scan_wide", "ssd": "ssd", "delta": "delta", "cross_entropy": "cross_entropy_wide"}
    for name in (*kernels, "conv", "norm", "linear_cross_entropy", "hsa"):
        line = f"bench-kernels --cases {kernels.get(name, name)}"
        line += " --lengths 16384" if name in ("ssd", "delta") and not smoke else ""
        yield command(f"time/{name}", 300, line, "--output-dir", folder / f"time-{name}", alone=not smoke)
    for name, model, rest in (
        ("training", "mamba2-370m", "model_train --rivals none" + ("" if smoke else " --batch-size 8 --lengths 4096")),
        ("decoding", "mamba-2.8b", "model_decode --rivals reading*"),
        ("attention-decoding", "llama-1b", "model_decode"),
    ):
        line = f"bench-train --model {'hybrid-tiny' if smoke else model} --cases {rest}"
        yield command(f"time/{name}", 480, line, "--output-dir", folder / f"time-{name}", alone=not smoke)
    for script, model in (("mamba-infinite", "mamba-2.8b"), ("ramba-passkey", "ramba-370m")):
        yield Step(f"memory/{script}", 480, _peak_memory, (script, model, device, text, smoke), alone=not smoke)
    for op in CANDIDATES:
        trial = {"LONGZOO_TUNING": str(folder / "tuning.json")} if smoke else {}
        yield command(f"tune/{op}", 480, f"tune --ops {op}", alone=True, env=interpreted | trial)


def _train(words: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        longzoo([*words, "--output-dir", folder])
        losses = read_series(Path(folder), "loss")[1]
    print("Losses:", *(f"{loss:.4f}" for loss in losses))
    if len(losses) < int(words[words.index("--max-steps") + 1]) or (len(losses) > 2 and losses[-1] >= losses[0]):
        raise SystemExit("the loss was not finite, or did not fall")


def _resume(strategy: str, device: str, text: Path) -> None:
    settings: dict[str, Any] = dict(set=["layers=mamba,attention", "n_layer=2"], seq_length=64, global_batch_size=2)
    settings |= dict(lr_schedule="constant", warmup_steps=0, eval_tokens=64, sample_tokens=0)
    settings |= dict(strategy=strategy, device=device, deterministic=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, steps in (("unbroken", 4), ("resumed", 2), ("resumed", 4)):
            fit("hybrid-tiny", text, output_dir=Path(folder, name), max_steps=steps, **settings)
        if len({Path(folder, name, "model.safetensors").read_bytes() for name in ("unbroken", "resumed")}) > 1:
            raise SystemExit("the resumed run ended with other weights")
    print("The resumed run ended with the same weights, bit for bit.")


def _sanitize(op: str, device: str) -> None:
    if device == "cpu" or not (program := shutil.which("compute-sanitizer")):
        raise Skipped("it needs a GPU, and the CUDA toolkit's compute-sanitizer on the PATH")
    doctor = [sys.executable, "-P", "-m", "longzoo", "doctor", "--strict", "--ops", op, "--dtypes", "bfloat16"]
    for tool in ("memcheck", "racecheck"):
        uncached = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or a stray address would lie in the pool
        subprocess.run([program, "--tool", tool, "--error-exitcode", "1", *doctor], env=uncached, check=True)


def _peak_memory(script: str, model: str, device: str, text: Path, smoke: bool) -> None:
    """Two updates of a paper's preset, from random weights, beside the dry run's estimate."""

    def stop(*_: Any) -> None:  # at the closing validation, before tens of gigabytes are saved
        peak = f"{torch.cuda.max_memory_allocated() / 2**30:.2f} GiB" if device == "cuda" else "known on a GPU only"
        print(f"Measured peak: {peak}")
        raise SystemExit(0)

    line = f"train {script} --max-steps 2 --device {device} --tokenizer bytes --eval-tokens 128 "
    if smoke:
        line += f"--preset demo --global-batch-size 2 {_SMALL[script]}"
    else:
        line += f"--preset paper --model {model} --from-scratch "
        line += "--seq-length 4096 --bptt-windows 2 --eval-windows 1" if script == "mamba-infinite" else ""
    with tempfile.TemporaryDirectory() as folder:
        words = [*line.split(), "--data", str(text), "--output-dir", folder]
        longzoo([*words, "--dry-run"])
        Loop._evaluate = stop  # type: ignore[method-assign,assignment]
        longzoo(words)
