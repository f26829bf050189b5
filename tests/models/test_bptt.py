import pytest
import torch
from zoo import tiny

from longzoo import load_model
from longzoo.models.base import IGNORE
from longzoo.models.errors import ModelError
from longzoo.utils.bptt import backward_windows


def gradients(model):
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return found


def worst_error(found, expected):
    return max(float((found[name] - value).norm() / value.norm()) for name, value in expected.items())


@pytest.mark.parametrize("kind", ["mamba", "mamba2", "hybrid-window"])
@pytest.mark.parametrize("window", [1, 2, 7, 20, 100])
def test_windows_give_the_gradient_of_one_pass(kind, window):
    model = tiny(kind, **({} if "hybrid" in kind else {"delta_ratio": 0.7}))
    torch.manual_seed(window)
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


def test_dropout_is_the_same_when_a_window_is_run_again():
    """Every window's last run must start from the state in which the one before it ended."""
    model, ids, calls = tiny("mamba").train(), torch.randint(257, (2, 12)), []
    model.backbone.embeddings.register_forward_hook(lambda _, given, out: torch.nn.functional.dropout(out, 0.5))
    model.register_forward_hook(lambda _, given, out: calls.append((given[1], out.state)))
    backward_windows(model, ids, ids, 4)
    third, second, first = calls[-3:]
    torch.testing.assert_close((first[1], second[1]), (second[0], third[0]))
