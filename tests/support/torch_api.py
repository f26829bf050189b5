"""What the installed torch has and the oldest that we support lacks, read from their sources and stubs.

    pip download --no-deps torch==2.11.0
    python tests/support/torch_api.py torch-2.11.0-*.whl

writes `RECORD`. An entry is a name or `name(keyword)`, after a dot if it is a tensor's or a module's.
"""

import ast
import lzma
import re
import sys
import zipfile
from pathlib import Path

import torch

RECORD = Path(__file__).parents[1] / "newer_torch_api.txt.xz"
SOURCE = re.compile(r"torch/(?!_dynamo|_inductor|_export|testing|onnx|ao/|fx/|_vendor|_refs|_decomp).*\.pyi?$")


def defined(sources):
    names = set()
    for path, text in sources:
        names |= {*Path(path).with_suffix("").parts}
        for owner in ast.walk(ast.parse(text)):
            kind = getattr(owner, "name", "")
            for node in owner.body if isinstance(owner, ast.Module | ast.ClassDef | ast.If | ast.Try) else ():
                if isinstance(node, ast.FunctionDef):
                    name = kind if node.name == "__init__" else node.name
                    own = {name, *(f"{name}({x.arg})" for x in node.args.args + node.args.kwonlyargs)}
                else:
                    targets = getattr(node, "targets", [getattr(node, "target", node)])
                    own = {getattr(x, "id", None) or getattr(x, "name", "") for x in targets}
                names |= own | {f".{name}" for name in own if kind in ("Tensor", "TensorBase", "Module")}
    return names


def used(text):
    """Names that are reached from an import of torch's, and the attributes of any other object."""
    nodes, roots = list(ast.walk(ast.parse(text))), set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if (path := f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split("."))[0] == "torch":
                roots.add(alias.asname or alias.name.partition(".")[0])
                yield from path
    for node in nodes:
        target = getattr(node, "func", node) if isinstance(node, ast.Call | ast.Attribute) else None
        if isinstance(target, ast.Attribute | ast.Name):
            root, *rest = ast.unparse(target).split(".")
            name = (rest or [root])[-1] if root in roots else f".{rest[-1]}" if rest else ""
            yield from (name, *(f"{name}({keyword.arg})" for keyword in getattr(node, "keywords", ())))


if __name__ == "__main__":
    wheel, home = zipfile.ZipFile(sys.argv[1]), Path(torch.__file__).parents[1]
    old = defined((name, wheel.read(name)) for name in filter(SOURCE.match, wheel.namelist()))
    files = filter(SOURCE.match, (str(file.relative_to(home)) for file in home.glob("torch/**/*")))
    new = defined((name, (home / name).read_bytes()) for name in files)
    RECORD.write_bytes(lzma.compress("\n".join([torch.__version__.split("+")[0], *sorted(new - old)]).encode()))
