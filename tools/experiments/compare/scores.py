"""A trained model's bits per byte, speed and memory, by context length."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....eval.scoring.rows import Ids, Row, score_rows
from ....models.base import LanguageModel
from ....models.d3pm import D3PM
from ....models.d3pm.sampling import estimate_bound
from ....models.loading import load_model
from ....utils.inference import choose_device
from ....utils.tokenizer import ByteTokenizer
from ...benchmarks import Case, Entrant, Setup, training_step
from ...benchmarks.causal import DECODED, decoding_case, training_case
from ...benchmarks.contest import Row as Timing
from ...benchmarks.contest import Rules, run_case
from ...benchmarks.machine import Machine
from ..lab import Run
from .texts import read_blocks

BATCH_BYTES = 8192


@torch.no_grad()
def bits_per_byte(run: Run, text: Path, block: int, context: int) -> float:
    """Of every byte of `text` but each block's first, in windows of `context` bytes that each start afresh."""
    model, blocks = load_model(run).to(choose_device(None)), read_blocks(text, block)
    batch_size = max(1, BATCH_BYTES // context)
    if isinstance(model, D3PM):
        return _bound(model, torch.from_numpy(blocks[:, 1:].reshape(-1, context)), batch_size)
    rows = [Row(Ids(ids), start, start + context + 1) for ids in blocks for start in range(0, block - 1, context)]
    return score_rows(model, rows, ByteTokenizer().token_bytes, batch_size=batch_size).score().bits_per_byte


def _bound(model: D3PM, rows: Tensor, batch_size: int) -> float:
    """For a sampler that takes one step per byte."""

    def logits(noisy: Tensor, t: Tensor) -> Any:
        return model(noisy, t=t).logits

    nats, length = 0.0, rows.shape[1]
    for batch in torch.arange(len(rows)).split(batch_size):
        generators = [np.random.default_rng(index) for index in batch.tolist()]
        clean = rows[batch].to(choose_device(None))
        nats += float(estimate_bound(model.process, logits, clean, [length] * len(batch), generators, length).sum())
    return nats / rows.numel() / math.log(2)


def costs(runs: Mapping[str, Run], context: int, turns: int) -> dict[str, dict[str, float | None]]:
    """Speed and memory on one row of `context` bytes, in float32, with the models timed in turns."""
    setup = Setup(context, choose_device(None), torch.float32)
    models = {name: load_model(run).to(setup.device) for name, run in runs.items()}
    training = _in_turns({name: _training(model, setup) for name, model in models.items()}, setup, turns)
    decoding = _in_turns({name: _decoding(model, setup) for name, model in models.items()}, setup, turns)
    return {
        name: {
            "training": context / (step.seconds or math.inf),
            "decoding": (DECODED if model.causal else 1) / (tokens.seconds or math.inf),
            "memory": None if step.peak_bytes is None else step.peak_bytes / 1e6,
        }
        for (name, model), step, tokens in zip(models.items(), training, decoding, strict=True)
    }


def _training(model: LanguageModel, setup: Setup) -> Entrant:
    if model.causal:
        return training_case(model, setup, "").ours
    ids = setup.ids(256, 1, setup.length)
    return Entrant("", lambda: training_step(model, lambda: model(ids, t=1, targets=ids).loss_sum, setup))


def _decoding(model: LanguageModel, setup: Setup) -> Entrant:
    if model.causal:
        return decoding_case(model, setup, "").ours
    ids = setup.ids(256, 1, setup.length)  # each byte costs one pass over the whole window
    return Entrant("", lambda: torch.no_grad()(lambda: model.eval()(ids, t=1).logits))


def _in_turns(entrants: Mapping[str, Entrant], setup: Setup, turns: int) -> Sequence[Timing]:
    first, *rest = (dataclasses.replace(e, name=name, same_result=False, is_ours=True) for name, e in entrants.items())
    case = Case(shape="", tokens=setup.length, ours=first, rivals=rest)
    rules = Rules(least_turns=turns, most_turns=5 * turns, seconds=0.1 * (turns - 1))
    return run_case(case, setup, rules, Machine(setup.device, setup.dtype))
