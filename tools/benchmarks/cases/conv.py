"""The causal depthwise convolution with bias and SiLU."""

import functools

from torch import Tensor
from torch.nn import functional as F

from ....kernels.conv import causal_conv1d
from ....kernels.runtime import peers
from .. import Case, Entrant, Setup, Work, benchmark, channel_first, compiled, forward_backward

WIDTH = 4


@benchmark("kernels", lengths=(8192,), sweep=(1024, 4096, 16384, 65536))
def conv(setup: Setup) -> Case:
    """Causal convolution of width 4 with SiLU, forward and backward."""
    channels = setup.pick(1536, smoke=16)
    x = setup.randn(1, setup.length, channels, grad=True)
    inputs = (x, setup.randn(channels, WIDTH, scale=0.5, grad=True), setup.randn(channels, grad=True))
    upstream = setup.randn(*x.shape)
    timed = functools.partial(forward_backward, upstream=upstream)

    def tri_dao() -> Work:
        run = peers.wrapper("conv")
        return Work(timed(lambda *xs: run(*xs, None, None, None, True)[0], *inputs))

    def ours(*inputs: Tensor) -> Tensor:
        return causal_conv1d(*inputs, activation="silu", backend=setup.backend)[0]

    return Case(
        shape=f"1 × {setup.length:,} × {channels:,}",
        tokens=setup.length,
        bytes_moved=5 * x.nbytes,
        ours=Entrant("longzoo", lambda: timed(ours, *inputs)),
        rivals=[
            Entrant("pytorch conv1d", lambda: channel_first(_conv1d, *inputs, upstream=upstream)),
            Entrant("pytorch, channels last", lambda: timed(_conv2d, *inputs)),
            Entrant("torch.compile", lambda: timed(compiled(_shifted_sum), *inputs), slow=True),
            Entrant("causal-conv1d", tri_dao, needs=("causal_conv1d",), device="cuda"),
        ],
    )


def _conv1d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.conv1d(x, weight[:, None], bias, padding=WIDTH - 1, groups=len(weight))[..., : x.shape[-1]])


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Only the two-dimensional convolution has a channels-last route."""
    image = x[:, None].permute(0, 3, 1, 2)
    y = F.conv2d(image, weight[:, None, None], bias, padding=(0, WIDTH - 1), groups=len(weight))
    return F.silu(y.permute(0, 2, 3, 1).squeeze(1)[:, : x.shape[1]])


def _shifted_sum(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    padded, taps = F.pad(x, (0, 0, WIDTH - 1, 0)), weight.T.contiguous()
    return F.silu(sum((padded[:, k : k + x.shape[1]] * taps[k] for k in range(WIDTH)), bias))
