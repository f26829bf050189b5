"""Small calls of every op, compared with the reference in float64.

A GPU runs an op's `cases.py` at its first use, and `longzoo doctor` runs them all. Sizes are ragged where that
exercises the masks, and those of real models where they choose the tiles.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .machine import missing_build_tool, usual_dtype

OPS = (
    "scan", "conv", "norm", "cross_entropy", "ssd", "delta", "hsa", "recurrence", "experts", "step", "attention", "nsa",
    "int8",
)  # fmt: skip
GPU_ONLY = ("nsa",)
CPU_ONLY = ("int8",)
# The largest error over the largest value. Kernels with matmuls round their operands to the 16-bit types too.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}
REPEATS = 4
CPU = torch.device("cpu")
REMEDY = "try another version of Triton, and report this with the output of `longzoo doctor`"


class Draw:
    """Seeded inputs that leave torch's own generator alone."""

    def __init__(self, dtype: torch.dtype, device: torch.device = CPU) -> None:
        self.dtype, self.device, self.generator = dtype, device, torch.Generator(device).manual_seed(0)

    def parameter(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device=self.device)

    def activation(self, *shape: int) -> Tensor:
        return self.parameter(*shape).to(self.dtype)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, device=self.device)

    def documents(self, batch: int, length: int) -> dict[str, Tensor]:
        return {"reset": self.integers(0, 40, batch, length) == 0, "mask": self.integers(0, 10, batch, length) > 0}


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: Callable[[Draw], dict[str, Any]]
    gradients: bool = True


class Verdict(NamedTuple):
    """The output or gradient that is furthest from the reference."""

    name: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def cases(op: str) -> Sequence[Case]:
    return import_module(f"..{op}.cases", __package__).CASES  # type: ignore[no-any-return]


def check(case: Case, backend: str, device: torch.device, dtype: torch.dtype, large: bool = False) -> Verdict:
    """Compare the outputs and gradients of `backend` on `device` with the reference on the CPU.

    A `large` case has its reference on the device too. It is repeated, since a race would change some bits.
    """
    home = device if large else CPU
    arguments = case.arguments(Draw(dtype, home))
    expected = prepare(case, arguments, "reference", home, double=True, home=home)()
    run = prepare(case, arguments, backend, device, double=False, home=home)
    actual = run()
    for _ in range(REPEATS * large):
        for name, again in run().items():
            if not torch.equal(again, actual[name]):
                return Verdict(f"{name}, which changed from call to call", math.inf, TOLERANCE[dtype])
    return judge(actual, expected, dtype)


def judge(actual: dict[str, Tensor], expected: dict[str, Tensor], dtype: torch.dtype) -> Verdict:
    errors = {name: _error(actual[name].to(expected[name].device), expected[name]) for name in expected}
    worst = max(errors, key=errors.__getitem__)
    return Verdict(worst, errors[worst], TOLERANCE[dtype])


def mismatch(op: str, device: torch.device) -> str | None:
    """Why the Triton kernels of `op` are not to be trusted on `device`, or None if they agree with the reference."""
    # The first use may come under autocast, inference mode, checkpointing or tracing. A new thread has none of them.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_first_failure, op, device).result()


def _first_failure(op: str, device: torch.device) -> str | None:
    for case in cases(op):
        try:
            verdict = check(case, "triton", device, usual_dtype(device))
        except torch.OutOfMemoryError:
            raise  # which says nothing about the kernels
        except Exception as error:
            if device.type == "cuda" and (cause := missing_build_tool()):
                return cause
            return f"the Triton kernels for {case.name} do not run on {device} ({summary(error)}); {REMEDY}"
        if not verdict.passed:
            fault = f"{verdict.name} is off by {verdict.error:.1e}"
            return f"the Triton kernels for {case.name} disagree with the reference on {device} ({fault}); {REMEDY}"
    return None


def summary(error: BaseException) -> str:
    """One line for an error. Triton's start with the kernel's source and end with the cause."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1 if 'triton' in type(error).__module__ else 0].strip()[:200]}"


def prepare(
    case: Case, arguments: dict[str, Any], backend: str, device: torch.device, double: bool, home: torch.device
) -> Callable[[], dict[str, Tensor]]:
    """A call that gives the outputs and gradients by name. The outputs' own gradients are drawn on `home`, once."""
    tensors = {name: value.to(device) for name, value in arguments.items() if isinstance(value, Tensor)}
    leaves = {
        name: (tensor.double() if double else tensor).detach().requires_grad_(case.gradients)
        for name, tensor in tensors.items()
        if tensor.is_floating_point()
    }
    draw, upstream = Draw(torch.float32, home), list[Tensor]()

    def run() -> dict[str, Tensor]:
        # Backward stays on this thread: autograd's own may be the one that is waiting for the verdict.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            result = case.function(**arguments | tensors | leaves, backend=backend)
            outputs: Sequence[Tensor] = result if isinstance(result, tuple) else (result,)
            results = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
            if case.gradients:
                used = [output for output in outputs if output.requires_grad]
                upstream.extend(((2 * draw.integers(-8, 8, *y.shape) + 1) / 8).to(y) for y in used[len(upstream) :])
                gradients = torch.autograd.grad(used, list(leaves.values()), upstream)
                results |= {f"the gradient of {name}": x for name, x in zip(leaves, gradients, strict=True)}
        return results

    return run


def _error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    error = float((actual.double() - expected).abs().max() / expected.abs().max().clamp(min=1e-30))
    return math.inf if math.isnan(error) else error
