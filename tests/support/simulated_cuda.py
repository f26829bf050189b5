"""A GPU for a CPU build of torch. Import this before torch, in a process of its own.

Tensors on it are real CUDA tensors to torch's dispatcher, autocast and autograd, but their memory is the host's and
each op runs its CPU kernel, so values are true. As on a GPU, mixing devices is an error, `set_sync_debug_mode` reports
what waits for the device, and a CUDA graph replays what it captured on the same memory.
"""

import contextlib
import ctypes
import importlib.util
import subprocess
import sys
import tempfile
import traceback
import types
import warnings
from pathlib import Path

with tempfile.TemporaryDirectory() as folder:
    home = Path(importlib.util.find_spec("torch").origin).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run(["c++", *flags, source, "-lc10", "-ltorch_cpu", "-o", f"{folder}/gpu.so"], check=True)
    native = ctypes.PyDLL(f"{folder}/gpu.so")

import torch
import torch.distributed as dist
from triton.runtime.interpreter import GridExecutor

GPU = torch.device("cuda", 0)
INDEXING = {"index", "index_put_", "_index_put_impl_"}  # which take indices from the host too
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "unique_consecutive", "_unique2", "bincount"}
NO_NUMBERS = {"remainder", "fmod"}  # whose tensor forms get numbers from torch, but refuse them from Python
state = types.SimpleNamespace(sync_mode="default", capturing=None)


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _relabel(tensors, gpu):
    for tensor in tensors:
        native.relabel(ctypes.c_void_p(tensor._cdata), gpu)


def _callers_level():
    frames = enumerate(traceback.walk_stack(sys._getframe(1)), 1)
    return next(level for level, (frame, _) in frames if not frame.f_code.co_filename.startswith((__file__, str(home))))


def _wait(*_):
    if state.capturing is not None:
        raise RuntimeError("operation not permitted when stream is capturing")
    if state.sync_mode == "error":
        raise RuntimeError("called a synchronizing CUDA operation")
    if state.sync_mode == "warn":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=_callers_level())


def _run(op, *args, **kwargs):
    name, tensors = op._opname, list(_tensors((*args, *kwargs.values())))
    here, on_host = [x for x in tensors if x.is_cuda], [x for x in tensors if x.is_cpu and x.dim()]
    if name == "copy_":
        waits = len(here) == 1 and not any(args[2:]) and args[0].numel()
    elif name in INDEXING:
        waits = on_host or (name != "index" and any(x.dtype == torch.bool for x in _tensors(args[1])))
        on_host = [x for x in on_host if x.is_floating_point() or x is args[0]]
    else:
        waits = name in WAITING or (name == "repeat_interleave" and "output_size" not in kwargs)
    if on_host and name != "copy_":
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found cuda:0 and cpu")
    if waits:
        _wait()
    if state.capturing is not None and op._schema.is_mutable:
        return state.capturing.append(lambda: _run(op, *args, **kwargs)) or kwargs.get("out", args[0])
    if name in NO_NUMBERS:
        args = [torch.tensor(x) if isinstance(x, int | float) and "Tensor" in op._overloadname else x for x in args]
    kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
    if name in ("mm", "bmm") and isinstance(args[-1], torch.dtype):  # a form that only a GPU has
        return (args[0].to(args[2]) @ args[1].to(args[2])).to(args[2])
    _relabel(here, False)
    try:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            result = op(*args, **kwargs)
    finally:
        _relabel(here, True)
    _relabel(() if name == "copy_" else _tensors([result]), True)
    return result


_LIBRARIES = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_LIBRARIES[0].fallback(_run, "CUDA")
_LIBRARIES[1].impl("copy_", lambda *args: _run(torch.ops.aten.copy_.default, *args), "CUDA")


class Graph(list):
    def replay(self):
        for run in self:
            run()


@contextlib.contextmanager
def _capture(graph, **_):
    state.capturing = graph
    try:
        yield
    finally:
        state.capturing = None


def _launch(executor, *args, launch=GridExecutor.__call__, **kwargs):
    if state.capturing is None:
        return launch(executor, *args, **kwargs)
    return state.capturing.append(lambda: launch(executor, *args, **kwargs))


def _deep_copy(tensor, memo, usual=torch.Tensor.__deepcopy__):
    """torch's own asks the driver for a storage."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad) if tensor.is_cuda else usual(tensor, memo)


class Event:
    """Everything has always finished, so there is nothing to wait for."""

    def __init__(self, *_, **__):
        pass

    record = wait = synchronize = __init__


class Stream(Event):
    wait_stream = wait_event = Event.__init__

    def record_event(self, event=None):
        return event or Event()


def _join(backend, *args, usual=dist.init_process_group, **kwargs):
    """There is no NCCL, and a lone rank needs none: torch's fake group copies a collective's input to its output."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 (which registers the backend)

    return usual("fake", *args, **kwargs)


def _resize(storage, size, usual=torch.UntypedStorage.resize_):
    """FSDP frees and restores gathered weights in this way."""
    address, is_here = ctypes.c_void_p(storage._cdata), storage.device.type == "cuda"
    if not is_here:
        return usual(storage, size)
    native.relabel_storage(address, False)
    usual(storage, size)
    native.relabel_storage(address, True)
    return storage


torch.Tensor.pin_memory = lambda tensor, *_: (
    tensor
)  # a copy would not say that it is pinned, so FSDP would pin it again
dist.init_process_group, torch.UntypedStorage.resize_ = _join, _resize
GridExecutor.__call__, torch.Tensor.__deepcopy__ = _launch, _deep_copy
_CARD = types.SimpleNamespace(name="simulated", multi_processor_count=2, total_memory=80 << 30, uuid=0, major=9)
_ANSWERS = dict(
    is_available=True, is_bf16_supported=True, device_count=1, current_device=0, get_device_properties=_CARD,
    get_device_name=_CARD.name, memory_allocated=0, memory_reserved=0, mem_get_info=(80 << 30, 80 << 30),
    is_current_stream_capturing=False, _lazy_init=None, set_device=None, empty_cache=None,
    device=contextlib.nullcontext(), is_initialized=True, stream=contextlib.nullcontext(), current_stream=Stream(),
)  # fmt: skip
vars(torch.cuda).update(
    {name: lambda *_, answer=answer, **__: answer for name, answer in _ANSWERS.items()},
    synchronize=_wait,
    set_sync_debug_mode=lambda mode: setattr(state, "sync_mode", mode),
    Stream=Stream,
    Event=Event,
    CUDAGraph=Graph,
    graph=_capture,
    get_rng_state=lambda *_: torch.get_rng_state(),
    set_rng_state=lambda saved, *_: torch.set_rng_state(saved),
    default_generators=(torch.default_generator,),
)
