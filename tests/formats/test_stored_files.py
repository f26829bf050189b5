"""Files that a release wrote keep opening. Never regenerate them: a new format version gets a folder of its own."""

import shutil
from pathlib import Path

import pytest
import torch
from launch import updates
from safetensors.torch import load_file

from longzoo import load_model
from longzoo.train.mamba_infinite import main
from longzoo.utils.data.chat import CHATML, Chat
from longzoo.utils.dialogue import Dialogue
from longzoo.utils.generation import chat_prompt
from longzoo.utils.tokenizer import ByteTokenizer

V1 = Path(__file__).parent / "v1"


@pytest.mark.parametrize("kind", ["mamba", "mamba2", "ramba", "mamba-nsa", "llama", "megabyte", "d3pm"])
def test_model_folders(kind):
    model, ids = load_model(V1 / "models" / kind), (torch.arange(20) * 7 % 15)[None]
    logits = (model(ids) if model.causal else model(ids, t=torch.tensor([500]))).logits
    torch.testing.assert_close(logits[:, -4:], load_file(V1 / "logits.safetensors")[kind], rtol=0, atol=1e-4)


def test_a_folder_of_remote_code_and_a_saved_conversation(tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    model = AutoModelForCausalLM.from_pretrained(V1 / "remote-code", trust_remote_code=True)
    logits = model(torch.tensor([list(b"stored")])).logits[0, -1, 97:100]
    torch.testing.assert_close(logits, torch.tensor([0.27175, -0.3554, -0.32686]), rtol=0, atol=1e-4)

    tokenizer, lengths = ByteTokenizer(), []
    dialogue = Dialogue(model.model, tokenizer, Chat({"default": CHATML}, tokenizer))
    dialogue.load(file := V1.parent / "v2/conversation.safetensors")
    assert [message["content"] for message in dialogue.messages] == ["abc", "hehehe"]
    read = torch.tensor([list(b"<|im_start|>user\nabc<|im_end|>\n"[:-8])])
    torch.testing.assert_close(model.model.load_state(file), model.model(read).state, rtol=0, atol=1e-4)
    model.model.register_forward_pre_hook(lambda _, args: lengths.append(args[0].numel()))
    list(dialogue.answer("d", 1, {}))
    assert sum(lengths) == len(chat_prompt(dialogue.chat, dialogue.messages[:-1])) - read.numel()


def test_a_run_resumes_as_its_writer_would_have(tmp_path, capsys):
    shutil.copytree(V1 / "run", tmp_path / "run")
    flags = "--holdout 0 --d-model 4 --n-layer 1 --d-state 2 --seq-length 8 --reset-schedule never --device cpu "
    flags += "--lr-schedule constant --warmup-steps 0 --max-steps 4"
    main([*flags.split(), "--data", str(V1 / "corpus.txt"), "--output-dir", str(tmp_path / "run")])
    assert "Resuming from step 2" in capsys.readouterr().out
    losses = [loss for (loss,) in updates(tmp_path / "run", "loss")]
    assert losses == pytest.approx([5.5909915, 5.5737295, 5.5438771, 5.5409980], rel=2e-6)
