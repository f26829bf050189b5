"""The machine: its name, and its limits as measured by the fastest route that is installed."""

import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch.nn import functional as F

from ...kernels.linear import linear
from ...kernels.runtime.native import processor_name
from .meters import seconds_per_call

Routes = Mapping[str, Callable[[], object]]


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    name = processor_name() or platform.machine()
    threads = torch.get_num_threads()
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({vectors}), {threads} thread{'s' if threads > 1 else ''}, torch {torch.__version__}"


@dataclass
class Machine:
    """Each limit is measured when first asked for, as the best of several tries by each route."""

    device: torch.device
    dtype: torch.dtype
    smoke: bool = False
    rates: dict[str, dict[str, float]] = field(default_factory=dict)  # limit -> route -> FLOP or bytes per second

    def floor(self, flops: float, bytes_moved: float, bytes_read: float) -> tuple[float, str] | None:
        """The least seconds that such work could take, and the limit that sets it."""
        needs = {"matmul": flops, "copy": bytes_moved, "read": bytes_read}
        return max(((amount / self.rate(limit), limit) for limit, amount in needs.items() if amount), default=None)

    def rate(self, limit: str) -> float:
        if limit not in self.rates:
            amount, routes = {"matmul": self._matmul, "copy": self._copy, "read": self._read}[limit]()
            times = [{name: seconds_per_call(call, self.device) for name, call in routes.items()} for _ in range(6)]
            self.rates[limit] = {name: amount / min(turn[name] for turn in times) for name in routes}
        return max(self.rates[limit].values())

    def _matmul(self) -> tuple[float, Routes]:
        size = 64 if self.smoke else 8192 if self.device.type == "cuda" else 2048
        x, weight, out = torch.randn(3, size, size, device=self.device, dtype=self.dtype)
        routes = {"torch.mm": lambda: torch.mm(x, weight, out=out), "longzoo linear": lambda: linear(x, weight)}
        if self.device.type == "cpu" and self.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            blocked_x, blocked_weight = x.to_mkldnn(), weight.to_mkldnn()
            routes["oneDNN"] = lambda: F.linear(blocked_x, blocked_weight)
        return 2 * size**3, routes

    def _copy(self) -> tuple[float, Routes]:
        source, target = self._buffer().chunk(2)
        routes = {"copy_": lambda: target.copy_(source), "in-place multiply": lambda: target.mul_(1)}
        return 2 * source.nbytes, routes

    def _read(self) -> tuple[float, Routes]:
        matrix = self._buffer()
        row = matrix[:1].clone()
        routes: Routes = {"sum": matrix.sum, "F.linear": lambda: F.linear(row, matrix)}
        return matrix.nbytes, {**routes, "longzoo linear": lambda: linear(row, matrix)}

    def _buffer(self) -> torch.Tensor:
        """Far larger than any cache."""
        size = 2**18 if self.smoke else 2**31 if self.device.type == "cuda" else 2**29
        return torch.ones(size // self.dtype.itemsize // 1024, 1024, device=self.device, dtype=self.dtype)
