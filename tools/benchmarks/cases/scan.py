"""The selective scan, called as Mamba calls it: with softplus, D and the gate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ....kernels.runtime import peers, widened
from ....kernels.scan import selective_scan
from .. import Case, Entrant, Setup, Work, benchmark, channel_first, compiled, forward_backward, relative_error

STATES = 16
Scan = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]  # u, Δ, A, B, C, D -> y


@benchmark("kernels", lengths=(1024,), sweep=(1024, 2048, 4096, 8192, 16384))
def scan(setup: Setup) -> Case:
    """Selective scan at mamba-130m's width, forward and backward."""
    return _case(setup, batch=8 if setup.device.type == "cuda" else 1, channels=setup.pick(1536, smoke=16))


@benchmark("kernels", lengths=(4096,), slow=True)
def scan_wide(setup: Setup) -> Case:
    """Selective scan of eight rows at mamba-370m's width, forward and backward."""
    return _case(setup, batch=8, channels=setup.pick(2048, smoke=16))


@benchmark("kernels", lengths=(1024, 4096, 16384, 65536, 262144))
def scan_long(setup: Setup) -> Case:
    """Selective scan of one long row, forward and backward."""
    return _case(setup, batch=1, channels=setup.pick(512, smoke=16))


@benchmark("kernels", lengths=(16,), smoke_length=3)
def scan_short_rows(setup: Setup) -> Case:
    """Selective scan of many short rows, forward and backward."""
    return _case(setup, batch=setup.pick(256, smoke=4), channels=setup.pick(512, smoke=16))


def _case(setup: Setup, batch: int, channels: int) -> Case:
    rows = (batch, setup.length)
    u, delta, z = (setup.randn(*rows, channels, scale=0.5, grad=True) for _ in range(3))
    B, C = (setup.randn(*rows, STATES, grad=True) for _ in range(2))
    A = -torch.arange(1.0, STATES + 1, device=setup.device).repeat(channels, 1)
    D = setup.randn(channels, dtype=torch.float32)
    bias = torch.full_like(D, -2.5)
    inputs = (u, delta, z, B, C, *(x.requires_grad_() for x in (A, D, bias)))
    upstream = setup.randn(*rows, channels)
    timed = functools.partial(forward_backward, upstream=upstream)
    longest = 2**23 // (batch * channels) * (8 if setup.device.type == "cuda" else 1)  # for rivals that keep all states

    def unfused(scan: Scan) -> Callable[[], Any]:
        return timed(functools.partial(_unfused, scan), *inputs)

    def attention(attend: Callable[[], Callable[..., Tensor]]) -> Callable[[], Any]:
        """The layer that a scan replaces: half its width, in heads of 64."""
        q, k, v = (setup.randn(*rows, max(1, channels // 128), 64, grad=True) for _ in range(3))
        return forward_backward(attend(), q, k, v)

    yardstick: dict[str, Any] = {"device": "cuda", "same_result": False, "max_length": 65536}
    return Case(
        shape=f"{batch} × {setup.length:,} × {channels:,}, n = {STATES}",
        tokens=batch * setup.length,
        bytes_moved=11 * u.nbytes,  # forward reads three and writes one; backward reads four and writes three
        ours=Entrant("longzoo", lambda: timed(functools.partial(_ours, setup.backend), *inputs)),
        verify=lambda results: _error_at_the_end(results, inputs, upstream),
        rivals=[
            Entrant("pytorch loop", lambda: unfused(_in_blocks(_steps, 64)), max_length=min(longest, 8192)),
            Entrant("torch.compile", lambda: unfused(_compiled_scan()), slow=True, max_length=longest),
            Entrant("mambapy", lambda: unfused(_mambapy_scan()), needs=("mambapy",), max_length=longest),
            Entrant("mamba-ssm", lambda: _mamba_ssm(inputs, upstream), needs=("mamba_ssm",), device="cuda"),
            Entrant("SDPA (attention)", lambda: attention(_sdpa), **yardstick),
            Entrant("flash-attn (attention)", lambda: attention(_flash_attention), needs=("flash_attn",), **yardstick),
        ],
    )


def _ours(backend: str | None, *inputs: Tensor) -> Tensor:
    u, delta, z, B, C, A, D, bias = inputs
    return selective_scan(u, delta, A, B, C, D, z, bias, True, backend=backend)[0]


def _error_at_the_end(results: Sequence[Tensor], inputs: Sequence[Tensor], upstream: Tensor) -> float:
    """The last 64 outputs and gradients of row 0 against float64. 320 steps forget all but e⁻²⁵ of what came before."""
    tail = [(x[:1, -384:] if x.dim() == 3 else x).detach().double().requires_grad_() for x in inputs]
    reference = functools.partial(_unfused, _in_blocks(_steps, 64))
    expected = forward_backward(reference, *tail, upstream=upstream[:1, -384:].double())()
    return max(relative_error(x[:1, -64:], y[:, -64:]) for x, y in zip(results, expected, strict=True) if x.dim() == 3)


def _unfused(scan: Scan, *inputs: Tensor) -> Tensor:
    u, delta, z, B, C, A, D, bias = map(widened, inputs)
    return (scan(u, F.softplus(delta + bias), A, B, C, D) * F.silu(z)).to(inputs[0].dtype)


def _steps(state: Tensor, A: Tensor, u: Tensor, delta: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """A step's tensors stay in cache, which on a CPU beats forming the decays of all steps at once."""
    outputs = []
    for delta_t, drive_t, B_t, C_t in zip(*(x.unbind(1) for x in (delta, delta * u, B, C)), strict=True):
        state = torch.addcmul((delta_t[..., None] * A).exp() * state, drive_t[..., None], B_t[:, None])
        outputs.append((state * C_t[:, None]).sum(-1))
    return torch.stack(outputs, dim=1), state


def _in_blocks(steps: Callable[..., tuple[Tensor, Tensor]], size: int) -> Scan:
    def scan(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor) -> Tensor:
        state, outputs = A.new_zeros(len(u), *A.shape).requires_grad_(), []  # so that all blocks share one graph
        for block in zip(*(x.split(size, dim=1) for x in (u, delta, B, C)), strict=True):
            y, state = steps(state, A, *block)
            outputs.append(y)
        return torch.cat(outputs, dim=1) + D * u

    return scan


def _compiled_scan() -> Scan:
    """The compiler unrolls loops, so it gets eight steps at a time."""
    return _in_blocks(compiled(_steps), 8)


def _mambapy_scan() -> Scan:
    from mambapy.mamba import MambaBlock

    return functools.partial(MambaBlock.selective_scan, None)  # its `pscan` route, which uses nothing of the layer


def _mamba_ssm(inputs: Sequence[Tensor], upstream: Tensor) -> Work:
    """Its gradients are complete here, where no state is carried. It gets its own layout, so nothing is copied."""
    run = peers.wrapper("scan")

    def scan(*inputs: Tensor) -> Any:
        u, delta, z, B, C, A, D, bias = (x.mT if x.dim() == 3 else x for x in inputs)
        return run(u, delta, A, B[:, :, None], C[:, :, None], D, z, bias, None, None, None, True, 1.0)[0].mT

    return channel_first(scan, *inputs, upstream=upstream)


def _sdpa() -> Callable[..., Tensor]:
    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return attend


def _flash_attention() -> Callable[..., Tensor]:
    run = peers.wrapper("attention")
    return lambda *qkv: run(*qkv, True, None, None, None)[0]
