"""What D3PM's diffusion process adds to a training step."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ....models.d3pm import Diffusion
from ....models.d3pm.process import Objective
from ....models.d3pm.sampling import row_uniforms
from ....models.generation import row_generators
from ....models.loading import load_model
from .. import Figures, Setup, benchmark, relative_error
from ..meters import seconds_per_call

PROCESSES: dict[str, tuple[Diffusion, Objective]] = {
    "uniform, cross-entropy": (Diffusion(), "ce"),
    "uniform, hybrid": (Diffusion(), "hybrid"),
    "absorbing, hybrid": (Diffusion(chain="absorbing", schedule="linear"), "hybrid"),
}


@benchmark("train", lengths=(256,), slow=True)
def d3pm_process(setup: Setup) -> Figures:
    """D3PM's corruption and loss as a share of forward and backward at the paper's size."""
    rows = 4 if setup.device.type == "cpu" else 64
    model = load_model(setup.pick("d3pm-87m", smoke="d3pm-demo")).to(setup.device).train()
    clean, t = setup.ids(256, rows, setup.length), 1 + setup.ids(1000, rows)
    logits = setup.randn(rows, setup.length, 256, dtype=torch.float32, grad=True)

    def network() -> None:
        with torch.autocast(setup.device.type, setup.dtype, enabled=setup.dtype != torch.float32):
            output = model(clean, t=t).logits
        output.backward(logits.detach())
        model.zero_grad()

    def corrupt_and_score(process: Diffusion, objective: Objective, logits: Tensor) -> Tensor:
        uniform = row_uniforms(row_generators(0, rows), [setup.length] * rows, setup.length).to(setup.device)
        loss = process.losses(logits, clean, process.corrupt(clean, t, uniform), t, objective, 0.01).objective
        return torch.autograd.grad(loss.sum(), logits)[0]

    calls: dict[str, Callable[[], object]] = {"network": network}
    for name, (process, objective) in PROCESSES.items():
        score = partial(corrupt_and_score, process, objective)
        if not (error := relative_error(score(logits), score(logits.double()))) < 1e-4:
            raise RuntimeError(f"{name}: the gradient is {error:.1e} from that in float64")
        calls[name] = partial(score, logits)
    network()
    turns = [{name: seconds_per_call(call, setup.device) for name, call in calls.items()} for _ in range(3)]
    ms = {name: 1e3 * statistics.median(turn[name] for turn in turns) for name in calls}
    return Figures(
        {
            name: {
                "corruption and loss (ms)": ms[name],
                f"network on {rows} rows (ms)": ms["network"],
                "share (%)": 100 * ms[name] / (ms[name] + ms["network"]),
            }
            for name in PROCESSES
        }
    )
