"""The shape of the repository."""

import ast
import graphlib
import subprocess
import sys
import tomllib
from importlib.util import resolve_name

import pytest
from launch import ROOT

from longzoo.__main__ import main

ORDER = ["kernels", "models", "utils", "eval", "train", "tools"]
SOURCES = [file.relative_to(ROOT) for part in ORDER for file in sorted((ROOT / part).rglob("*.py"))]


def package_of(file):
    return ".".join(["longzoo", *file.parent.parts])


def imports(file):
    """All of them: those inside functions, and those for the type checker alone, too."""
    for node in ast.walk(ast.parse((ROOT / file).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package_of(file))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_point_up_the_list_only():
    later = {part: {f"longzoo.{other}" for other in ORDER[at + 1 :]} for at, part in enumerate(ORDER)}
    wrong = [
        (str(file), name)
        for file in SOURCES
        for name in imports(file)
        if ".".join(name.split(".")[:2]) in later[file.parts[0]]
    ]
    assert not wrong


def test_no_modules_import_each_other_in_a_circle():
    modules = {f"{package_of(file)}.{file.stem}".removesuffix(".__init__"): file for file in SOURCES}
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(file)} & modules.keys()
        for module, file in modules.items()
    }
    graphlib.TopologicalSorter(graph).prepare()


def test_the_list_of_packages_is_complete():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {"longzoo", "longzoo.kernels", *map(package_of, SOURCES)}


def test_importing_the_library_and_calling_it_changes_nothing_for_the_process():
    code = """
import ctypes, os, signal, threading, warnings, torch

class Info(ctypes.Structure):
    _fields_ = [(str(n), ctypes.c_size_t) for n in range(10)]

def maps_a_large_block():
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = Info
    before = getattr(libc.mallinfo2(), "4")
    libc.malloc(31 << 20)
    return getattr(libc.mallinfo2(), "4") > before

def process():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    return warnings.filters[:], handlers, dict(os.environ), torch.get_num_threads(), maps_a_large_block()

before = process()
import longzoo, longzoo.kernels.compat, longzoo.utils.bptt, longzoo.utils.data, longzoo.utils.tokenizer
for preset in ("mamba-tiny", "hybrid-tiny", "ramba-tiny", "llama-tiny"):
    model, ids = longzoo.load_model(preset), torch.zeros(1, 40, dtype=torch.int64)
    model(ids, targets=ids).loss_sum.backward()
    longzoo.generate(model, ids, 2)
assert process() == before, (process()[0], before[0])
from longzoo.utils.cli import script
script(lambda: None)()
assert before[-1] and not maps_a_large_block()  # a command does tune malloc
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_script_hides_a_module():
    scripts = {path.stem for part in ORDER[3:] for path in (ROOT / part).glob("[!_]*")}
    imported = {name.partition(".")[0] for file in SOURCES for name in imports(file)}
    assert not scripts & (imported | sys.stdlib_module_names)


def test_transformers_imports_from_inside_the_checkout():
    assert not (ROOT / "kernels/__init__.py").exists()  # transformers would take it for another package of that name
    subprocess.run([sys.executable, "-c", "from transformers import MambaForCausalLM"], cwd=ROOT, check=True)


def test_help_lists_the_commands_without_importing_torch():
    code = "import sys; from longzoo.__main__ import main; main(['--help']); assert 'torch' not in sys.modules"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    for command in ("train mamba-infinite", "eval passkey", "doctor", "prepare-data"):
        assert f"\n  {command} " in said


def test_an_unknown_command_lists_the_choices(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "gpt"])
    assert "unknown command 'gpt'; choose from amber, d3pm" in capsys.readouterr().err


@pytest.mark.parametrize(
    "file", [file for file in SOURCES if len(file.parts) == 2 and file.parts[0] in ORDER[3:]], ids=str
)
def test_every_command_has_help(file, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["longzoo"])
    group = [] if file.parts[0] == "tools" else [file.parts[0]]
    if file.stem == "__init__":
        main([*group, "--help"])
    else:
        with pytest.raises(SystemExit, match="0"):
            main([*group, file.stem, "--help"])
    assert "usage: longzoo" in capsys.readouterr().out
