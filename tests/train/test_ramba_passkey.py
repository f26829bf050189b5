import json
import math
import pickle
import shutil

import numpy as np
import pytest
import torch
from corpora import PROSE, train_tokenizer
from hybrids import NSA, RAMBA
from launch import read_metrics, run_script, updates
from run_checks import assert_alike, assert_identical, refusal

from longzoo import load_model
from longzoo.models.loading import plan_model
from longzoo.train.ramba_passkey import main

CONFIG = RAMBA | dict(model_type="mamba2", vocab_size=257, segment_size=32, chunk_size=8, enable_gumbel_noise=True)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "prose.txt").write_text(PROSE, encoding="utf-8")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.fixture(scope="module")
def flags(inputs):
    def make(output, *more, config=inputs / "config.json"):
        sizes = "--preset demo --seq-length 96 --global-batch-size 4 --max-steps 4 --eval-tokens 500 --holdout 0.05"
        sizes += " --key-length 10 --answer-jitter 5 --text-fraction 0.5 --save-every 2 --keep-checkpoints 0"
        model = ["--config-path", config] if config else []
        return [*sizes.split(), "--data", inputs / "prose.txt", *model, "--output-dir", output, *more]

    return make


@pytest.fixture(scope="module")
def whole(flags, tmp_path_factory):
    main(flags(folder := tmp_path_factory.mktemp("whole")))
    return folder


@pytest.fixture
def losses(flags, tmp_path):
    def train(*more):
        main(flags(folder := tmp_path / " ".join(more), *more))
        return updates(folder, "loss")

    return train


def cut_short(whole, folder):
    """The run as it stood at its last checkpoint but one."""
    shutil.copytree(whole, folder)
    shutil.rmtree(max((folder / "checkpoints").glob("step-*")))
    (folder / "model.safetensors").unlink()
    return folder


def test_resume_is_exact_with_state_passing(flags, whole, tmp_path):
    main(flags(cut_short(whole, tmp_path / "run"), "--continue_training", "--num_workers", "2"))
    assert_identical(tmp_path / "run", whole)


def test_passing_and_its_reset_change_the_updates_that_they_should(losses, whole):
    never, always, third = map(losses, ("--no-pass-init-state", "--reset-state-samples=1", "--reset-state-samples=2"))
    passed = updates(whole, "loss")
    assert never == always
    assert never[0] == passed[0] and never[1] != passed[1]
    assert third[:2] == passed[:2] and third[2] != passed[2]


def test_only_the_first_piece_loses_its_passed_state(losses, whole):
    zeroed, unpassed, passed = updates(whole, "loss"), losses("--no-pass-init-state"), losses("--no-zero-first-piece")
    assert len({zeroed[1][0], unpassed[1][0], passed[1][0]}) == 3
    one_piece = ("--set", "segment_size=96")
    assert losses("--zero-first-piece", *one_piece) == losses("--no-pass-init-state", *one_piece)


def test_jitter_lengthens_the_primers_keys_in_turn_up_to_the_full_key(flags, tmp_path):
    main(flags(tmp_path, "--primer-steps", "12", "--max-steps", "13", "--primer-jitter", "2"))
    rows = np.diff([0, *(tokens for (tokens,) in updates(tmp_path, "tokens"))]) / 4
    assert rows.tolist() == [50, 56, *[64] * 10, 96]  # keys of 2 + 1, 4 + 2 and 10 tokens


def test_the_primer_has_short_rows_and_resumes_exactly(flags, tmp_path):
    more = ("--primer-steps", "12", "--primer-jitter", "0", "--max-steps", "14", "--keep-checkpoints", "2")
    main(flags(tmp_path / "whole", *more))
    rows = np.diff([0, *(tokens for (tokens,) in updates(tmp_path / "whole", "tokens"))]) / 4
    assert rows.tolist() == [48, 52, *[64] * 10, 96, 96]  # keys of 2, 4 and 10 tokens, then the usual rows
    main(flags(cut_short(tmp_path / "whole", tmp_path / "run"), *more))
    assert_identical(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("kind", ["ramba", "mamba2"])
def test_the_answers_weight_adds_its_loss_to_that_of_every_token(flags, tmp_path, kind):
    def first_loss(name, *more):
        main(flags(tmp_path / name, "--model-type", kind, "--max-steps", "1", "--answer-jitter=0", *more, config=None))
        return updates(tmp_path / name, "loss")[0][0]

    every, answer = (first_loss(share, "--text-fraction", share) for share in "10")
    weighed = first_loss("weighed", "--text-fraction", "1", "--answer-weight", "4")
    assert weighed == pytest.approx(every + 3 * answer * 10 / 95, rel=1e-5)


def test_the_demo_weighs_chunks_by_softmax_and_resumes_exactly(flags, tmp_path):
    more = ("--answer-weight", "3", "--set", "segment_size=32")
    main(flags(tmp_path / "whole", *more, config=None))
    assert load_model(tmp_path / "whole").config.enable_softmax and not load_model("ramba-tiny").config.enable_softmax
    main(flags(cut_short(tmp_path / "whole", tmp_path / "run"), *more, config=None))
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_accumulation_and_activation_checkpointing_change_nothing(flags, whole, tmp_path):
    main(flags(tmp_path, "--micro-batch-size", "1", "--activation-checkpointing"))
    assert_alike(tmp_path, whole)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_take_over_the_passed_states_of_one(flags, whole, tmp_path, strategy):
    folder = cut_short(whole, tmp_path / "run")
    run_script("train/ramba_passkey.py", *flags(folder, "--strategy", strategy), ranks=2)
    assert_alike(folder, whole)


def original_layouts(folder):
    rng = np.random.default_rng(0)
    for name in ("train/chunk1/a.data", "train/chunk2/b.data", "valid/data"):
        (folder / name).parent.mkdir(parents=True)
        rng.integers(3, 500, 1200).astype("<u2").tofile(folder / name)
    (folder / "valid/data.len.pkl").write_bytes(pickle.dumps([700, 500]))
    return ["--train_path", folder / "train", "--valid_path", folder / "valid"]


def test_the_originals_command_line_runs_unchanged(tmp_path, capsys):
    (tmp_path / "ramba.json").write_text(json.dumps(CONFIG | {"vocab_size": 504, "block_q": 1}))
    start = plan_model(tmp_path / "ramba.json", weights=False).build()
    (tmp_path / "start").mkdir()
    torch.save(start.state_dict(), tmp_path / "start/pytorch_model.bin")
    command = (
        f"""--config_path {tmp_path}/ramba.json --model_type ramba --vocab_dir {train_tokenizer(tmp_path / "vocab")}
        --output_dir {tmp_path}/run --checkpoint_path {tmp_path}/start --total_steps 20 --learning_rate 1e-5
        --warmup_ratio 0.2 --min_lr_rate 0.1 --adam_beta1 0.8 --adam_beta2 0.9 --weight_decay 0.001 --optim adamw_torch
        --segment_len 192 --segment_size 1 --batch_size 2 --gradient_accumulation_steps 2 --log_steps 2 --eval_steps 3
        --save_steps 2 --num_workers 1 --enabling_ibs --reorg_prob 0.5""".split()
        + original_layouts(tmp_path)
    )
    main(command)
    run, printed = tmp_path / "run", capsys.readouterr().out
    cosine = [1e-5 * (0.1 + 0.9 * (1 + math.cos(math.pi * done / 4)) / 2) for done in range(4)]
    assert [lr for (lr,) in updates(run, "lr")] == pytest.approx([0, *cosine])
    assert updates(run, "tokens")[-1] == (20 * 192,)
    assert [line["step"] for line in read_metrics(run) if {"eval_accuracy", "eval_exact_match"} <= line.keys()] == [
        0,
        3,
        5,
    ]
    assert [f"step {step}: loss" in printed for step in range(1, 5)] == [False, True, False, True]
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-00000005"]
    torch.testing.assert_close(load_model(run).state_dict(), start.state_dict(), atol=1e-4, rtol=0)
    main([*command, "--continue_training"])
    assert "All 5 steps are done" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("more", "family"),
    [
        ("--model-type mamba2 --task lm --optim adafactor --max-steps 16", "mamba2"),
        ("--model-type mamba_nsa --task-id 0", "mamba_nsa"),
        ("--model-type llama2-yarn", "llama"),
        ("--precision bf16-mixed", "ramba"),
    ],
)
def test_each_model_type_task_and_optimiser_trains(flags, tmp_path, more, family):
    main(flags(tmp_path, *more.split(), "--text-fraction", "1", config=None))
    assert load_model(tmp_path).family == family
    losses = updates(tmp_path, "loss")
    assert losses[-1] < losses[0]


def test_a_trained_model_can_be_tuned_further_with_its_own_config_and_tokenizer(flags, whole, tmp_path):
    main(flags(tmp_path, "--checkpoint-path", whole, "--learning-rate", "0", "--max-steps", "1", config=None))
    assert (tmp_path / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


def test_sgd_moves_the_weights_by_the_rate_times_the_clipped_gradient(flags, whole, tmp_path):
    more = "--optim sgd --learning-rate 0.1 --warmup-steps 0 --max-steps 1 --grad-clip 0.01"
    main(flags(tmp_path, "--checkpoint-path", whole, *more.split()))
    before, after = (torch.nn.utils.parameters_to_vector(load_model(f).parameters()) for f in (whole, tmp_path))
    assert (after - before).norm().item() == pytest.approx(0.1 * 0.01, rel=1e-2)


def test_the_paper_preset_plans_the_370m_model(capsys):
    main(["--preset", "paper", "--dry-run"])
    assert "389,321,344" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--model-type inf_attn", "never shipped"),
        ("--graft mamba-tiny", "onto a Mamba-2"),
        ("--model-type mamba2 --config-path mamba2-tiny --trainable hsa", "needs retrieval layers"),
        ("--model-type rambo", "Choose from ramba, mamba_nsa"),
        ("--seq-length 48", "cannot fit in a row of 43"),
        ("--needle-margin 90", "cannot fit in the first 6 of a row"),
        ("--continue_training", "holds no checkpoint"),
        ("--config-path missing.json", "missing.json does not exist"),
        ("--config-path mamba-130m --model-type ramba", "is a mamba model"),
        ("--checkpoint-path nowhere", "nowhere holds no"),
        ("--total-steps 8", "give one of the two"),
        ("--task lm --task-id 1", "does not go with --task lm"),
        ("--reorg_prob 2", "--reorg-prob must be at least 0 and at most 1"),
        ("--task lm --decoys 2", "--decoys is for --task passkey"),
        ("--task lm --answer-weight 2", "--task lm have none"),
        ("--answer-weight 0", "--answer-weight must be above 0"),
        ("--decoys 1000000000", "--decoys must be between 0 and 96"),
    ],
)
def test_a_mistake_is_named(flags, tmp_path, capsys, more, cause):
    assert cause in refusal(capsys, main, flags(tmp_path, *more.split()))


def test_a_config_of_another_kind_and_a_truncated_token_file_are_named(flags, tmp_path, capsys):
    (config := tmp_path / "nsa.json").write_text(json.dumps(NSA))
    assert "does not describe a RAMba" in refusal(capsys, main, flags(tmp_path, "--model-type", "ramba", config=config))
    data = original_layouts(tmp_path)
    (tmp_path / "train/chunk1/a.data").write_bytes(b"\x01\x00\x02")
    assert "a.data" in (message := refusal(capsys, main, ["--output-dir", tmp_path / "run", *data]))
    assert "ends in the middle of a uint16 id" in message
