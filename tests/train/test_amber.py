import json
import shutil
import time

import pytest
import torch
from corpora import PROSE, train_tokenizer, write_chunks, write_jsonl
from launch import Job, make_recipe, not_linux, read_metrics, run_script, updates, with_data
from run_checks import assert_alike, assert_identical, refusal
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from longzoo import load_model
from longzoo.eval.chunks import files as chunk_files
from longzoo.tools import prepare_data
from longzoo.train.amber import Amber, main
from longzoo.utils.errors import UserError

TINY = ("--preset", "demo", "--model", "llama-tiny", "--seq-length", 16, "--warmup-steps", 1)


def flags(data, folder, *more, batch=4):
    return [*map(str, (*TINY, "--global-batch-size", batch, "--data", data, "--output-dir", folder, *more))]


def recipe_for(argv, ranks=1):
    return make_recipe(Amber, argv, ranks)


def rows_by_step(argv):
    """The real rows of every update."""
    recipe = with_data(recipe_for(argv))
    batches = [
        recipe.batch(step + 1, range(recipe.settings.rows_per_step))
        for step in range(recipe.parts.rows.available_steps())
    ]
    return [batch.input_ids[batch.targets[:, 0] >= 0].tolist() for batch in batches]


def rows_of(path):
    return [json.loads(line)["token_ids"] for line in path.read_text().splitlines()]


def stock_loss(folder, rows):
    ids = torch.tensor(rows)
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids, labels=ids).loss.item()


def test_the_paper_preset_is_the_published_run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    argv = ["--preset", "paper", "--n_nodes", "56", "--dry-run"]
    main(argv)
    said = capsys.readouterr().out
    for expected in ("6,738,415,616 parameters", "Ranks: 224", "Updates: 274,320", "Tokens: 4,587,520 per update"):
        assert expected in said
    for expected in ("--strategy fsdp", "--offload True", "--activation-checkpointing True", "--seed 11111"):
        assert expected in said
    assert not list(tmp_path.iterdir())
    recipe = recipe_for(argv, ranks=224)
    recipe.total_steps = recipe.planned_steps()
    for done, rate in {0: 0, 1000: 1.5e-4, 2000: 3e-4, 138_160: 1.65e-4, 274_320: 3e-5, 300_000: 3e-5}.items():
        assert recipe.learning_rate(done + 1) == pytest.approx(rate, rel=1e-12)
    (group,) = recipe.optimizer((n, torch.zeros(1)) for n, _ in recipe.plan.model.named_parameters()).param_groups
    assert (group["weight_decay"], group["betas"], group["eps"]) == (0.1, (0.9, 0.95), 1e-8)


def test_the_originals_flags_set_the_batch_and_the_tracker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    argv = "--preset paper --per_device_batch_size 3 --accumulate_grad_batches 5 --run_wandb --end-learning-rate 6e-5"
    settings = recipe_for(argv.split(), ranks=4).settings
    assert (settings.global_batch_size, settings.wandb, settings.run_name[:15]) == (60, "amber_7b", "pretraining_7b_")
    assert settings.min_lr_ratio == pytest.approx(0.2)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    with pytest.raises(UserError, match="--n_devices_per_node is 2, but the launcher started 1"):
        recipe_for(["--n_devices_per_node", "2"])


def test_unequal_chunks_give_every_row_once_in_a_seeded_order(tmp_path, capsys):
    counts = [9, 4, 14]
    argv = flags(write_chunks(tmp_path, counts), tmp_path / "run")
    steps = rows_by_step(argv)
    assert list(map(len, steps)) == [4, 4, 1, 4, 4, 4, 4, 2]
    seen = [tuple(row[:2]) for rows in steps for row in rows]
    assert sorted(seen) == [(chunk, row) for chunk, count in enumerate(counts) for row in range(count)] != seen
    assert [chunk for chunk, _ in seen] == sorted(chunk for chunk, _ in seen)
    assert rows_by_step([*argv, "--seed", "1"]) != steps
    assert rows_by_step([*argv, "--drop-remainder"]) == [rows for rows in steps if len(rows) == 4]
    assert "left out at the ends of chunks (--drop-remainder): 3" in capsys.readouterr().out


def test_without_held_out_files_rows_of_the_first_chunk_are_held_out(tmp_path):
    argv = flags(write_chunks(tmp_path, [20, 4], sources=()), tmp_path / "run", "--holdout", 0.2)
    seen = sorted(row[1] for rows in rows_by_step(argv) for row in rows if row[0] == 0)
    assert seen == [row for row in range(20) if row % 5]
    main(argv)
    held = rows_of(tmp_path / "train" / "train_0.jsonl")[::5]
    assert read_metrics(tmp_path / "run")[-1]["eval_loss"] == pytest.approx(
        stock_loss(tmp_path / "run", held), rel=1e-5
    )


def test_other_data_is_dealt_into_chunks_that_each_sample_all_of_it(tmp_path):
    texts = [{"text": f"{'a' if row < 75 else 'b'}{row:015d}"} for row in range(100)]
    argv = flags(write_jsonl(tmp_path / "train_0.jsonl", texts), tmp_path / "run", "--n-chunks", 5, batch=20)
    steps = rows_by_step([*argv, "--holdout", "0"])
    assert sorted(bytes(row).decode() for rows in steps for row in rows) == [record["text"] for record in texts]
    assert all(4 <= sum(row[0] == ord("b") for row in rows) <= 6 for rows in steps) and len(steps) == 5


def test_masked_documents_are_trained_on_and_validated_as_if_alone(tmp_path):
    row, run = [1, 256, 2, 3, 256, 256, *range(11)], tmp_path / "run"
    file = write_jsonl(tmp_path / "train_0.jsonl", [{"token_ids": row}] * 2)
    main(flags(file, run, "--mask-documents", "--valid-data", file, "--learning-rate", 0, batch=2))
    alone = [row[start : stop + 1] for start, stop in ((0, 2), (2, 5), (5, 6), (6, 16))]
    expected = sum(stock_loss(run, [ids]) * (len(ids) - 1) for ids in alone) / 16
    update, evaluation = read_metrics(run)
    assert [update["loss"], evaluation["eval_loss"]] == pytest.approx([expected] * 2, rel=1e-5)
    assert expected != pytest.approx(stock_loss(run, [row]), rel=1e-4)


def test_from_sources_to_checkpoints_that_stock_transformers_loads(tmp_path):
    tokenizer, data, run = train_tokenizer(tmp_path / "bpe"), tmp_path / "data", tmp_path / "run"
    sources = [
        write_jsonl(tmp_path / f"{n}.jsonl", [{"text": t}]) for n, t in (("a", PROSE[:900]), ("b", PROSE[-700:]))
    ]
    making = ["--n-chunks", 2, "--seq-length", 16, "--valid-rows", 3, "--tokenizer", tokenizer, "--output-dir", data]
    prepare_data.main(list(map(str, ["--data", *sources, *making])))
    main(flags(data, run, batch=8))
    assert sorted(path.name for path in run.glob("*ckpt*")) == ["ckpt_0", "ckpt_1"]
    evaluations = [line for line in read_metrics(run) if "eval_loss" in line]
    for chunk, line in enumerate(evaluations):
        losses = [stock_loss(run / f"ckpt_{chunk}", rows_of(data / "valid" / f"{name}.jsonl")) for name in "ab"]
        ours = [line[key] for key in ("eval_loss/a", "eval_loss/b", "eval_loss")]
        assert ours == pytest.approx([*losses, sum(losses) / 2], rel=1e-5)
    assert len(evaluations) == 2
    assert updates(run, "tokens")[-1] == (2 * 16 * len(rows_of(data / "train" / "train_0.jsonl")),)
    saved, original = AutoTokenizer.from_pretrained(run / "ckpt_1"), AutoTokenizer.from_pretrained(tokenizer)
    assert saved.encode(PROSE) == original.encode(PROSE)


def test_a_two_rank_fsdp_run_killed_in_mid_chunk_equals_an_unbroken_one(tmp_path):
    data = write_chunks(tmp_path, [5, 121, 6])  # in a chunk's last update the second rank has only filler
    sharded = ("--strategy", "fsdp", "--activation-checkpointing", "--offload", "--save-every", 5)
    # The original's flags, which start the ranks themselves
    original = ("--n_nodes", 1, "--n_devices_per_node", 2, "--per_device_batch_size", 1, "--accumulate_grad_batches", 2)
    whole = (*TINY, "--data", data, "--output-dir", tmp_path / "whole", *sharded, *original)
    run_script("train/amber.py", *whole, env=not_linux())  # where the machine's name does not resolve
    broken = flags(data, tmp_path / "broken", *sharded, "--per_device_batch_size", 1)
    job = Job("train/amber.py", *broken, ranks=2)
    while job.running() and len(updates(tmp_path / "broken", "step")) < 7:
        time.sleep(0.02)
    assert job.kill().returncode == -9
    assert [path.name for path in (tmp_path / "broken").glob("ckpt_*")] == ["ckpt_0"]
    assert "Resuming from step" in run_script("train/amber.py", *broken, ranks=2).stdout
    assert_identical(tmp_path / "broken", tmp_path / "whole")
    for chunk in range(3):
        weights = [(tmp_path / run / f"ckpt_{chunk}" / "model.safetensors").read_bytes() for run in ("broken", "whole")]
        assert weights[0] == weights[1]
    main(flags(data, tmp_path / "alone"))
    assert_alike(tmp_path / "alone", tmp_path / "whole")


@pytest.mark.parametrize(
    ("row", "message"), [([1] * 16, "the row has 16 ids, not 17"), ([257] * 17, "token id 257 is outside")]
)
def test_a_bad_row_stops_the_run_at_its_chunk_and_can_be_mended(tmp_path, capsys, row, message):
    data, run = write_chunks(tmp_path, [4, 4, 4]), tmp_path / "run"
    file = data / "train" / "train_2.jsonl"
    good = file.read_text()
    file.write_text(good.replace(good.splitlines()[2], json.dumps({"token_ids": row})))
    assert f"{file}, line 3: {message}" in refusal(capsys, main, flags(data, run))
    assert (run / "ckpt_1").is_dir() and not (run / "ckpt_2").exists()
    file.write_text(good)
    (run / "ckpt_best").mkdir()
    main(flags(data, run))
    main(flags(data, tmp_path / "whole"))
    assert_identical(run, tmp_path / "whole")
    shutil.copy(file, data / "train" / "train_1.jsonl")
    assert "training data has changed in chunk 1" in refusal(capsys, main, flags(data, run))


def test_only_the_next_chunk_is_converted_and_by_another_process(tmp_path, monkeypatch):
    monkeypatch.setattr(chunk_files, "_WORTH_A_PROCESS", 0)
    data, cache = write_chunks(tmp_path, [4, 5, 6, 7], sources=()), tmp_path / "cache"
    recipe = recipe_for(flags(data, tmp_path / "run", "--cache-dir", cache, "--no-keep-converted"))

    def converted():
        assert recipe.parts.rows.chunks._converter._helper.wait(300) == 0
        return sorted(json.loads(path.read_text())["documents"] for path in cache.rglob("store.json"))

    with_data(recipe)
    assert converted() == [4, 5]
    recipe.batch(2, range(4))
    assert converted() == [5, 6]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--n-chunks 3", "is the last of 2"),
        ("--train-examples-per-chunk 5", "train_0.jsonl has 4 rows, not 5"),
        ("--drop-remainder", "chunk 1 has 3 rows, fewer than the 4"),
        ("--end-learning-rate 1", "--end-learning-rate must be between"),
        ("--model d3pm-demo", "needs a causal model"),
        ("--n_nodes 2", "need a launcher"),
    ],
)
def test_mistakes_end_in_one_line(tmp_path, capsys, more, message):
    assert message in refusal(capsys, main, flags(write_chunks(tmp_path, [4, 3]), tmp_path / "run", *more.split()))


def test_a_missing_chunk_and_another_programs_checkpoints_are_refused(tmp_path, capsys):
    argv = flags(write_chunks(tmp_path, [4, 4, 4]), tmp_path / "run")
    (tmp_path / "run" / "ckpt_0").mkdir(parents=True)
    assert "holds ckpt_0 from something other" in refusal(capsys, main, argv)
    (tmp_path / "train" / "train_1.jsonl").unlink()
    assert "train_1.jsonl is missing" in refusal(capsys, main, argv)


def test_training_goes_on_from_a_saved_model(tmp_path):
    data = write_chunks(tmp_path, [40])
    main(flags(data, tmp_path / "first"))
    start = tmp_path / "first" / "ckpt_0"
    argv = flags(data, tmp_path / "second", "--model", start, "--max-steps", 1, batch=40)
    main(argv)
    expected = stock_loss(start, rows_of(data / "train" / "train_0.jsonl"))
    assert updates(tmp_path / "second", "loss") == [(pytest.approx(expected, rel=1e-5),)]
    assert not recipe_for([*argv, "--from-scratch"]).plan.pretrained


@pytest.mark.parametrize("source", ["llama-tiny", "HuggingFaceTB/SmolLM2-135M"])
def test_continued_training_equals_stock_transformers_under_torchs_adamw(tmp_path, source):
    if "/" not in source:
        load_model(source).save_pretrained(source := tmp_path / "start")
    try:
        stock = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{source} cannot be fetched from the hub: {error}")
    data, run = write_chunks(tmp_path, [9], sources="a"), tmp_path / "run"
    schedule = ("--warmup-steps", 0, "--lr-schedule", "constant", "--learning-rate", 1e-4)
    argv = flags(data, run, "--model", source, *schedule, batch=3)
    main(argv)

    optimizer, expected = torch.optim.AdamW(stock.parameters(), 1e-4, (0.9, 0.95), weight_decay=0.1), []
    rows = {tuple(row[:-1]): row for row in rows_of(data / "train" / "train_0.jsonl")}
    for inputs in rows_by_step(argv):
        ids = torch.tensor([rows[tuple(row)] for row in inputs])
        (loss := stock(ids, labels=ids).loss).backward()
        expected.append(
            pytest.approx((loss.item(), nn.utils.clip_grad_norm_(stock.parameters(), 1.0).item()), rel=1e-3)
        )
        optimizer.step()
        optimizer.zero_grad()
    assert updates(run, "loss", "grad_norm") == expected and len(expected) == 3
    held = torch.tensor(rows_of(data / "valid" / "a.jsonl"))
    assert stock_loss(run, held.tolist()) == pytest.approx(stock(held, labels=held).loss.item(), rel=1e-4)
    shutil.rmtree(run)  # two gigabytes


def test_other_data_does_not_replace_the_chunks_models_once_checkpoints_are_gone(tmp_path, capsys):
    for name, text in (("a", "one " * 70), ("b", "two " * 70), ("valid", "three " * 20)):
        (tmp_path / f"{name}.txt").write_text(text)
    more, run = ("--n-chunks", 2, "--valid-data", tmp_path / "valid.txt"), tmp_path / "run"
    main(flags(tmp_path / "a.txt", run, *more))
    weights = (run / "ckpt_0/model.safetensors").read_bytes()
    shutil.rmtree(run / "checkpoints")
    (run / "model.safetensors").unlink()
    assert "has changed in chunk 0" in refusal(capsys, main, flags(tmp_path / "b.txt", run, *more))
    assert (run / "ckpt_0/model.safetensors").read_bytes() == weights
