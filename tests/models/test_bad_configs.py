"""Every key of every family and every option of every mixer, given values that make no sense."""

import dataclasses
import inspect
import json
import math
import random
import re
from pathlib import Path
from typing import Protocol

import pytest
import torch
from zoo import EVERY_KIND, saved, tiny

from longzoo import load_model
from longzoo.models.config import build_config, build_options, override_config
from longzoo.models.errors import ModelError
from longzoo.models.gated_delta import GatedDeltaConfig
from longzoo.models.layers import AttentionConfig
from longzoo.models.layers.rope import Rope, RopeScaling
from longzoo.models.loading import plan_model
from longzoo.models.mamba2 import Mamba2Config
from longzoo.models.mamba3 import Mamba3Config
from longzoo.models.plan import ModelPlan
from longzoo.models.registry import MIXERS

NEVER_RIGHT = [math.nan, math.inf, -math.inf, 1e30, -1e30, 10**400, [[1]], {"x": [math.nan]}]
SOMETIMES_RIGHT = [0, -1, 2**40, 0.5, "wide", None, True, [], [0], [-1, math.nan]]
OURS = sorted(name for name, build in MIXERS.all().items() if build.__module__.startswith("longzoo."))
# The keys that a mixer passes on to a config, beyond those in its own signature.
PASSED_ON = {
    "attention": AttentionConfig.__dataclass_fields__.keys() - {"d_model"},
    "window": {"head_dim", "rope_theta", "heads", "scale"},
    "gated_delta": GatedDeltaConfig.__dataclass_fields__.keys() - {"d_model"},
    "mamba2": {key for key in Mamba2Config.__dataclass_fields__ if re.match("time_step|use_|delta|layer_norm", key)},
    "mamba3": {key for key in Mamba3Config.__dataclass_fields__ if re.match("dt_|A_|is_|rope", key)},
}


@pytest.fixture(autouse=True)
def _no_kernels_to_compile(monkeypatch):
    monkeypatch.setenv("LONGZOO_BACKEND", "reference")


def options_of(name):
    named = list(inspect.signature(MIXERS.all()[name]).parameters)[1:]
    return sorted({*named, *PASSED_ON.get(name, ())} - {"options"})


def hybrid(name, options):
    return plan_model("hybrid-tiny", d_model=32, n_layer=1, mlp_width=0, layers=[name], mixers={name: options})


@torch.no_grad()
def fault_of(plan, key, must_refuse=False):
    """What is wrong, unless `plan()` is refused in one line that names `key`, or gives a model with finite logits."""
    try:
        planned = plan()
    except ModelError as error:
        return None if key in str(error) and "\n" not in str(error) and len(str(error)) < 400 else str(error)
    if must_refuse:
        return "accepted"
    model, ids = planned.build(), torch.arange(9)[None]
    logits = (model(ids) if model.causal else model(ids, t=torch.tensor([1]))).logits
    return None if logits.isfinite().all() else "logits are not finite"


def sweep(keys, plan):
    faults = {
        f"{key}={value!r:.20}": fault_of(lambda: plan(key, value), key, values is NEVER_RIGHT)  # noqa: B023
        for key in keys
        for values in (NEVER_RIGHT, SOMETIMES_RIGHT)
        for value in values
    }
    return {case: fault for case, fault in faults.items() if fault}


@pytest.mark.parametrize("kind", [kind for kind in EVERY_KIND if kind not in ("hybrid-window", "megabyte")])
def test_every_key_of_every_family(kind):
    model = tiny(kind)
    keys = [field.name for field in dataclasses.fields(model.config) if field.name != "mixers"]
    assert sweep(keys, lambda key, value: ModelPlan(type(model), override_config(model.config, {key: value}))) == {}


@pytest.mark.parametrize("name", OURS)
def test_every_option_of_every_mixer(name):
    torch.manual_seed(0)
    assert sweep(options_of(name), lambda key, value: hybrid(name, {key: value})) == {}


@pytest.mark.parametrize("name", OURS)
def test_random_pairs_of_small_options_run_or_are_refused(name):
    rng = random.Random(0)
    for _ in range(25):
        options = {key: rng.choice([1, 2, 3, 8, 16, 0.5]) for key in rng.sample(options_of(name), 2)}
        assert fault_of(lambda: hybrid(name, options), name) is None, options  # noqa: B023


@pytest.mark.parametrize(
    ("rope", "message"),
    [
        ({"theta": 0}, "rope: rope_theta must be positive"),
        ({"theta": math.inf}, r"rope\.theta must be a finite number"),
        ({"theta": "big"}, r"'rope\.theta' is 'big'"),
        ({"thetta": 2}, r"unknown config key 'rope\.thetta'"),
        ({"scaling": {"rope_type": "linear"}}, r"lacks the key 'rope\.scaling\.factor'"),
        ({"scaling": {"rope_type": "linear", "factor": math.inf}}, r"rope\.scaling\.factor must be a finite"),
        ({"scaling": {"rope_type": "yarn", "factor": 2}}, "needs original_max_position_embeddings"),
    ],
)
def test_a_nested_key_is_named(rope, message):
    with pytest.raises(ModelError, match=message):
        hybrid("attention", {"rope": rope})


def test_only_what_json_cannot_express_is_converted():
    @dataclasses.dataclass(frozen=True)
    class Config:
        count: int
        rate: float
        either: int | float
        sizes: tuple[int, ...]
        names: list[str]
        file: Path
        rope: Rope | None
        dtype: torch.dtype
        ceiling: float = math.inf

    rope = {"theta": 5, "scaling": {"rope_type": "linear", "factor": 2}}
    given = dict(count=2.0, rate=1, either=3.0, sizes=[1, 2.0], names=["a"], file="f", rope=rope, dtype=torch.int8)
    expected = Config(2, 1.0, 3, (1, 2), ["a"], Path("f"), Rope(5.0, RopeScaling("linear", 2.0)), torch.int8)
    assert repr(build_config(Config, given | {"ceiling": math.inf})) == repr(expected)
    for key, value in [("count", True), ("count", 2.5), ("rate", "1"), ("rate", False), ("dtype", "int8")]:
        with pytest.raises(ModelError, match=f"'{key}' must be"):
            build_config(Config, given | {key: value})


def test_a_users_mixer_is_checked_by_whatever_annotations_it_has():
    class Kind(Protocol):
        def __len__(self): ...

    def build(d_model, heads: "int" = 1, scale=1.0, clip: float = math.inf, kind: Kind = "a", **others): ...

    given = {"kind": "b", "heads": 2.0, "scale": 2.0, "clip": math.inf, "others": "any"}
    assert repr(build_options(build, given)) == repr(given | {"heads": 2})
    for key, value in [("heads", "2"), ("scale", math.inf), ("clip", math.nan)]:
        with pytest.raises(ModelError, match=key):
            build_options(build, {key: value})


def test_an_override_that_contains_itself_is_refused():
    options = {}
    options["size"] = [options] * 1000
    with pytest.raises(ModelError, match="'mixers' is nested more than 32 levels"):
        hybrid("window", options)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "adapter_config.json"])
def test_an_absurd_file_is_refused_with_the_limit(tmp_path, name):
    saved("llama", tmp_path)
    (tmp_path / "adapter_model.safetensors").touch()
    for depth in (32, 100_000):
        (tmp_path / name).write_text(f'{{"x": {"[" * depth}{"]" * depth}}}')
        with pytest.raises(ModelError, match=f"{name} is nested more than 32 levels"):
            load_model(tmp_path)
    (tmp_path / name).write_text(json.dumps({"x": {"__float__": []}}))
    with pytest.raises(ModelError, match=f"{name} is not valid JSON"):
        load_model(tmp_path)
    with (tmp_path / name).open("wb") as sparse:
        sparse.truncate(2**36)
    with pytest.raises(ModelError, match=f"{name} is larger than 32 MiB"):
        load_model(tmp_path)
