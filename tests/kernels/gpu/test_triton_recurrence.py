"""Generated Triton kernels against a loop in float64."""

import pytest
import torch
from launch import compiled_kernels
from steps import BINARY, ELEMENTWISE, MIXING, applying, assert_equals_loop, random_step
from triton.runtime.errors import OutOfResources
from triton_checks import DEVICE, watch  # noqa: F401

from longzoo.kernels.recurrence import Recurrence, gpu, traced
from longzoo.kernels.runtime import BackendError


@pytest.mark.parametrize("seed", range(100, 112))
def test_random_steps(seed):
    step, shapes = random_step(seed)
    assert_equals_loop(Recurrence(step), shapes, "triton", batch=2, length=5, heads=1 + seed % 2, device=DEVICE)


@pytest.mark.parametrize("functions", [ELEMENTWISE, MIXING, BINARY], ids=["elementwise", "mixing", "binary"])
def test_every_function(functions):
    step, shapes = applying(functions)
    assert_equals_loop(Recurrence(step), shapes, "triton", batch=1, length=2, heads=1, device=DEVICE, flagged=False)


def test_blocks_share_a_normaliser_over_several_segments():
    def step(state, k, v, gate, *, w):
        C, n = state
        C, n = gate.sigmoid() * C + torch.outer(k * w, v), gate.sigmoid() * n + k * w
        return (k @ C / (n @ k).abs().clamp(min=1), n), (C, n)

    shapes = [(40, 64), (40,)], [(40,), (64,), ()], {"w": (40,)}
    assert_equals_loop(Recurrence(step), shapes, "triton", batch=1, length=67, heads=1, device=DEVICE)


def test_heads_of_scalars():
    step = Recurrence(lambda h, x, *, a: ((h := a.sigmoid() * h[0] + x,), (h,)))
    assert_equals_loop(step, ([()], [()], {"a": ()}), "triton", length=4, heads=21, device=DEVICE)


def test_a_step_too_large_for_a_program_is_refused():
    step, state = Recurrence(lambda S, x: (x, S.softmax(0).softmax(1))), torch.zeros(1, 1, 512, 512, device=DEVICE)
    with pytest.raises(BackendError, match="holds 262,144 numbers at once"):
        step.run(state, [torch.zeros(1, 2, 1, 3, device=DEVICE)], {}, backend="triton")


def test_a_step_whose_backward_overfills_the_cards_shared_memory_is_refused_before_forward(monkeypatch):
    def small_card(kernel, *arguments, launch=gpu.launch, **options):
        if kernel.fn.__name__ == "backward":
            raise OutOfResources(204800, 65536, "shared memory")
        launch(kernel, *arguments, **options)

    step = Recurrence(lambda S, x, *, W: ((x @ S[0],), ((S[0] @ W / 8).tanh() + x,)))
    shapes = [(64, 64)], [(64,)], {"W": (64, 64)}
    assert_equals_loop(step, shapes, "triton", batch=1, length=2, heads=1, device=DEVICE)
    monkeypatch.setattr(gpu, "launch", small_card)
    monkeypatch.setattr(traced, "_REFUSALS", {})
    state, x = torch.zeros(1, 1, 64, 64, device=DEVICE), torch.zeros(1, 2, 1, 64, device=DEVICE)
    with pytest.raises(BackendError, match=r"backward kernel needs more shared memory .*204,800 against 65,536"):
        step.run((state,), [x], {"W": state[0]}, backend="triton")


@pytest.mark.targets
@pytest.mark.parametrize(("target", "release"), [("sm_80", "pinned"), ("sm_90", "newest"), ("sm_90", "oldest")])
def test_generated_kernels_compile(target, release):
    compiled = compiled_kernels(target, release, "recurrence:bfloat16", "random_steps:float32")
    assert [kernel["kernel"] for kernel in compiled] == ["forward", "backward"] * 5
    assert not any(kernel["atomics"] or kernel["shared"] > 64 * 1024 for kernel in compiled)  # a T4's
    assert [kernel for kernel in compiled[:4] if kernel["spilled"]] == []  # the delta rule's state stays in registers
