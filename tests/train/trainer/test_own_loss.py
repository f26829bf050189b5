"""A script's own loss, batch, optimiser and parts: they run as written, however the update is divided."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launch import read_metrics, run_script, updates
from own_losses import SCRIPTS
from run_checks import refusal
from torch import nn

from longzoo import fit, load_model
from longzoo.models.base import LanguageModel, head_output
from longzoo.models.loading import plan_model
from longzoo.train.lm import LanguageModelling
from longzoo.train.trainer import Batch, Loss, NextToken, Recipe, Rows, TrainSettings, train

SMALL = "--set d_model=32 n_layer=2 mlp_width=32 mixers.window.size=10 --global-batch-size 4 --max-steps 3"
SMALL += " --warmup-steps 0 --sample-tokens 0 --holdout 0 --document-resets --initial-state carried --threads 1"
WHOLE, WINDOWS = "--seq-length 21", "--seq-length 7 --bptt-windows 3"
DIVISIONS = {
    "split rows": f"{WHOLE} --context-parallel 2",
    "fsdp": f"{WHOLE} --strategy fsdp",
    "all at once": f"{WINDOWS} --context-parallel 2 --strategy fsdp --micro-batch-size 2 --activation-checkpointing",
    "spare ranks": "--seq-length 1 --bptt-windows 21 --context-parallel 2",
    "zero-2": f"{WINDOWS} --strategy deepspeed --zero-stage 2",
    "zero-3": f"{WINDOWS} --strategy deepspeed --zero-stage 3",
}
QUICK = dict(set=["d_model=32", "n_layer=1"], seq_length=8, global_batch_size=2, max_steps=2, sample_tokens=0)


def flags(corpus, folder, more):
    return ["--data", str(corpus), "--output-dir", str(folder), *SMALL.split(), *more.split()]


def measured(folder):
    return np.array([[line["loss"], line["grad_norm"], line.get("size", 0)] for line in read_metrics(folder)])


@pytest.fixture(scope="module")
def one_pass(corpus, tmp_path_factory):
    home = tmp_path_factory.mktemp("one-pass")
    for name, script in SCRIPTS.items():
        train(script, flags(corpus, home / name, WHOLE))
    return {name: measured(home / name) for name in SCRIPTS}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_first_update_is_that_of_plain_pytorch(corpus, tmp_path, one_pass, name):
    seen = []

    class Watched(SCRIPTS[name]):
        def batch(self, step, rows):
            seen.append((self, super().batch(step, rows)))
            return seen[-1][1]

    train(Watched, flags(corpus, tmp_path, f"{WHOLE} --learning-rate 0 --max-steps 1"))
    [(recipe, batch)], model = seen, load_model(tmp_path).train()
    loss = recipe.loss(model, batch, None)
    (mean := loss.sum / loss.count).backward()
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    assert one_pass[name][0, :2] == pytest.approx([mean.item(), norm.item()], rel=1e-5)


@pytest.mark.parametrize("name", SCRIPTS)
def test_windows_and_micro_batches_change_nothing(corpus, tmp_path, one_pass, name):
    train(SCRIPTS[name], flags(corpus, tmp_path, f"{WINDOWS} --micro-batch-size 1"))
    np.testing.assert_allclose(measured(tmp_path), one_pass[name], rtol=1e-4)


@pytest.mark.parametrize("deepspeed", [False, True])
def test_two_ranks_change_nothing(corpus, tmp_path, one_pass, deepspeed):
    if deepspeed:
        pytest.importorskip("deepspeed")
    cases = [(name, way) for name in SCRIPTS for way in DIVISIONS if way.startswith("zero") == deepspeed]
    runs = [[name, *flags(corpus, tmp_path / name / way, DIVISIONS[way])] for name, way in cases]
    run_script("tests/support/own_losses.py", json.dumps(runs), ranks=2)
    for name, way in cases:
        np.testing.assert_allclose(measured(tmp_path / name / way), one_pass[name], rtol=1e-4, err_msg=f"{name}, {way}")


def test_an_objective_that_builds_on_ours_is_used_in_windows(corpus, tmp_path):
    class Shifted(NextToken):
        def loss(self, model, batch, carry):
            return super().loss(model, Batch((batch.input_ids + 1) % 256, batch.targets), carry)

    class Script(LanguageModelling):
        def choose_parts(self):
            return super().choose_parts()._replace(objective=Shifted(self))

    for name, rows in (("whole", WHOLE), ("windows", WINDOWS)):
        train(Script, flags(corpus, tmp_path / name, rows))
    np.testing.assert_allclose(measured(tmp_path / "windows"), measured(tmp_path / "whole"), rtol=1e-4)


@pytest.mark.parametrize("more", [f"{WINDOWS} --initial-state zero", WHOLE])
def test_a_loss_that_drops_a_state_that_is_needed_is_refused(corpus, tmp_path, capsys, more):
    class Stateless(LanguageModelling):
        def loss(self, model, batch, carry):
            return super().loss(model, batch, carry)._replace(carry=None)

    assert "returned no state" in refusal(capsys, train, Stateless, flags(corpus, tmp_path / "needed", more))
    train(Stateless, flags(corpus, tmp_path / "not needed", f"{WHOLE} --initial-state zero"))


def test_a_loss_may_read_on_from_attentions_cache(corpus, tmp_path):
    class InTwo(LanguageModelling):
        def loss(self, model, batch, carry):
            first = model(batch.input_ids[:, :3], targets=batch.targets[:, :3])
            rest = model(batch.input_ids[:, 3:], first.state, targets=batch.targets[:, 3:])
            return Loss(first.loss_sum + rest.loss_sum, first.count + rest.count)

    options = QUICK | dict(set=["d_model=32", "layers=attention"])
    ours, own = (
        fit(data=corpus, script=s, output_dir=tmp_path / s.__name__, **options) for s in (LanguageModelling, InTwo)
    )
    np.testing.assert_allclose(*(updates(run.folder, "loss", "grad_norm") for run in (ours, own)), rtol=1e-4)


def test_rows_that_do_not_continue_are_not_given_each_others_state(corpus, tmp_path):
    class RandomRows(Rows):
        def batch(self, step, rows):
            data, length = self.recipe.train_data, self.recipe.row_length + 1
            starts = [self.recipe.rng(step, row).integers(len(data) - length) for row in rows]
            ids = torch.from_numpy(np.stack([data.read(start, length)[0] for start in starts]))
            return Batch(ids[:, :-1], ids[:, 1:])

    class Script(LanguageModelling):
        def choose_parts(self):
            return super().choose_parts()._replace(rows=RandomRows(self))

    for state in ("zero", "carried"):
        fit(data=corpus, script=Script, initial_state=state, output_dir=tmp_path / state, **QUICK)
    assert updates(tmp_path / "carried", "loss") == updates(tmp_path / "zero", "loss")


@pytest.mark.parametrize(
    ("base", "name", "remedy"),
    [
        (LanguageModelling, "backpropagate", "put the whole objective in `loss`"),
        (LanguageModelling, "after_update", "a subclass of `Part`"),
        (LanguageModelling, "evaluate", "a subclass of `Validation`"),
        (NextToken, "count", "put the whole objective in `loss`"),
        (NextToken, "prepare", "in `__init__`"),
    ],
)
def test_a_hook_that_is_gone_is_an_error_and_not_ignored(corpus, tmp_path, base, name, remedy):
    old = type("Old", (base,), {name: lambda *_: None})

    class WithOldPart(LanguageModelling):
        def choose_parts(self):
            return super().choose_parts()._replace(objective=old(self))

    with pytest.raises(ValueError, match=f"Old.{name} is no longer used: .*{remedy}"):
        fit(data=corpus, script=WithOldPart if base is NextToken else old, output_dir=tmp_path, **QUICK)


@pytest.mark.parametrize(
    ("metrics", "complaint"), [({"loss": 1.0}, "logs 'loss' itself"), ({"by row": torch.ones(2)}, "must be one number")]
)
def test_a_metric_that_would_be_misread_is_refused(corpus, tmp_path, metrics, complaint):
    class Logs(LanguageModelling):
        def loss(self, *args):
            return super().loss(*args)._replace(metrics=metrics)

    with pytest.raises(ValueError, match=complaint):
        fit(data=corpus, script=Logs, output_dir=tmp_path, **QUICK)


def test_an_optimisers_groups_keep_the_ratios_of_their_rates(corpus, tmp_path):
    class Groups(LanguageModelling):
        def optimizer(self, parameters):
            factors = {"backbone.embeddings.weight": 0, "backbone.norm_f.weight": self.settings.beta1 * 10}
            rate = self.settings.learning_rate
            return torch.optim.AdamW(
                [{"params": [x], "lr": rate * factors.get(n, 1)} for n, x in parameters], weight_decay=0
            )

    start = load_model("hybrid-tiny", d_model=32, n_layer=1)
    options = QUICK | dict(max_steps=1, warmup_steps=0, learning_rate=0.01, beta1=0.4)
    trained = fit(start, corpus, script=Groups, output_dir=tmp_path, **options).model
    moved = {name: (x - trained.get_parameter(name)).abs().max().item() for name, x in start.named_parameters()}
    # Adam's first step moves each weight by its rate.
    names = ("backbone.embeddings.weight", "backbone.norm_f.weight", "backbone.layers.0.norm.weight")
    assert [moved[name] for name in names] == pytest.approx([0, 0.04, 0.01], rel=1e-2)


def test_an_optimiser_with_a_parameter_of_its_own_is_refused(corpus, tmp_path):
    class Extra(LanguageModelling):
        def optimizer(self, parameters):
            return torch.optim.AdamW([*(x for _, x in parameters), nn.Parameter(torch.ones(1))])

    with pytest.raises(ValueError, match="not one of the model's"):
        fit(data=corpus, script=Extra, output_dir=tmp_path, **QUICK)


@dataclass(frozen=True)
class PairConfig:
    vocab_size: int = 257
    width: int = 8


class Pair(LanguageModel):
    """A model that is no stack."""

    family, config_class, presets = "pair", PairConfig, {"pair-tiny": PairConfig()}

    def __init__(self, config):
        super().__init__(config)
        self.vocab_size = config.vocab_size
        self.embedding, self.mix = nn.Embedding(config.vocab_size, config.width), nn.Linear(config.width, config.width)
        self.init_weights()

    def forward(self, input_ids, state=None, *, targets=None, reset=None, mask=None, last_only=False):
        return head_output(self.mix(self.embedding(input_ids)), self.embedding.weight, state, targets)

    def init_weight(self, name, weight):
        weight.normal_(std=0.1)

    def blocks(self):
        return [self.mix]

    def flops_per_token(self, length):
        return 1


@dataclass(kw_only=True)
class PairSettings(TrainSettings):
    size: str = "pair-tiny"
    """A flag of its own."""


class Bare(Recipe[PairSettings]):
    """A script as commit 59cb7b4 ran it, with the losses below."""

    name, settings_class, aliases = "bare", PairSettings, {"lr": "learning_rate"}
    presets = {"demo": {"global_batch_size": 2, "seq_length": 9, "lr_schedule": "constant", "tokenizer": "bytes"}}  # noqa: RUF012

    @classmethod
    def adjust(cls, settings, given):
        settings.learning_rate *= settings.global_batch_size
        return settings

    def plan_model(self):
        return plan_model(self.settings.size)

    def batch(self, step, rows):
        length = self.row_length + 1
        starts = [self.rng(step, row).integers(len(self.train_data) - length) for row in rows]
        ids = torch.from_numpy(np.stack([self.train_data.read(start, length)[0] for start in starts]))
        return Batch(ids[:, :-1], ids[:, 1:])

    def loss(self, model, batch, carry):
        loss = super().loss(model, batch, carry)
        return Loss(loss.sum, loss.count, metrics={"rows": torch.tensor(len(batch.targets))})

    def optimizer(self, parameters):
        return torch.optim.AdamW([weight for _, weight in parameters], betas=(0.9, 0.95), weight_decay=0)


def test_a_bare_recipe_with_its_own_model_and_all_three_hooks_gives_its_old_losses(tmp_path):
    (tmp_path / "a.txt").write_text("one two three four " * 200)
    for steps in (2, 3):
        train(
            Bare, ["--data", tmp_path / "a.txt", "--output-dir", tmp_path / "run", "--lr", 0.05, "--max-steps", steps]
        )
    released = [[5.56029, 0.1, 18, 2], [5.523651, 0.1, 36, 2], [5.141801, 0.1, 54, 2]]
    np.testing.assert_allclose(updates(tmp_path / "run", "loss", "lr", "tokens", "rows"), released, rtol=1e-5)
    assert load_model(tmp_path / "run").config == PairConfig()


@pytest.mark.parametrize("preset", ["hybrid-tiny", "mamba-tiny", "ramba-tiny"])
def test_hidden_states_are_the_stream_before_each_block_and_what_the_head_reads(preset):
    model, ids = (
        load_model(preset, **({"inference_segment": 16} if "ramba" in preset else {})),
        torch.randint(256, (2, 40)),
    )
    output = model(ids, output_hidden_states=True)
    assert len(output.hidden_states) == len(model.blocks()) + 1 and model(ids).hidden_states is None
    torch.testing.assert_close(output.hidden_states[0], model.get_input_embeddings()(ids))
    torch.testing.assert_close(F.linear(output.hidden_states[-1], model.lm_head.weight), output.logits)
    output.hidden_states[1].square().sum().backward()
    has_gradient = [any(x.grad is not None for x in block.parameters()) for block in model.blocks()]
    assert has_gradient[0] and not any(has_gradient[1:])


def test_hidden_states_are_those_of_transformers(tmp_path):
    import transformers

    (model := load_model("llama-tiny")).save_pretrained(tmp_path)
    theirs, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), torch.randint(256, (2, 9))
    ours, expected = (each(ids, output_hidden_states=True).hidden_states for each in (model, theirs))
    torch.testing.assert_close(ours, tuple(expected), rtol=1e-4, atol=1e-5)
