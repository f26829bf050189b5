"""How far 8-bit weights move SmolLM2-135M's predictions, in longzoo and in llama.cpp's Q8_0."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...kernels.cross_entropy.reference import kl_divergence
from ...models.base import LanguageModel
from ...models.decoding import Decoder
from ...models.loading import load_model
from ...utils.data import DataSettings, load_corpora
from ...utils.tokenizer import choose_tokenizer
from ..benchmarks.llama_cpp import Engine
from ..sweeping.verdict import mean_and_error
from .findings import verdict_of
from .lab import Experiment, Findings, Lab, Run, Table

MODEL = "HuggingFaceTB/SmolLM2-135M"
MOST_KL = 0.01
DECODING = "longzoo, int8, decoding"
# llama.cpp's usual setting, and its most exact one.
RIVALS: dict[str, dict[str, Any]] = {
    "llama.cpp, Q8_0, float16 cache, flash": {"cache": "F16", "flash": True},
    "llama.cpp, Q8_0, float32 cache": {},
}


def run(lab: Lab) -> Findings:
    small = dict(model="llama-tiny", max_steps=2, seq_length=16, global_batch_size=2, eval_tokens=64, sample_tokens=0)
    source: Any = lab.train("model", "lm", **small) if lab.smoke else MODEL
    rows, length = lab.pick((16, 512), smoke=(2, 8))
    rivals = list(RIVALS) if importlib.util.find_spec("llama_cpp") else []
    scores = lab.measure("divergences", divergences, lab, source, rows, length, rivals)
    kl = {name: mean_and_error(own["kl"]) for name, own in scores.items()}
    table = [[name, *kl[name], f"{np.mean(own['agreement']):.1%}"] for name, own in scores.items()]
    return Findings(
        claim=f"With 8-bit weights, the KL divergence from float32 is at most {MOST_KL} nats a token, and no more than "
        "that of llama.cpp's Q8_0.",
        verdict=verdict_of(kl[DECODING][0] <= MOST_KL, *(kl[DECODING][0] <= kl[name][0] for name in rivals)),
        reason=" ".join(f"{name}: {mean:.5f}." for name, (mean, _) in kl.items()),
        tables=[Table(f"{rows} rows of {length} tokens", ["", "KL", "Its standard error", "Same top token"], table)],
        notes=[] if rivals else ["llama-cpp-python is not installed, so Q8_0 was not measured."],
    )


@torch.no_grad()
def divergences(lab: Lab, source: Run | str, rows: int, length: int, rivals: list[str]) -> dict[str, Any]:
    """For each way to run the model, each row's mean KL and its share of tokens with float32's top prediction.

    The rows are spread evenly over the held-out text.
    """
    wide, narrow = (load_model(os.fspath(source), dtype) for dtype in ("float32", "int8"))
    settings = DataSettings(data=tuple(lab.data), valid_data=tuple(lab.valid_data))
    text = load_corpora(settings, choose_tokenizer(None, wide))[1]
    length = min(length, len(text))
    readers: dict[str, Callable[[Tensor], Tensor]] = {
        DECODING: lambda ids: _decode(narrow, ids),
        "longzoo, int8, in one call": lambda ids: narrow(ids).logits,
        **{name: Engine(wide, length, quantised=True, **RIVALS[name]).decode for name in rivals},
    }
    scores: dict[str, Any] = {name: {"kl": [], "agreement": []} for name in readers}
    for start in np.linspace(0, len(text) - length, rows, dtype=int).tolist():
        ids = torch.from_numpy(text.read(start, length)[0])[None]
        expected = wide(ids).logits.double()
        for name, read in readers.items():
            logits = read(ids).double()
            scores[name]["kl"].append(float(kl_divergence(logits, expected).mean()))
            scores[name]["agreement"].append(float((logits.argmax(-1) == expected.argmax(-1)).double().mean()))
    return scores


def _decode(model: LanguageModel, ids: Tensor) -> Tensor:
    decoder = Decoder(model, model.zero_state(len(ids)), ids.shape[1])
    return torch.stack([decoder(token).clone() for token in ids.T], 1)


EXPERIMENT = Experiment("8-bit weights", run)
