"""Retrieval layers for a Mamba-2 that is already trained."""

import math
import re
from typing import Any

from torch import Tensor

from ..errors import ModelError
from ..layers.mixer import mixer_of
from ..mamba2 import Mamba2, Mamba2Mixer
from ..plan import ModelPlan
from .config import MAMBA2_KEYS, RambaConfig
from .model import Ramba


class GraftPlan(ModelPlan):
    """A RAMba whose Mamba blocks, embeddings and head are `trunk`'s. Until it is trained it computes what that does."""

    def __init__(self, config: RambaConfig, trunk: ModelPlan) -> None:
        super().__init__(Ramba, config)
        self._trunk, self._folder = trunk, trunk._folder
        self.model.inherit(trunk.model)
        places = [index for index, layer in enumerate(self.model.blocks()) if isinstance(mixer_of(layer), Mamba2Mixer)]
        self._theirs = {str(index): str(place) for place, index in enumerate(places)}
        inherited = {
            self._their_name(name): x.shape for name, x in self._blanks.items() if not is_retrieval(self.model, name)
        }
        if inherited != {name: blank.shape for name, blank in trunk._blanks.items()}:
            raise ModelError("a graft keeps the Mamba-2's sizes, and its lower and upper layers add up to that one's")

    def weight(self, name: str) -> Tensor:
        if not is_retrieval(self.model, name):
            return self._trunk.weight(self._their_name(name))
        weight = self._drawn(name)
        return weight.zero_() if re.fullmatch(r"backbone\.layers\.\d+\.mixer\.o_proj\.weight", name) else weight

    def digest(self) -> str | None:
        return self._trunk.digest()

    def _their_name(self, name: str) -> str:
        return re.sub(r"(?<=layers\.)\d+", lambda index: self._theirs[index[0]], name)


def is_retrieval(model: Any, name: str) -> bool:
    """Whether a weight is of a layer that a plain Mamba-2 lacks."""
    layer = re.match(r"backbone\.layers\.\d+", name)
    return bool(layer and not isinstance(mixer_of(model.get_submodule(layer[0])), Mamba2Mixer))


def grafted_sizes(config: RambaConfig, trunk: ModelPlan) -> dict[str, Any]:
    """The changes that fit `config` to the Mamba-2. If its depth differs, retrieval starts half-way up."""
    theirs = trunk.model.config
    if not isinstance(trunk.model, Mamba2) or theirs.n_groups != 1 or theirs.delta_ratio != 1:
        raise ModelError("retrieval layers can be grafted onto a Mamba-2 with n_groups 1 and delta_ratio 1 only")
    sizes = {name: getattr(theirs, name) for name in MAMBA2_KEYS - {"initializer_range"}}
    heads = math.gcd(config.num_attention_heads, theirs.hidden_size // 2)
    sizes |= {"vocab_size": theirs.padded_vocab_size, "num_attention_heads": heads}
    if (depth := theirs.num_hidden_layers) != config.mamba_blocks:
        upper = depth - depth // 2
        apart = max(n for n in range(1, config.num_mamba_per_gca + 1) if upper % n == 0)
        sizes |= dict(num_lower_layers=depth // 2, num_upper_layers=upper, num_upper_groups=1, num_mamba_per_gca=apart)
    return sizes
