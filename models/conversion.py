"""Converting a trained model: some of its mixers are replaced, and everything else keeps its weights.

The result is a plain hybrid. Each of its weights has one of three origins:

    kept        its part of the model has not changed
    inherited   a new mixer takes it from the attention that it replaces, in its method `start_from(attention)`
    fresh       it is what the new layer's constructor draws, or zeros that make a new mixer start by adding nothing
"""

import contextlib
import dataclasses
import functools
import inspect
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .base import LanguageModel, named_weights
from .config import override_config
from .errors import ModelError
from .formats.folder import ModelFolder
from .hybrid import BlockSpec, Hybrid, HybridConfig, build_block, build_mixer
from .layers import Attention, Context, Mixer
from .plan import ModelPlan
from .registry import MIXERS

Origin = Literal["kept", "inherited", "fresh"]
ATTENTION = ("attention", "window")
SINKS = 4  # of a converted window. A trained Transformer parks attention on its first tokens, and fails without them
_HYBRID_KEYS = HybridConfig.__dataclass_fields__.keys()


def plan_conversion(
    family: type[LanguageModel], config: Any, overrides: Mapping[str, Any], folder: ModelFolder | None, is_preset: bool
) -> ModelPlan | None:
    """None unless `overrides` name other layers than the model has. Without a `folder`, all weights are random."""
    is_hybrid = isinstance(config, HybridConfig)
    if not overrides.keys() & {"layers", "mlp"} or (is_hybrid and is_preset):
        return None
    if not is_hybrid and not hasattr(config, "as_hybrid"):
        raise ModelError(f"a {family.family} model cannot be converted; layers and mlp are for Llamas and hybrids")
    own_keys = () if is_hybrid else {*config.__dataclass_fields__, "n_layer", "d_model"}
    changes = {key: value for key, value in overrides.items() if key in _HYBRID_KEYS and key not in own_keys}
    config = override_config(config, {key: value for key, value in overrides.items() if key not in changes})
    ids = {key: getattr(config, key) for key in ("bos_token_id", "eos_token_id")}
    old = config if is_hybrid else dataclasses.replace(config.as_hybrid(), **ids)
    new = override_config(old, changes)
    if is_hybrid and (new.specs() == old.specs() or (new.n_layer, new.d_model) != (old.n_layer, old.d_model)):
        return None
    new = _fitted(old, new, changes)
    return ModelPlan(Hybrid, new) if folder is None else ConvertedPlan(ModelPlan(family, config, folder), old, new)


def _fitted(old: HybridConfig, new: HybridConfig, given: Mapping[str, Any]) -> HybridConfig:
    """`new`, with the options that suit the old model wherever none is `given`."""
    pairs = list(zip(old.specs(), new.specs(), strict=True))
    known = {name for before, _ in pairs for name in before.all_mixers}
    added = {name for _, after in pairs for name in after.all_mixers} - known
    options = {name: old.mixers.get(name, {}) for name in known}
    if model := next((name for name in ATTENTION if name in known), None):
        options |= {name: _options_like(old, model, name) for name in added & MIXERS.all().keys()}
    mixers = {name: options.get(name, {}) | new.mixers.get(name, {}) for name in sorted({*options, *new.mixers})}
    # Beside a mixer that already does the block's work, a new one starts by adding nothing.
    silent = {
        name
        for before, after in pairs
        for name in after.mixers
        if len(after.mixers) > 1 and name not in (*before.all_mixers, *ATTENTION)
        if {*after.mixers} & {*before.all_mixers, *(ATTENTION if {*ATTENTION} & {*before.all_mixers} else ())}
    }
    gated = new.gated if "gated" in given else tuple(sorted({*new.gated, *silent}))
    return dataclasses.replace(new, mixers=mixers, gated=gated)


def _options_like(old: HybridConfig, attention: str, name: str) -> dict[str, Any]:
    """The default options of the mixer `name`, where it replaces the mixer `attention`."""
    options = {key: value for key, value in old.mixers.get(attention, {}).items() if key not in ("size", "sinks")}
    if name == "window":  # whose rows may be far longer than those that float32's angles were good for
        options |= {"rope": options["rope"] | {"precise": True}} if "rope" in options else {}
        options |= {"sinks": SINKS} if options.get("positions") != "alibi" else {}
    if name in ATTENTION:
        return options
    with torch.device("meta"):
        head_dim: Any = build_mixer(old, attention).config.head_dim  # type: ignore[union-attr]
    named = inspect.signature(MIXERS.all()[name]).parameters
    key = next((key for key in ("head_dim", "key_dim") if key in named), None)
    return {key: head_dim} if key and old.d_model % head_dim == 0 else {}


class ConvertedPlan(ModelPlan):
    """The hybrid `new`, with weights from `base`, whose layout is `old`."""

    def __init__(self, base: ModelPlan, old: HybridConfig, new: HybridConfig) -> None:
        super().__init__(Hybrid, new)
        self._base, self.old, self.new = base, old, new
        self._specs = old.specs(), new.specs()
        self._sources = sources = {_part(name, self._specs[0]): first for name, first in base._first_names().items()}
        self._kept: dict[str, str] = {}  # our name -> the base's
        for name, blank in self._blanks.items():
            if (source := sources.get(_part(name, self._specs[1]))) is not None:
                self._kept[name] = source
                if (shape := tuple(base._blanks[source].shape)) != (wanted := tuple(blank.shape)):
                    raise ModelError(f"{name} is trained with shape {shape}, but the new config calls for {wanted}")
        self._block: tuple[int, dict[str, tuple[Tensor, Origin]]] = -1, {}  # the latest whose new weights were made

    @property
    def pretrained(self) -> bool:
        return True

    def weight(self, name: str) -> Tensor:
        return self._base.weight(self._kept[name]) if name in self._kept else self._new(name)[0].clone()

    def digest(self) -> str | None:
        return self._base.digest()

    @functools.cached_property
    def replaced(self) -> set[str]:
        """The weights that are not kept."""
        return self._blanks.keys() - self._kept.keys()

    def untrained(self) -> set[str]:
        return {name for name in self.replaced if mixer_of_weight(name, self.model) not in ATTENTION}

    def origins(self) -> dict[str, Origin]:
        return {name: "kept" if name in self._kept else self._new(name)[1] for name in self._blanks}

    def describe(self) -> str:
        """Which weights were kept, inherited and drawn fresh, with the blocks' numbers left out."""
        sizes, names = Counter[str](), {origin: dict[str, None]() for origin in ("kept", "inherited", "fresh")}
        for name, origin in self.origins().items():
            _, owner, own = _part(name, self._specs[1])
            sizes[origin] += self._blanks[name].numel()
            label = owner or own.removeprefix("backbone.").partition(".")[0]
            names[origin][f"{label}.{own.removesuffix('.weight')}" if own and origin != "kept" else label] = None
        lines = [f"  {origin}: {sizes[origin]:,} ({', '.join(own)})" for origin, own in names.items() if own]
        return "\n".join([f"Converted from a {self._base.model.family} model. The weights are", *lines])

    def _new(self, name: str) -> tuple[Tensor, Origin]:
        index = int(name.split(".")[2])
        if self._block[0] != index:
            self._block = index, self._make_block(index)
        return self._block[1][name]

    @torch.no_grad()
    def _make_block(self, index: int) -> dict[str, tuple[Tensor, Origin]]:
        """The weights of a new block. They follow from torch's seed and the block's number, and use up no draws."""
        before, after = (specs[index] for specs in self._specs)
        with torch.device("cpu"), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(zlib.crc32(f"{torch.initial_seed()} {index}".encode()))
            block = build_block(self.new, after)
            drawn = {name: x.clone() for name, x in named_weights(block)}
            replaced, silencing = next((name for name in before.all_mixers if name in ATTENTION), None), set[Tensor]()
            for name in (name for name in after.all_mixers if name not in before.all_mixers):
                mixer: Any = block.mixer if len(after.all_mixers) == 1 else getattr(block.mixer, name)
                if replaced and hasattr(mixer, "start_from"):
                    mixer.start_from(self._old_mixer(index, replaced))
                # A gain of zero silences any mixer, but the mixer then learns only as fast as the gain grows, and the
                # gain grows only once the mixer is useful. An output projection of zeros has no such slow start.
                gain = getattr(block.mixer, f"{name}_gain", None)
                if gain is not None and (projection := _output_projection(mixer, self.new.d_model)):
                    silencing |= {gain.fill_(1), *(x.zero_() for x in projection.parameters())}
        prefix = f"backbone.layers.{index}."
        return {
            prefix + name: (x.detach(), "fresh" if x in silencing or torch.equal(x, drawn[name]) else "inherited")
            for name, x in named_weights(block)
        }

    def _old_mixer(self, index: int, name: str) -> Attention:
        """With its trained weights."""
        mixer: Any = build_mixer(self.old, name)
        for own, weight in named_weights(mixer):
            weight.copy_(self._base.weight(self._sources[index, name, own]))
        return mixer  # type: ignore[no-any-return]


def _output_projection(mixer: Mixer, d_model: int) -> nn.Linear | None:
    """The linear layer whose result the mixer returns as it is, if there is one. A call on two tokens finds it."""
    results = dict[nn.Linear, Tensor]()
    with contextlib.ExitStack() as hooks:
        for layer in (layer for layer in mixer.modules() if isinstance(layer, nn.Linear)):
            hooks.enter_context(layer.register_forward_hook(lambda layer, _, y: results.update({layer: y.clone()})))
        output = mixer(torch.randn(1, 2, d_model), mixer.zero_state(1, torch.device("cpu")), Context())[0]
    return next((layer for layer, y in results.items() if output.any() and torch.equal(y, output)), None)


def mixer_of_weight(name: str, hybrid: Any) -> str | None:
    """The registered name of the mixer that the weight `name` belongs to, if it belongs to one."""
    return _part(name, hybrid.specs)[1] if ".mixer." in name else None


def _part(name: str, specs: Sequence[BlockSpec]) -> tuple[int | None, str | None, str]:
    """What a weight is, whatever stands beside its layer: its block, its mixer or MLP, and its name within that."""
    match name.split("."):
        case ["backbone", "layers", number, "mixer", *rest]:
            mixers = specs[int(number)].all_mixers
            owner, *rest = rest if len(mixers) > 1 else [*mixers, *rest]
            return int(number), owner, ".".join(rest)
        case ["backbone", "layers", number, "mlp", *rest]:
            return int(number), specs[int(number)].mlp, ".".join(rest)
        case ["backbone", "layers", number, *rest]:
            return int(number), None, ".".join(rest)
    return None, None, name
