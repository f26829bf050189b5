"""Check that a mixer of your own keeps the contract that training and generation rely on."""

from collections.abc import Sequence
from dataclasses import dataclass

from longzoo.models.contract import CHECKS, check_model, mixer_model
from longzoo.utils.cli import parse, script
from longzoo.utils.text import printable


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Check a mixer: longzoo check --import mingru.py --mixer mingru. The status is 1 if any check fails."""

    mixer: str
    """The name that it is registered under."""
    d_model: int = 32


@script
def main(argv: Sequence[str] | None = None) -> None:
    settings, failed = parse(Settings, argv), False
    model = mixer_model(settings.mixer, settings.d_model)
    for name in CHECKS:
        try:
            check_model(model, name)
            print(f"ok      {name}")
        except AssertionError as error:
            failed = True
            print(printable(f"FAILED  {error}"))
    if failed:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
