"""Turn a checkpoint into a model folder, or a model into another format.

python tools/convert.py --model runs/amber-demo --step 200 --output-dir amber-200
python tools/convert.py --model state-spaces/mamba-130m --format transformers --output-dir mamba-hf
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from longzoo.files import publishing, spelled, write_file, write_json
from longzoo.models.base import LanguageModel, named_weights
from longzoo.models.formats.checkpoint import list_checkpoints, step_of
from longzoo.models.formats.folder import GENERATION_CONFIG
from longzoo.models.formats.mamba import StateSpacesFormat
from longzoo.models.formats.stock import TransformersFormat
from longzoo.models.loading import load_model
from longzoo.models.plan import ModelPlan
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.errors import UserError
from longzoo.utils.inference import fitting_tokenizer, name_special_tokens
from longzoo.utils.text import printable


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Turn a checkpoint into a model folder, or a model into another format."""

    model: str
    """A run folder, one of its checkpoints, or anything that load_model takes."""
    output_dir: Path
    """A new or empty folder."""
    step: int | None = None
    """Which checkpoint of a run. Default: the newest."""
    format: Literal["longzoo", "transformers", "state-spaces"] = "longzoo"
    """The last two have no delta_ratio, so a Mamba's is folded into its weights."""
    tokenizer: str | None = None
    """Add this tokenizer to a model that has none."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"


def read_source(source: str, step: int | None) -> tuple[LanguageModel, str]:
    """The model, and where it came from."""
    saved = {step_of(folder): folder for folder in list_checkpoints(Path(source).expanduser())}
    if step is not None and step not in saved:
        raise UserError(f"{source} has no checkpoint of step {step}; it has {', '.join(map(str, saved)) or 'none'}")
    origin = str(saved[max(saved) if step is None else step]) if saved else source
    return load_model(origin), origin


def settle_tokenizer(model: LanguageModel, name: str | None) -> None:
    try:
        tokenizer = fitting_tokenizer(name, model)
    except UserError:
        if name:
            raise
        return  # the model's own is copied even if it cannot be loaded here
    name_special_tokens(model, tokenizer)
    if name or not model.tokenizer_files:
        model.tokenizer_files = tokenizer.files()


def for_transformers(model: LanguageModel) -> LanguageModel:
    """`model`, or an equal one with its delta_ratio folded into the weights."""
    if not isinstance(model, TransformersFormat) or "architectures" not in model.export_config():
        raise UserError(f"transformers has no model like this {model.family}; use --format longzoo")
    if (key := model.unsupported_key()) is None:
        return model
    if key != "delta_ratio" or not isinstance(model, StateSpacesFormat):
        raise UserError(f"transformers would ignore this {model.family}'s {key}; use --format longzoo")
    plan = ModelPlan.fresh(type(model), dataclasses.replace(model.config, delta_ratio=1.0))
    folded = plan.build(model.folded_weights().__getitem__)
    folded.inherit(model)
    return folded


def write_state_spaces(model: Any, folder: Path, dtype: torch.dtype) -> None:
    if not hasattr(model, "to_state_spaces"):
        raise UserError(
            f"state-spaces' format holds Mamba, Mamba-2 and Mamba-3, not {model.family}; use --format longzoo"
        )
    config, weights = model.to_state_spaces()
    cast = {id(weight): _cast(name, weight, dtype) for name, weight in weights.items()}  # tied weights stay one
    torch.save({name: cast[id(weight)] for name, weight in weights.items()}, folder / "pytorch_model.bin")
    for name, content in model.tokenizer_files.items():
        write_file(folder / name, content)
    if model.generation_config:
        write_json(folder / GENERATION_CONFIG, spelled(model.generation_config))
    write_json(folder / "config.json", config)


def _cast(name: str, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    cast = weight.detach().to(dtype if weight.is_floating_point() else weight.dtype)
    if (cast.isinf() & weight.isfinite()).any():
        raise UserError(f"{name} is too large for {dtype}; use --dtype bfloat16 or float32")
    return cast


@script
def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, argv, aliases={"m": "model"})
    target, dtype = settings.output_dir.expanduser().resolve(), getattr(torch, settings.dtype)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"--output-dir {settings.output_dir} exists and is not an empty folder; choose another")
    model, origin = read_source(settings.model, settings.step)
    settle_tokenizer(model, settings.tokenizer)
    if settings.format == "transformers":
        model = for_transformers(model)
    with publishing(target, folder=True) as draft:
        if settings.format == "state-spaces":
            write_state_spaces(model, draft, dtype)
        else:
            model.save_weights(draft, {name: _cast(name, weight, dtype) for name, weight in named_weights(model)})
    print(printable(f"Wrote {origin} ({model.family}) to {settings.output_dir} in the {settings.format} format"))


if __name__ == "__main__":
    main()
