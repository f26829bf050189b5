"""Experts and the layers' own losses: the run is the same however an update is divided, and after a resume."""

import functools
import json

import numpy as np
import pytest
import torch
from launch import ROOT, read_metrics, run_script
from run_checks import assert_identical, refusal
from safetensors.torch import load_file

from longzoo import fit, load_model
from longzoo.train import lm
from longzoo.train.trainer import train
from longzoo.train.trainer.muon import Muon

EXAMPLE = ROOT / "examples" / "sparse_mlp.py"
MODEL = "d_model=32 n_layer=2 mlp_width=16 layers=window+gated_delta mixers.window.size=5 mixers.window.sinks=2"
MODEL += " mlp=experts,sparse mlp_options.experts=5 mlp_options.penalty=0.5 mlp_options.balance_rate=0.05"
COMMON = "--global-batch-size 4 --max-steps 3 --warmup-steps 0 --sample-tokens 0 --holdout 0 --document-resets"
COMMON += " --initial-state carried --threads 1"
KINDS = {
    "bias": "",
    "loss and muon": "mlp_options.balance=loss --optimizer muon",
    "lora": "mlp_options.balance=loss --lora-rank 2",
}
WHOLE, WINDOWS = "--seq-length 21", "--seq-length 7 --bptt-windows 3"
DIVISIONS = {
    "fsdp": f"{WINDOWS} --strategy fsdp",
    "ddp": f"{WHOLE} --micro-batch-size 1",
    "all at once": f"{WINDOWS} --context-parallel 2 --strategy fsdp --micro-batch-size 2 --activation-checkpointing",
    "spare ranks": "--seq-length 1 --bptt-windows 21 --context-parallel 2",
    "zero-3": f"{WINDOWS} --strategy deepspeed --zero-stage 3",
}
KEYS = ("loss", "grad_norm", "loss/sparsity", "active_neurons", "max_load/0", "min_load/0")


def flags(corpus, folder, kind, more):
    words = f"--set {MODEL} {KINDS[kind]} {COMMON} {more}".split()
    return ["--import", str(EXAMPLE), "--data", str(corpus), "--output-dir", str(folder), *words]


def measured(folder):
    return np.array([[*(line[key] for key in KEYS), line.get("loss/balance", 0)] for line in read_metrics(folder)])


def assert_same_run(folder, expected):
    np.testing.assert_allclose(measured(folder), measured(expected), rtol=1e-4, err_msg=str(folder))
    found, wanted = (load_file(each / "model.safetensors") for each in (folder, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def one_pass(corpus, tmp_path_factory):
    home = tmp_path_factory.mktemp("one-pass")
    for kind in KINDS:
        lm.main(flags(corpus, home / kind, kind, WHOLE))
    return home


def test_the_first_update_is_that_of_plain_pytorch(corpus, tmp_path, one_pass):
    seen, activations = [], []

    class Watched(lm.LanguageModelling):
        def batch(self, step, rows):
            seen.append(super().batch(step, rows))
            return seen[-1]

    train(Watched, flags(corpus, tmp_path, "bias", f"{WHOLE} --learning-rate 0 --max-steps 1"))
    [batch], model = seen, load_model(tmp_path)
    router = model.blocks()[0].mlp.router
    moved, router.bias = router.bias, torch.zeros(5)
    model.blocks()[1].mlp.up.register_forward_hook(lambda _, __, y: activations.append(y.relu()))
    router.register_forward_hook(lambda _, __, result: activations.append(result[0].flatten().bincount(minlength=5)))
    loss = model(batch.input_ids, targets=batch.targets, reset=batch.reset).loss
    load, inner = activations
    (loss + (penalty := 0.5 * inner.mean())).backward()
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    expected = [
        loss,
        norm,
        penalty,
        (inner > 0).float().mean(),
        *(x / load.float().mean() for x in load.aminmax()[::-1]),
    ]
    assert measured(one_pass / "bias")[0, :6] == pytest.approx([x.item() for x in expected], rel=1e-5)
    torch.testing.assert_close(moved, 0.05 * (load.float().mean() - load).sign())


@pytest.mark.parametrize("deepspeed", [False, True])
def test_two_ranks_change_nothing(corpus, tmp_path, one_pass, deepspeed):
    if deepspeed:
        pytest.importorskip("deepspeed")
    cases = [("bias", way) for way in DIVISIONS if way.startswith("zero") == deepspeed]
    cases += [] if deepspeed else [(kind, way) for kind in ("loss and muon", "lora") for way in ("fsdp", "ddp")]
    runs = [["lm", *flags(corpus, tmp_path / kind / way, kind, DIVISIONS[way])] for kind, way in cases]
    run_script("tests/support/own_losses.py", json.dumps(runs), ranks=2)
    for kind, way in cases:
        assert_same_run(tmp_path / kind / way, one_pass / kind)


def test_compiled_blocks_report_once(corpus, tmp_path, one_pass, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    lm.main(flags(corpus, tmp_path, "bias", f"{WHOLE} --compile --activation-checkpointing"))
    assert_same_run(tmp_path, one_pass / "bias")


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_keeps_the_balancing(corpus, tmp_path, kind):
    for folder, steps in (("whole", 4), ("resumed", 2), ("resumed", 4)):
        lm.main(flags(corpus, tmp_path / folder, kind, f"{WHOLE} --lr-schedule constant --max-steps {steps}"))
    assert_identical(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.parametrize("balance", ["bias", "loss"])
def test_balancing_evens_the_load(corpus, tmp_path, balance):
    def busiest(balance):
        keys = dict(d_model=32, n_layer=1, mlp_width=16, mlp="experts", mlp_options={"balance": balance})
        run = fit(
            "hybrid-tiny", corpus, set=keys, seq_length=32, max_steps=120, warmup_steps=0, sample_tokens=0, holdout=0,
            output_dir=tmp_path / balance,
        )  # fmt: skip
        return np.mean([line["max_load/0"] for line in run.metrics[-20:]])

    assert busiest(balance) - 1 < 0.6 * (busiest("none") - 1)


def test_the_padding_of_packed_rows_takes_no_share(tmp_path):
    rows = [{"prompt": "a" * (3 + n % 9), "completion": "bcd"} for n in range(40)]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    seen, loads = [], []

    class Watched(lm.LanguageModelling):
        def loss(self, model, batch, carry):
            seen.append(batch)
            loss = super().loss(model, batch, carry)
            loads.append(model.listener.calls[0].counts["load/0"].sum())
            return loss

    words = "--set mlp=experts d_model=32 n_layer=1 --seq-length 24 --max-steps 1 --holdout 0 --sample-tokens 0"
    train(Watched, ["--data", str(data), "--output-dir", str(tmp_path / "run"), *words.split()])
    assert 0 < loads[0] == 2 * (seen[0].input_ids != 0).sum() < 2 * seen[0].input_ids.numel()


def test_muon_treats_each_expert_as_a_matrix_of_its_own():
    start, gradient = torch.randn(2, 3, 6, 10, generator=torch.Generator().manual_seed(0))
    stacked, apart = start.clone(), [x.clone() for x in start]
    for weight, own in zip([stacked, *apart], [gradient, *gradient], strict=True):
        weight.grad = own
    Muon([stacked, *apart], lr=0.1, weight_decay=0.1).step()
    torch.testing.assert_close(stacked, torch.stack(apart))
    assert (stacked - start).abs().mean() > 0.01


def test_a_layer_may_not_log_under_the_trainers_names(corpus, tmp_path, capsys):
    (layer := tmp_path / "layer.py").write_text(
        EXAMPLE.read_text().replace('"sparse"', '"test_clash"').replace('"active_neurons"', '"lr"')
    )
    words = ["--import", layer, "--data", corpus, "--output-dir", tmp_path / "run", "--set", "mlp=test_clash"]
    assert "a layer reports 'lr'" in refusal(capsys, lm.main, [*map(str, words), "--seq-length", "8"])


def test_the_dry_run_counts_the_activations(capsys):
    lm.main(["--dry-run", "--model", "qwen3-next-tiny", "--lora-rank", "4"])
    assert "  activations: " in capsys.readouterr().out
