"""GGUF files, read back without llama.cpp. test_llama_cpp.py runs them in it."""

import json

import gguf
import pytest
import torch
from corpora import PROSE, train_tokenizer
from run_checks import refusal
from transformers import AutoModelForCausalLM, AutoTokenizer
from zoo import saved, tiny

from longzoo import load_model
from longzoo.tools.convert import main
from longzoo.utils.data.chat import CHATML
from longzoo.utils.tokenizer import load_tokenizer

IDS = torch.arange(48).view(2, 24) * 5


def export(source, folder, *flags):
    main(["-m", source, "--format", "gguf", "--output-dir", folder, *flags])
    reader = gguf.GGUFReader(folder / "model.gguf")
    return {key: field.contents() for key, field in reader.fields.items()}, {x.name: x for x in reader.tensors}


@torch.no_grad()
def test_transformers_reads_back_a_llama_and_its_tokenizer(tmp_path):
    tokenizer = load_tokenizer(train_tokenizer(tmp_path / "tokenizer"))
    model = tiny("llama", vocab_size=500, num_key_value_heads=1, rope_theta=300.0)
    model.tokenizer_files = tokenizer.files()
    model.save_pretrained(tmp_path / "model")
    export(tmp_path / "model", tmp_path / "out")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out", gguf_file="model.gguf", dtype=torch.float32)
    torch.testing.assert_close(theirs(IDS).logits, model(IDS).logits, rtol=0, atol=1e-4)
    their_tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out", gguf_file="model.gguf")
    assert their_tokenizer.encode(PROSE[-900:], add_special_tokens=False) == tokenizer.encode(PROSE[-900:])


@pytest.mark.parametrize(
    ("dtype", "kind", "error"), [("float16", "F16", 2**-11), ("bfloat16", "BF16", 2**-8), ("q8_0", "Q8_0", 2**-7)]
)
def test_matrices_are_rounded_and_the_rest_is_exact(tmp_path, dtype, kind, error):
    source = saved("mamba", tmp_path / "model")
    exact, rounded = (export(source, tmp_path / own, "--dtype", own)[1] for own in ("float32", dtype))
    kinds = {name.removeprefix("blk.0."): x.tensor_type.name for name, x in rounded.items() if "blk.1" not in name}
    narrow = dict.fromkeys(["token_embd.weight", "ssm_in.weight", "ssm_x.weight", "ssm_out.weight"], kind)
    narrow["ssm_dt.weight"] = "F16" if dtype == "q8_0" else kind  # its rows are shorter than a block of Q8_0
    assert {name: own for name, own in kinds.items() if own != "F32"} == narrow
    for name, x in rounded.items():
        assert (
            abs(gguf.dequantize(x.data, x.tensor_type) - exact[name].data).max() <= error * abs(exact[name].data).max()
        )


def test_a_byte_model_keeps_its_template_ends_and_sampling_and_loses_its_padding(tmp_path):
    model = tiny("mamba")
    model.tokenizer_files |= {"chat_template.jinja": CHATML.encode(), "additional_chat_templates/rag.jinja": b"{{ 1 }}"}
    model.generation_config = {"temperature": 0.5, "top_k": 7}
    model.save_pretrained(tmp_path / "model")
    fields, tensors = export(tmp_path / "model", tmp_path / "out")
    assert len(fields["tokenizer.ggml.tokens"]) == len(tensors["token_embd.weight"].data) == 257 < model.vocab_size
    assert (fields["tokenizer.chat_template"], fields["tokenizer.chat_template.rag"]) == (CHATML, "{{ 1 }}")
    assert (fields["tokenizer.ggml.eos_token_id"], fields["tokenizer.ggml.add_bos_token"]) == (256, False)
    assert (fields["general.sampling.temp"], fields["general.sampling.top_k"]) == (0.5, 7)


def test_what_llama_cpp_would_compute_differently_is_refused_by_name(tmp_path, capsys):
    load_model("llama-tiny", vocab_size=500).save_pretrained(tmp_path / "bare")
    huge = tiny("llama")
    huge.lm_head.weight.data[0, 0] = 1e6
    huge.save_pretrained(tmp_path / "huge")
    split = train_tokenizer(tmp_path / "split") / "tokenizer.json"
    pipeline = json.loads(split.read_text())
    split.write_text(json.dumps(pipeline | {"normalizer": {"type": "Lowercase"}}))
    for flags, said in [
        ([saved("hybrid-window", tmp_path / "a")], "hybrid of mamba2, window"),
        ([saved("olmo", tmp_path / "olmo")], "olmo_hybrid"),
        ([saved("ramba", tmp_path / "b")], "ramba"),
        ([saved("mamba", tmp_path / "c", expand=3)], "expand"),
        ([tmp_path / "bare"], "--tokenizer"),
        ([tmp_path / "bare", "--tokenizer", split.parent], "Lowercase"),
        ([tmp_path / "bare", "--tokenizer", train_tokenizer(tmp_path / "d", "llama")], "some bytes"),
        ([tmp_path / "huge", "--dtype", "float16"], "output.weight is too large"),
        ([tmp_path / "huge", "--dtype", "q8_0", "--format", "longzoo"], "needs --format gguf"),
    ]:
        assert said in refusal(capsys, main, ["--format", "gguf", "--output-dir", tmp_path / "out", "-m", *flags])
    assert not [*tmp_path.glob("out"), *tmp_path.glob(".partial*")]
