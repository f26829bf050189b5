"""From each model's flags to what its runs are to be. Mistakes are found here, before any model trains."""

import contextlib
import dataclasses
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...train.config.settings import BUDGETS
from ...train.lm import LanguageModelling, Settings
from ...train.trainer.preparation import set_up
from ...train.trainer.resolve import Resolved, resolve
from ...utils.errors import UserError
from ...utils.flags import declarations
from ...utils.ranks import Ranks
from ...utils.run_record import Record, digest
from ...utils.user_code import find_sources
from .matching import TOLERATED, resize, updates_for
from .sweep_file import blaming

VALIDATIONS = 10  # of each run, for its curve
# Unless `eval_tokens` is given, a validation reads this share of the baseline's training tokens, but no fewer than so
# many. All of them together then cost about a fifth of the training.
VALIDATED_SHARE, FEWEST_VALIDATED = 1 / 16, 2**15

Flags = Mapping[str, Any]


@dataclass(frozen=True)
class Entrant:
    """A model of the sweep, matched to the baseline."""

    name: str
    flags: Flags  # of `train lm`, but for the rate, the seed and the folder
    record: Record  # what each run's run.json is to say of the model, the data and the code
    digest: str  # of all that decides its results, but for the rate and the seed
    resized: Mapping[str, int]  # the change to its config, for `match: parameters`
    tokens: int
    flops: float
    flops_estimated: bool

    @property
    def parameters(self) -> int:
        return int(self.record["parameters"])


def plan_sweep(models: Mapping[str, Flags], match: str, folder: Path) -> list[Entrant]:
    """The first model is the baseline. This reads the data, but allocates no model and needs no GPU."""
    entrants: list[Entrant] = []
    imports = [file for flags in models.values() for file in flags.get("import_", ())]
    for name, flags in models.items():
        with blaming(f"the model {name!r}"), contextlib.redirect_stdout(io.StringIO()):  # each run says it again
            entrant = _plan(name, {**flags, "output_dir": folder}, match, entrants[0] if entrants else None)
            _require_own_imports(entrant, imports)
            entrants.append(entrant)
            _require_same_test(entrant, entrants[0])
    return entrants


def _plan(name: str, flags: dict[str, Any], match: str, baseline: Entrant | None) -> Entrant:
    resized = _match_size(flags, baseline.parameters) if baseline and match == "parameters" else {}
    flags = _changed(flags, resized) | {"final_test": True}
    recipe, resolved = _recipe(flags)
    record, s = set_up(recipe, resolved).record, recipe.settings
    per_update, flops_per_token = s.rows_per_step * s.row_length, recipe.plan.flops_per_token(s.seq_length)

    steps = recipe.total_steps
    if baseline:
        wanted = baseline.flops / flops_per_token if match == "flops" else baseline.tokens
        steps = updates_for(wanted, per_update)
        if steps > (available := recipe.parts.rows.available_steps() or steps):
            raise UserError(
                f"it takes {steps:,} updates to match the baseline's {match}, and its epochs end after {available:,}; "
                "leave out epochs, or lower the budget"
            )

    defaults: dict[str, Any] = {"eval_every": -(-steps // VALIDATIONS)}
    if s.task is None:
        tokens = baseline.tokens if baseline else steps * per_update
        defaults |= {"sample_tokens": 0, "eval_tokens": max(FEWEST_VALIDATED, int(VALIDATED_SHARE * tokens))}
    defaults |= {key: getattr(s, key) for key in (*defaults, "eval_tokens") if key in resolved.given}
    flags = {key: value for key, value in flags.items() if key not in (*BUDGETS, "output_dir")}
    flags |= defaults | {"max_steps": steps}
    return Entrant(
        name, flags, record, _digest(recipe, record, flags), resized, tokens=steps * per_update,
        flops=steps * per_update * flops_per_token, flops_estimated=record["flops_estimated"],
    )  # fmt: skip


def _recipe(flags: Flags) -> tuple[LanguageModelling, Resolved[Settings]]:
    resolved = resolve(LanguageModelling, {**flags, "device": "cpu"}, Ranks())
    return LanguageModelling(resolved.settings, resolved.ranks, torch.device("meta")), resolved


def _changed(flags: Flags, sizes: Mapping[str, int]) -> dict[str, Any]:
    kept = [word for word in flags.get("set", ()) if word.partition("=")[0] not in sizes]
    return {**flags, "set": (*kept, *(f"{key}={size}" for key, size in sizes.items()))}


def _match_size(flags: Flags, target: int) -> dict[str, int]:
    def count(sizes: Mapping[str, int]) -> int:
        return sum(x.numel() for x in _recipe(_changed(flags, sizes))[0].plan.model.parameters())

    if not (plan := _recipe(flags)[0].plan).pretrained:
        return resize(plan.model.config, count, target)
    if abs(count({}) / target - 1) > TOLERATED:
        raise UserError(f"it is trained already, so it cannot be resized to {target:,} parameters; use `match: flops`")
    return {}


def _digest(recipe: LanguageModelling, record: Record, flags: Flags) -> str:
    """Values that are the default are left out, so that a new setting in a later release does not change it."""
    declared, config = declarations(Settings), recipe.plan.model.config
    settings = {name: value for name, value in _chosen(recipe.settings).items() if declared[name].is_compared}
    facts = [
        settings | {name: flags.get(name) for name in ("max_steps", "eval_tokens")},
        [record["model"]["family"], {name: record["model"][name] for name in _chosen(config)}],
        [record["start"], record["data"], sorted(record["code"].values())],
        record["trunk"] and [record["trunk"]["id"], record["trunk"]["step"]],
    ]
    return digest(facts)[:8]


def _chosen(values: Any) -> dict[str, Any]:
    found = {field.name: (getattr(values, field.name), field.default) for field in dataclasses.fields(values)}
    return {name: value for name, (value, default) in found.items() if value not in (default, {})}


def _require_own_imports(entrant: Entrant, imports: Sequence[Path]) -> None:
    """All models' files have run in this process, but a run on a cluster runs only its own."""
    own, every = (find_sources(files, ()) for files in (entrant.flags.get("import_", ()), imports))
    borrowed = {*entrant.record["code"].values()} - {*map(digest, own.values())}
    if names := [name for name, content in every.items() if digest(content) in borrowed]:
        raise UserError(
            f"it uses {names[0]}, which only another model imports.\n"
            "If it should, import the file under settings. If not, give that file's layer a name of its own."
        )


def _require_same_test(entrant: Entrant, baseline: Entrant) -> None:
    def test(own: Entrant) -> dict[str, Any]:
        data, s = own.record["data"], own.record["settings"]
        windows = s["bptt_windows" if "task" in data else "eval_windows"]
        return {
            "task": data.get("task"),
            "tokenizer": None if "task" in data else data["tokenizer"],
            "held-out data": data.get("validation data"),
            "length of the scored rows": s["seq_length"] * windows,
            "document_resets": own.record["has_masks"] and s["document_resets"] is not False,  # which packs the rows
            "eval_tokens": own.flags.get("eval_tokens"),
        }

    if differing := [what for what, value in test(entrant).items() if value != test(baseline)[what]]:
        raise UserError(f"its {differing[0]} is not the baseline's, so the two would be scored on different tokens")
