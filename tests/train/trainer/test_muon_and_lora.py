"""Muon against torch's, LoRA against peft's, and both on two ranks against one."""

import copy
import json
import shutil

import pytest
import torch
from launch import run_script, updates
from probe_recipe import as_argument, run
from run_checks import PROBE, assert_alike, assert_identical, refusal
from safetensors.torch import load_file
from zoo import KINDS, saved, tiny

import longzoo
from longzoo import load_model
from longzoo.models.base import named_weights
from longzoo.models.formats.checkpoint import Checkpoint
from longzoo.models.loading import plan_model
from longzoo.models.lora import AdaptedPlan, Adapter, linear_layers, merge_adapters
from longzoo.train.trainer.muon import Muon

IDS = torch.randint(200, (2, 24), generator=torch.Generator().manual_seed(0))


def call(model, **options):
    return model(IDS, **options | ({} if model.causal else {"t": 3}))


def test_muon_is_torchs():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in ((8, 20), (8, 20), (30, 6))]
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    muons = Muon(ours, 0.1, weight_decay=0.1), torch.optim.Muon(theirs, 0.1, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        [muon.step() for muon in muons]
    for a, b, first in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.03 * (b - first).norm()  # theirs iterates in bfloat16


def test_roles():
    model = tiny("hybrid", tie_embeddings=False)
    expected = {
        "backbone.embeddings.weight": "embedding",
        "lm_head.weight": "head",
        "backbone.layers.0.mixer.in_proj.weight": "matrix",
        "backbone.layers.0.mixer.A_log": "recurrence",
        "backbone.layers.0.mixer.dt_proj.bias": "recurrence",
        "backbone.layers.0.mixer.conv1d.weight": "vector",
        "backbone.norm_f.weight": "vector",
    }
    assert {name: model.role(name) for name in expected} == expected
    assert [model.decays(name) for name in expected] == [True] * 3 + [False] * 4


@pytest.mark.parametrize("kind", KINDS)
def test_adapters_on_every_linear_layer_are_pefts_and_merge(kind, tmp_path):
    peft = pytest.importorskip("peft")
    base = plan_model(saved(kind, tmp_path / "base"))
    layers = linear_layers(base.model).items()
    names = [name for name, layer in layers if isinstance(layer, torch.nn.Linear)]  # peft cannot adapt our experts
    ours = AdaptedPlan(base, dict.fromkeys(names, Adapter(2, 1.5))).build()
    torch.testing.assert_close(call(ours).logits, call(base.build()).logits)
    task = "CAUSAL_LM" if ours.causal else None
    theirs = peft.get_peft_model(base.build(), peft.LoraConfig(r=2, lora_alpha=3, target_modules=names, task_type=task))
    pairs = []
    for name in names:
        for factor in ("lora_A", "lora_B"):
            twin = getattr(theirs.base_model.model.get_submodule(name), factor).default.weight
            pairs.append((own := ours.get_parameter(f"{name}.{factor}"), twin))
            own.data = twin.data.normal_(std=0.1).clone()
    for model in (ours, theirs):
        call(model, targets=IDS).loss.backward()
    assert {x for x in ours.parameters() if x.requires_grad} == {own for own, _ in pairs}
    torch.testing.assert_close([own.grad for own, _ in pairs], [twin.grad for _, twin in pairs], rtol=1e-4, atol=1e-5)
    ours.save_weights(tmp_path / "merged", merge_adapters(ours, dict(named_weights(ours))))
    torch.testing.assert_close(call(load_model(tmp_path / "merged")).logits, call(ours).logits, rtol=1e-4, atol=1e-4)


def test_transformers_names_as_peft_passes_them():
    model, mask = tiny("llama"), torch.arange(24).expand(2, -1) > 2
    expected = torch.nn.functional.cross_entropy(model(IDS[:, 3:]).logits[:, :-1].mT, IDS[:, 4:])
    torch.testing.assert_close(model(IDS, attention_mask=mask.long(), labels=IDS).loss, expected)


def test_two_ranks_match_one_and_resume(corpus, tmp_path):
    pytest.importorskip("deepspeed")
    start = saved("mamba", tmp_path / "start", d_model=16, d_state=4)
    lora = ["--model", start, "--lora-rank", 3, "--lora-targets", "dt_proj", "in_proj", "lm_head"]
    jobs = {
        "muon": (["--optimizer", "muon", "--weight-decay", 0.1], [["ddp"], ["fsdp"]]),
        "lora": (
            lora,
            [["ddp", "--activation-checkpointing"], ["fsdp"], ["deepspeed"], ["deepspeed", "--zero-stage", 3]],
        ),
    }
    runs, pairs = [], []
    for name, (flags, engines) in jobs.items():
        flags = ["--preset", "demo", "--data", corpus, "--lr-schedule", "constant", *flags]
        run(*flags, "--max-steps", 4, "--output-dir", tmp_path / name)
        for index, engine in enumerate(engines):
            pairs.append((folder := tmp_path / f"{name}{index}", tmp_path / name))
            runs += [[*flags, "--strategy", *engine, "--max-steps", steps, "--output-dir", folder] for steps in (2, 4)]
    run_script(PROBE, as_argument(*runs), ranks=2)
    for folder, expected in pairs:
        assert_alike(folder, expected)
        last = load_model(folder / "checkpoints/step-00000004")
        torch.testing.assert_close(last.state_dict(), load_model(folder).state_dict())


def test_a_checkpoint_holds_the_adapters_and_the_run_a_merged_model(corpus, tmp_path, capsys):
    start = saved("mamba", tmp_path / "start", d_model=16, d_state=4)
    flags = ["--preset", "demo", "--model", start, "--data", corpus, "--lora-rank", 1, "--lora-targets", "x_proj"]
    run(*flags, "--max-steps", 4, "--save-every", 2, "--output-dir", folder := tmp_path / "run")
    before, after = load_file(f"{start}/model.safetensors"), load_file(folder / "model.safetensors")
    changes = {name: after[name] - before[name] for name in after if not torch.equal(after[name], before[name])}
    assert after.keys() == before.keys() and len(changes) == 2
    assert all("x_proj" in name and torch.linalg.matrix_rank(x, rtol=1e-3) == 1 for name, x in changes.items())

    checkpoint = folder / "checkpoints/step-00000002"
    assert json.loads((checkpoint / "manifest.json").read_text())["format"] == 2
    frozen = Checkpoint(folder / "frozen-weights").shapes("")
    assert all("lora_" in key for key in Checkpoint(checkpoint).shapes("model/").keys() - frozen.keys())
    assert not any("lora_" in key for key in frozen)
    run("--branch-from", checkpoint, "--output-dir", tmp_path / "branch")
    assert_identical(tmp_path / "branch", folder)
    shutil.rmtree(folder / "frozen-weights")
    with pytest.raises(ValueError, match="checkpoint of adapters needs it"):
        load_model(checkpoint)
    assert "did you mean x_proj?" in refusal(capsys, run, *flags, "x_prog", "--dry-run")


@pytest.mark.parametrize("script", ["amber", "d3pm", "megabyte", "ramba-passkey"])
def test_every_script_takes_muon_adapters_budgets_and_weights(script, corpus, tmp_path):
    (other := tmp_path / "other.txt").write_text("lorem ipsum dolor sit amet " * 900)
    own = {
        "d3pm": {"sample_every": 0, "lora_targets": ["linear"]},
        "ramba-passkey": {"task": "lm", "primer_steps": 0, "text_fraction": 1},
    }
    done = longzoo.fit(
        data=[corpus, other], data_weights=[3, 1], script=script, optimizer="muon", lora_rank=2, max_tokens=200,
        seq_length=32, global_batch_size=2, eval_tokens=128, output_dir=tmp_path / "run", **own.get(script, {}),
    )  # fmt: skip
    assert len(updates(done.folder)) == 4 and all(norm > 0 for (norm,) in updates(done.folder, "grad_norm"))
    assert {"eval_loss/corpus", "eval_loss/other"} <= done.metrics[-1].keys()
