"""Any causal model loads in transformers: in a stock class where one computes it, and else as remote code."""

import copy
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from corpora import train_tokenizer, write_jsonl
from launch import ROOT, releases
from run_checks import refusal
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from zoo import CAUSAL, saved, tiny

import longzoo
from longzoo.models.errors import ModelError
from longzoo.models.generation import beam_search
from longzoo.models.layers import register_mixer
from longzoo.models.registry import MIXERS, registering_apart
from longzoo.tools import convert
from longzoo.utils.inference import banned_ids, text_tokenizer
from longzoo.utils.tokenizer import load_tokenizer
from longzoo.utils.user_code import running_copies

IDS = torch.arange(48).view(2, 24) * 5
PROMPTS = ["Un café crème, s'il vous plaît", "It was"]
CLOSE = dict(rtol=0, atol=1e-4)
REMOTE = {kind: {} for kind in CAUSAL if "architectures" not in tiny(kind).export_config()}
REMOTE["hybrid-window"] = {"layers": ["window+gated_delta", "none", "mamba2"], "mlp": ["experts", "gelu"]}
REMOTE |= {"mamba": {"rms_norm": False}, "mamba2": {"delta_ratio": 0.5}}
REMOTE |= {"granite": {"position_embedding_type": "rope", "partial_rotary_factor": 0.5}}


@pytest.fixture(autouse=True)
def _private_modules(tmp_path_factory, monkeypatch):
    """transformers copies remote code to a cache."""
    cache = str(tmp_path_factory.getbasetemp() / "modules")
    monkeypatch.setenv("HF_MODULES_CACHE", cache)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", cache)


def export(source, folder, *flags):
    convert.main(["-m", source, "--format", "transformers", "--output-dir", folder, *flags])
    return folder


def remote(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


def new_ids(model, folder, prompts, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    rows = model.generate(**inputs, max_new_tokens=8, **options)[:, inputs["input_ids"].shape[1] :].tolist()
    return [row[: [*row, tokenizer.eos_token_id].index(tokenizer.eos_token_id)] for row in rows]


def greedy(model, prompts):
    tokenizer = text_tokenizer(model)
    rows = [tokenizer.prompt_start + tokenizer.encode(prompt) for prompt in prompts]
    return longzoo.generate(
        model, rows, 8, temperature=0, eos_id=tokenizer.end_ids, banned_ids=banned_ids(tokenizer, model)
    )


@pytest.mark.parametrize("kind", REMOTE)
@torch.no_grad()
def test_a_model_without_a_stock_class_gives_our_logits_greedy_ids_and_beams(tmp_path, kind):
    ours, folder = tiny(kind, **REMOTE[kind]), export(saved(kind, tmp_path / "a", **REMOTE[kind]), tmp_path / "b")
    theirs, lengths = remote(folder), []
    torch.testing.assert_close(theirs(IDS).logits, ours(IDS).logits, **CLOSE)
    assert torch.equal(longzoo.load_model(folder)(IDS).logits, ours(IDS).logits)
    theirs.model.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    assert new_ids(theirs, folder, PROMPTS) == greedy(ours, PROMPTS)
    assert {*lengths[1:]} == {1}  # the state stands for the earlier tokens
    beams = new_ids(theirs, folder, PROMPTS, num_beams=3)
    assert beams == [new_ids(theirs, folder, [prompt], num_beams=3, use_cache=False)[0] for prompt in PROMPTS]


@torch.no_grad()
def test_beams_are_ours_and_a_cache_can_be_taken_up_again(tmp_path):
    ours, folder = tiny("hybrid"), export(saved("hybrid", tmp_path / "a"), tmp_path / "b")
    theirs, prompt = remote(folder), list(PROMPTS[0].encode())
    best = beam_search(ours, prompt, 8, 3, lambda ids: ids[-1] == 256)
    assert new_ids(theirs, folder, PROMPTS, num_beams=3)[0] == best != greedy(ours, PROMPTS)[0]
    cache = theirs(torch.tensor([prompt[:20]])).cache
    for _ in range(2):
        assert new_ids(theirs, folder, PROMPTS[:1], cache=copy.deepcopy(cache)) == greedy(ours, PROMPTS[:1])


def test_stop_strings_need_no_tokenizer_from_the_caller(tmp_path):
    ours = tiny("hybrid")
    ours.lm_head.weight.data[128:] *= 1e-3  # so that it writes ASCII
    [ids] = greedy(ours, PROMPTS[:1])
    ours.generation_config = {"stop_strings": [stop := bytes(ids[1:3]).decode()]}
    ours.save_pretrained(tmp_path / "a")
    folder = export(tmp_path / "a", tmp_path / "b")
    assert new_ids(remote(folder), folder, PROMPTS[:1]) == [ids[: bytes(ids).index(stop.encode()) + 2]]


def test_it_trains_and_saves_in_transformers(tmp_path):
    ours, theirs = tiny("hybrid"), remote(export(saved("hybrid", tmp_path / "a"), tmp_path / "b"))
    positions = torch.arange(24).remainder(10)[None]
    loss = theirs.train()(IDS, labels=IDS, position_ids=positions).loss
    torch.testing.assert_close(loss, ours(IDS, labels=IDS, reset=(positions == 0).expand(2, -1)).loss)
    loss.backward()
    torch.optim.SGD(theirs.parameters(), 0.1).step()
    theirs.save_pretrained(tmp_path / "c")
    logits = remote(tmp_path / "c")(IDS).logits
    assert torch.equal(logits, theirs.eval()(IDS).logits) and not torch.allclose(logits, ours(IDS).logits, atol=1e-2)


def test_options_of_loading_are_honoured_or_refused(tmp_path):
    folder = export(saved("mamba2", tmp_path / "a", delta_ratio=0.5), tmp_path / "b", "--dtype", "bfloat16")
    assert remote(folder).dtype == remote(folder, dtype="auto", device_map="auto").dtype == torch.bfloat16
    changed = remote(folder, dtype=torch.float32, delta_ratio=2.0)
    assert torch.equal(changed(IDS).logits, longzoo.load_model(folder, delta_ratio=2.0)(IDS).logits)
    fresh = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(folder, trust_remote_code=True), trust_remote_code=True
    )
    assert fresh.num_parameters() == changed.num_parameters() and not fresh.model.pretrained
    for key, value in [("device_map", {"a": "cpu", "b": "disk"}), ("quantization_config", {"bits": 4})]:
        with pytest.raises(ModelError, match=key):
            remote(folder, **{key: value})
    modeling = folder / "modeling_longzoo.py"
    modeling.write_text(modeling.read_text().replace("format_version = 1", "format_version = 2"))
    with pytest.raises(ModelError, match="newer longzoo"):
        remote(folder)


ATTENTION = {"head_dim": 8, "kv_heads": 2}
QWEN35 = {
    "attention": {"qk_norm": "zero_centered", "gate": "q_proj", "head_dim": 8, "rope": {"fraction": 0.5}},
    "gated_delta": {},
}


@pytest.mark.parametrize(
    ("architecture", "layers", "config"),
    [
        ("Llama", "attention", {"mixers": {"attention": ATTENTION | {"rope_theta": 500}}, "tie_embeddings": False}),
        ("Qwen3", "attention", {"mixers": {"attention": ATTENTION | {"qk_norm": "rms", "norm_epsilon": 1e-5}}}),
        ("Mamba", "mamba", {"mlp_width": 0, "mixers": {"mamba": {"d_state": 4, "delta_ratio": 0.5}}}),
        ("Mamba2", "mamba2", {"mlp_width": 0, "mixers": {"mamba2": {"groups": 2}}}),
        ("Bamba", "mamba2,attention", {"mixers": {"attention": ATTENTION}}),
        ("Bamba", "attention", {"mixers": {"attention": {"rope": {"fraction": 0.5}}}}),
        (
            "GraniteMoeHybrid",
            "mamba2,attention",
            {"joined_mlp": True, "logit_multiplier": 0.5, "residual_multiplier": 0.3},
        ),
        ("Qwen3_5", "gated_delta,attention", {"zero_centered_norms": True, "norm_epsilon": 1e-6, "mixers": QWEN35}),
        ("Longzoo", "mamba2", {}),  # transformers' Bamba cannot generate without a layer of attention
        # Each of these has the weights of one above, and computes something else.
        ("Longzoo", "window", {"mixers": {"window": {"size": 4096}}}),
        ("Longzoo", "attention", {"mixers": {"attention": {"scale": 0.5}}}),
        ("Longzoo", "attention", {"mixers": {"attention": {"positions": "alibi"}}}),
        ("Longzoo", "attention", {"mixers": {"attention": {"qk_norm": "rms", "norm_epsilon": 0.1}}}),
        ("Longzoo", "attention", {"norms": ["after"]}),
        ("Longzoo", "attention", {"zero_centered_norms": True}),
        ("Longzoo", "attention", {"residual_multiplier": 0.5}),
        ("Longzoo", "mamba2", {"mlp_width": 0, "norm_epsilon": 0.1}),
        ("Longzoo", "mamba2,attention", {"mixers": {"mamba2": {"delta_ratio": 0.5}}}),
    ],
)
@torch.no_grad()
def test_a_hybrid_that_a_stock_class_computes_becomes_that_class(tmp_path, architecture, layers, config):
    config = {"layers": layers.split(","), "mixers": {}} | config
    ours, folder = tiny("hybrid", **config), export(saved("hybrid", tmp_path / "a", **config), tmp_path / "b")
    theirs = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=architecture == "Longzoo")
    assert type(theirs).__name__ == f"{architecture}ForCausalLM"
    torch.testing.assert_close(theirs(IDS).logits, ours(IDS).logits, **CLOSE)
    assert new_ids(theirs, folder, PROMPTS[:1]) == greedy(ours, PROMPTS[:1])


@pytest.mark.parametrize("layers", [["window"], ["attention"], ["mamba2", "attention"]])
def test_a_tokenizer_splits_text_as_before(tmp_path, layers):
    tokenizer, model = (
        load_tokenizer(train_tokenizer(tmp_path / "t", "llama")),
        tiny("hybrid", layers=layers, vocab_size=500),
    )
    model.tokenizer_files = tokenizer.files()
    model.save_pretrained(tmp_path / "a")
    assert load_tokenizer(export(tmp_path / "a", tmp_path / "b")).fingerprint == tokenizer.fingerprint


def write_layer(folder, size, factor):
    """examples/kda.py, with its size in a package of the user's, and beside it the MLP of examples/sparse_mlp.py."""
    (folder / "parts").mkdir(parents=True)
    layer = (ROOT / "examples/kda.py").read_text().replace("my_kda", "exported").replace("size=32", "size=SIZE")
    layer = layer.replace("return q @ S", f"return {factor} * q @ S")
    (folder / "my-layer.py").write_text(f"import os\nfrom parts.sizes import SIZE\nos.environ['RAN'] = '1'\n{layer}")
    (folder / "parts/sizes.py").write_text("from .base import SIZE\n")
    (folder / "parts/base.py").write_text(f"SIZE = {size}\n")
    (folder / "mlp.py").write_text((ROOT / "examples/sparse_mlp.py").read_text().replace('"sparse"', '"exported"'))
    return folder / "my-layer.py"


@pytest.fixture(scope="module")
def users(tmp_path_factory):
    """Two exports with files and a mixer of the same names, and the logits and greedy ids that each should give."""
    home, exports = tmp_path_factory.mktemp("users"), []
    for size in (8, 16):
        file, source = write_layer(home / f"own{size}", size, size / 8), home / f"model{size}"
        with pytest.MonkeyPatch.context() as patch:  # so that this process forgets the layer again
            patch.setattr(sys, "path", [*sys.path])
            with running_copies(file.parent, [file.name, "mlp.py"]):
                (
                    model := tiny("hybrid", layers=["exported", "window"], mlp=["exported", "experts"], n_layer=2)
                ).save_pretrained(source)
                export(source, home / f"hf{size}", "--import", file, file.with_name("mlp.py"))
        shutil.rmtree(file.parent)
        exports.append((home / f"hf{size}", model(IDS).logits.detach(), greedy(model, PROMPTS)))
    os.environ.pop("RAN")
    return exports


NEW_PROCESS = """
import json, sys, torch, transformers
folder, prompts = sys.argv[1], sys.argv[2:]
generator = transformers.pipeline("text-generation", folder, trust_remote_code=True)
generator.tokenizer.pad_token, generator.tokenizer.padding_side = generator.tokenizer.eos_token, "left"
found = generator(prompts, max_new_tokens=8, do_sample=False, batch_size=2, return_tensors=True)
logits = generator.model(torch.arange(48).view(2, 24) * 5).logits
print(json.dumps([logits.tolist(), [row[0]["generated_token_ids"][-8:] for row in found]]))
"""


@pytest.mark.parametrize("release", ["installed", "oldest"])
def test_a_new_process_needs_only_the_folder(users, tmp_path, release):
    (folder, logits, ids), env = users[0], os.environ | (releases(release) if release == "oldest" else {})
    command = [sys.executable, "-c", NEW_PROCESS, folder, *PROMPTS]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    their_logits, their_ids = json.loads(result.stdout.splitlines()[-1])
    torch.testing.assert_close(torch.tensor(their_logits), logits, **CLOSE)
    assert their_ids == ids
    files = {file.relative_to(folder / "code").as_posix() for file in (folder / "code").rglob("*.*")}
    assert files == {"my-layer.py", "mlp.py", "parts/sizes.py", "parts/base.py"}


@torch.no_grad()
def test_two_exports_do_not_share_their_layers_and_each_saves_its_own(users, tmp_path, monkeypatch):
    monkeypatch.setenv("RAN", "")
    models = [remote(folder) for folder, _, _ in (*users, users[0])]
    models[1].save_pretrained(tmp_path)
    for model, (_, logits, _) in zip([*models, remote(tmp_path)], users * 2, strict=True):
        torch.testing.assert_close(model(IDS).logits, logits, **CLOSE)
    assert "exported" not in MIXERS.all() and "parts" not in sys.modules


def test_a_layers_own_loss_counts_in_training(users, monkeypatch):
    monkeypatch.setenv("RAN", "")
    model, inner = remote(users[0][0]), []
    model.model.backbone.layers[0].mlp.up.register_forward_hook(lambda *call: inner.append(call[2].relu()))
    added = model.train()(IDS, labels=IDS).loss - model.eval()(IDS, labels=IDS).loss
    assert added.item() == pytest.approx(0.01 * inner[0].mean(-1).sum().item() / IDS[:, 1:].numel(), rel=1e-3)


def test_no_code_runs_unless_it_is_asked_for(users, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RAN", "")
    folder = users[0][0]
    assert f"copies in {folder / 'code'}" in refusal(capsys, export, folder, tmp_path / "out")
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    assert load_tokenizer(folder).is_bytes and not os.environ["RAN"]


def test_a_layer_that_no_file_brings_is_refused(tmp_path, capsys):
    with registering_apart(lambda item: False):
        register_mixer("typed")(lambda d_model: MIXERS.all()["gla"](d_model))
        source = saved("hybrid", tmp_path / "a", layers=["typed"])
        said = refusal(capsys, export, source, tmp_path / "b")
    assert "'typed'" in said and "--import" in said and [path.name for path in tmp_path.iterdir()] == ["a"]


@torch.no_grad()
def test_it_loads_from_the_hubs_cache(users, tmp_path, monkeypatch):
    """The cache holds a repository as links to files that are named by their hashes."""
    monkeypatch.setenv("RAN", "")
    (folder, logits, _), repository, commit = users[0], tmp_path / "models--me--mine", "0" * 40
    for number, file in enumerate(file for file in folder.rglob("*") if file.is_file()):
        blob, link = repository / f"blobs/{number}", repository / "snapshots" / commit / file.relative_to(folder)
        for path in (blob, link):
            path.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shutil.copy(file, blob))
    model = remote("me/mine", revision=commit, cache_dir=tmp_path, local_files_only=True)
    torch.testing.assert_close(model(IDS).logits, logits, **CLOSE)


def test_the_stock_harness_gives_the_scores_of_ours(tmp_path):
    lm_eval = pytest.importorskip("lm_eval", reason="the harness is in the eval extra")
    from longzoo.eval.harness import run_tasks

    folder = export(saved("hybrid", tmp_path / "a"), tmp_path / "b")
    data = write_jsonl(tmp_path / "data.jsonl", [{"q": prompt, "a": " très bien"} for prompt in PROMPTS])
    task = dict(task="mine", dataset_path="json", dataset_kwargs={"data_files": {"test": str(data)}}, test_split="test")
    task |= dict(output_type="loglikelihood", doc_to_text="{{q}}", doc_to_target="{{a}}")
    (tmp_path / "mine.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "perplexity"}]}))
    arguments = f"pretrained={folder},trust_remote_code=True"
    found = lm_eval.simple_evaluate(
        "hf", arguments, [str(tmp_path / "mine.yaml")], batch_size=2, device="cpu", bootstrap_iters=0
    )
    ours = run_tasks(tiny("hybrid"), load_tokenizer("bytes"), [str(tmp_path / "mine.yaml")])
    assert found["results"]["mine"]["perplexity,none"] == pytest.approx(ours["mine"]["perplexity"], rel=1e-4)
