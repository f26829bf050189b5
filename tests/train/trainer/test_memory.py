"""The dry run's memory against what a pass really allocates, and the papers' presets against an 80 GB card."""

import pytest
import torch
from launch import make_recipe, with_data
from torch.profiler import profile

from longzoo.train.amber import Amber
from longzoo.train.d3pm import DiffusionRecipe
from longzoo.train.lm import LanguageModelling
from longzoo.train.mamba_infinite import MambaInfinite
from longzoo.train.megabyte import MegabyteRecipe
from longzoo.train.ramba_passkey import RambaPasskey
from longzoo.train.trainer import Batch
from longzoo.train.trainer.loop import Loop
from longzoo.train.trainer.memory import estimate_memory


def estimate(recipe):
    return estimate_memory(recipe.plan, recipe.settings, recipe.ranks)


def measured_peak(recipe):
    """Of a second micro-batch, by torch's own record of its allocator."""
    gradient, s = Loop(with_data(recipe), None).gradient, recipe.settings
    ids = torch.randint(256, (s.rows_per_pass, s.seq_length))
    batch = Batch(ids, ids, extra={"t": ids[:, 0] + 1, "seeds": ids[:, 0]})
    gradient.begin([batch, batch])
    gradient.add(batch, None)
    with profile(profile_memory=True) as record:
        gradient.add(batch, None)
    events = sorted(record.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max())


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (MambaInfinite, "--n-layer 8"),
        (MambaInfinite, "--n-layer 8 --activation-checkpointing"),
        (LanguageModelling, "--set layers=mamba2,gated_delta,window,mamba3"),
        (LanguageModelling, "--model megabyte-2m"),
        (Amber, "--precision bf16-mixed"),
        (RambaPasskey, "--needle-piece 64"),
        (DiffusionRecipe, "--n-layers 4"),
    ],
)
def test_counted_activations_are_near_the_measured_peak(script, flags, corpus):
    recipe = make_recipe(
        script, f"--preset demo --seq-length 256 --global-batch-size 8 --data {corpus} {flags}".split()
    )
    assert estimate(recipe)["activations"] == pytest.approx(measured_peak(recipe), rel=0.1)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (MambaInfinite, "--data emozilla/pg_books-tokenized-bos-eos-chunked-65536"),
        (RambaPasskey, ""),
        (Amber, ""),
        (MegabyteRecipe, ""),
        (DiffusionRecipe, ""),
    ],
)
def test_a_papers_preset_fits_one_80_gb_card_with_room_to_spare(script, flags):
    recipe = make_recipe(script, f"--preset paper --device cuda --dry-run {flags}".split())
    memory = estimate(recipe)
    assert "activations" in memory and sum(size for name, size in memory.items() if "host" not in name) < 0.85 * 80e9
    assert script is not MambaInfinite or recipe.row_length == 65_536


def test_a_model_that_needs_values_gets_a_guess(monkeypatch):
    monkeypatch.setattr("longzoo.models.layers.mlp.MLP.forward", lambda self, x, context: x * len(x.nonzero()))
    assert estimate(make_recipe(LanguageModelling, []))["activations (guessed from the widths)"] > 0
