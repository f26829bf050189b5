import pytest
import torch

from longzoo import load_model
from longzoo.models.base import IGNORE
from longzoo.models.errors import ModelError
from longzoo.utils.bptt import backward_windows
from longzoo.utils.carried.starting_model import ModelSettings, plan_starting_model


def gradients(model):
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return found


def worst_error(found, expected):
    return max(float((found[name] - value).norm() / value.norm()) for name, value in expected.items())


@pytest.mark.parametrize("model_type", ["mamba", "mamba2"])
@pytest.mark.parametrize("window", [1, 2, 7, 20, 100])
def test_windows_give_the_gradient_of_one_pass(model_type, window):
    torch.manual_seed(window)
    model = plan_starting_model(ModelSettings(model_type=model_type, d_model=16, n_layer=2, delta_ratio=0.7)).build()
    ids, reset = torch.randint(257, (3, 41)), torch.zeros(3, 40, dtype=torch.bool)
    reset[0, 14] = reset[1, 20] = reset[1, 23] = True
    ids, targets = ids[:, :-1], ids[:, 1:].clone()
    targets[:, :25] = IGNORE  # so the early windows learn through the state alone
    with torch.no_grad():
        state = model(ids.flip(1)).state

    whole = model(ids, state, targets=targets, reset=reset)
    (0.5 * whole.loss_sum).backward()
    expected = gradients(model)
    pieces = backward_windows(model, ids, targets, window, state, reset=reset, scale=0.5)
    assert worst_error(gradients(model), expected) < 1e-4
    assert pieces.loss_sum.item() == pytest.approx(whole.loss_sum.item(), rel=1e-5)
    assert pieces.count == 45
    torch.testing.assert_close(pieces.state, whole.state)

    with torch.no_grad():
        cut = model(ids[:, :25], state, reset=reset[:, :25]).state
    (0.5 * model(ids[:, 25:], cut, targets=targets[:, 25:]).loss_sum).backward()
    assert worst_error(gradients(model), expected) > 1e-2  # truncation is something else


def test_a_growing_state_is_refused():
    ids = torch.zeros(1, 12, dtype=torch.int64)
    with pytest.raises(ModelError, match="state of fixed size"):
        backward_windows(load_model("llama-tiny"), ids, ids, 4)
