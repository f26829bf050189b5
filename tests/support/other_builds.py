"""A pytest plugin, for `make test-builds`: the tests use native kernels from another compiler, or for aarch64.

With `--all-kernels` the run also fails if it leaves out a C++ file under kernels/, or a function that one exports. So a
kernel that does not build, and falls back to its reference, cannot pass for one that was checked.
"""

import ctypes
import os
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
from emulated_arm import EmulatedLibrary, Emulator

KERNELS = Path(__file__).resolve().parents[2] / "kernels"


class Build(NamedTuple):
    compiler: str
    flags: str = ""
    qemu_cpu: str | None = None


BUILDS = {
    "clang": Build("clang++"),
    # The least that any aarch64 has, and what a Mac's compiler makes for an M1, which has dot products.
    "arm-gcc": Build("aarch64-linux-gnu-g++", "-march=armv8-a", "cortex-a53"),
    "arm-clang": Build("clang++ --target=aarch64-linux-gnu", "-mcpu=apple-m1", "max,sve=off"),
}


def pytest_addoption(parser):
    parser.addoption("--build", choices=BUILDS, required=True)
    parser.addoption("--all-kernels", action="store_true")


def pytest_configure(config):
    from longzoo.kernels.runtime import native

    build, usage = BUILDS[config.option.build], Usage()
    load = native._load
    if build.qemu_cpu:
        native.ctypes = SimpleNamespace(CDLL=partial(EmulatedLibrary, Emulator(build.qemu_cpu)))
        native.processor = lambda: f"Linux aarch64 {build.qemu_cpu}"
        native.torch_pool = ctypes.c_void_p  # torch's OpenMP is x86 code, so the kernels start threads of their own

    def load_build(source, *included):
        """A test's own settings win. The environment is changed only here, since child processes have no emulator."""
        settings = {"CXX": build.compiler, "LONGZOO_CXXFLAGS": build.flags}
        with mock.patch.dict(os.environ, settings | dict(os.environ)):
            return usage.watch(source, load(source, *included))

    native._load = load_build
    if config.option.all_kernels:
        config.pluginmanager.register(usage)


class Usage:
    """Which files were built, and which of their functions were asked for."""

    def __init__(self):
        self.libraries = []

    def watch(self, source, library):
        self.libraries.append((source.resolve(), library))
        return library

    def left_out(self):
        ours = [(source, library) for source, library in self.libraries if KERNELS in source.parents]
        files = set(KERNELS.rglob("*.cpp")) - {source for source, _ in ours}
        # A library keeps each function that it has looked up as an attribute.
        asked = {name for _, library in ours for name in vars(library)}
        asked.add("lanes")  # no kernel: it tells the tests of x86's instruction sets how wide a vector is
        functions = {name for _, library in ours for name in exported(library._name)} - asked
        return sorted(str(file.relative_to(KERNELS)) for file in files) + sorted(functions)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session):
        result = yield
        if missing := self.left_out():
            session.shouldfail = f"no test ran {', '.join(missing)}"  # which pytest prints, unlike the exception
            raise session.Failed(session.shouldfail)
        return result


def exported(library):
    """Its C functions."""
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True).splitlines()
    return [name for _, kind, name in map(str.split, symbols) if kind == "T" and not name.startswith("_")]
