"""What a benchmark is made of.

@benchmark("kernels", lengths=(2048,), sweep=(1024, 4096, 16384))
def softmax(setup: Setup) -> Case:
    '''Softmax, forward and backward.'''
    width = setup.pick(1024, smoke=8)
    x = setup.randn(setup.length, width, grad=True)
    return Case(
        shape=f"{setup.length} × {width}",
        tokens=setup.length,
        bytes_moved=5 * x.nbytes,
        ours=Entrant("longzoo", lambda: forward_backward(our_softmax, x)),
        rivals=[Entrant("pytorch", lambda: forward_backward(lambda x: x.softmax(-1), x))],
    )
"""

import importlib
import inspect
import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from ...kernels.linear.op import native_matmul
from ...kernels.runtime.backend import named_backend

T = TypeVar("T")
Suite = Literal["kernels", "train"]
Results = Tensor | Sequence[Tensor]


@dataclass(frozen=True)
class Setup:
    """What the command line asked of one case."""

    length: int
    device: torch.device
    dtype: torch.dtype
    smoke: bool = False  # shrink every size: only the wiring is being tested

    @property
    def backend(self) -> str | None:
        """For a call that must reach our own kernels, where a GPU might otherwise choose a peer's."""
        return named_backend() or ("triton" if self.device.type == "cuda" else None)

    def pick(self, real: T, *, smoke: T) -> T:
        return smoke if self.smoke else real

    def randn(self, *shape: int, scale: float = 1.0, grad: bool = False, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype or self.dtype).mul_(scale).requires_grad_(grad)

    def ids(self, vocabulary: int, *shape: int) -> Tensor:
        return torch.randint(vocabulary, shape, device=self.device)


@dataclass(frozen=True)
class Work:
    """A timed call, with steps around it that are not timed."""

    run: Callable[[], Results]
    before: Callable[[], object] | None = None  # such as restoring an input that `run` overwrites
    arrange: Callable[[Sequence[Tensor]], Results] | None = None  # puts results in our order and layout
    steps: int = 1  # how often a call does the case's work; times are given for once


@dataclass(frozen=True)
class Entrant:
    """One way to do a case's work. `prepare` imports and builds what it needs, and returns the call to time."""

    name: str
    prepare: Callable[[], Work | Callable[[], Results]]
    needs: Sequence[str] = ()  # top-level modules, or 'module:attribute'; without one the entrant is listed as absent
    device: Literal["cpu", "cuda"] | None = None  # the only kind of device that it runs on
    max_length: int | None = None  # past this it takes too much memory or time
    slow: bool = False  # as one that compiles: left out of --quick and --smoke
    same_result: bool = True  # False for a yardstick that computes something else, as dense attention beside sparse
    is_ours: bool = False  # another setting of our own code, listed among the rivals: agreeing with it proves nothing


@dataclass(frozen=True, kw_only=True)
class Case:
    """Work of one size. Results of rivals must agree with ours, tensor by tensor, before anything is timed."""

    shape: str
    tokens: int
    ours: Entrant
    rivals: Sequence[Entrant] = ()
    verify: Callable[[Sequence[Tensor]], float] | None = None  # our results' relative error, where no rival can tell
    tolerance: float | None = None  # of that error, for work that is not done in the run's type
    # The least that the work needs. The largest of the three times is its floor on this machine.
    flops: float = 0.0  # in matmuls
    bytes_moved: float = 0.0  # read and written, against copy bandwidth
    bytes_read: float = 0.0  # against read bandwidth, for decoding
    processes: ExitStack | None = None  # if others do the work, this ends them. Their memory is not measured


@dataclass(frozen=True)
class Figures:
    """What a benchmark that measures for itself returns: row -> column -> value. Put units in the column names."""

    rows: Mapping[str, Mapping[str, float | str]]


@dataclass(frozen=True)
class Benchmark:
    name: str
    suite: Suite
    title: str
    build: Callable[[Setup], Case | Figures]
    lengths: Sequence[int]
    sweep: Sequence[int]
    smoke_length: int
    slow: bool


_DEFINED: dict[tuple[Suite, str], Benchmark] = {}


def benchmark(
    suite: Suite, *, lengths: Sequence[int], sweep: Sequence[int] = (), smoke_length: int = 24, slow: bool = False
) -> Callable[[Callable[[Setup], Case | Figures]], Benchmark]:
    """Add a function, under its own name, to tools/bench_kernels.py or tools/bench_train.py.

    It is called once per length, with torch's generator seeded. A `slow` benchmark runs only when named.
    """

    def describe(build: Callable[[Setup], Case | Figures]) -> Benchmark:
        title = (inspect.getdoc(build) or build.__name__).splitlines()[0]
        found = Benchmark(build.__name__, suite, title, build, lengths, sweep or lengths, smoke_length, slow)
        _DEFINED[suite, found.name] = found
        return found

    return describe


def find_benchmarks(suite: Suite) -> dict[str, Benchmark]:
    """Those of `cases/`, and then those that an imported file has defined, which may replace them."""
    outside = {key: found for key, found in _DEFINED.items() if not found.build.__module__.startswith("longzoo.")}
    package = importlib.import_module(".cases", __package__)
    modules = [importlib.import_module(f".{m.name}", package.__name__) for m in pkgutil.iter_modules(package.__path__)]
    values = [value for module in modules for value in vars(module).values()]
    ours = {value.name: value for value in values if isinstance(value, Benchmark) and value.suite == suite}
    return ours | {name: found for (kind, name), found in outside.items() if kind == suite}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """‖actual − expected‖ / ‖expected‖; infinite if the shapes differ or a value is not finite."""
    if actual.shape != expected.shape:
        return float("inf")
    actual, expected = actual.detach().float(), expected.detach().float()
    error = float((actual - expected).norm() / expected.norm().clamp_min(1e-30))
    return error if error == error else float("inf")


def forward_backward(
    function: Callable[..., Results], *inputs: Tensor, upstream: Results | None = None
) -> Callable[[], Results]:
    """A call that returns `function(*inputs)` and then the gradient of each input that requires one.

    `upstream` is the outputs' gradient. By default it is noise, the same for all entrants with outputs of one shape.
    """
    leaves = [x for x in inputs if x.requires_grad]
    gradients = [] if upstream is None else as_list(upstream)

    def run() -> Results:
        outputs = as_list(function(*inputs))
        if not gradients:
            generator = torch.Generator(outputs[0].device).manual_seed(0)
            gradients.extend(torch.randn(y.shape, generator=generator, device=y.device).to(y.dtype) for y in outputs)
        return [*(y.detach() for y in outputs), *torch.autograd.grad(outputs, leaves, gradients)]

    return run


def channel_first(function: Callable[..., Results], *inputs: Tensor, upstream: Tensor) -> Work:
    """`forward_backward` for a rival that works on (batch, channels, length). Changing the layout is not timed."""

    def flip(x: Tensor) -> Tensor:
        return x.detach().mT.contiguous().requires_grad_(x.requires_grad) if x.dim() == 3 else x

    run = forward_backward(function, *map(flip, inputs), upstream=flip(upstream))
    return Work(run, arrange=lambda results: [flip(x) for x in results])


def training_step(model: nn.Module, loss: Callable[[], Tensor], setup: Setup) -> Work:
    """Forward and backward of a float32 `model`, under autocast unless `setup.dtype` is float32.

    The results are the loss and the gradient's norm, which do not depend on how a rival names its weights.
    """
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def run() -> Results:
        with torch.autocast(setup.device.type, setup.dtype, enabled=setup.dtype != torch.float32):
            value = loss()
        value.backward()
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        model.zero_grad()
        return [value.detach(), *gradients]

    def arrange(results: Sequence[Tensor]) -> Results:
        return results[0], torch.stack([g.square().sum(dtype=torch.float64) for g in results[1:]]).sum().sqrt()

    model.train()
    return Work(run, arrange=arrange)


def compiled(function: Callable[..., T]) -> Callable[..., T]:
    """`torch.compile` at its best: for fixed shapes."""
    return torch.compile(function, dynamic=False)


def on_default_matmul(ours: Entrant, setup: Setup) -> list[Entrant]:
    """Ours on PyTorch's own matmul, as a rival: it shows how much of a gain is only the choice of matmul library."""

    def prepare() -> Work:
        work = as_work(ours.prepare())

        def run() -> Results:
            with _environment("LONGZOO_MATMUL", "torch"):
                return work.run()

        return replace(work, run=run)

    has_choice = native_matmul(torch.ones(1, device=setup.device, dtype=setup.dtype))
    return [Entrant(f"{ours.name}, torch's matmul", prepare, is_ours=True)] if has_choice else []


@contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    earlier = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if earlier is None:
            del os.environ[name]
        else:
            os.environ[name] = earlier


def as_work(prepared: Work | Callable[[], Results]) -> Work:
    return prepared if isinstance(prepared, Work) else Work(prepared)


def as_list(results: Results) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)
