"""The real llama.cpp runs what we export. It needs the peers extra, and for one test `llama-server` on the path."""

import dataclasses
import json
import shutil
import subprocess
import time
import urllib.request

import pytest
import torch
from corpora import PROSE, write_jsonl
from launch import free_port
from zoo import tiny

import longzoo
from longzoo.models.base import named_weights
from longzoo.models.errors import ModelError
from longzoo.tools import convert
from longzoo.tools.benchmarks import Setup, relative_error
from longzoo.tools.benchmarks.causal import decoding_case
from longzoo.tools.exporting.gguf_file import write_gguf
from longzoo.tools.exporting.gguf_tokenizer import RULES
from longzoo.tools.exporting.stock_model import as_stock
from longzoo.train import mamba_infinite
from longzoo.utils.errors import UserError
from longzoo.utils.tokenizer import load_tokenizer, tokenizer_of

PROMPT = "Un café crème, s'il vous plaît: 字🙂 def "
TEXT = f"{PROMPT}I'LL pay 1234567  for\tit!\r\n\n  नमस्ते camelCase a/b\n{PROSE[:1500]}"
IDS = (torch.arange(48) * 5)[None]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SCALINGS = [
    {"rope_scaling": scaling}
    for scaling in (
        YARN,
        YARN | {"beta_fast": 2.0},
        YARN | {"rope_type": "llama3"},
        {"rope_type": "linear", "factor": 2},
    )
]
MAMBA2 = [{"mamba_n_groups": 2}, {"time_step_limit": (0.02, 0.03)}, {"mamba_expand": 1}]
DELTA = [
    {"linear_num_key_heads": 2},
    {"linear_value_head_dim": 16},
    {"layer_types": ["full_attention", "linear_attention"]},
]
QWEN35_REFUSES = {"rope_scaling", "attention_bias", "linear_value_head_dim", "layer_types", "rms_norm_eps"}
TWO_KINDS = {"n_layer": 2, "layer_types": ["linear_attention", "full_attention"]}
WITH_EXPERTS = {"num_local_experts": 4, "intermediate_size": 16}
# What makes the zoo's model of each name one that llama.cpp runs.
SHAPES = {
    "qwen3.5-moe": ("qwen3.5-moe", TWO_KINDS),
    "qwen3-next": ("qwen3-next", TWO_KINDS),
    "granite-moe": ("granite", WITH_EXPERTS),
    "falcon": ("falcon", {"mamba_norm_before_gate": False, "mlp_multipliers": [0.7, 1.5], "tie_word_embeddings": True}),
    "nemotron": ("nemotron", {"layer_types": ["linear_attention", "mlp", "full_attention", "mlp"]}),
    "nemotron-moe": ("nemotron", {"layer_types": ["linear_attention", "moe", "full_attention", "moe"]}),
}
# For each family: changes beside those of every bool and float, and the keys for which some change is refused.
FAMILIES = {
    "mamba": ([{"expand": 1}, {"dt_rank": 5, "d_conv": 2}], {"expand", "bias", "rms_norm"}),
    "mamba2": (
        [{"n_groups": 2}, {"time_step_limit": (0.02, 0.03)}],
        {"time_step_limit", "use_bias", "delta_ratio"},
    ),
    "llama": ([*SCALINGS, {"head_dim": 8, "num_key_value_heads": 1}], {"rope_scaling"}),
    "qwen3": ([*SCALINGS, {"head_dim": 16}], {"rope_scaling", "attention_bias", "use_sliding_window"}),
    "qwen3.5": ([*SCALINGS, *DELTA], QWEN35_REFUSES),
    "qwen3.5-moe": ([*SCALINGS, *DELTA], QWEN35_REFUSES),
    "qwen3-next": (
        [*SCALINGS, *DELTA, {"mlp_only_layers": [0]}],
        {*QWEN35_REFUSES, "norm_topk_prob", "mlp_only_layers"},
    ),
    "lfm2": ([*SCALINGS, {"conv_L_cache": 4}, {"head_dim": 16}], {"rope_scaling", "conv_bias", "head_dim"}),
    "falcon": (
        [
            *SCALINGS,
            {"mamba_n_groups": 2, "mamba_rms_norm": True},
            {"mamba_rms_norm": True, "mamba_norm_before_gate": True},
        ],
        {
            "rope_scaling",
            "attention_bias",
            "mamba_proj_bias",
            "projectors_bias",
            "mlp_bias",
            "mamba_rms_norm",
            "mamba_norm_before_gate",
        },
    ),
    "nemotron": ([{"time_step_limit": (0.02, 0.03)}], {"use_bias", "time_step_limit"}),
    "nemotron-moe": (
        [{"n_group": 2}, {"layer_types": ["linear_attention", "moe", "full_attention", "mlp"]}],
        {"use_bias", "n_group", "layer_types", "mlp_bias"},
    ),
    "granite-moe": ([{"num_experts_per_tok": 3}], {"mamba_proj_bias"}),
    "bamba": (
        [*SCALINGS, *MAMBA2, {"attn_layer_indices": []}, {"attn_layer_indices": [0, 1]}],
        {"rope_scaling", "mamba_proj_bias", "time_step_limit", "mamba_expand", "attn_layer_indices"},
    ),
    "granite": (
        [{"position_embedding_type": "rope", "attention_multiplier": 1.0}, *MAMBA2],
        {"mamba_proj_bias", "time_step_limit", "mamba_expand"},
    ),
}


@pytest.fixture
def run():
    """Opens a file in llama.cpp, with its caches in float32."""
    api = pytest.importorskip("llama_cpp", reason="llama.cpp is in the peers extra")
    exact = dict(type_k=api.GGML_TYPE_F32, type_v=api.GGML_TYPE_F32, n_threads=1, n_threads_batch=1)
    return lambda file, **options: api.Llama(str(file), n_ctx=256, verbose=False, **exact, **options)


def their_logits(run, file):
    """The first tokens are read at once, and the others one by one."""
    engine = run(file, logits_all=True)
    for piece in IDS[0].split([40, *[1] * 8]):
        engine.eval(piece.tolist())
    return torch.from_numpy(engine.scores[: IDS.numel()].copy())


def exported(source, folder, *flags):
    convert.main(["-m", source, "--format", "gguf", "--output-dir", folder, *flags])
    return folder / "model.gguf"


def randomised(name, **changes):
    kind, shape = SHAPES.get(name, (name, {}))
    model = tiny(kind, **shape | changes)
    for _, weight in named_weights(model):
        if weight.dim() == 1:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("kind", FAMILIES)
@torch.no_grad()
def test_each_key_is_honoured_or_refused(run, tmp_path, kind):
    changes, refused = [{}, *FAMILIES[kind][0]], set()
    for key, value in dataclasses.asdict(randomised(kind).config).items():
        if isinstance(value, bool):
            changes.append({key: not value})
        elif isinstance(value, float) and not key.startswith(("dt_", "time_step_", "initializer")):
            changes.append({key: 0.1 if "eps" in key or not value else value / 2})
    for change in changes:
        try:
            model = randomised(kind, **change)
        except ModelError:  # longzoo itself has no such model
            continue
        try:
            write_gguf(tmp_path / "model.gguf", as_stock(model, 2048) or model, tokenizer_of(model), "float32")
        except UserError:
            refused |= change.keys() or {"the preset"}
        else:
            error = relative_error(their_logits(run, tmp_path / "model.gguf"), model(IDS).logits[0, :, :257])
            assert error < 1e-4, change
    assert refused == FAMILIES[kind][1]


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize(("dtype", "bound"), [("float16", 2**-7), ("bfloat16", 2**-4), ("q8_0", 2**-4)])
@torch.no_grad()
def test_narrow_types_stay_near_our_logits(run, tmp_path, kind, dtype, bound):
    """Each bound is 16 times the type's rounding error, since llama.cpp also rounds the inputs of each matrix.

    Every expert is active, because rounding may otherwise choose another, and no bound holds for that.
    """
    sizes = vars(randomised(kind).config)
    experts = sizes.get("num_experts") or sizes.get("num_local_experts") or sizes.get("n_routed_experts")
    model = randomised(kind, **{"num_experts_per_tok": experts} if experts else {})
    write_gguf(tmp_path / "model.gguf", model, tokenizer_of(model), dtype)
    assert 0 < relative_error(their_logits(run, tmp_path / "model.gguf"), model(IDS).logits[0, :, :257]) < bound


@pytest.mark.parametrize(
    "flags",
    [None, {"model": "mamba2-tiny"}, {"model": "qwen3.5-tiny"}, {"set": ["layers=mamba2,attention"]}],
    ids=["the demo's Mamba", "Mamba-2", "Qwen3.5", "a hybrid that is a Bamba"],
)
def test_a_trained_byte_model_gives_our_greedy_text(run, tmp_path, flags):
    short = dict(max_steps=40, warmup_steps=4, eval_tokens=256, sample_tokens=0, output_dir=tmp_path / "run")
    if flags is None:
        mamba_infinite.main([f"--{key}={value}" for key, value in short.items()])
    else:
        (tmp_path / "text.txt").write_text(PROSE)
        longzoo.fit(data=tmp_path / "text.txt", seq_length=64, global_batch_size=8, **short, **flags)
    ours = longzoo.generate(longzoo.load_model(tmp_path / "run"), PROMPT, 40, temperature=0)
    theirs = run(exported(tmp_path / "run", tmp_path / "gguf"))(PROMPT, max_tokens=40, temperature=0)
    assert theirs["choices"][0]["text"] == ours and len(ours) > 30


def test_smollm2_answers_as_it_does_here_through_the_files_template(run, tmp_path, smollm2_instruct):
    messages = [{"role": "user", "content": "Où est la tour Eiffel? Répondez en 1 phrase."}]
    ours = longzoo.generate(longzoo.load_model(smollm2_instruct), messages, 100, temperature=0)
    engine = run(exported(smollm2_instruct, tmp_path / "gguf"))
    [theirs] = engine.create_chat_completion(messages, max_tokens=100, temperature=0)["choices"]
    assert theirs["message"]["content"] == ours
    assert engine.tokenize(TEXT.encode()) == load_tokenizer(smollm2_instruct).encode(TEXT)


@pytest.mark.parametrize("rule", [*RULES.values(), "sentencepiece", "bytes"])
def test_each_kind_of_tokenizer_gives_our_ids(run, tmp_path, rule):
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    splits, skips_merges = next((key for key, name in RULES.items() if name == rule), ((), False))
    inner = Tokenizer(models.BPE(byte_fallback=not splits, ignore_merges=skips_merges))
    steps = [pre_tokenizers.Split(Regex(split), "isolated") for split in splits if "|" in split]
    steps += [pre_tokenizers.Digits(True)] if rule == "smollm" else []
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(False, use_regex=rule in ("gpt-2", "smollm"))]
    )
    inner.decoder, specials = decoders.ByteLevel(), ["<s>", "</s>"]
    if not splits:
        inner.pre_tokenizer, inner.decoder = (
            pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
            decoders.Metaspace(),
        )
        inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        specials += [f"<0x{byte:02X}>" for byte in range(256)]
    alphabet = pre_tokenizers.ByteLevel.alphabet() if splits else []
    sizes = dict(vocab_size=900, max_token_length=12)  # the binding cannot spell a token of more than 32 bytes
    trainer = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False, **sizes)
    inner.train_from_iterator([TEXT[5:]] * 3, trainer)  # so that there are merges across every rule's splits
    PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>").save_pretrained(tmp_path)
    tokenizer = load_tokenizer("bytes" if rule == "bytes" else tmp_path)
    write_gguf(tmp_path / "model.gguf", longzoo.load_model("llama-tiny", vocab_size=900), tokenizer, "float32")
    engine, text = run(tmp_path / "model.gguf"), f"{TEXT} Ωmega \0\x7f"
    assert engine.tokenize(text.encode()) == tokenizer.prompt_start + tokenizer.encode(text)
    assert engine.detokenize(tokenizer.encode(text)).decode().lstrip() == text


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on the path")
def test_the_cards_command_serves_a_chat_model(tmp_path):
    turns = [{"role": "user", "content": "Un café?"}, {"role": "assistant", "content": "Très bien."}]
    data = write_jsonl(tmp_path / "chats.jsonl", [{"messages": turns, "id": n} for n in range(400)])
    flags = dict(chat_template="chatml", seq_length=96, global_batch_size=4, max_steps=80, holdout=0, sample_tokens=0)
    longzoo.fit("mamba2-tiny", data, output_dir=tmp_path / "run", warmup_steps=5, **flags)
    exported(tmp_path / "run", tmp_path / "served")
    command = (tmp_path / "served/README.md").read_text().partition("```sh\n")[2].partition("\n```")[0]
    address = f"http://127.0.0.1:{(port := free_port())}"
    server = subprocess.Popen(f"exec {command} --port {port} --threads 1", shell=True, cwd=tmp_path)
    body = json.dumps({"messages": turns[:1], "temperature": 0, "max_tokens": 60}).encode()
    request = urllib.request.Request(f"{address}/v1/chat/completions", body, {"Content-Type": "application/json"})
    try:
        for _ in range(600):
            try:
                answer = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
                break
            except OSError:  # it is still starting
                assert server.poll() is None
                time.sleep(0.1)
    finally:
        server.kill()
        server.wait()
    ours = longzoo.generate(longzoo.load_model(tmp_path / "run"), turns[:1], 60, temperature=0)
    assert answer["choices"][0]["message"]["content"] == ours == turns[1]["content"]


@pytest.mark.parametrize("kind", ["mamba", "mamba2", "llama"])
def test_the_benchmark_decodes_our_weights_to_our_logits(run, kind):
    case = decoding_case(tiny(kind), Setup(9, torch.device("cpu"), torch.float32), "")
    ours, theirs = case.ours.prepare(), next(rival for rival in case.rivals if rival.name == "llama.cpp").prepare()
    theirs.before()
    assert relative_error(theirs.arrange(theirs.run()), ours.arrange(ours.run())) < 1e-4
