"""The functions of `import longzoo`."""

import json
import signal

import pytest
import torch
from corpora import PROSE, train_tokenizer
from run_checks import assert_identical
from zoo import CAUSAL, losses, saved, tiny

import longzoo
from longzoo.__main__ import main
from longzoo.models.layers import Context
from longzoo.utils.tokenizer import load_tokenizer

IDS = torch.randint(200, (2, 21), generator=torch.Generator().manual_seed(0))


def test_strings_in_give_strings_out():
    model = tiny("llama")
    [ids] = longzoo.generate(model, [list(b"ab")], 9, temperature=0, eos_id=256)
    text = bytes(ids).decode(errors="replace")
    assert longzoo.generate(model, "ab", 9, temperature=0) == text
    assert longzoo.generate(model, ["b", ""], 9, temperature=0, state=None)[0] != text
    assert longzoo.generate(model, ["b"], 9, temperature=0, state=model(torch.tensor([[97]])).state) == [text]
    assert isinstance(longzoo.generate(longzoo.load_model("hybrid-tiny"), "a preset", 3), str)
    with pytest.raises(ValueError, match="all text or all"):
        longzoo.generate(model, ["a", [1]])


def test_a_start_token_opens_a_text_but_not_its_continuation(tmp_path):
    tokenizer, model = load_tokenizer(train_tokenizer(tmp_path, "metaspace")), tiny("llama", vocab_size=500)
    model.tokenizer_files = {}
    with pytest.raises(ValueError, match="tokenizer="):
        longzoo.generate(model, "the")
    seen = []
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0][0].tolist()))
    longzoo.generate(model, "the", 1, tokenizer=tokenizer)
    longzoo.generate(model, "the", 1, tokenizer=str(tmp_path), state=model.zero_state(1))
    assert seen == [[tokenizer.bos_id, *tokenizer.encode("the")], tokenizer.encode("the")]


def test_perplexity_is_the_commands_and_the_plain_one(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["longzoo"])
    model, file, text = tiny("hybrid").train(), tmp_path / "a.txt", PROSE[:300].strip()
    found = longzoo.perplexity(model, text)
    assert (found.tokens, found.loss) == (len(text), pytest.approx(losses(model, [256, *text.encode()]).mean()))
    assert model.training and capsys.readouterr().out == ""
    assert longzoo.perplexity(model, [list(text.encode())]).loss == pytest.approx(found.loss)
    file.write_text(text)
    folder, flags = saved("hybrid", tmp_path / "m"), ["--min-tokens", 32, "--max-tokens", 64]
    main(
        list(
            map(str, ["eval", "perplexity", "-m", folder, "--data", file, *flags, "--output-file", tmp_path / "r.json"])
        )
    )
    by_length = longzoo.perplexity(folder, data=file, min_tokens=32, max_tokens=64)
    assert list(by_length.curve) == [32, 64] and repr(by_length.loss) in json.dumps(
        json.loads((tmp_path / "r.json").read_text())
    )
    with pytest.raises(ValueError, match="did you mean max-tokens"):
        longzoo.perplexity(model, text, max_token=3)


def test_fit_is_the_command_and_leaves_the_process_and_the_model_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["longzoo"])
    (data := tmp_path / "a.txt").write_text(PROSE)
    model, flags = tiny("mamba"), dict(seq_length=16, global_batch_size=2, max_steps=3, sample_tokens=0, warmup_steps=0)
    flags["learning_rate"] = 3e-3  # the default is another for weights that come from a folder

    def process():
        return torch.get_rng_state().tolist(), torch.get_num_threads(), signal.getsignal(signal.SIGTERM)

    before = process()
    run = longzoo.fit(model, data, output_dir=tmp_path / "run", threads=1, **flags)
    assert process() == before and run.metrics[-1]["eval_loss"] > 0
    torch.testing.assert_close(model.state_dict(), tiny("mamba").state_dict(), rtol=0, atol=0)
    words = [f"--{name}={value}" for name, value in flags.items()]
    threads = torch.get_num_threads()
    main(
        [
            "train",
            "lm",
            *words,
            "--threads=1",
            f"--model={saved('mamba', tmp_path / 'm')}",
            f"--data={data}",
            f"--output-dir={tmp_path}/b",
        ]
    )
    torch.set_num_threads(threads)
    assert_identical(run.folder, tmp_path / "b")
    with pytest.raises(ValueError, match="holds another model"):
        longzoo.fit(run.model, data, output_dir=run.folder, **flags)
    with pytest.raises(ValueError, match="--seq-length must be"):
        longzoo.fit("mamba-tiny", data, seq_length=0)


@pytest.mark.parametrize("kind", CAUSAL)
def test_a_trace_ends_in_what_the_head_reads(kind):
    model = tiny(kind)
    found, blocks = longzoo.trace(model, IDS, every=4), model.blocks()
    assert found.positions.tolist() == [3, 7, 11, 15, 19, 20]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    if kind.startswith("megabyte"):
        assert len(found) == len(blocks)
    else:
        torch.testing.assert_close(
            model.lm_head(model.backbone.norm_f(found[-1].hidden)), model(IDS).logits, rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("mixer", ["mamba", "mamba2", "gated_delta", "mamba3"])
@torch.no_grad()
def test_decay_and_state_norm_are_the_recurrences_own(mixer, tmp_path):
    options = {"gated_delta": {"max_beta": 1e-9}, "mamba3": {}}.get(
        mixer, {"delta_ratio": 0.5}
    )  # so that only decay forgets
    model = tiny("hybrid", layers=[mixer, "window"], n_layer=2, mixers={mixer: options})
    found = longzoo.trace(model, IDS)
    for position in (0, 9, 20):
        norms = model(IDS[:, : position + 1]).state[0].ssm.flatten(1).norm(dim=1)
        torch.testing.assert_close(found[0].state_norm[:, position], norms)
    block = model.backbone.layers[0]
    x, zero = block.norm(model.backbone.embeddings(IDS)), model.zero_state(2)[0]
    ends = [block.mixer(x, zero._replace(ssm=zero.ssm + start), Context())[1].ssm for start in (0, 1)]
    torch.testing.assert_close(found[0].decay.prod(1), (ends[1] - ends[0]).flatten(2).amax(2), rtol=1e-3, atol=1e-5)
    assert found[1].decay is found[1].state_norm is None
    found.plot(tmp_path / "memory.pdf")
    assert "memory length (tokens)" in (tmp_path / "memory.csv").read_text()


@pytest.mark.parametrize("kind", ["mamba", "mamba2"])
def test_patched_transformers_gives_the_same_and_can_be_undone(kind, tmp_path):
    from transformers import AutoModelForCausalLM

    stock = AutoModelForCausalLM.from_pretrained(
        saved(kind, tmp_path), **({"chunk_size": 8} if kind == "mamba2" else {})
    )
    mask = torch.arange(21) >= torch.tensor([[0], [4]])

    def results():
        with torch.profiler.profile() as profile:
            loss = stock.train()(IDS, attention_mask=mask, labels=IDS, use_cache=False).loss
        tokens = stock.eval().generate(IDS, attention_mask=mask, max_new_tokens=4, do_sample=False)
        is_ours = any(
            "longzoo" in event.name or "Scan" in event.name or "SSD" in event.name for event in profile.events()
        )
        return is_ours, [loss, tokens, *torch.autograd.grad(loss, [*stock.parameters()])]

    before, patch = results(), longzoo.patch_transformers()
    try:
        with longzoo.patch_transformers():
            pass
        during = results()
    finally:
        patch.undo()
    after = results()
    assert (before[0], during[0], after[0]) == (False, True, False)
    torch.testing.assert_close(during[1], before[1], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(after[1], before[1], rtol=0, atol=0)
