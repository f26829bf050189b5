import json
from unittest import mock

import pytest
import torch
from zoo import tiny

import longzoo
from longzoo.__main__ import main
from longzoo.models import generation
from longzoo.models.decoding import Decoder

SHALLOW = {"mamba": {"n_layer": 1, "d_model": 16, "d_state": 2}, "mamba3": {"n_layer": 1}}
PROMPTS = [[5, 6, 7, 8, 9, 10, 11, 12, 13], [9, 8, 7]]


@pytest.mark.parametrize("kind", ["mamba", "mamba3", "granite", "qwen3.5", "swa-hsa", "mamba-nsa", "megabyte", "d3pm"])
def test_generation_draws_the_cpus_tokens(kind):
    model, options = tiny(kind, **SHALLOW.get(kind, {})), {"steps": 2} if kind == "d3pm" else {"top_p": 0.9}
    expected = generation.generate(model, PROMPTS, 4, seed=1, **options)
    assert generation.generate(model.cuda(), PROMPTS, 4, seed=1, **options) == expected


def test_beam_search_finds_the_cpus_tokens():
    model, request = tiny("mamba", **SHALLOW["mamba"]), (PROMPTS[1], 4, 2, lambda ids: False)
    expected = generation.beam_search(model, *request)
    assert generation.beam_search(model.cuda(), *request) == expected


@torch.no_grad()
def test_a_token_is_one_replay_and_the_host_seldom_waits(waits, monkeypatch):
    model, replays, replay = tiny("llama", num_hidden_layers=1).cuda(), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(id(graph)) or replay(graph))
    tokens = generation.stream(model, PROMPTS[:1], 15, seed=0)
    for _ in range(3):  # the prompt, the token that compiles and the one that is captured
        next(tokens)
    with waits() as seen:
        assert len(list(tokens)) == 12
    assert len(seen) == 2, seen
    assert len(replays) == 13 and len(set(replays)) == 1


@torch.no_grad()
def test_cudnn_is_kept_from_a_growing_cache(monkeypatch):
    model, allowed = tiny("llama", num_hidden_layers=1).cuda(), []
    sdpa = torch.nn.functional.scaled_dot_product_attention
    model.backbone.layers[0].register_forward_hook(lambda *_: None)  # which takes it off the fast path

    def watched(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*args, **kwargs)

    monkeypatch.setattr("longzoo.models.layers.attend.scaled_dot_product_attention", watched)
    ids = torch.tensor(PROMPTS[:1], device="cuda")
    Decoder(model, model(ids).state, 1)(ids[:, 0])
    assert allowed == [True, False]


def test_states_and_traces_move_between_devices(tmp_path):
    model, ids = tiny("mamba", **SHALLOW["mamba"]), torch.tensor(PROMPTS[:1])
    expected = longzoo.trace(model, ids)[0].hidden, model(ids, state := model(ids).state).logits
    model.save_state(state, tmp_path / "state")
    model, ids = model.cuda(), ids.cuda()
    found = longzoo.trace(model, ids)[0].hidden, model(ids, model.load_state(tmp_path / "state")).logits
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_device=False)


def test_the_benchmarks_decoding_agrees_with_transformers_and_large_steps_with_the_reference(tmp_path, capsys):
    model = "--model llama-tiny --set num_hidden_layers=1 --cases model_decode --lengths 4 --dtype float32"
    with mock.patch("longzoo.tools.benchmarks.causal.DECODED", 2):
        main(f"bench-train {model} --smoke --turns 0 --rivals transformers --output-dir {tmp_path}".split())
    rows = json.loads((tmp_path / "results.json").read_text())["results"][0]["rows"]
    assert [row["error"] < 1e-4 for row in rows if row["name"] == "transformers"] == [True]
    main(["doctor", "--strict", "--large", "--smoke", "--ops", "step", "--dtypes", "bfloat16"])
    assert "All 1 checks passed" in capsys.readouterr().out
