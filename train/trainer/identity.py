"""What makes a run the run that it is, and so what a resume must repeat and what `compare` may take for a seed.

That is its script and settings, its model's config, its first weights, its data, its trunk, and the user's own code.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from ...utils.flags import declarations, flag
from ...utils.run_record import UNKNOWN, Record, digest
from ..config.settings import TrainSettings


def as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each key whose value differs, with both values. One that only one side has comes from another release."""
    return {key: (was, new[key]) for key, was in old.items() if new.get(key, was) != was}


def changed_settings(record: Record, settings: TrainSettings) -> dict[str, tuple[Any, Any]]:
    """A setting that is newer than the record counts as having had its default."""
    defaults = {field.name: field.default for field in dataclasses.fields(settings)}
    defaults = {name: value for name, value in defaults.items() if value is not dataclasses.MISSING}
    return changes(as_json(defaults) | record["settings"], as_json(dataclasses.asdict(settings)))


def differences(old: Record, new: Record, settings: TrainSettings) -> list[str]:
    """Why the run `new`, which has these `settings`, is not a resume of `old`. The user's code is left to `edits`."""
    if old["script"] != new["script"]:
        return [f"it was made by {old['script']}, not {new['script']}"]
    declared, changed = declarations(type(settings)), changed_settings(old, settings)
    flags = [
        f"{flag(name)} was {was}, now {now}" for name, (was, now) in changed.items() if not declared[name].may_change
    ]
    # A run on token ids is the same with and without a tokenizer, which may be within reach on one day only.
    data = [f"the {key} has changed" for key, both in changes(old["data"], new["data"]).items() if "none" not in both]
    if ("teacher" in old["data"]) != ("teacher" in new["data"]):
        data.append(f"it had {'a' if 'teacher' in old['data'] else 'no'} --teacher")
    model = [
        f"the model's {key} was {was}, now {now}" for key, (was, now) in changes(old["model"], new["model"]).items()
    ]
    if not model and has_another_start(old, new, changed):
        named = new["settings"].get("model") or "this command"
        if old["start"] == UNKNOWN:
            model.append(f"its record is too old to tell whether it started from the weights of {named}")
        else:
            model.append(f"it started from other weights than those of {named}")
    if not model and old["frozen"] not in (UNKNOWN, new["frozen"]):
        model.append("other parameters were frozen")
    return flags + data + ([] if flags else model)  # a flag is the cause of what differs in the model


def has_another_start(old: Record, new: Record, changed: Mapping[str, Any]) -> bool:
    if old["start"] == UNKNOWN:  # only the name is known
        return new["start"] is not None and bool({"model", "graft"} & changed.keys())
    return bool(old["start"] != new["start"])


def edits(old: Record, new: Record) -> list[str]:
    """The user's files that have changed, come or gone. A file may be renamed or moved."""
    if old["code"] == UNKNOWN:
        return []
    shared = {*old["code"].values()} & {*new["code"].values()}
    return sorted({name for code in (old["code"], new["code"]) for name, own in code.items() if own not in shared})


def incidental_settings(settings_class: type) -> list[str]:
    """Those that do not tell one experiment from another, or that are better told by what they lead to."""
    return [name for name, declared in declarations(settings_class).items() if not declared.is_compared]


def experiment(record: Record) -> dict[str, Any]:
    """All that two runs must share to count as seeds of one experiment. Keys that start with # are digests."""
    incidental = {*record["incidental"], *incidental_settings(TrainSettings)}
    settings = {name: value for name, value in record["settings"].items() if name not in incidental}
    family, trunk, code = record["model"]["family"], record.get("trunk"), record["code"]
    return {
        "script": record["script"],
        "family": family,
        **settings,
        **{f"{family}:{key}": value for key, value in _flattened(record["model"]) if key != "family"},
        "max_steps": record.get("total_steps"),
        # A run that was made longer has had another schedule than one that was planned so.
        "extended at": [
            entry["step"] for entry in record["history"] if {"total_steps", "decay_steps"} & {*entry["changed"]}
        ],
        **{f"#{key}": value for key, value in record["data"].items()},
        "#start": record["start"],
        "#code": code if code == UNKNOWN else digest(sorted(code.values())) if code else None,
        "#trunk": trunk and trunk["experiment"],
        "branched at": trunk and trunk["step"],
    }


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
