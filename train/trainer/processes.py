"""What a run does to its process, and how it starts more of them."""

import contextlib
import inspect
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence

import torch

from ...utils.errors import UserError
from ...utils.ranks import Ranks


@contextlib.contextmanager
def deterministic_algorithms() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # without which torch may refuse cuBLAS
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


@contextlib.contextmanager
def stop_signals(launched: bool) -> Iterator[Callable[[], bool]]:
    """Turn Ctrl-C, SIGTERM and SIGUSR1 into a request that the loop answers between updates."""
    requested = threading.Event()

    def request(number: int, _: object) -> None:
        requested.set()
        if number == signal.SIGINT and not launched:  # a second Ctrl-C does not wait
            signal.signal(number, signal.default_int_handler)

    names = ("SIGINT", "SIGTERM", "SIGUSR1") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    earlier = [signal.signal(number, request) for number in numbers]
    try:
        yield requested.is_set
    finally:
        for number, handler in zip(numbers, earlier, strict=True):
            # A launcher may repeat the signal that has just been answered.
            ignored = requested.is_set() and (launched or number != signal.SIGINT)
            signal.signal(number, signal.SIG_IGN if ignored else handler)


def start_ranks(recipe_class: type, argv: Sequence[str], ranks: Ranks) -> None:
    """Run the script that defines `recipe_class` under torchrun, for a command that was given no launcher."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    nodes, per_node = ranks.world_size // ranks.local_size, ranks.local_size
    if nodes == 1:
        meeting = ["--standalone", "--local-addr=127.0.0.1"]  # the machine's own name may not resolve
    elif {"MASTER_ADDR", "NODE_RANK"} <= os.environ.keys():
        meeting = [f"--nnodes={nodes}", f"--node-rank={os.environ['NODE_RANK']}"]
        meeting += [f"--master-addr={os.environ['MASTER_ADDR']}", f"--master-port={os.getenv('MASTER_PORT', '29500')}"]
    else:
        raise UserError(f"{nodes} machines need a launcher (srun or torchrun), or MASTER_ADDR and NODE_RANK on each")
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")  # time for the ranks to save after a signal
    options = [*meeting, f"--nproc-per-node={per_node}", "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"]
    try:
        run.run(run.parse_args([*options, "--", inspect.getfile(recipe_class), *map(str, argv)]))
    except ChildFailedError:
        raise SystemExit(2) from None  # the ranks have said why
    except SignalException as stop:
        raise SystemExit(128 + stop.sigval) from None
