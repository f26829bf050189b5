"""Hub models, with a stand-in for the client that records what goes over the network."""

import fnmatch
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from scripted import save_tokenizer
from zoo import saved, tiny

from longzoo import load_model
from longzoo.models import limits
from longzoo.models.errors import ModelError
from longzoo.models.formats import hub
from longzoo.models.loading import plan_model
from longzoo.utils.errors import UserError
from longzoo.utils.tokenizer import choose_tokenizer


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def requests(tmp_path, monkeypatch):
    made = []

    def snapshot_download(repository, revision, allow_patterns, local_files_only):
        (snapshot := tmp_path / "cache" / "abc123").mkdir(exist_ok=True)
        if not local_files_only:
            time.sleep(0.05)
            names = (str(file.relative_to(tmp_path / "remote")) for file in (tmp_path / "remote").rglob("*.*"))
            files = [Path(name) for name in names if any(fnmatch.fnmatch(name, p) for p in allow_patterns)]
            made.append((revision, any(file.suffix == ".safetensors" for file in files)))
            for file in files:
                (snapshot / file).parent.mkdir(exist_ok=True)
                shutil.copy(tmp_path / "remote" / file, snapshot / file)
        return str(snapshot)

    saved("llama", tmp_path / "remote")
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return made


def test_one_of_many_ranks_asks_and_the_weights_are_of_the_configs_commit(requests, monkeypatch):
    with ThreadPoolExecutor(4) as ranks:
        list(ranks.map(lambda _: hub.download("some/model", None, []), range(4)))
    assert requests == [(None, False)]
    for _ in range(2):
        torch.testing.assert_close(load_model("some/model", revision="v2").state_dict(), tiny("llama").state_dict())
    assert requests[1:] == [("v2", False), ("abc123", False), ("abc123", True)]
    monkeypatch.setattr(hub, "FRESH_SECONDS", -1)  # a later job sees a later commit
    plan_model("some/model", weights=False, revision="v2")
    assert requests[4] == ("v2", False)


@pytest.mark.parametrize(
    ("edit", "overrides", "message"),
    [
        ({"model_type": "gpt2", "longzoo": None}, {}, "'gpt2' is not recognised"),
        ({"hidden_act": "gelu"}, {}, "hidden_act"),
        ({}, {"depth": 2}, "unknown config key"),
        ({"vocab_size": 10**7}, {}, "GB of memory"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_fetched(requests, tmp_path, monkeypatch, edit, overrides, message):
    monkeypatch.setattr(limits, "available_memory", lambda: 10**9)
    file = tmp_path / "remote/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    with pytest.raises(ModelError, match=message):
        load_model("some/model", **overrides)
    assert requests == [(None, False), ("abc123", False)]


def test_state_spaces_models_get_neox_and_token_ids_do_without(requests, tmp_path, monkeypatch):
    from transformers import AutoTokenizer

    stock, asked = AutoTokenizer.from_pretrained(save_tokenizer(tmp_path)), []
    model = plan_model("mamba2-130m").model

    def offline(*_, **__):
        raise OSError("no network")

    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.snapshot_download", offline)
        ids_only = choose_tokenizer(None, model)
    assert ids_only.vocab_size == 50288
    with pytest.raises(UserError, match=r"--tokenizer.*EleutherAI/gpt-neox-20b"):
        ids_only.encode("text")
    monkeypatch.setattr(
        AutoTokenizer, "from_pretrained", lambda name, **given: asked.append((name, given["local_files_only"])) or stock
    )
    assert [choose_tokenizer(None, model).encode("pq") for _ in range(2)] == [[10], [10]]
    assert asked == [("EleutherAI/gpt-neox-20b", False), ("EleutherAI/gpt-neox-20b", True)]
    assert not choose_tokenizer(None, plan_model("llama-tiny", vocab_size=50277).model).reads_text


def test_an_adapter_and_named_templates_are_fetched(requests, tmp_path):
    import peft

    remote, ids = tmp_path / "remote", torch.arange(9)[None]
    wrapped = peft.get_peft_model(tiny("llama"), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    wrapped.save_pretrained(remote)
    (remote / "additional_chat_templates").mkdir()
    (remote / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    model = load_model("some/model")
    torch.testing.assert_close(model(ids).logits, wrapped(ids).logits)
    assert model.tokenizer_files["additional_chat_templates/tool_use.jinja"] == b"{{ tools }}"
