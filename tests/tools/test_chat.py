"""`longzoo chat` answers as if it read the whole conversation each time, and reads only what is new."""

import io
import os
import pty
import select
import signal
import subprocess
import sys
import time

import pytest
import torch
from corpora import PROSE, train_tokenizer
from launch import ROOT
from run_checks import refusal
from safetensors.torch import load_file
from scripted import scripted
from templates import TEMPLATES, turns, unmarked
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template
from zoo import saved, tiny

import longzoo
from longzoo.tools import chat, generate
from longzoo.utils.data.chat import CHATML, Chat
from longzoo.utils.dialogue import Dialogue
from longzoo.utils.text import printable
from longzoo.utils.tokenizer import load_tokenizer, tokenizer_of

QUESTIONS = ["Où est le café?", "and then, the", "  Why 123?"]
GREEDY = ["--temperature", "0", "--max-new-tokens", "12"]
CHATML_FLAGS = ["--chat-template", "chatml", *GREEDY]
# As Mistral's does, it moves the system message to the last question.
REWRITES = turns("{{ 'Be kind. ' if loop.last }}{{ m.content }}")


@pytest.fixture
def talk(monkeypatch, capsys):
    def talk(lines, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        capsys.readouterr()
        chat.main(list(flags))
        return capsys.readouterr().out

    return talk


def in_one_pass(model, questions, messages=(), template=CHATML, **options):
    """What the command should print, from reading each whole conversation anew."""
    model.tokenizer_files = model.tokenizer_files | {"chat_template.jinja": template.encode()}
    messages = list(messages)
    for question in questions:
        messages.append({"role": "user", "content": question})
        answer = longzoo.generate(model, messages, 12, temperature=0, **options)
        messages.append({"role": "assistant", "content": answer})
    return "".join(printable(message["content"]) + "\n" for message in messages if message["role"] == "assistant")


@pytest.mark.parametrize("kind", ["mamba", "hybrid", "ramba", "megabyte", "qwen3.5"])
def test_the_answers_are_those_of_one_pass(tmp_path, talk, kind):
    printed = talk(QUESTIONS, "-m", saved(kind, tmp_path), "--system", "Be brief.", *CHATML_FLAGS)
    assert printed == in_one_pass(tiny(kind), QUESTIONS, [{"role": "system", "content": "Be brief."}])


@pytest.mark.parametrize("style", ["byte-level", "llama"])
def test_under_any_template_the_model_sees_the_whole_texts_tokens_and_reads_only_new_ones(tmp_path, style):
    """The model's cache of keys tells which ids it has read, whatever calls brought them."""
    model = longzoo.load_model("llama-tiny", vocab_size=500, num_hidden_layers=1)
    model.tokenizer_files = load_tokenizer(train_tokenizer(tmp_path, style)).files()
    tokenizer, theirs, calls = tokenizer_of(model), AutoTokenizer.from_pretrained(tmp_path), []
    model.register_forward_hook(lambda _, args, output: calls.append((args[0].numel(), output.state[0].keys)))
    for name, template in {**TEMPLATES, "rewrites": REWRITES}.items():
        dialogue = Dialogue(model, tokenizer, Chat({"default": unmarked(template)}, tokenizer))
        dialogue.open_with(document=PROSE[:2500])
        for question in QUESTIONS:
            calls.clear()
            list(dialogue.answer(question, 1, {"temperature": 0}))
            cost, keys = sum(count for count, _ in calls), calls[-1][1]
            [text], _ = render_jinja_template(
                [list(dialogue.messages[:-1])], chat_template=unmarked(template), add_generation_prompt=True
            )
            ids = torch.tensor([theirs.encode(text, add_special_tokens=False)])
            torch.testing.assert_close(keys, model(ids).state[0].keys, rtol=0, atol=1e-4, msg=name)
        assert cost == ids.numel() > 300 if name == "rewrites" else cost < 100, name


def test_a_document_is_read_once_and_a_saved_conversation_goes_on(tmp_path, talk, monkeypatch):
    (tmp_path / "book.txt").write_bytes(("\ufeff" + PROSE[:600] + "\n").replace("\n", "\r\n").encode())
    flags = ["-m", saved("hybrid", tmp_path / "model"), *CHATML_FLAGS, "--slice-length", 256]
    expected = in_one_pass(tiny("hybrid"), [f"{PROSE[:600].strip(chr(10))}\n\n{QUESTIONS[0]}", *QUESTIONS[1:]])
    assert talk([], *flags, "--document", tmp_path / "book.txt", "--save-state", tmp_path / "read") == ""
    (tmp_path / "book.txt").unlink()
    lengths, prefill = [], longzoo.models.generation.prefill
    monkeypatch.setattr("longzoo.utils.dialogue.prefill", lambda *a: lengths.append(len(a[1][0])) or prefill(*a))
    first = talk([QUESTIONS[0], f"/save {tmp_path / 'a b'}", "/exit", "unread"], *flags, "--state", tmp_path / "read")
    rest = talk(QUESTIONS[1:], *flags, "--state", tmp_path / "a b")
    assert first + rest == expected and sum(lengths) < 400
    assert talk([QUESTIONS[0], "/reset", QUESTIONS[0]], *flags, "--state", tmp_path / "read") == first * 2


def test_a_state_from_python_comes_before_the_conversation(tmp_path, talk, capsys):
    model = tiny("llama")
    state = model(torch.tensor([list(PROSE[:90].encode())])).state
    model.save_state(state, tmp_path / "state")
    (tmp_path / "rewrites.jinja").write_text(unmarked(REWRITES))
    flags = ["-m", saved("llama", tmp_path / "model"), "--chat-template", tmp_path / "rewrites.jinja", *GREEDY]
    printed = talk(QUESTIONS, *flags, "--state", tmp_path / "state", "--save-state", tmp_path / "later")
    assert printed == in_one_pass(model, QUESTIONS, template=unmarked(REWRITES), state=state) != talk(QUESTIONS, *flags)
    assert "began with" in refusal(capsys, lambda: talk(["more"], *flags, "--state", tmp_path / "later"))


def test_a_fence_joins_lines_and_only_known_words_are_commands(tmp_path, talk):
    printed = talk(
        ["", '"""', "/exit", "", "b", '"""', "/help", "/usr/bin?"], "-m", saved("llama", tmp_path), *CHATML_FLAGS
    )
    assert printed == in_one_pass(tiny("llama"), ["/exit\n\nb", "/usr/bin?"])


def test_mistakes_are_named_and_nothing_is_lost(tmp_path, talk, capsys):
    model, mine, empty = saved("mamba", tmp_path / "model"), tmp_path / "mine.txt", tmp_path / "empty.txt"
    mine.write_text("mine")
    empty.write_text("\n")
    (tmp_path / "strict.jinja").write_text("{{ raise_exception('System role not supported') }}")
    talk(["hi"], "-m", model, *CHATML_FLAGS, "--save-state", tmp_path / "state")
    for flags, said in [
        (["--save-state", mine], "not replaced"),
        (["--state", tmp_path / "state", "--save-state", tmp_path / "state"], "is an input"),
        (["--state", mine], "not a state"),
        (["--state", tmp_path / "state", "--system", "x"], "already begun"),
        (["--state", tmp_path / "state", "-m", saved("llama", tmp_path / "other")], "another model's"),
        (["--document", empty], "holds no text"),
        (["--top-p", "2", "--document", mine], "top_p"),
        (["--chat-template", tmp_path / "strict.jinja", "--system", "x"], "System role not supported"),
        (["-m", saved("d3pm", tmp_path / "d3pm")], "left to right"),
    ]:
        assert said in refusal(capsys, talk, [], "-m", model, *CHATML_FLAGS, *flags)
    assert "--chat-template chatml" in refusal(capsys, talk, [], "-m", model)
    for line, said in [(f"/save {mine}", "not replaced"), ("/undo", "/undo is not")]:
        with pytest.raises(SystemExit, match="2"):
            talk(["hi", line, "unread"], "-m", model, *CHATML_FLAGS, "--save-state", tmp_path / "kept")
        assert said in capsys.readouterr().err
        assert b"hi" in load_file(tmp_path / "kept")["conversation"].numpy().tobytes()
    assert mine.read_text() == "mine"


def test_in_a_terminal_ctrl_c_stops_the_answer_and_the_conversation_goes_on(tmp_path):
    """This model says "r" for ever after an "s", and ends after an "e"."""
    model = longzoo.load_model("llama-tiny", num_hidden_layers=1).requires_grad_(False)
    for weight in (weight for weight in model.parameters() if weight.dim() == 2):
        weight.zero_()
    for slot, (byte, following) in enumerate([b"sr", b"rr", b"e\x1b", (27, 256)]):
        model.get_input_embeddings().weight[byte, slot] = model.lm_head.weight[following, slot] = 1
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "t.jinja").write_text("{% for m in messages %}|{{ m.content }}{% endfor %}")
    flags = "-m model --tokenizer bytes --chat-template t.jinja --temperature 0 --max-new-tokens 9999999 --save-state s"
    ours, theirs = pty.openpty()
    command = [sys.executable, ROOT / "tools/chat.py", *flags.split()]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=tmp_path)

    def wait_for(text):
        seen, deadline = b"", time.monotonic() + 300
        while text not in seen:
            assert time.monotonic() < deadline and select.select([ours], [], [], 300)[0], seen[-200:]
            seen += os.read(ours, 1)
        return seen

    try:
        for typed, answer in [(b"/undo\n", b"error"), (b"s\n", b"rrrrr"), (b"e\n", b"\\x1b")]:
            wait_for(b"> ")
            os.write(ours, typed)
            wait_for(answer)
            if typed == b"s\n":
                process.send_signal(signal.SIGINT)
                wait_for(b"Stopped")
        wait_for(b"> ")
        os.write(ours, b"\x04")
        wait_for(b"Saved")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    dialogue = Dialogue(model, tokenizer := load_tokenizer("bytes"), Chat({}, tokenizer))
    dialogue.load(tmp_path / "s")
    asked, partial, *rest = (message["content"] for message in dialogue.messages)
    assert (asked, {*partial}, rest) == ("s", {"r"}, ["e", "\x1b"])


def test_generate_applies_the_template_and_stops_at_the_end_of_the_turn(tmp_path, capsys):
    model = scripted(tmp_path / "model", "r ▁p z <|end|> q")
    turn = "{{ 'r' if m.role == 'assistant' else 'q' }}{{ m.content }}<|end|>"
    (model / "chat_template.jinja").write_text(
        f"{{% for m in messages %}}{turn}{{% endfor %}}{{{{ 'r' if add_generation_prompt }}}}"
    )
    (tmp_path / "prompt.txt").write_text("q\n")
    for flags in (["--prompt", "q"], ["--prompt-file", tmp_path / "prompt.txt", "--system", "z"]):
        generate.main(["-m", model, "--chat", *flags, *GREEDY])
        assert capsys.readouterr().out == "pz\n"
    assert "--chat" in refusal(capsys, generate.main, ["-m", model, "--system", "z"])
    assert "longzoo chat" in refusal(capsys, generate.main, ["-m", model, "--chat"])


def test_smollm2_answers_as_in_transformers(smollm2_instruct, talk, capsys):
    tokenizer, model = (auto.from_pretrained(smollm2_instruct) for auto in (AutoTokenizer, AutoModelForCausalLM))
    messages = []
    for question in ("Où est la tour Eiffel?", "And Big Ben?"):
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.float().generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)})
    questions, answers = ([message["content"] for message in messages[first::2]] for first in (0, 1))
    assert talk(questions, "-m", smollm2_instruct, *GREEDY) == "\n".join(answers) + "\n"
    generate.main(["-m", smollm2_instruct, "--chat", "--prompt", questions[0], *GREEDY])
    assert capsys.readouterr().out == answers[0] + "\n"
