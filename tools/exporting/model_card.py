"""README.md for an exported folder, in the form that the Hugging Face hub shows as a model's card.

A card is meant to be published, so it names no path, no data file and no machine.
"""

import collections
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ... import __version__
from ...models.base import LanguageModel
from ...models.formats.checkpoint import step_of
from ...models.formats.folder import CODE
from ...models.layers import Mixer
from ...train.trainer.scores import is_meaningful
from ...utils.inference import stop_strings
from ...utils.metrics import each_line
from ...utils.run_record import training_settings
from ...utils.tables import markdown_text
from ...utils.text import printable
from ...utils.tokenizer import Tokenizer

CARD = "README.md"
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_SCORES = {
    "eval_loss": "Loss, in nats per token",
    "eval_bits_per_byte": "Bits per byte",
    "eval_perplexity": "Perplexity",
    "eval_tokens": "Tokens scored",
}
_SETTINGS = {"seq_length": "Sequence length", "optimizer": "Optimiser", "learning_rate": "Peak learning rate"}


class Export(NamedTuple):
    """What a card says of the folder that it is in."""

    name: str
    format: str
    dtype: str
    origin: str  # the checkpoint, folder or hub id that was converted
    is_remote: bool = False  # whether transformers needs trust_remote_code
    files: Sequence[str] = ()  # the names of those of --import. Only a folder of remote code holds them


def run_of(origin: str) -> tuple[Path, float]:
    """The folder that would hold the run.json and the metrics of this model, and the model's step."""
    path = Path(origin).expanduser().absolute()
    if path.parent.name == "checkpoints" and re.fullmatch(r"step-\d+", path.name):
        return path.parent.parent, step_of(path)
    return path.parent if path.is_file() else path, float("inf")


def model_card(model: LanguageModel, tokenizer: Tokenizer | None, export: Export) -> str:
    run, step = run_of(export.origin)
    base = _on_the_hub(export.origin) or _on_the_hub(training_settings(run).get("model"))
    metadata = {
        "library_name": {"state-spaces": "mamba-ssm"}.get(export.format, export.format),
        "pipeline_tag": "text-generation",
        "tags": ["longzoo", model.family],
        **({"base_model": base} if base else {}),
    }
    sections = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {_text(export.name)}",
        f"A language model{f' based on {_text(base)}' if base else ''}, exported with longzoo {__version__}.",
        "## Architecture",
        _bullets(_architecture(model, tokenizer, export)),
        _training(run, step),
        "## How to load it",
        *_loading(model, export),
    ]
    return "\n\n".join(sections) + "\n"


def _architecture(model: LanguageModel, tokenizer: Tokenizer | None, export: Export) -> dict[str, Any]:
    mixers = collections.Counter(type(module).__name__ for module in model.modules() if isinstance(module, Mixer))
    reads_text = tokenizer is not None and tokenizer.reads_text
    memory = "a state of fixed size" if model.fixed_state else "a cache that grows with the text"
    return {
        "Family": model.family,
        "Parameters": sum(weight.numel() for weight in model.parameters()),
        "Blocks": len(model.blocks()),
        "Width": getattr(model, "width", None),
        "Mixers": ", ".join(f"{count} × {name}" for name, count in mixers.items()) or None,
        "Repeating pattern of layers": ", ".join(getattr(model.config, "layers", ())) or None,
        "Memory": memory if model.causal else None,
        "Vocabulary": model.vocab_size,
        "Tokenizer": "none" if not reads_text else "UTF-8 bytes" if tokenizer and tokenizer.is_bytes else "included",
        "Chat template": "included" if tokenizer and tokenizer.chat_templates else "none",
        "Weights": export.dtype,
    }


def _training(run: Path, step: float) -> str:
    """The sections on training and scores. A folder that was itself exported passes its own on."""
    update: dict[str, Any] = {}
    scored: dict[str, Any] = {}
    for line in each_line(run):
        if line["step"] <= step:
            update = line if "tokens" in line else update
            scored = line if any(key.startswith("eval_") for key in line) else scored
    if not update:
        earlier = (run / CARD).read_text("utf-8", "replace") if (run / CARD).is_file() else ""
        found = re.search(r"(?s)exported with longzoo.*?\n(## Training\n.*?)\n+## How to load it", earlier)
        return found[1] if found else "## Training\n\nIt came without a record of its training tokens or scores."
    settings = training_settings(run)
    facts = {"Training tokens": update["tokens"], "Updates": update["step"]}
    facts |= {label: settings.get(key) for key, label in _SETTINGS.items()}
    if scored and is_meaningful(scored):
        shown = {key: value for key, value in scored.items() if key.startswith("eval_") and not key.endswith("_error")}
        labelled = {_SCORES.get(key, key.removeprefix("eval_")): value for key, value in shown.items()}
        scores = f"On held-out data, after update {scored['step']:,}:\n\n{_bullets(labelled)}"
    else:
        scores = "The run has no held-out score for these weights."
    scope = "These figures are those of its last run, and leave out any training before that."
    return f"## Training\n\n{scope}\n\n{_bullets(facts)}\n\n## Scores\n\n{scores}"


def _loading(model: LanguageModel, export: Export) -> list[str]:
    name, stops = export.name, stop_strings(model)
    if export.format == "gguf":
        flags = [word for stop in stops for word in ("--reverse-prompt", stop)]
        command = shlex.join(["llama-server", "--model", f"./{name}/model.gguf", "--ctx-size", "4096", *flags])
        return ["With llama.cpp:", _code("sh", command)]
    if export.format == "state-spaces":
        lines = ["from mamba_ssm import MambaLMHeadModel", "", f"model = MambaLMHeadModel.from_pretrained({name!r})"]
        return ["With the mamba-ssm package:", _code("python", *lines)]
    files = export.files if export.is_remote or export.format == "longzoo" else ()  # a stock class needs none
    home = f"./{name}/{CODE}" if export.is_remote else "."
    imports = [word for file in files for word in ("--import", f"{home}/{file}")]
    command = shlex.join(["longzoo", "generate", "--model", f"./{name}", *imports, "--prompt", "It was"])
    sections = ["With longzoo:", _code("sh", command)]
    if export.format == "transformers":
        trust = ", trust_remote_code=True" if export.is_remote else ""
        finder = ", tokenizer=generator.tokenizer" if stops and not export.is_remote else ""  # it finds stop strings
        lines = [
            "from transformers import pipeline",
            "",
            f'generator = pipeline("text-generation", {name!r}{trust})  # this folder, or its id on the hub',
            f'print(generator("It was", max_new_tokens=40{finder})[0]["generated_text"])',
        ]
        needs = ", which needs longzoo installed to run it" if export.is_remote else ""
        sections = [f"With transformers{needs}:", _code("python", *lines), *sections]
    if files and export.is_remote:
        sections.append(f"The model's own layers are in `{CODE}/`. Loading it runs those files, so read them first.")
    elif files:
        sections.append("The files that `--import` names hold the model's own layers, and are not in this folder.")
    return sections


def _on_the_hub(name: Any) -> str | None:
    """`name`, if it is a model that was fetched from the hub, and no path."""
    from huggingface_hub import try_to_load_from_cache

    is_id = isinstance(name, str) and _HUB_ID.fullmatch(name) and not Path(name).exists()
    try:
        return name if is_id and isinstance(try_to_load_from_cache(name, "config.json"), str) else None
    except ValueError:  # the hub allows no such name
        return None


def _bullets(facts: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        return f"{value:,}" if isinstance(value, int) else f"{value:.5g}" if isinstance(value, float) else _text(value)

    return "\n".join(f"- {_text(label)}: {shown(value)}" for label, value in facts.items() if value is not None)


def _text(value: Any) -> str:
    """On one line, and with whatever Markdown would act on escaped."""
    line = markdown_text(printable(" ".join(str(value).split())))
    return line.replace("<", "&lt;").replace("#", "\\#")


def _code(language: str, *lines: str) -> str:
    """The fence is longer than any run of backticks inside it."""
    text = printable("\n".join(lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
