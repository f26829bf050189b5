"""Exact back-propagation across windows: its memory by length, and its time beside truncation."""

import time

import torch

from ....models.loading import load_model
from ....utils.bptt import backward_windows
from .. import Figures, Setup, benchmark, call_in_process


def exact_update(length: int, window: int, device: str) -> float:
    """One update of the demo model on one row. Returns its time per token over that of truncated training."""
    torch.manual_seed(0)
    model = load_model("mamba-tiny").to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.randint(256, (1, length + 1), device=device)

    def seconds_per_token(tokens: int, exact: bool) -> float:
        started, state, stride = time.perf_counter(), None, tokens if exact else window
        for at in range(0, tokens, stride):
            row = ids[:, at : at + stride + 1]
            output = backward_windows(model, row[:, :-1], row[:, 1:], window, state, scale=1 / tokens)
            state = output.state
        optimizer.step()
        optimizer.zero_grad()
        if output.loss_sum is None or not output.loss_sum.isfinite():  # also waits for a GPU
            raise RuntimeError("the loss is not finite")
        return (time.perf_counter() - started) / tokens

    part = max(window, length // 8)
    seconds_per_token(2 * window, exact=True)  # warm-up
    before, exact, after = (seconds_per_token(*turn) for turn in ((part, False), (length, True), (part, False)))
    return 2 * exact / (before + after)


@benchmark("train", lengths=(2**20,), smoke_length=256, slow=True)
def exact_gradient(setup: Setup) -> Figures:
    """One exact update of the demo model at window 4,096, each length in a process of its own."""
    window, rows = setup.pick(4096, smoke=32), {}
    for length in (4 * window, setup.length):
        ratio, usage = call_in_process(exact_update, length, window, str(setup.device))
        rows[f"{length:,} tokens"] = {"peak MB": usage.peak_bytes / 1e6, "time per token, × truncated": ratio}
    return Figures(rows)
