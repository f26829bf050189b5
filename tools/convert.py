"""Turn a checkpoint into a model folder, or a model into another format.

python tools/convert.py --model runs/amber-demo --step 200 --output-dir amber-200
python tools/convert.py --model state-spaces/mamba-130m --format transformers --output-dir mamba-hf
python tools/convert.py --model runs/chat --format gguf --dtype q8_0 --output-dir chat-gguf
"""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from longzoo.files import publishing, spelled, write_file, write_json
from longzoo.models.base import LanguageModel, named_weights
from longzoo.models.errors import ModelError
from longzoo.models.formats.checkpoint import list_checkpoints, step_of
from longzoo.models.formats.folder import CODE, GENERATION_CONFIG
from longzoo.models.loading import load_model, plan_model
from longzoo.tools.exporting.gguf_file import write_gguf
from longzoo.tools.exporting.model_card import CARD, Export, model_card, run_of
from longzoo.tools.exporting.stock_model import as_stock
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.errors import UserError
from longzoo.utils.inference import banned_ids, fitting_tokenizer, name_special_tokens
from longzoo.utils.run_record import digest, read_record, training_settings
from longzoo.utils.text import printable, without_surrogates
from longzoo.utils.tokenizer import Tokenizer
from longzoo.utils.user_code import find_sources, running_copies


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Turn a checkpoint into a model folder, or a model into another format."""

    model: str
    """A run folder, one of its checkpoints, or anything that load_model takes."""
    output_dir: Path
    """A new or empty folder."""
    step: int | None = None
    """Which checkpoint of a run. Default: the newest."""
    format: Literal["longzoo", "transformers", "gguf", "state-spaces"] = "longzoo"
    """transformers takes any causal model, and gguf those that llama.cpp runs."""
    tokenizer: str | None = None
    """Add this tokenizer to a model that has none."""
    dtype: Literal["float32", "bfloat16", "float16", "q8_0"] = "float32"
    """q8_0 is llama.cpp's type of 8 bits."""
    import_: tuple[Path, ...] = ()
    """The Python files that register the model's own layers. If transformers needs them, they are exported too."""


def read_source(source: str, step: int | None) -> tuple[LanguageModel, str]:
    """The model, and where it came from."""
    saved = {step_of(folder): folder for folder in list_checkpoints(Path(source).expanduser())}
    if step is not None and step not in saved:
        raise UserError(f"{source} has no checkpoint of step {step}; it has {', '.join(map(str, saved)) or 'none'}")
    origin = str(saved[max(saved) if step is None else step]) if saved else source
    return load_model(origin), origin


def settle_tokenizer(model: LanguageModel, name: str | None, is_needed: bool) -> Tokenizer | None:
    try:
        tokenizer = fitting_tokenizer(name, model)
    except UserError:
        if name or is_needed:
            raise
        return None  # the model's own is copied even if it cannot be loaded here
    name_special_tokens(model, tokenizer)
    if name or not model.tokenizer_files:
        model.tokenizer_files = tokenizer.files()
    return tokenizer.for_model(model)


def collect_code(files: Sequence[Path], run: Path) -> tuple[list[str], dict[str, bytes]]:
    """The names of the files of --import, and by name their content and that of the user's files that they import."""
    code = find_sources(files, [])
    names = {content: name for name, content in code.items()}
    trained = (read_record(run) or {}).get("code")
    if isinstance(trained, dict):  # an old record does not know its code
        for name in sorted(name for name in trained.keys() & code.keys() if digest(code[name]) != trained[name]):
            warning = f"warning: {name} has changed since training; the run's copies are in {run / CODE}"
            print(printable(warning), file=sys.stderr)
    return list(dict.fromkeys(names[file.expanduser().read_bytes()] for file in files)), code


def write_for_remote_code(
    model: LanguageModel, tokenizer: Tokenizer | None, folder: Path, dtype: str, files: Sequence[str]
) -> None:
    """`folder` already holds the user's code."""
    from longzoo.utils.remote_code import write_remote_folder  # late, as it brings transformers' models

    if tokenizer and tokenizer.reads_text:  # transformers then ends where we do, and never draws what we never do
        banned = sorted({*banned_ids(tokenizer, model), *model.reserved_ids})
        ids = {"eos_token_id": tokenizer.end_ids, "suppress_tokens": banned}
        model.generation_config = {key: value for key, value in ids.items() if value} | model.generation_config
    write_remote_folder(folder, model, _cast_all(model, dtype), files)
    try:
        with running_copies(folder / CODE, files):
            plan_model(folder)
    except (UserError, ModelError) as error:
        reason = str(error).replace(f"{folder}/", "").removeprefix(f"{folder}: ")
        raise UserError(f"the model does not load from the exported files alone: {reason}") from error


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


def _cast_all(model: LanguageModel, dtype: str) -> dict[str, torch.Tensor]:
    """The weights in `dtype`, but for those that a layer keeps in float32, such as a router's bias."""
    modules = model.named_modules()
    exempt = {f"{name}.{own}" for name, module in modules for own in getattr(module, "keeps_float32", ())}
    return {name: x if name in exempt else _cast(name, x, getattr(torch, dtype)) for name, x in named_weights(model)}


@script
def main(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, argv, aliases={"m": "model"})
    target = s.output_dir.expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"--output-dir {s.output_dir} exists and is not an empty folder; choose another")
    if s.dtype == "q8_0" and s.format != "gguf":
        raise UserError("--dtype q8_0 is llama.cpp's, so it needs --format gguf")
    model, origin = read_source(s.model, s.step)
    if s.format == "transformers" and not model.causal:
        raise UserError(f"transformers takes causal models, and a {model.family} is not one; use --format longzoo")
    tokenizer = settle_tokenizer(model, s.tokenizer, is_needed=s.format == "gguf")
    run, _ = run_of(origin)
    context_length = max(2048, training_settings(run).get("seq_length") or 0)
    stock = as_stock(model, context_length) if s.format in ("transformers", "gguf") else None
    is_remote = s.format == "transformers" and stock is None
    model = stock or model
    files, code = collect_code(s.import_, run) if is_remote else ([file.name for file in s.import_], {})
    with publishing(target, folder=True) as draft:
        for name, content in code.items():
            write_file(draft / CODE / name, content)
        if s.format == "gguf":
            write_gguf(draft / "model.gguf", model, tokenizer, s.dtype, without_surrogates(target.name))
        elif s.format == "state-spaces":
            write_state_spaces(model, draft, getattr(torch, s.dtype))
        elif is_remote:
            write_for_remote_code(model, tokenizer, draft, s.dtype, files)
        else:
            model.save_weights(draft, _cast_all(model, s.dtype))
        export = Export(target.name, s.format, s.dtype, origin, is_remote, files)
        write_file(draft / CARD, model_card(model, tokenizer, export))
    print(printable(f"Wrote {origin} ({model.family}) to {s.output_dir} in the {s.format} format"))
    if is_remote:
        print("No class of transformers computes it, so load it with trust_remote_code=True and longzoo installed")


if __name__ == "__main__":
    main()
