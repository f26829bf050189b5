"""The `longzoo` command. It finds the scripts by their files, so that `--help` imports none of them."""

import ast
import gc
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from . import __version__


def _commands() -> dict[tuple[str, ...], Path]:
    root = Path(__file__).parent
    scripts = {
        (*prefix, file.stem.replace("_", "-")): file
        for folder, prefix in (("train", ["train"]), ("eval", ["eval"]), ("tools", []))
        for file in sorted((root / folder).glob("[!_.]*.py"))
    }
    return scripts | {("distill",): scripts["train", "distill"]}


def _usage(commands: dict[tuple[str, ...], Path]) -> str:
    lines = ["usage: longzoo COMMAND [FLAGS]    (longzoo COMMAND --help lists the flags)", ""]
    for words, file in commands.items():
        summary = (ast.get_docstring(ast.parse(file.read_bytes())) or "").partition("\n")[0]
        lines.append(f"  {' '.join(words):<22}{summary}")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    words, commands = list(sys.argv[1:] if argv is None else argv), _commands()
    typed = tuple(word.replace("_", "-") for word in words[:2])
    for command, file in commands.items():
        if typed[: len(command)] == command:
            sys.argv[0] = f"longzoo {' '.join(command)}"
            module = importlib.import_module(f".{file.parent.name}.{file.stem}", __package__)
            if argv is None:
                # What has been imported lives as long as the process, and searching it for garbage takes a second.
                gc.freeze()
            module.main(words[len(command) :])
            return
    group = {command: file for command, file in commands.items() if command[:1] == typed[:1]}
    rest = words[1:] if group else words
    if words == ["--version"]:
        print(f"longzoo {__version__}")
    elif not rest or rest[0] in ("-h", "--help"):
        print(_usage(group or commands))
    else:
        choices = ", ".join(dict.fromkeys(command[1 if group else 0] for command in group or commands))
        print(f"error: unknown command {rest[0]!r}; choose from {choices}", file=sys.stderr)
        raise SystemExit(2)


if __name__ == "__main__":
    main()
