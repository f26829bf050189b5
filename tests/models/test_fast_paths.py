"""No fast path passes over a module that was hooked, wrapped or replaced."""

import copy

import pytest
import torch
from torch import nn
from zoo import KINDS, tiny

IDS = torch.randint(256, (2, 21), generator=torch.Generator().manual_seed(0))


class Doubled(nn.Module):
    """As adapters do, it keeps the layer's weights in sight and makes its change in forward."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return 2 * self.base(x)


CHANGES = {
    "hook": lambda model, name: model.get_submodule(name).register_forward_hook(lambda _, given, out: 2 * out),
    "wrapper": lambda model, name: model.set_submodule(name, Doubled(model.get_submodule(name))),
    "patch": lambda model, name: setattr(
        layer := model.get_submodule(name), "forward", Doubled(copy.copy(layer)).forward
    ),
}


def results(model):
    """By each of the paths: the fused loss, logits, and decoding."""
    if not model.causal:
        return model(IDS, t=5, targets=IDS).loss_sum / 42, model(IDS, t=5).logits
    with torch.no_grad():
        step = model(IDS[:, :1], model(IDS).state).logits
    return model(IDS, targets=IDS).loss_sum / 42, model(IDS).logits, step


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KINDS)
def test_doubling_a_linear_layers_output_equals_doubling_its_weights(kind, change):
    base = tiny(kind)
    linears = {name.rpartition(".")[2]: name for name, module in base.named_modules() if isinstance(module, nn.Linear)}
    for name in linears.values():
        changed, scaled = copy.deepcopy(base), copy.deepcopy(base)
        CHANGES[change](changed, name)
        for key, weight in list((layer := scaled.get_submodule(name)).named_parameters()):
            setattr(layer, key, nn.Parameter(2 * weight))
        torch.testing.assert_close(results(changed), results(scaled), rtol=1e-4, atol=1e-4, msg=name)


@pytest.mark.parametrize("kind", KINDS)
def test_every_module_with_weights_is_called(kind):
    base = tiny(kind)
    for name in [name for name, module in base.named_modules() if name and list(module.parameters(recurse=False))]:
        calls = []
        with base.get_submodule(name).register_forward_pre_hook(lambda *_, calls=calls: calls.append(1)):
            results(base)
        decodes = base.causal and kind.startswith(("mamba", "hybrid", "llama"))  # the others skip parts of a step
        assert len(calls) >= (4 if decodes else 2), name


def test_a_backward_hook_on_the_head_sees_the_gradient():
    model, seen = tiny("llama"), []
    model.lm_head.register_full_backward_hook(lambda _, inputs, outputs: seen.append(outputs[0].shape))
    model(IDS, targets=IDS).loss_sum.backward()
    assert seen == [(2, 21, 257)]
