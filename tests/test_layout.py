"""The shape of the repository."""

import ast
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
    for node in ast.walk(ast.parse((ROOT / file).read_bytes())):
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
    assert wrong == []


def test_the_list_of_packages_is_complete():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {"longzoo", "longzoo.kernels", *map(package_of, SOURCES)}


def test_train_holds_five_scripts():
    names = {file.stem for file in SOURCES if file.parts[0] == "train"}
    assert names == {"__init__", "mamba_infinite", "ramba_passkey", "amber", "d3pm", "megabyte"}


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
