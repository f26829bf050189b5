import shutil
from types import SimpleNamespace

import pytest
import torch
from corpora import PROSE
from launch import read_metrics, updates
from run_checks import assert_identical

from longzoo.__main__ import main
from longzoo.train.trainer.loop import Loop
from longzoo.utils.errors import UserError
from longzoo.utils.ranks import Ranks

HYBRID = "lm --set d_model=32 mlp_width=32 n_layer=2"
SMALL = "--sample-tokens 0 --eval-windows 1 --warmup-steps 0"
SCRIPTS = {  # each with the times that an update waits: for the gradient's norm, the loss and each part's figures
    "mamba": (f"mamba-infinite --d-model 16 --n-layer 1 --d-state 2 {SMALL}", 3),
    "attention": (f"{HYBRID} layers=attention,mamba2 --document-resets --optimizer muon {SMALL}", 2),
    "passed": (f"{HYBRID} layers=gated_delta,window --initial-state passed --activation-checkpointing {SMALL}", 3),
    "ngrams": (f"{HYBRID} layers=hashed_ngrams mixers.hashed_ngrams.rows=64 --optimizer adafactor {SMALL}", 2),
    "noise": (f"{HYBRID} layers=mamba3 n_layer=1 --initial-state noise --bptt-windows 2 --optimizer sgd {SMALL}", 4),
    "experts": (f"{HYBRID} layers=window+gated_delta n_layer=1 mixers.window.sinks=2 mlp=experts {SMALL}", 4),
    "task": (f"{HYBRID} layers=mamba2 n_layer=1 --task induction --warmup-steps 0", 3),
    "ramba": (
        "ramba-passkey --task lm --answer-jitter 0 --set hidden_size=16 num_heads=1 head_dim=32 num_attention_heads=1 "
        "num_lower_layers=1 num_upper_layers=1 num_mamba_per_gca=1 chunk_size=4 chunk_topk=1",
        2,
    ),
    "amber": (
        "amber --model llama-tiny --mask-documents --warmup-steps 0",
        2,
    ),
    "d3pm": ("d3pm --set dim=32 n_layers=1 --timesteps 4", 2),
    "megabyte": ("megabyte --model megabyte-tiny", 3),
}


@pytest.fixture
def train(tmp_path):
    (tmp_path / "a.txt").write_text(PROSE)

    def run(script, name, *flags):
        sizes = "--preset demo --seq-length 16 --global-batch-size 2 --max-steps 3 --eval-tokens 16"
        files = ["--data", str(tmp_path / "a.txt")] * (script != "task") + ["--output-dir", str(tmp_path / name)]
        main(["train", *SCRIPTS[script][0].split(), *sizes.split(), *files, *flags])
        return tmp_path / name

    return run


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_gives_the_cpus_losses_and_waits_only_for_what_it_logs(script, train, waits, monkeypatch):
    expected, update, seen = train(script, "cpu", "--device", "cpu"), Loop._update, []

    def watched(loop, step):
        with waits() as own:
            metrics = update(loop, step)
        seen.append(own)
        return metrics

    monkeypatch.setattr(Loop, "_update", watched)
    folder = train(script, "gpu")
    assert '"precision": "bf16-mixed"' in (folder / "run.json").read_text()
    torch.testing.assert_close(updates(folder, "loss"), updates(expected, "loss"), rtol=2e-2, atol=0)
    assert read_metrics(folder)[-1]["eval_loss"] == pytest.approx(read_metrics(expected)[-1]["eval_loss"], rel=2e-2)
    assert len(seen[1]) == SCRIPTS[script][1], seen[1]  # the last update may draw samples


@pytest.mark.parametrize("script", ["mamba", "task", "amber", "d3pm"])
def test_fsdp_with_weights_on_the_host_validates_on_the_gpu(script, train):
    expected = train(script, "cpu", "--device", "cpu", "--max-steps", "1")
    folder = train(script, "gpu", "--strategy", "fsdp", "--offload", "--max-steps", "1")
    assert read_metrics(folder)[-1]["eval_loss"] == pytest.approx(read_metrics(expected)[-1]["eval_loss"], rel=2e-3)


def test_a_card_without_bfloat16_trains_in_float32(train, monkeypatch):
    card = torch.cuda.get_device_properties(0)
    turing = SimpleNamespace(**{name: getattr(card, name) for name in ("total_memory", "multi_processor_count")})
    turing.major = 7
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: turing)
    assert '"precision": "fp32"' in (train("d3pm", "gpu", "--max-steps", "1") / "run.json").read_text()


@pytest.mark.parametrize("script", ["mamba", "amber"])
def test_a_deterministic_run_resumes_bit_for_bit(script, train, tmp_path, capsys):
    flags = "--deterministic", "--save-every", "2"
    shutil.copytree(unbroken := train(script, "unbroken", *flags), tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed/checkpoints/step-00000003")
    assert_identical(train(script, "resumed", *flags), unbroken)
    assert capsys.readouterr().out.count("Kernels: ours for every op") == 2


def test_a_misplaced_tensor_and_a_wait_are_noticed(waits):
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        torch.cat((x, torch.ones(3)))
    with waits() as seen:
        assert x.any() and x[x > 0].numel() and torch.tensor([1], device="cuda").numel()
    assert len(seen) == 3


def test_ranks_that_share_a_gpu_are_refused(monkeypatch):
    monkeypatch.setattr(Ranks, "gather", lambda self, value: [value, value])  # as from a second rank on this card
    with pytest.raises(UserError, match="2 ranks have 1 GPUs"):
        Ranks()._require_own_gpu(torch.device("cuda", 0))
