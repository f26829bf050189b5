"""SSD, and Mamba-2 as a whole model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ....kernels.runtime import peers
from ....kernels.ssd import ssd as our_ssd
from ....models.base import LanguageModel
from ....models.loading import load_model
from .. import Case, Entrant, Setup, benchmark, forward_backward
from ..causal import Transformers, decoding_case, prefill_case, training_case

# Which chunk size suits transformers depends on the shape. On a GPU it calls mamba-ssm where that is installed.
BLOCKED = [Transformers(f"transformers, chunk {size}", {"chunk_size": size}, max_length=4096) for size in (32, 64, 256)]
COMPILED = Transformers("transformers + torch.compile", {"chunk_size": 64}, compiled=True, max_length=4096)


@benchmark("kernels", lengths=(2048,), sweep=(1024, 4096, 16384, 65536))
def ssd(setup: Setup) -> Case:
    """SSD at mamba2-130m's width, forward and backward."""
    heads, p, n = setup.pick((24, 64, 128), smoke=(2, 16, 16))
    rows = (8 if setup.device.type == "cuda" else 1, setup.length)
    x, delta = setup.randn(*rows, heads, p, grad=True), setup.randn(*rows, heads, scale=0.5, grad=True)
    B, C = (setup.randn(*rows, 1, n, grad=True) for _ in range(2))
    A, D = -torch.arange(1.0, heads + 1, device=setup.device), setup.randn(heads, dtype=torch.float32)
    per_head = (tensor.requires_grad_() for tensor in (A, D, torch.full_like(D, -4.0)))
    inputs = (x, delta, B, C, *per_head)

    def entrant(name: str, function: Callable[..., Tensor], **options: Any) -> Entrant:
        return Entrant(name, lambda: forward_backward(function, *inputs), **options)

    return Case(
        shape=f"{rows[0]} × {setup.length:,}, {heads} heads of {p}, n = {n}",
        tokens=rows[0] * setup.length,
        flops=12 * x.numel() * n,  # writing and reading the state, and two gradients of each
        ours=entrant("longzoo", functools.partial(_ours, backend=setup.backend)),
        rivals=[
            entrant("pytorch blocked matmuls", functools.partial(_ours, backend="reference"), max_length=16384),
            entrant("mamba-ssm", _mamba_ssm, needs=("mamba_ssm",), device="cuda"),
        ],
    )


@benchmark("train", lengths=(2048,), sweep=(1024, 4096, 16384, 65536))
def mamba2_train(setup: Setup) -> Case:
    """Mamba-2's training step."""
    model, shape = _byte_model(setup)
    return training_case(model, setup, shape, [*setup.pick(BLOCKED, smoke=BLOCKED[:1]), COMPILED])


@benchmark("train", lengths=(1024,), sweep=(256, 1024, 4096, 16384))
def mamba2_prefill(setup: Setup) -> Case:
    """Mamba-2 reading a prompt."""
    model, shape = _published_model(setup)
    return prefill_case(model, setup, shape, [*setup.pick(BLOCKED, smoke=BLOCKED[:1]), COMPILED])


@benchmark("train", lengths=(16,))
def mamba2_decode(setup: Setup) -> Case:
    """Mamba-2 decoding."""
    model, shape = _published_model(setup)
    return decoding_case(model, setup, shape, [Transformers(options={"chunk_size": 32})])


def _ours(*inputs: Tensor, backend: str | None) -> Tensor:
    x, delta, B, C, A, D, bias = inputs
    return our_ssd(x, delta, A, B, C, D, delta_bias=bias, delta_softplus=True, backend=backend)[0]


def _mamba_ssm(*inputs: Tensor) -> Tensor:
    x, delta, B, C, A, D, bias = inputs
    return peers.wrapper("ssd")(x, softplus(delta.float() + bias), A, B, C, D, None, None, None)[0]


def _byte_model(setup: Setup) -> tuple[LanguageModel, str]:
    width, layers, state = setup.pick((256, 4, 64), smoke=(32, 2, 16))
    sizes: Any = {"hidden_size": width, "num_heads": width // 32, "num_hidden_layers": layers, "state_size": state}
    return load_model("mamba2-130m", **sizes, vocab_size=256), f"width {width}, {layers} layers, state {state}"


def _published_model(setup: Setup) -> tuple[LanguageModel, str]:
    return _byte_model(setup) if setup.smoke else (load_model("mamba2-130m"), "mamba2-130m")
