import gc

import pytest
import torch
from op_checks import assert_near
from triton_checks import DEVICE, watch  # noqa: F401
from zoo import tiny

from longzoo.models.layers import recompute


@pytest.mark.parametrize(("kind", "inputs"), [("mamba", 2), ("mamba2", 2.25)])
def test_what_is_cheap_is_computed_again_and_changes_no_gradient(kind, inputs, monkeypatch):
    """`inputs` is what that spares, in tensors of the mixer's inner width."""
    monkeypatch.setenv("LONGZOO_BACKEND", "triton")
    model = tiny(kind, **({"n_layer": 1, "d_state": 2} if kind == "mamba" else {"num_hidden_layers": 1})).to(DEVICE)
    ids, made, call = torch.randint(256, (1, 20), device=DEVICE), [], recompute.Recomputer.__call__

    def watched(self, *arguments):
        result = call(self, *arguments)
        storage = (result[0] if isinstance(result, tuple) else result).untyped_storage()
        made.append((torch.multiprocessing.reductions.StorageWeakRef(storage), storage.nbytes()))
        return result

    def run():
        made.clear()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(ids, targets=ids).loss
        kept = sum(size for storage, size in made if not storage.expired())
        torch.autograd.grad(loss, model.lm_head.weight, retain_graph=True)
        return kept, torch.autograd.grad(loss, list(model.parameters()))

    monkeypatch.setattr(recompute.Recomputer, "__call__", watched)
    gc.disable()  # a cycle must not be what frees them
    try:
        none, gradients = run()
    finally:
        gc.enable()
    model.backbone.layers[0].mixer.conv1d.register_forward_hook(lambda *_: None)
    everything, expected = run()
    assert (none, everything) == (0, inputs * 20 * 64 * 2)
    for pair in zip(gradients, expected, strict=True):
        assert_near(*pair, tolerance=1e-6)
