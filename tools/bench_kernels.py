"""Benchmark each op, forward and backward, beside its rivals."""

from collections.abc import Sequence

from longzoo.tools.benchmarks.runner import run_suite
from longzoo.utils.cli import script


@script
def main(argv: Sequence[str] | None = None) -> None:
    run_suite("kernels", argv)


if __name__ == "__main__":
    main()
