"""The gated delta rule, a Qwen3.5 that is built on it, and Mamba-3 beside Mamba-2."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ....kernels.delta import gated_delta_rule
from ....kernels.runtime import peers
from ....models.loading import load_model
from .. import Case, Entrant, Setup, benchmark, forward_backward
from ..causal import Transformers, decoding_case, training_case


@benchmark("kernels", lengths=(2048,), sweep=(1024, 4096, 16384, 65536))
def delta(setup: Setup) -> Case:
    """The gated delta rule at Qwen3.5-0.8B's width, forward and backward."""
    heads, size = setup.pick((16, 128), smoke=(2, 16))
    rows = (8 if setup.device.type == "cuda" else 1, setup.length, heads)
    q, k = (normalize(setup.randn(*rows, size), dim=-1).requires_grad_() for _ in range(2))
    log_decay, beta = (-0.1 * setup.randn(*rows, dtype=torch.float32).sigmoid()), setup.randn(*rows).sigmoid()
    inputs = (q, k, setup.randn(*rows, size, grad=True), log_decay.requires_grad_(), beta.requires_grad_())

    def entrant(name: str, function: Callable[..., Any], **options: Any) -> Entrant:
        return Entrant(name, lambda: forward_backward(lambda *x: function(*x)[0], *inputs), **options)

    stock = [
        entrant(f"transformers, chunk {n}", functools.partial(_transformers, chunk_size=n), max_length=4096)
        for n in setup.pick((32, 64, 128), smoke=(8,))
    ]
    return Case(
        shape=f"{rows[0]} × {setup.length:,}, {heads} heads of {size}",
        tokens=rows[0] * setup.length,
        flops=18 * q.numel() * size,  # reading the state twice and writing it, and two gradients of each
        ours=entrant("longzoo", functools.partial(gated_delta_rule, backend=setup.backend)),
        rivals=[*stock, entrant("fla", _fla, needs=("fla",), device="cuda")],
    )


@benchmark("train", lengths=(2048,), sweep=(1024, 2048, 4096, 16384))
def qwen_train(setup: Setup) -> Case:
    """Qwen3.5's training step, at a quarter of the width of the 0.8B."""
    width, head = setup.pick((256, 128), smoke=(32, 16))
    sizes: dict[str, Any] = dict(
        hidden_size=width, intermediate_size=7 * width // 2, num_attention_heads=2, num_key_value_heads=1,
        head_dim=2 * head, linear_key_head_dim=head, linear_value_head_dim=head, linear_num_key_heads=4,
        linear_num_value_heads=4,
    )  # fmt: skip
    rivals = [
        Transformers(max_length=4096),
        Transformers("transformers + torch.compile", compiled=True, max_length=4096),
    ]
    return training_case(load_model("qwen3.5-tiny", **sizes), setup, f"width {width}, 4 layers", rivals)


@benchmark("train", lengths=(256,), sweep=(16, 1024, 4096), slow=True)
def qwen_decode(setup: Setup) -> Case:
    """Qwen3.5 decoding."""
    sizes: dict[str, Any] = dict(
        hidden_size=1024, intermediate_size=3584, num_hidden_layers=24, vocab_size=248_320, num_attention_heads=8,
        num_key_value_heads=2, head_dim=256, linear_key_head_dim=128, linear_value_head_dim=128,
        linear_num_key_heads=16, linear_num_value_heads=16,
    )  # fmt: skip
    model = load_model("qwen3.5-tiny", **setup.pick(sizes, smoke={}))
    return decoding_case(model, setup, "the shape of Qwen3.5-0.8B", [Transformers()])


@benchmark("train", lengths=(2048,), sweep=(1024, 4096, 16384, 65536))
def mamba3_train(setup: Setup) -> Case:
    """Mamba-3's training step beside Mamba-2's."""
    width, state, head = setup.pick((256, 64, 64), smoke=(32, 16, 16))

    def case(mixer: str) -> Case:
        options = {mixer: {"d_state": state, "head_dim": head}}
        model = load_model("hybrid-tiny", layers=(mixer,), d_model=width, mlp_width=0, mixers=options)
        return training_case(model, setup, f"width {width}, 4 layers, state {state}, heads of {head}")

    yardstick = dataclasses.replace(case("mamba2").ours, name="ours with mamba2", same_result=False, is_ours=True)
    return dataclasses.replace(case("mamba3"), rivals=[yardstick])


def _transformers(*inputs: Tensor, chunk_size: int) -> Any:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    return torch_chunk_gated_delta_rule(*inputs, chunk_size=chunk_size)


def _fla(*inputs: Tensor) -> Any:
    return peers.wrapper("delta")(*inputs, None, None, None, inputs[0].shape[3] ** -0.5)
