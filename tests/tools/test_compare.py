import json
import math

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from longzoo import load_model
from longzoo.tools import reproduce
from longzoo.tools.experiments.compare.contenders import CONTENDERS, WINDOW
from longzoo.tools.experiments.compare.recipe import SMOKE, Budget
from longzoo.tools.experiments.compare.texts import read_blocks, text_path, write_texts
from longzoo.tools.experiments.lab import Lab


def unseen_by_the_counter(name, c):
    """Forward FLOPs per byte that are not PyTorch matmuls, less the masked half of attention, which it does count."""
    if name == "mamba":
        return c.n_layer * c.d_inner * (2 * c.d_conv + 6 * c.d_state)
    if name == "mamba2":
        return c.num_hidden_layers * (2 * c.conv_size * c.conv_kernel + 4 * c.inner_size * c.state_size)
    if name == "ramba":
        lookup = 4 * c.hidden_size * c.chunk_topk * c.chunk_size + c.retrieval_dim * WINDOW / c.chunk_size
        return unseen_by_the_counter("mamba2", c.mamba2) + lookup
    if name == "mamba3":
        return c.n_layer * 4 * (2 * c.d_model) * 32
    if name == "gated_delta":
        return c.n_layer * c.d_model * (2 * 3 * 4 + 6 * 32)
    if name == "hybrid":
        return 2 * (2 * (2 * c.d_model + 64) * 4 + 4 * (2 * c.d_model) * 32) - 4 * c.d_model * (WINDOW - 96)
    if name == "llama":
        return -2 * c.num_hidden_layers * c.hidden_size * WINDOW
    if name == "megabyte":
        return -2 * (c.g_nlayers * c.D_G * WINDOW / c.P + c.l_nlayers * c.D_L * c.P)
    return 0


@pytest.mark.parametrize("name", CONTENDERS)
def test_flops_agree_with_pytorchs_counter(name, monkeypatch):
    # The counter sees the matmuls of SDPA, and not those of our attention kernel.
    monkeypatch.setattr("longzoo.models.layers.attend._prefers_kernel", lambda *_: False)
    model = CONTENDERS[name].plan().build().train()
    ids = torch.zeros(1, WINDOW - (name == "megabyte"), dtype=torch.int64)  # which adds a position for byte 0
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(ids, **({} if model.causal else {"t": 1})).logits.sum().backward()
    counted = counter.get_total_flops() / WINDOW + 3 * unseen_by_the_counter(name, model.config)
    assert model.flops_per_token(WINDOW) == pytest.approx(counted, rel=0.01)


def test_all_models_get_the_same_flops_and_nearly_the_same_bytes():
    budget = Budget()
    steps = [budget.steps(name) for name in CONTENDERS]
    for name, count in zip(CONTENDERS, steps, strict=True):
        assert count * budget.flops_per_step(name) == pytest.approx(budget.flops, rel=1e-3)
    assert max(steps) < 1.1 * min(steps)


@pytest.fixture
def corpus(tmp_path):
    """Every line is different, and says which file it is from."""
    for name in ("train", "valid"):
        (tmp_path / f"{name}.txt").write_text("".join(f"{name}{number:04}\n" for number in range(2000)))
    return str(tmp_path / "train.txt"), str(tmp_path / "valid.txt")


def test_training_search_and_test_bytes_are_disjoint_and_come_from_all_over(corpus, tmp_path):
    lab = Lab(tmp_path / "lab", corpus[:1], corpus[1:])
    write_texts(lab, train_bytes=950, block=100, search_blocks=2, test_blocks=3)
    train, search, test = (text_path(lab, name).read_text().split() for name in ("train", "search", "test"))
    assert [len(train), len({*search, *test})] == [100, 50]
    assert all(line.startswith("train") for line in train) and all(line.startswith("valid") for line in search + test)
    assert train != sorted(train) and (min(train), max(train)) == ("train0000", "train1809")


def test_the_comparison_trains_every_model_at_its_best_rate_and_scores_the_same_bytes(corpus, tmp_path):
    folder = tmp_path / "out"
    flags = ["--data", corpus[0], "--valid-data", corpus[1], "--output-dir", str(folder)]
    reproduce.main(["compare", "--scale", "smoke", *flags])
    report = (folder / "report.md").read_text()

    def result(stage):
        return json.loads((folder / "stages" / f"{stage}.json").read_text())["result"]

    for name, contender in CONTENDERS.items():
        settings = json.loads((folder / name / "run.json").read_text())["settings"]
        assert settings["learning_rate"] == min(SMOKE.rates, key=lambda rate: result(f"{name}-{rate:g}-bits"))
        assert load_model(folder / name).flops_per_token(WINDOW) == contender.plan().model.flops_per_token(WINDOW)
        assert f"{result(f'{name}-bits-{WINDOW}'):.3f}" in report
        assert min(result("costs-512")[name][key] for key in ("training", "decoding")) > 0

    (ids,) = torch.from_numpy(read_blocks(folder / "texts/test.bin", SMOKE.block))
    logits = load_model(folder / "llama")(ids[:-1].view(-1, WINDOW)).logits
    nats = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[1:])
    assert result(f"llama-bits-{WINDOW}") == pytest.approx(nats.item() / math.log(2), rel=1e-4)
    assert np.fromfile(folder / "compare.png", np.uint8, 4).tobytes() == b"\x89PNG"
