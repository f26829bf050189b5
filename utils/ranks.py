"""The processes of a run: who they are, and what they do together."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from loky import cpu_count
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from tqdm import tqdm

from ..files import publishing, remove
from ..models.errors import ModelError
from ..models.layers.split import ContextGroup
from .errors import UserError
from .text import printable

T = TypeVar("T")

SHARING_DELAY = 60  # seconds for which NFS may, by default, keep an outdated view of a folder
_POLL = 0.25
_LOST = "(?i)connection (closed|reset) by peer|broken pipe|remote process exited"  # in gloo's and NCCL's errors
_STORES: list[Any] = []  # kept open, as the process group is formed at the same port


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks. `Ranks()` is a process on its own."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launched: bool = False
    group: Any = None  # the default one, unless this came from `for_another_thread`

    @classmethod
    def detect(cls) -> Self:
        """Read the environment that torchrun, the deepspeed launcher or srun has set."""
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            local_size = env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1
            return cls(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)), int(local_size), True)
        # A batch script has SLURM_PROCID too, but only srun's tasks belong to a step.
        # A shell from `srun --pty` belongs to one whose other tasks have gone.
        if "SLURM_PROCID" in env and "SLURM_STEP_NUM_TASKS" in env and not ("SLURM_PTY_PORT" in env and os.isatty(0)):
            world_size = int(env["SLURM_STEP_NUM_TASKS"])
            layout = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", "1"))  # "4(x2),3"
            local_size = [int(tasks) for tasks, nodes in layout for _ in range(int(nodes or 1))][
                int(env.get("SLURM_NODEID", 0))
            ]
            return cls(int(env["SLURM_PROCID"]), world_size, int(env["SLURM_LOCALID"]), local_size, world_size > 1)
        return cls()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def say(self, message: str) -> None:
        """Print on rank 0, above the progress bar."""
        if self.is_main:
            tqdm.write(printable(message))

    def claim_device(self, kind: str | None = None, threads: int | None = None) -> torch.device:
        """Take this rank's GPU, if there is one, and its share of the cores."""
        # torchrun sets OMP_NUM_THREADS=1 for several ranks when the user has not chosen.
        if threads is None and self.local_size > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1":
            machine = os.cpu_count() or 1
            allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
            bound_to_own_cores = "RANK" not in os.environ and allowed * self.local_size <= machine
            threads = allowed if bound_to_own_cores else max(1, cpu_count() // self.local_size)
        if threads:
            torch.set_num_threads(threads)
        if (kind or ("cuda" if torch.cuda.is_available() else "cpu")) == "cpu":
            return torch.device("cpu")
        gpus = torch.cuda.device_count()
        if 1 < gpus < self.local_size:
            raise UserError(f"{self.local_size} ranks were started on a machine with {gpus} GPUs; start one per GPU")
        device = torch.device("cuda", self.local_rank % gpus)  # srun may show each task its own GPU only
        torch.cuda.set_device(device)
        return device

    @contextlib.contextmanager
    def starting(self, meet: bool = True) -> Iterator[Self]:
        """Around what comes before `connect`: if one rank fails there, all do. torchrun sees to that by itself."""
        if not meet or self.world_size == 1 or dist.is_initialized() or "TORCHELASTIC_RUN_ID" in os.environ:
            yield self
            return
        with self._meeting():
            store = next(dist.rendezvous("env://", self.rank, self.world_size))[0]  # type: ignore[attr-defined]
        _STORES.append(store)
        store = dist.PrefixStore(f"longzoo-start-{len(_STORES)}", store)  # type: ignore[attr-defined]
        try:
            yield self
        except Exception as error:
            with contextlib.suppress(RuntimeError):
                store.set("failed", f"rank {self.rank} could not start: {error}")
                time.sleep(2 * _POLL * self.is_main)  # it holds the store, which the waiting ranks are about to read
            raise
        try:
            store.add("ready", 1)
            with _announcing(f"rank {self.rank} is waiting for the others to load their model and data"):
                deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()  # type: ignore[attr-defined,unused-ignore]
                while store.add("ready", 0) < self.world_size:
                    if store.check(["failed"]):
                        raise UserError(store.get("failed").decode())
                    if time.monotonic() > deadline:
                        raise UserError("some ranks were not ready after 30 minutes; see their output")
                    time.sleep(_POLL)
        except RuntimeError:
            raise UserError("rank 0 ended before all ranks were ready; see its output") from None

    @contextlib.contextmanager
    def _meeting(self) -> Iterator[None]:
        _locate_first_rank()
        place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        try:
            with _announcing(f"rank {self.rank} is waiting for all {self.world_size} ranks to meet at {place}"):
                yield
        except RuntimeError as error:
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"the {self.world_size} ranks could not connect at {place}: {reason}\n"
                "Check MASTER_ADDR and MASTER_PORT, and name the network interface that the machines share in "
                "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
            ) from error

    @contextlib.contextmanager
    def connect(self, device: torch.device, *, always: bool = False) -> Iterator[None]:
        """Form the process group; a lone process forms one only if `always`. Prepare data before this."""
        if dist.is_initialized() or (self.world_size == 1 and not always):
            yield
            return
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        if self.world_size == 1:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
        else:
            with self._meeting():
                dist.init_process_group(backend, rank=self.rank, world_size=self.world_size)
        try:
            if device.type == "cuda":
                self._require_own_gpu(device)
            yield
        except RuntimeError as error:
            if not re.search(_LOST, str(error)):
                raise
            raise UserError(
                f"rank {self.rank} lost its connection to another rank, which has died or cannot be reached.\n"
                "The same command resumes from the last checkpoint."
            ) from error
        finally:
            dist.destroy_process_group()

    def _require_own_gpu(self, device: torch.device) -> None:
        """NCCL does too. A rank that sees one GPU cannot tell by itself whether it was given that one alone."""
        gpus = self.gather((socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)))
        if len(set(gpus)) < len(gpus):
            raise UserError(f"{len(gpus)} ranks have {len(set(gpus))} GPUs between them; start one per GPU")

    def for_another_thread(self) -> Self:
        """The same ranks in a new process group, so that two threads' calls do not mix. All ranks must call this."""
        return replace(self, group=dist.new_group(backend="gloo")) if self.world_size > 1 else self

    def context_group(self, size: int, device: torch.device) -> ContextGroup:
        """The `size` adjacent ranks that share this rank's rows. All ranks must call this."""
        # Naming the backend makes a new group even of all ranks, so that no exchange waits behind the gradients'.
        backend = {"cp": "nccl" if device.type == "cuda" else "gloo"}
        shape = (self.world_size // size, size)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "cp"), backend_override=backend)  # type: ignore[arg-type]
        return ContextGroup(mesh.get_group("cp"))

    def sum(self, values: Tensor) -> Tensor:
        """The sum over ranks, on the CPU."""
        total = values.detach().to("cpu", copy=True)
        if self.world_size > 1:
            dist.all_reduce(total, group=self.group)
        return total

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Gather what `work` returns on every rank. A user's mistake on any rank is raised on all, so none hangs."""
        try:
            result, complaint = work(), None
        except (UserError, ModelError, OSError) as error:
            if self.world_size == 1:
                raise
            result, complaint = None, error
        outcomes: list[Any] = self.gather((result, complaint))
        for _, complaint in outcomes:
            if complaint is not None:
                raise complaint
        return [result for result, _ in outcomes]

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 and give all ranks its result, or its error."""
        results: list[Any] = self.each(lambda: work() if self.is_main else None)
        result: T = results[0]
        return result

    @contextlib.contextmanager
    def publishing(self, folder: Path) -> Iterator[Path]:
        """`files.publishing` of a folder that all ranks fill together."""
        with contextlib.ExitStack() as held:
            yield self.on_main(lambda: held.enter_context(publishing(folder, folder=True)))
            self.on_main(held.close)

    def require_shared(self, folder: Path) -> None:
        """All ranks must see the folder that rank 0 writes. A network file system may show a new file late."""

        def leave_token() -> str:
            remove(*folder.glob(".seen-*"))
            (token := folder / f".seen-{uuid.uuid4().hex}").touch()
            return token.name

        def find_token() -> None:
            deadline = time.monotonic() + SHARING_DELAY
            with _announcing(f"rank {self.rank} is waiting to see rank 0's files in {folder}"):
                while not (folder / name).exists():
                    if time.monotonic() > deadline:
                        raise UserError(
                            f"rank {self.rank} on {socket.gethostname()} does not see rank 0's files in {folder}; "
                            "put --output-dir on a file system that all machines share"
                        )
                    time.sleep(_POLL)

        if self.world_size > 1:
            name = self.on_main(leave_token)
            try:
                self.each(find_token)
            finally:
                remove(folder / name)

    def deal(self, count: int, size: int) -> Iterator[list[int | None]]:
        """This rank's share of items 0..count-1 in batches, padded with None so that all ranks make the same calls."""
        for first in range(0, count, size * self.world_size):
            width = min(size, -(-(count - first) // self.world_size))
            start = first + self.rank * width
            yield [item if item < count else None for item in range(start, start + width)]


@contextlib.contextmanager
def _announcing(wait: str) -> Iterator[None]:
    """Say what is being waited for, if it takes more than a moment."""
    timer = threading.Timer(5, sys.stderr.write, [printable(wait) + "\n"])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _locate_first_rank() -> None:
    """srun, unlike torchrun, does not say where the ranks meet."""
    env = os.environ
    if "MASTER_ADDR" not in env:
        try:
            command = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
            env["MASTER_ADDR"] = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
        except (KeyError, OSError, IndexError, subprocess.CalledProcessError) as error:
            raise UserError("cannot tell where rank 0 runs: set MASTER_ADDR to its host name") from error
    if "MASTER_PORT" not in env:
        env["MASTER_PORT"] = str(20000 + int(env.get("SLURM_JOB_ID", 0)) % 10000)
