"""Builds a C++ file for this processor at first use, caches the library and calls it. `native.h` is the other side."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from ...files import cache_home, publishing, write_file, writing_as

_HEADERS = Path(__file__).parent
_CPUINFO = Path("/proc/cpuinfo")
_FLAGS = ("-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi")
_REMEDY = "install g++ or clang++ (`apt install g++`, `xcode-select --install`), or point CXX at one that works"
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.bool: 3, torch.int64: 4, torch.int32: 5}
_DTYPES[torch.int8] = 6
_AXES = 5
_TENSORS = [(struct.Struct(f"{2 + _AXES + n}q{8 * (_AXES - n)}x").pack, (1,) * (_AXES - n)) for n in range(_AXES + 1)]
_ABSENT = bytes(8 * (2 + 2 * _AXES))
_INTEGER, _REAL = struct.Struct("q"), struct.Struct("d")

Argument = Tensor | int | float | None


class BuildError(RuntimeError):
    """The native kernels cannot be built or loaded. The message gives the remedy."""


class Library:
    """One C++ file, whose entry points are declared with `ENTRY` and take one struct of arguments.

    `included` are the files that it includes, apart from this folder's headers.
    """

    def __init__(self, source: Path, *included: Path) -> None:
        self.source, self._included = source, included
        self._loaded: ctypes.CDLL | None = None

    def load(self) -> ctypes.CDLL:
        if self._loaded is None:
            library = _load(self.source, *self._included)
            library.share_pool(torch_pool())
            self._loaded = library
        return self._loaded

    @property
    def lanes(self) -> int:
        """Floats per vector."""
        return int(self.load().lanes())

    def call(self, name: str, *arguments: Argument) -> None:
        """Run an entry point on torch's threads. The caller answers for shapes and strides."""
        if getattr(self.load(), name)(pack(*arguments), torch.get_num_threads()):
            raise MemoryError(f"{name} could not allocate its working memory")


def pack(*arguments: Argument) -> bytes:
    """A C struct: a tensor or None becomes a `Tensor`, an int or bool an `Index` and a float a `double`."""
    fields = []
    for value in arguments:
        if value is None:
            fields.append(_ABSENT)
        elif not isinstance(value, Tensor):
            fields.append((_REAL if isinstance(value, float) else _INTEGER).pack(value))
        elif (pointer := value.data_ptr()) or not value.numel():
            layout, ones = _TENSORS[len(strides := value.stride())]
            fields.append(layout(pointer, _DTYPES[value.dtype], *value.shape, *ones, *strides))
        else:
            shape = tuple(value.shape)
            raise ValueError(f"a tensor of shape {shape} has no memory; is it a shard that was not gathered?")
    return b"".join(fields)


def rows(tensor: Tensor | None) -> Tensor | None:
    """`tensor` with a last axis that vector loads can read. Slices of a wider projection are not copied."""
    if tensor is None or tensor.stride(-1) == 1 or tensor.shape[-1] == 1:
        return tensor
    return tensor.contiguous()


def matrix(tensor: Tensor | None) -> Tensor | None:
    """`rows`, with all the leading axes as one."""
    return None if tensor is None else rows(tensor.reshape(-1, tensor.shape[-1]))


def floats(tensor: Tensor | None) -> Tensor | None:
    """A small tensor as contiguous float32."""
    if tensor is None or (tensor.dtype is torch.float32 and tensor.is_contiguous()):
        return tensor
    return tensor.float().contiguous()


def cache_folder() -> Path:
    return cache_home() / "kernels"


@functools.cache
def processor() -> str:
    """The maker, model and instruction sets of this CPU: what code built for it depends on."""
    keys = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features", "isa", "cpu")
    try:
        with _CPUINFO.open() as file:
            first = [line.split(":", 1) for line in iter(lambda: file.readline().strip(), "")]
        details = [" ".join(line[-1].split()) for line in first if line[0].strip() in keys]
    except OSError:
        details = [processor_name() or platform.node()]  # an unknown processor shares nothing with other machines
    return " ".join([platform.system(), platform.machine(), *details])


def processor_name() -> str:
    """What the processor calls itself, such as "Apple M2", or "" if the system does not say."""
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", _CPUINFO.read_text()):
            return found[1]
    sysctl = shutil.which("sysctl") or "/usr/sbin/sysctl"
    with contextlib.suppress(OSError):
        return subprocess.run([sysctl, "-n", "machdep.cpu.brand_string"], capture_output=True, text=True).stdout.strip()
    return ""


def load_generated(name: str, source: str) -> ctypes.CDLL:
    """The library of C++ that was written at run time. It may include this folder's headers."""
    with tempfile.TemporaryDirectory(prefix="longzoo-") as folder:
        (file := Path(folder, f"{name}.cpp")).write_text(source, "utf-8")
        return _load(file)


def _load(source: Path, *included: Path) -> ctypes.CDLL:
    texts = [path.read_text("utf-8") for path in (source, *included, *sorted(_HEADERS.glob("*.h")))]
    key = repr((texts, _flags(), os.environ.get("CXX"), processor(), platform.libc_ver()))
    name = f"{source.stem}-{hashlib.sha256(key.encode()).hexdigest()[:20]}.so"
    try:
        return _open_or_build(source, cache_folder() / name)
    except OSError:
        pass  # a cache that is read-only, full or mounted noexec costs a build per process, not the fast path
    try:
        with tempfile.TemporaryDirectory(prefix="longzoo-", ignore_cleanup_errors=True) as folder:
            return _open_or_build(source, Path(folder) / name)
    except OSError as error:
        raise BuildError(f"{error}; point LONGZOO_CACHE at a folder where programs may be written and run") from error


def _open_or_build(source: Path, target: Path) -> ctypes.CDLL:
    try:
        return _open(target)
    except OSError:
        target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")), writing_as(None):
        try:
            return _open(target)  # another rank built it while this one waited
        except OSError:
            with publishing(target) as draft:
                _compile(source, draft)
            write_file(target.with_suffix(".sha256"), _digest(target))
            return _open(target)


def _open(library: Path) -> ctypes.CDLL:
    """The loader does not notice most damage, which then kills the process or changes its results."""
    if library.with_suffix(".sha256").read_bytes() != _digest(library):
        raise OSError(f"{library} is damaged")
    return ctypes.CDLL(str(library))


def _digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).hexdigest().encode()


def _flags() -> list[str]:
    chosen = shlex.split(os.environ.get("LONGZOO_CXXFLAGS", ""))
    native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    return [*_FLAGS, *([] if any(flag.startswith(("-march=", "-mcpu=")) for flag in chosen) else [native]), *chosen]


def _compile(source: Path, target: Path) -> None:
    chosen = shlex.split(os.environ.get("CXX", ""))
    compiler = chosen or [name for name in ("c++", "g++", "clang++") if shutil.which(name)][:1]
    if not compiler or not shutil.which(compiler[0]):
        raise BuildError(f"no C++ compiler was found{f' at CXX={chosen[0]}' if chosen else ''}; {_REMEDY}")
    command = [*compiler, *_flags(), f"-I{_HEADERS}", str(source), "-o", str(target)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode or not target.exists():
        errors = [line.split("error:", 1)[1].strip() for line in result.stderr.splitlines() if "error:" in line]
        detail = errors[0] if errors else f"exit status {result.returncode}"
        raise BuildError(f"{compiler[0]} could not build them ({detail}); {_REMEDY}")


def torch_pool() -> ctypes.c_void_p:
    """The entry to the OpenMP runtime that torch loaded, or null. A second pool would spin against torch's."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p)
    except (OSError, AttributeError):
        return ctypes.c_void_p()
