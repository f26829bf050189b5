"""train/megabyte.py, from its command line to its files."""

import json
import math
import random

import pytest
import torch
from launch import read_metrics, run_script, updates
from run_checks import refusal
from safetensors.torch import load_file

from longzoo import load_model
from longzoo.train.megabyte import main
from longzoo.train.papers.megabyte.parts import block_at
from longzoo.utils.tokenizer import tokenizer_of

# Odd sizes, so that two ranks get unequal shards.
CONFIG = {"model_type": "megabyte", "V": 259, "P": 4, "D_G": 5, "D_L": 15, "T_MAX": 32, "pad_id": 257}
CONFIG |= {"g_nlayers": 1, "g_nheads": 2, "l_nlayers": 2, "l_nheads": 3, "eos_token_id": 258, "bos_token_id": 258}
NORMS = [f"{stack}_{side}_norm" for stack in ("global", "local") for side in ("in", "out")]
TRAIN, VALID = random.Random(0).randbytes(299), random.Random(1).randbytes(149)  # not text


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megabyte")
    (folder / "config").mkdir()
    (folder / "config" / "config.json").write_text(json.dumps(CONFIG))
    (folder / "train.bin").write_bytes(TRAIN)
    (folder / "valid.bin").write_bytes(VALID)
    return folder


def flags(files, output, *more, train=None):
    """19 blocks make five updates, the last of them short."""
    data = ["--data", train or files / "train.bin", "--valid-data", files / "valid.bin", "--data-format", "raw"]
    shape = ["--seq-length", 16, "--batch-size", 4, "--length-extrapolation-eval"]
    return [str(word) for word in ["--model", files / "config", *data, *shape, "--output-dir", output, *more]]


@pytest.fixture(scope="module")
def unbroken(files):
    main(flags(files, files / "unbroken", "--momentum", 0.5))
    return files / "unbroken"


def weights(folder):
    return load_file(folder / "model.safetensors")


def nats(model, data, length):
    """Each id's loss, for blocks of `length` that are decoded one id at a time."""
    ids, losses = torch.tensor([*data, 258]), []
    for block in ids.split(length):
        output = model(block[None, :0], last_only=True)
        for token in block:
            losses.append(-output.logits[0, 0].log_softmax(-1)[token].item())
            output = model(token.view(1, 1), output.state)
    return losses


def test_the_originals_command_line_runs_unchanged(files, tmp_path, monkeypatch):
    from datasets import Dataset, DatasetDict

    rows = {"train": ["", " = Naïve = \n", "some text " * 20], "validation": ["é" * 40]}
    DatasetDict({split: Dataset.from_dict({"text": text}) for split, text in rows.items()}).save_to_disk(tmp_path / "d")
    monkeypatch.chdir(tmp_path)
    main(
        f"--model_config_or_pretrained_model {files / 'config'} --batch_size 4 --gradient_accumulation_steps 2 "
        "--eval_batch_size 2 --seq_length 16 --length_expolation_eval --overwrite_cache --dataset_name wikitext "
        "--dataset_config_name wikitext-103-v1 --load_dataset_from_disk d --gpu --eval_interval 3 --save out".split()
    )
    assert updates("out", "step", "lr") == [(1, 0.01), (2, 0.01), (3, 0.01), (4, 0.01)]
    evaluations = [line for line in read_metrics(tmp_path / "out") if "eval_loss-2" in line]
    assert [(line["step"], line["eval_tokens"]) for line in evaluations] == [(3, 81), (4, 81)]
    model = load_model("out")
    assert (model.config.l_nheads, tokenizer_of(model).eos_id) == (3, 258)


@torch.no_grad()
def test_evaluation_gives_true_bits_per_byte_at_three_lengths(unbroken):
    model, line = load_model(unbroken), read_metrics(unbroken)[-1]
    for index, length in enumerate((16, 32, 128)):
        losses = nats(model, VALID, length)
        assert line[f"eval_loss-{index}"] == pytest.approx(sum(losses) / 150, rel=1e-6)
        assert line[f"eval_bits_per_byte-{index}"] == pytest.approx(sum(losses[:-1]) / 149 / math.log(2), rel=1e-6)
    assert (line["eval_loss"], line["eval_bits_per_byte"]) == (line["eval_loss-0"], line["eval_bits_per_byte-0"])


@torch.no_grad()
def test_an_epoch_trains_on_every_byte_of_a_loaded_model(files, unbroken, tmp_path):
    with torch.enable_grad():
        main(flags(files, tmp_path / "run", "--model", unbroken, "--batch-size", 20, "--save", tmp_path / "copy"))
    model = load_model(unbroken)
    ((loss, norm, rms),) = updates(tmp_path / "run", "loss", "global_in_norm", "global_in_rms")
    assert loss == pytest.approx(sum(nats(model, TRAIN, 16)) / 300, rel=1e-6)
    blocks = torch.tensor([*TRAIN, 258] + [257] * 20).view(20, 16)
    entering = model.embedding(torch.nn.functional.pad(blocks, (4, -4), value=257))
    assert (norm, rms) == pytest.approx((entering.norm().item(), entering.square().mean().sqrt().item()))
    torch.testing.assert_close(weights(tmp_path / "copy"), weights(tmp_path / "run"), rtol=0, atol=0)


def test_each_epoch_is_a_new_order_of_all_blocks():
    draws = [block_at(draw, 10, 2, seed=0) for draw in range(21)]
    assert sorted(draws[:10]) == sorted(draws[10:20]) == [block_at(draw, 10, 2, None) for draw in range(10)]
    assert sorted(draws[:10]) != draws[:10] != draws[10:20]
    assert draws[20] is None


def test_resume_is_exact(files, unbroken, tmp_path):
    main(flags(files, tmp_path, "--momentum", 0.5, "--max-steps", 2))
    main(flags(files, tmp_path, "--momentum", 0.5))
    keys = ("step", "loss", "grad_norm", *NORMS)
    assert updates(tmp_path, *keys) == updates(unbroken, *keys)
    torch.testing.assert_close(weights(tmp_path), weights(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_match_one_also_across_resumes(files, unbroken, tmp_path, strategy):
    """Adafactor's state goes from one rank to two and back."""
    common = flags(files, tmp_path, "--momentum", 0.5)
    main([*common, "--max-steps", "1"])
    engine = ["--strategy", strategy, "--gradient_accumulation_steps", 2, "--activation-checkpointing"]
    run_script("train/megabyte.py", *common, *engine, "--max-steps", 4, ranks=2)
    shared_evaluation = read_metrics(tmp_path)[-1]
    with torch.no_grad():
        assert shared_evaluation["eval_loss-1"] == pytest.approx(sum(nats(load_model(tmp_path), VALID, 32)) / 150)
    main(common)
    keys = ("loss", "grad_norm", *NORMS)
    torch.testing.assert_close(updates(tmp_path, *keys), updates(unbroken, *keys), rtol=1e-5, atol=0)
    torch.testing.assert_close(weights(tmp_path), weights(unbroken), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "more",
    [
        "--learning-rate 0.2 --precision bf16-mixed",
        "--optimizer adamw --learning-rate 0.02 --variant paper --no-length-extrapolation-eval",
    ],
)
def test_it_learns(files, tmp_path, more):
    """Random bytes can only be memorised, slowly, so this text repeats a few."""
    (text := tmp_path / "train.bin").write_bytes((b"longzoo" * len(TRAIN))[: len(TRAIN)])
    main(flags(files, tmp_path / "run", "--epochs", 8, *more.split(), train=text))
    losses = [loss for (loss,) in updates(tmp_path / "run", "loss")]
    assert len(losses) == 38
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--strategy deepspeed", "--strategy deepspeed flattens"),
        ("--variant paper", "--length-extrapolation-eval needs 128 positions"),
        ("--variant paper --seq-length 36", "T_MAX = 32"),
        ("--model llama-tiny", "not MEGABYTE"),
        ("--learning-rate 0.1 --relative-step", "--no-relative-step"),
        ("--learning-rate 0.1 --warmup-init", "--warmup-init needs"),
        ("--gradient_accumulation_steps 3", "does not divide"),
    ],
)
def test_mistakes_are_named_before_training(files, tmp_path, capsys, more, message):
    with pytest.raises(SystemExit, match="2"):
        main(flags(files, tmp_path, *more.split()))
    assert message in capsys.readouterr().err
    assert not read_metrics(tmp_path)


def test_weights_under_another_name_are_not_passed_over(files, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    torch.save({}, tmp_path / "last.pt")
    with pytest.raises(SystemExit, match="2"):
        main(flags(files, tmp_path / "run", "--model", tmp_path))
    assert "last.pt" in capsys.readouterr().err


def test_save_replaces_only_the_runs_own_copy(files, tmp_path, capsys):
    for steps in (1, 2):
        main(flags(files, tmp_path / "run", "--save", tmp_path / "copy", "--max-steps", steps))
    weights = (tmp_path / "run/model.safetensors").read_bytes()
    assert "another model" in refusal(capsys, main, flags(files, tmp_path / "other", "--save", tmp_path / "copy"))
    assert (tmp_path / "copy/model.safetensors").read_bytes() == weights
