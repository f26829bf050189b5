"""Check that a mixer or an MLP of your own keeps the contract that training and generation rely on, and time it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from longzoo.models.base import LanguageModel
from longzoo.models.contract import CHECKS, NearMiss, check_model, in_float64, mixer_model, mlp_model
from longzoo.tools.checking.speed import describe_speed
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.config_file import read_value
from longzoo.utils.errors import UserError
from longzoo.utils.text import printable


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Check a layer: longzoo check --import mingru.py --mixer mingru. The status is 1 if any check fails."""

    mixer: str | None = None
    """The name that a mixer is registered under."""
    mlp: str | None = None
    """The name of an MLP to check instead."""
    d_model: int = 32
    """The width of the two layers that are checked and timed."""
    set: tuple[str, ...] = ()
    """Its options, as KEY=VALUE or, as training takes them, mixers.NAME.KEY=VALUE or mlp_options.KEY=VALUE."""
    speed: bool = True
    """End with the time of a training step and of decoding, beside a built-in layer's."""


def read_options(settings: Settings) -> dict[str, Any]:
    options, prefix = {}, "mlp_options." if settings.mlp else f"mixers.{settings.mixer}."
    for change in settings.set:
        key, equals, text = change.removeprefix(prefix).partition("=")
        if not equals or not (key := key.replace("-", "_")).isidentifier():
            name = settings.mlp or settings.mixer
            raise UserError(f"--set takes KEY=VALUE, where KEY is an option of {name}, not {change!r}")
        if key == "d_model":
            raise UserError(f"give the width as --d-model {text}")
        options[key] = read_value(text)
    return options


def run_check(model: LanguageModel, name: str) -> str:
    """The line to print if the check does not fail."""
    try:
        reason = check_model(model, name).get(name)
    except NearMiss as miss:
        try:
            in_float64(model, name)
        except AssertionError:
            raise miss from None
        return f"ok      {name}, in float64; in float32 it misses narrowly, by rounding"
    return f"skipped {name}: {reason}" if reason else f"ok      {name}"


@script
def main(argv: Sequence[str] | None = None) -> None:
    settings, failed = parse(Settings, argv), False
    if (layer := settings.mixer or settings.mlp) is None or (settings.mixer and settings.mlp):
        raise UserError("name the layer to check, with either --mixer NAME or --mlp NAME")
    model = (mlp_model if settings.mlp else mixer_model)(layer, settings.d_model, **read_options(settings))
    for name in CHECKS:
        try:
            print(run_check(model, name), flush=True)
        except AssertionError as error:
            failed = True
            print(printable(f"FAILED  {error}"), flush=True)
    if settings.speed:
        try:
            print(f"\n{describe_speed(model, layer, settings.d_model, is_mlp=bool(settings.mlp))}")
        except Exception:
            if not failed:
                raise
            print("\nIt can't be timed until the failures above are mended.")
    if failed:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
