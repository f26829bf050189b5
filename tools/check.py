"""Check that a mixer of your own keeps the contract that training and generation rely on, and say how fast it is."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from longzoo.kernels.runtime import FallbackWarning
from longzoo.models.base import LanguageModel
from longzoo.models.contract import CHECKS, NearMiss, check_model, mixer_model
from longzoo.tools.checking.speed import describe_speed
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.config_file import read_value
from longzoo.utils.errors import UserError
from longzoo.utils.text import printable


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Check a mixer: longzoo check --import mingru.py --mixer mingru. The status is 1 if any check fails."""

    mixer: str
    """The name that it is registered under."""
    d_model: int = 32
    """The width of the two layers that are checked and timed."""
    set: tuple[str, ...] = ()
    """The mixer's options, as KEY=VALUE or, as training takes them, mixers.NAME.KEY=VALUE."""
    speed: bool = True
    """End with the time of a training step and of decoding, beside a built-in mixer's."""


def read_options(settings: Settings) -> dict[str, Any]:
    options = {}
    for change in settings.set:
        key, equals, text = change.removeprefix(f"mixers.{settings.mixer}.").partition("=")
        if not equals or not (key := key.replace("-", "_")).isidentifier():
            raise UserError(f"--set takes KEY=VALUE, where KEY is an option of {settings.mixer}, not {change!r}")
        if key == "d_model":
            raise UserError(f"give the width as --d-model {text}")
        options[key] = read_value(text)
    return options


def run_check(model: LanguageModel, name: str) -> str:
    """The line to print if the check does not fail."""
    try:
        reason = check_model(model, name).get(name)
    except NearMiss as miss:
        try:  # rounding errors shrink in float64, and mistakes stay
            with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # float64 has no kernels
                check_model(copy.deepcopy(model).double(), name)
        except AssertionError:
            raise miss from None
        return f"ok      {name}, in float64; in float32 it misses narrowly, by rounding"
    return f"skipped {name}: {reason}" if reason else f"ok      {name}"


@script
def main(argv: Sequence[str] | None = None) -> None:
    settings, failed = parse(Settings, argv), False
    model = mixer_model(settings.mixer, settings.d_model, **read_options(settings))
    for name in CHECKS:
        try:
            print(run_check(model, name), flush=True)
        except AssertionError as error:
            failed = True
            print(printable(f"FAILED  {error}"), flush=True)
    if settings.speed:
        try:
            print(f"\n{describe_speed(model, settings.mixer, settings.d_model)}")
        except Exception:
            if not failed:
                raise
            print("\nIt can't be timed until the failures above are mended.")
    if failed:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
