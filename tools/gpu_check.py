"""Check and time everything on a GPU, and write a report to send us."""

import importlib.util
from collections.abc import Sequence

# A module, and the package that brings it.
_NEEDS = dict(
    torch="torch", numpy="numpy", pydantic="pydantic", docstring_parser="docstring-parser", loky="loky",
    psutil="psutil", filelock="filelock", safetensors="safetensors", yaml="pyyaml", tqdm="tqdm", pyarrow="pyarrow",
    matplotlib="matplotlib", transformers="transformers", tokenizers="tokenizers",
)  # fmt: skip


def main(argv: Sequence[str] | None = None) -> None:
    """Imports nothing of ours at first, so that one message can name all that is missing."""
    if missing := [package for module, package in _NEEDS.items() if importlib.util.find_spec(module) is None]:
        raise SystemExit(f"error: packages are missing; run `pip install {' '.join(missing)}`, or bring their wheels")
    from longzoo.tools.checking.runner import check

    check(argv)


if __name__ == "__main__":
    main()
