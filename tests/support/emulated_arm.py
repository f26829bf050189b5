"""Libraries built for aarch64, which this process uses as it would its own. They run under qemu-user.

Only the kernels are emulated: they work on this process's tensors, at their addresses, while the tests and the PyTorch
references run at full speed. `emulated_arm.cpp` is the other side.
"""

import ctypes
import os
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

# setarch keeps the emulator's own memory away from the addresses that this process uses.
QEMU = ["setarch", "--addr-no-randomize", "--addr-compat-layout", "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


class Emulator:
    def __init__(self, cpu):
        self._lock = threading.Lock()
        with tempfile.TemporaryDirectory() as folder, Path("/proc/self/mem").open("r+b", buffering=0) as memory:
            source, program = Path(__file__).with_suffix(".cpp"), Path(folder, "serve")
            subprocess.run(["aarch64-linux-gnu-g++", "-std=c++17", "-O2", source, "-o", program], check=True)
            self._process = subprocess.Popen(
                [*QEMU, "-cpu", cpu, program, str(memory.fileno())],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[memory.fileno()],
            )  # fmt: skip
            self.dlopen, self.dlsym = self._answer(), self._answer()

    def call(self, function, first=0, second=0):
        """Arguments are as for ctypes: integers, pointers, None or bytes."""
        arguments = [ctypes.cast(argument, ctypes.c_void_p).value or 0 for argument in (first, second)]
        with self._lock:
            os.write(self._process.stdin.fileno(), struct.pack("3Q", function, *arguments))
            return self._answer()

    def _answer(self):
        if not (answer := self._process.stdout.read(8)):
            test = os.environ.get("PYTEST_CURRENT_TEST", "its start")
            pytest.exit(f"the emulator died with status {self._process.wait()} in {test}", returncode=1)
        return struct.unpack("Q", answer)[0]


class Function(ctypes.c_void_p):
    """Its value is its address in the emulator, so it can be handed to another kernel. It returns a C int."""

    def __call__(self, *arguments):
        return ctypes.c_int(self.emulator.call(self.value, *arguments)).value


class EmulatedLibrary:
    """As much of `ctypes.CDLL` as longzoo uses."""

    def __init__(self, emulator, file):
        self._emulator, self._name = emulator, file
        self._handle = emulator.call(emulator.dlopen, os.fsencode(file), os.RTLD_NOW)
        if not self._handle:
            raise OSError(f"{file} does not load on aarch64")

    def __getattr__(self, name):
        function = Function(self._emulator.call(self._emulator.dlsym, self._handle, name.encode()))
        if not function.value:
            raise AttributeError(name)
        function.emulator = self._emulator
        setattr(self, name, function)
        return function
