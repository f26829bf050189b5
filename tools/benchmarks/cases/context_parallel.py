"""One long row on two ranks beside one. Each rank has one thread, and they talk over gloo."""

import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from ....models.layers.split import Split
from ....models.loading import load_model
from ....utils.ranks import Ranks
from .. import Figures, Setup, benchmark, call_in_process
from ..case import relative_error
from ..meters import peak_bytes, seconds_per_call

CPU = torch.device("cpu")
# Else each step faults gigabytes in again, which on a virtual machine can take as long as its arithmetic.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def on_rank(rank: int, meeting: str, mixer: str, width: int, length: int, turns: int) -> dict[str, float]:
    """The two take turns: rank 0 alone on the whole row, then both on its halves, their gradients summed."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    group, ids = Ranks(rank, 2).context_group(2, CPU), torch.randint(256, (1, length + 1))
    mixers = {"mamba2": {"d_state": 64, "head_dim": min(64, width)}}
    model = load_model("hybrid-tiny", layers=[mixer], d_model=width, mlp_width=0, mixers=mixers).train()

    def step(split: bool, length: int = length) -> torch.Tensor:
        model.split = Split(group, length) if split else None
        start, stop = (model.split.start, model.split.stop) if model.split else (0, length)
        loss = model(ids[:, start:stop], targets=ids[:, start + 1 : stop + 1]).loss_sum
        gradient = torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])
        if split:
            dist.all_reduce(gradient)
        return gradient

    def both(meter: Any) -> tuple[Any, Any]:
        alone = meter(lambda: step(False), CPU) if rank == 0 else None
        dist.barrier()
        return alone, meter(lambda: step(True), CPU)

    def unrelated() -> float:
        """The most that two cores could give: each rank on a row of half the length, with no exchange."""
        return max(Ranks(rank, 2).gather(seconds_per_call(lambda: step(False, length // 2), CPU)))

    def exchanged(length: int) -> int:
        before = group.received
        step(True, length)
        return group.received - before

    traffic = {"bytes exchanged": exchanged(length), "at a tenth of the length": exchanged(max(16, length // 10))}
    whole, halves = both(lambda call, _: call())
    seconds, (peak, own_peak) = [(*both(seconds_per_call), unrelated()) for _ in range(turns)], both(peak_bytes)
    peaks = Ranks(rank, 2).gather(own_peak or 0)
    dist.destroy_process_group()
    if rank:
        return {}
    if (error := relative_error(halves, whole)) > 1e-4:
        raise RuntimeError(f"the gradient of two ranks is {error:.1e} from that of one")
    one, two, apart = map(statistics.median, zip(*seconds, strict=True))
    memory = {"one rank, MB": peak / 1e6, "each of two, share": max(peaks) / peak} if peak else {}
    times = {"one rank, s": one, "two ranks, s": two}
    return {**times, "speed-up": one / two, "with no exchange": one / apart, **memory, **traffic}


@benchmark("train", lengths=(2**16,), smoke_length=64, slow=True)
def context_parallel(setup: Setup) -> Figures:
    """Forward and backward of one row through four layers of width 256, on one CPU rank and on two."""
    rows = {}
    for mixer in setup.pick(("mamba", "mamba2"), smoke=("mamba",)):
        sizes = (mixer, setup.pick(256, smoke=16), setup.length, setup.pick(7, smoke=1))
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
            ranks = [
                pool.submit(call_in_process, on_rank, rank, f"{folder}/meet", *sizes, env=KEEP_HEAP) for rank in (0, 1)
            ]
            rows[mixer] = ranks[0].result()[0]
    return Figures(rows)
