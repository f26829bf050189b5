"""What a model keeps through training and conversion: its templates, where it stops, and how it samples."""

import itertools
import json

import pytest
import torch
from corpora import documents, load, write_jsonl
from scripted import scripted
from templates import tool
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import longzoo
from longzoo.tools import convert, generate
from longzoo.utils.errors import UserError
from longzoo.utils.generation import Reply
from longzoo.utils.tokenizer import ByteTokenizer, load_tokenizer, tokenizer_of

CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "r"}]
PROMPTS = torch.randint(3, 40, (1, 9), generator=torch.Generator().manual_seed(0))


def template(end="<|end|>", opening=""):
    turn = "{{ 'p' if m.role == 'assistant' else 'q' }}{{ m.content }}" + end
    return opening + "{% for m in messages %}" + turn + "{% endfor %}{{ 'p' if add_generation_prompt }}"


def with_templates(folder, templates):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = templates
    tokenizer.save_pretrained(folder)
    return tokenizer


def tune(model, folder, **flags):
    data = write_jsonl(folder.with_suffix(".jsonl"), [{"messages": CHAT}] * 20)
    small = dict(max_steps=1, learning_rate=0, seq_length=8, global_batch_size=1, holdout=0.2, sample_tokens=0)
    return longzoo.fit(model, data, output_dir=folder, num_proc=1, **small | flags)


def byte_llama(folder, script):
    """Each byte of `script` is followed by the next."""
    model = longzoo.load_model("llama-tiny").requires_grad_(False)
    for weight in (weight for weight in model.parameters() if weight.dim() == 2):
        weight.zero_()
    for slot, (byte, following) in enumerate(itertools.pairwise(script)):
        model.get_input_embeddings().weight[byte, slot] = model.lm_head.weight[following, slot] = 1
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("end", "is_own", "last"),
    [("<|end|>", True, "<|end|>"), ("z<|end|>", False, "<|end|>"), ("[x]", False, "[x]")],
)
def test_a_tuned_model_stops_at_the_end_of_its_turn(tmp_path, capsys, end, is_own, last):
    """The last mark is three tokens."""
    model = byte_llama(tmp_path / "m", b"pr[x]zz") if end == "[x]" else scripted(tmp_path / "m", "▁p r <|end|> z z")
    (tmp_path / "t.jinja").write_text(template(end))
    if is_own:
        with_templates(model, template(end))
    run = tune(model, tmp_path / "run", **({} if is_own else {"chat_template": tmp_path / "t.jinja"}))
    assert longzoo.generate(run.model, CHAT[:1], 9, temperature=0) == "r"
    convert.main(["-m", run.folder, "--format", "transformers", "--output-dir", tmp_path / "hf"])
    capsys.readouterr()
    generate.main(["-m", tmp_path / "hf", "--prompt", "r", "--temperature", 0, "--max-new-tokens", 9])
    assert capsys.readouterr().out == "r\n"
    theirs, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), AutoTokenizer.from_pretrained(run.folder)
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    new = theirs.generate(**prompt, max_new_tokens=9, tokenizer=tokenizer)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(new) == f"r{last}"


def test_a_reply_holds_back_what_may_be_a_stop():
    reply = Reply(ByteTokenizer(), ["<end>"])
    assert [reply.add(byte) for byte in "é<e<end>x".encode()] == ["", "é", "", "", "<e", "", "", "", "", ""]
    assert reply.text == "é<e" and reply.has_ended
    reply = Reply(ByteTokenizer(), ["<end>"])
    assert [reply.add(token) for token in (*b"<e", None)] == ["", "", "<e"]


def test_named_templates_are_chosen_as_transformers_does_and_survive(tmp_path):
    templates = {"default": template(), "tool_use": template(opening="zz"), "rag": template(opening="rr")}
    theirs = with_templates(model := scripted(tmp_path / "m", "▁p r"), templates)
    run = tune(model, tmp_path / "run", max_steps=3, save_every=1)
    convert.main(["-m", run.folder, "--tokenizer", model, "--format", "transformers", "--output-dir", tmp_path / "hf"])
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template == templates
    rows = [{"messages": CHAT}, {"messages": CHAT, "tools": [tool("find", "word")]}]
    wanted = [theirs.apply_chat_template(CHAT, tools=row.get("tools"))["input_ids"] for row in rows]
    for tokenizer in load_tokenizer(model), tokenizer_of(run.model):
        assert documents(load(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer)) == wanted
    assert wanted[0] != wanted[1]
    (tmp_path / "t.jinja").write_text(template("z"))
    other = tune(model, tmp_path / "other", chat_template=tmp_path / "t.jinja")
    assert AutoTokenizer.from_pretrained(other.folder).chat_template == template("z")


def test_tools_reach_the_prompt(tmp_path):
    templates = {"default": template(), "tool_use": template().replace("'p' if add", "'z' if add")}
    with_templates(folder := scripted(tmp_path / "m", "z q </s>"), templates)
    assert longzoo.generate(longzoo.load_model(folder), CHAT[:1], 3, temperature=0, tools=[tool("a", "b")]) == "q"


def test_a_byte_model_keeps_its_template_when_it_is_tuned_again(tmp_path):
    first = tune("llama-tiny", tmp_path / "first", chat_template="chatml")
    second = tune(first.folder, tmp_path / "second")
    assert load_tokenizer(second.folder).chat_template == load_tokenizer(first.folder).chat_template is not None
    assert second.model.generation_config["stop_strings"] == ["<|im_end|>"]


def random_llama(folder, settings):
    torch.manual_seed(0)
    sizes = dict(vocab_size=40, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    AutoModelForCausalLM.from_config(LlamaConfig(**sizes, initializer_range=0.3)).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return longzoo.load_model(folder), AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": False},
        {"do_sample": False, "repetition_penalty": 1.7},
        {"do_sample": False, "repetition_penalty": 0.6},
        {"do_sample": True, "top_k": 1, "temperature": 5.0},
        {"do_sample": True, "top_k": 0, "top_p": 0.001},
        {"do_sample": True, "min_p": 1.0},
        {"do_sample": True, "temperature": 1e-4},
    ],
    ids=str,
)
def test_a_models_sampling_settings_are_the_defaults(tmp_path, settings):
    ours, theirs = random_llama(tmp_path, settings)
    wanted = theirs.generate(PROMPTS, max_new_tokens=30)[:, 9:].tolist()
    assert longzoo.generate(ours, PROMPTS, len(wanted[0]), seed=0, slice_length=4) == wanted


def test_options_win_over_a_models_settings(tmp_path):
    plain, _ = random_llama(tmp_path / "plain", {})
    model, _ = random_llama(tmp_path / "own", {"do_sample": False, "top_p": 0.1, "repetition_penalty": 2.0})
    for options in {"temperature": 0.7, "top_p": None}, {"top_p": 0.9}:
        found = longzoo.generate(model, PROMPTS, 20, seed=1, repetition_penalty=1, **options)
        assert found == longzoo.generate(plain, PROMPTS, 20, seed=1, **options)
    model.generation_config["top_k"] = "5"
    with pytest.raises(UserError, match=r"top_k is '5' in the model's generation_config\.json"):
        longzoo.generate(model, PROMPTS)


def test_the_command_takes_a_models_settings(tmp_path, capsys):
    model = scripted(tmp_path / "m", "▁p r r", {"do_sample": False, "repetition_penalty": 1.5})
    for flags in [], ["--repetition-penalty", 1]:
        generate.main(["-m", model, "--prompt", "p", "--max-new-tokens", 20, *flags])
        assert capsys.readouterr().out == "p" + "r" * 20 + "\n"
