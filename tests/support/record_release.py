"""Record what a release computes and writes, for tests/formats/. Run it with that release first on the path:

PYTHONPATH=folder-above-its-checkout python -P tests/support/record_release.py tests/formats/v1 COMMIT
"""

import contextlib
import itertools
import json
import signal
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from tqdm import tqdm

from longzoo.__main__ import main

_MAMBA = "mamba-infinite --d-model 8 --n-layer 2 --d-state 4 --seq-length 16 --eval-windows 2 --sample-tokens 0"
_RAMBA = "ramba-passkey --preset demo --seq-length 96 --needle-piece 48 --key-length 4 --config-path"
RUNS = {
    "mamba": f"{_MAMBA} --data store --reset-schedule never --bptt-windows 2 --document-resets",
    "mamba-passed": f"{_MAMBA} --data text.jsonl --initial-state passed --state-dropout 0.3",
    "mamba2-noise": f"{_MAMBA} --data text.jsonl --model-type mamba2 --initial-state noise",
    "ramba": f"{_RAMBA} ramba.json --data text.jsonl --model-type ramba --primer-steps 1",
    "mamba-nsa": f"{_RAMBA} nsa.json --data text.jsonl --model-type mamba_nsa --task lm --optim sgd",
    "amber": "amber --preset demo --model llama.json --data chunks --seq-length 16 --mask-documents",
    "d3pm": "d3pm --data text.jsonl --dim 8 --n-layers 1 --seq-length 16 --sample-every 0",
    "megabyte": "megabyte --preset demo --model megabyte.json --data text.jsonl --seq-length 16",
}
_LM = "lm --seq-length 32 --sample-tokens 0"
_TINY_RAMBA = "ramba-passkey --seq-length 96 --needle-piece 48 --key-length 4 --primer-steps 1 --set segment_size=48"
_TINY_RAMBA += " hidden_size=8 num_heads=2 head_dim=8 state_size=4 retrieval_dim=4 chunk_size=8"
# What commit 360fc40 could do beside those, wherever a default has changed since.
LATER_RUNS = {
    "lm-llama": f"{_LM} --model llama.json --tokenizer bytes --data text.jsonl more.jsonl --weight-decay 5",
    "lm-chats": f"{_LM} --model llama.json --tokenizer bytes --data pairs.jsonl",
    "lm-lora": f"{_LM} --model base --lora-rank 2 --data pairs.jsonl --document-resets",
    "lm-mixture": f"{_LM} --model base --data text.jsonl more.jsonl --data-weights 9 1 --initial-state carried",
    "lm-task": f"{_LM.removesuffix(' --sample-tokens 0')} --model base --task parity",
    "ramba-demo": f"{_TINY_RAMBA} --data pairs.jsonl",
    "ramba-robust": f"{_TINY_RAMBA} --preset robust --data text.jsonl",
    "amber-chats": "amber --preset demo --model llama.json --data pairs.jsonl --seq-length 16",
    "megabyte-chats": "megabyte --preset demo --model megabyte.json --data pairs.jsonl --seq-length 16",
    "d3pm-chats": "d3pm --data pairs.jsonl --dim 8 --n-layers 1 --seq-length 16 --sample-every 0",
}
ARCHIVES = {"59cb7b4": ("runs.tar.xz", RUNS), "360fc40": ("runs-360fc40.tar.xz", LATER_RUNS)}
SHARED = "--max-steps 4 --global-batch-size 2 --eval-tokens 256 --device cpu --num-proc 1"
WARM = "--warmup-steps 1 --learning-rate 0.02"
STOP_AT = 2

_HYBRID = dict(vocab_size=257, hidden_size=8, num_heads=2, head_dim=8, state_size=4, num_attention_heads=2)
_HYBRID |= dict(model_type="mamba2", chunk_size=8, chunk_topk=2, sliding_window=8, segment_size=48, eos_token_id=256)
CONFIGS = {
    "ramba.json": dict(_HYBRID, num_lower_layers=1, num_upper_layers=1, num_mamba_per_gca=1, retrieval_dim=4),
    "nsa.json": dict(_HYBRID, num_hidden_layers=2, nsa_layers=[2], sw_layers=[1]),
    "llama.json": dict(model_type="llama", vocab_size=257, hidden_size=8, intermediate_size=16, num_hidden_layers=1)
    | dict(num_attention_heads=2, num_key_value_heads=1),
    "megabyte.json": dict(V=264, P=4, D_G=2, D_L=8, g_nlayers=1, g_nheads=2, l_nlayers=1, l_nheads=2),
}


def write_text(file, documents):
    texts = (" ".join(f"{n * k % 97} times {k}" for k in range(2 + n % 23)) for n in range(documents))
    Path(file).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def lines_of(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@contextlib.contextmanager
def after_update(step, interrupt):
    """The progress bar moves once per update, in every release."""
    steps, update = itertools.count(1), tqdm.update

    def counted(bar, n=1):
        update(bar, n)
        if bar.unit == "step" and next(steps) == step:
            interrupt()

    with mock.patch.object(tqdm, "update", counted):
        yield


def command(name, folder):
    shared = SHARED.removesuffix(" --num-proc 1") if name == "lm-task" else SHARED
    warm = "" if name.startswith("megabyte") else WARM
    return ["train", *f"{(RUNS | LATER_RUNS)[name]} {shared} {warm} --output-dir {folder}".split()]


def record_runs(runs):
    if runs is LATER_RUNS:
        write_text("more.jsonl", 15)
        pairs = ({"prompt": f"{n} squared? ", "completion": str(n * n)} for n in range(200))
        Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        main(["train", *f"{_MAMBA} --data pairs.jsonl --max-steps 1 --global-batch-size 2 --output-dir base".split()])
    write_text("text.jsonl", 40)
    for name, config in CONFIGS.items():
        Path(name).write_text(json.dumps(config))
    prepare = ["prepare-data", "--data", "text.jsonl", "--output-dir"]
    main([*prepare, "store"])
    main([*prepare, "chunks", "--n-chunks", "2", "--seq-length", "16", "--valid-rows", "4"])
    for name in runs:
        main(command(name, f"finished/{name}"))
        with after_update(STOP_AT, lambda: signal.raise_signal(signal.SIGUSR1)), contextlib.suppress(SystemExit):
            main(command(name, f"unfinished/{name}"))


def anonymous(entry):
    entry.uname, entry.gname, entry.mtime = "", "", 0
    return None if entry.name.endswith((".png", ".lock")) else entry


if __name__ == "__main__":
    target, (file, runs) = Path(sys.argv[1]).resolve(), ARCHIVES[sys.argv[2]]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record_runs(runs)
        with tarfile.open(target / file, "w:xz") as archive:
            archive.add(".", filter=anonymous)
