"""A mixture of experts: its training step beside a dense model and transformers, and its decoding."""

import dataclasses
from typing import Any

from ....models.loading import load_model
from .. import Case, Setup, benchmark
from ..causal import Transformers, decoding_case, training_case

# transformers' ways of running experts. batched_mm, which copies a matrix for each slot, suits decoding alone.
_LOOP, _GROUPED, _BATCHED = ({"experts_implementation": name} for name in ("eager", "grouped_mm", "batched_mm"))


@benchmark("train", lengths=(1024,), sweep=(256, 1024, 4096))
def experts_train(setup: Setup) -> Case:
    """Granite-4-H's training step with experts, beside ours with a dense MLP of the same active FLOPs."""
    width, narrow, shared = setup.pick((256, 128, 32), smoke=(32, 16, 16))
    sizes: dict[str, Any] = dict(
        d_model=width, n_layer=4, layer_types=["mamba", "attention"] * 2, mamba_d_state=setup.pick(64, smoke=16),
        intermediate_size=narrow, num_experts_per_tok=4,
    )  # fmt: skip
    sparse = load_model("granite-tiny", **sizes, num_local_experts=32, shared_intermediate_size=shared)
    dense = load_model("granite-tiny", **sizes, shared_intermediate_size=4 * narrow + shared)
    rivals = [
        Transformers("transformers, a loop over experts", _LOOP),
        Transformers("transformers, grouped_mm", _GROUPED),
        Transformers("transformers, grouped_mm + torch.compile", _GROUPED, compiled=True),
    ]
    case = training_case(sparse, setup, f"width {width}, 4 layers, 4 of 32 experts of {narrow}", rivals, batch=4)
    yardstick = training_case(dense, setup, "", batch=4).ours
    yardstick = dataclasses.replace(yardstick, name="ours, dense", same_result=False, is_ours=True)
    return dataclasses.replace(case, rivals=[yardstick, *case.rivals])


@benchmark("train", lengths=(256,), sweep=(16, 1024, 4096), slow=True)
def experts_decode(setup: Setup) -> Case:
    """Decoding a Granite-4-H with a billion weights, most of them in experts."""
    sizes: dict[str, Any] = dict(
        d_model=1024, n_layer=16, layer_types=["mamba", "attention"] * 8, num_attention_heads=16, num_key_value_heads=4,
        mamba_n_heads=32, mamba_d_state=64, vocab_size=49_152, num_local_experts=32, num_experts_per_tok=4,
        intermediate_size=512, shared_intermediate_size=512,
    )  # fmt: skip
    model = load_model("granite-moe-tiny", **setup.pick(sizes, smoke={}))
    shape = f"{sum(x.numel() for x in model.parameters()) / 1e9:.2f}B weights, 4 of 32 experts"
    rivals = [
        Transformers("transformers, a loop over experts", _LOOP),
        Transformers("transformers, batched_mm", _BATCHED),
    ]
    return decoding_case(model, setup, shape, rivals)
