"""MEGABYTE against the original's outputs, against its definition, and against itself run in pieces."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from longzoo import load_model
from longzoo.models.errors import ModelError
from longzoo.models.generation import generate
from longzoo.models.loading import plan_model


def tiny(variant, **overrides):
    torch.manual_seed(0)
    sizes = {"D_G": 6, "D_L": 13, "g_nheads": 3, "T_MAX": 64, "initializer_range": 0.2}
    model = load_model("megabyte-tiny", variant=variant, **sizes | overrides)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


@pytest.fixture(params=["alibi", "paper"])
def model(request):
    return tiny(request.param)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def by_definition(model, x):
    """The logits of each of x's own bytes, for a length that P divides."""
    c, (batch, length) = model.config, x.shape

    def stack(layers, h, heads):
        distance = torch.arange(h.shape[1])[:, None] - torch.arange(h.shape[1])
        slopes = 2 ** (-8 * torch.arange(1, heads + 1) / heads) * (c.variant == "alibi")
        bias = (-slopes[:, None, None] * distance).masked_fill(distance < 0, -torch.inf)
        for layer in layers:
            u = layer.norm(h)
            q, (k, v) = layer.mixer.q_proj(u).unflatten(-1, (heads, -1)), layer.mixer.kv_proj(u).chunk(2, -1)
            weights = (torch.einsum("bihd,bjd->bhij", q, k) / k.shape[-1] ** 0.5 + bias).softmax(-1)
            h = h + layer.mixer.o_proj(torch.einsum("bhij,bjd->bihd", weights, v).flatten(2))
            h = h + layer.mlp.down_proj(F.gelu(layer.mlp.up_proj(layer.mlp_norm(h))))
        return h

    patch_ago, byte_ago = (F.pad(x, (lag, -lag), value=c.pad_id) for lag in (c.P, 1))
    global_in = model.embedding(patch_ago)
    if c.variant == "paper":
        global_in = global_in + model.position_embedding.weight[:length]
        local_in = model.local_embedding(byte_ago.masked_fill(torch.arange(length) % c.P == 0, c.pad_id))
    else:
        local_in = model.embedding_to_local(model.embedding(byte_ago))
    global_out = stack(model.global_stack.layers, global_in.view(batch, -1, c.P * c.D_G), c.g_nheads)
    local_in = local_in + model.global_to_local(global_out.view(batch, length, c.D_G))
    return model.head(stack(model.local_stack.layers, local_in.view(-1, c.P, c.D_L), c.l_nheads)).view(
        batch, length, -1
    )


@pytest.mark.parametrize("variant", ["alibi", "paper"])
def test_logits_match_the_original(shared, variant):
    folder = shared / "reference" / f"megabyte-{variant}"
    model, expected = load_model(folder), load_file(folder / "expected.safetensors")
    assert model.config.variant == variant
    ids = expected["input_ids"][:, :-1]
    close(model(ids).logits, expected["logits"][:, 1:])
    close(model(ids, with_first=True).logits, expected["logits"])


def test_the_originals_names_load(model, tmp_path):
    paper = model.config.variant == "paper"
    tables = {"g_embedder": "embedding", "g_pos_embedder": "position_embedding", "l_embedder": "local_embedding"}
    names = tables if paper else {"to_embed": "embedding", "to_l_embed": "embedding_to_local"}
    names |= {"gl_linear.1": "global_to_local", "to_logits": "head"}
    parts = {"0.norm": "norm", "0.to_q": "mixer.q_proj", "0.to_kv": "mixer.kv_proj", "0.to_out": "mixer.o_proj"}
    parts |= {"1.0": "mlp_norm", "1.1": "mlp.up_proj", "1.4": "mlp.down_proj"}
    for stack in ("global", "local"):
        for layer in (0, 1):
            names |= {
                f"{stack[0]}_transformer.layers.{layer}.{a}": f"{stack}_stack.layers.{layer}.{b}"
                for a, b in parts.items()
            }
    weights = {
        f"inner_model.{theirs}.{kind}": weight
        for theirs, ours in names.items()
        for kind, weight in model.get_submodule(ours).state_dict().items()
    }
    torch.save(weights, tmp_path / "pytorch_model.bin")
    config = {key: value for key, value in vars(model.config).items() if key != "variant"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"l_nheads": 1}))
    x = torch.randint(256, (2, 16))
    close(load_model(tmp_path)(x[:, :-1], with_first=True).logits, by_definition(model, x))


def test_heads_are_read_from_the_originals_weights(shared, tmp_path):
    """Its loader builds as many local heads as local layers, and saves a config that says otherwise."""
    folder = shared / "reference" / "megabyte-paper"
    shutil.copyfile(folder / "pytorch_model.bin", tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"l_nheads": 8})
    )
    assert load_model(tmp_path).config.l_nheads == 3


@pytest.mark.parametrize(("variant", "size", "length"), [("alibi", 4, 1200), ("alibi", 1, 9), ("paper", 8, 64)])
def test_loss_and_gradients_follow_the_definition(variant, size, length):
    model = tiny(variant, P=size)
    x = torch.randint(264, (2, length))
    output = model(x[:, :-1], targets=x, with_first=True)
    losses = output.loss_sum / output.count, F.cross_entropy(by_definition(model, x).flatten(0, 1), x.flatten())
    close(*losses)
    close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))


@pytest.mark.parametrize(
    ("preset", "count"),
    [("megabyte-benchmark", 131_918_336), ("megabyte-benchmark-paper", 132_278_528), ("megabyte-130m", 88_602_112)],
)
def test_parameter_counts(preset, count):
    assert sum(weight.numel() for weight in plan_model(preset).model.parameters()) == count


@torch.no_grad()
def test_a_byte_changes_every_later_prediction_and_no_other(model):
    ids = torch.randint(255, (1, 18))
    before = model(ids, with_first=True).logits[0]
    for position in range(18):
        after = model(ids + (torch.arange(18) == position), with_first=True).logits[0]
        assert (after != before).any(-1).tolist() == [predicted > position for predicted in range(19)]


@torch.no_grad()
def test_any_split_equals_one_pass_and_leaves_states_unchanged(model):
    ids, choose = torch.randint(264, (2, 40)), random.Random(0)
    whole, states = model(ids, with_first=True).logits, [(0, None)]
    for _ in range(80):
        start, state = choose.choice(states)
        stop = min(40, start + choose.choice([0, 1, 1, 2, 3, 4, 5, 8, 13]))
        before = [x.clone() for x in tree_leaves(state) if x is not None]
        output = model(ids[:, start:stop], state, with_first=True)
        close(output.logits, whole[:, start : stop + 1])
        close(model(ids[:, start:stop], state, last_only=True).logits, whole[:, stop, None])
        assert all(map(torch.equal, before, [x for x in tree_leaves(state) if x is not None]))
        states.append((stop, output.state))


@pytest.mark.parametrize("seed", range(6))
@torch.no_grad()
def test_padding_and_packing_give_each_document_its_own_logits(model, seed):
    torch.manual_seed(seed)
    ids, mask, reset = torch.randint(264, (3, 40)), torch.rand(3, 40) < 0.7, torch.rand(3, 40) < 0.1
    mask[0, :12] = mask[1, 8:19] = mask[:, 10] = False
    state, pieces = None, []
    for number, index in enumerate(torch.arange(40).tensor_split([2 + seed, 10, 11, 12, 25, 26, 33])):
        flags = {"mask": mask[:, index], "reset": reset[:, index]}
        if number % 3 == seed % 3:  # calls without either come before and after those with them
            mask[:, index], reset[:, index], flags = True, False, {}
        output = model(ids[:, index], state, **flags)
        state = output.state
        pieces.append(output.logits)
    logits = torch.cat(pieces, 1)
    for row in range(3):
        real = mask[row].nonzero()[:, 0]
        for document in real.tensor_split(reset[row, real].nonzero()[:, 0]):
            close(logits[row, document], model(ids[None, row, document]).logits[0])


@pytest.mark.parametrize("first", [0, 1])
def test_padding_adds_nothing_to_the_loss_or_its_gradient(model, first):
    ids, targets = torch.randint(264, (1, 14)), torch.randint(264, (1, 14 + first))
    padded = model(ids, targets=targets, mask=torch.arange(14)[None] < 9, with_first=bool(first))
    alone = model(ids[:, :9], targets=targets[:, : 9 + first], with_first=bool(first))
    close(padded[2:], alone[2:])
    close(*(torch.autograd.grad(output.loss_sum / 9, list(model.parameters())) for output in (padded, alone)))


@torch.no_grad()
def test_cached_generation_equals_recomputing(model):
    prompts = [[], [5, 6, 7], list(range(30, 40))]
    allowed = torch.tensor([*range(256), 258])
    for prompt, continuation in zip(prompts, generate(model, prompts, 11, temperature=0, slice_length=4), strict=True):
        logits = model(torch.tensor([prompt + continuation[:-1]]), with_first=True).logits[0, len(prompt) :]
        assert continuation == allowed[logits[:, allowed].argmax(-1)].tolist()
        assert [continuation] == generate(model, [prompt], 11, temperature=0)


def test_the_global_stack_advances_once_per_patch(model):
    lengths = []
    model.global_stack.register_forward_hook(lambda _, inputs, output: lengths.append(inputs[0].shape[1]))
    generate(model, [[1] * 10], 15, seed=0)
    assert lengths == [3, 1, 1, 1, 1]  # slots 0-10, then patches open at 12, 16, 20 and 24


def test_the_paper_variant_stops_at_its_position_table():
    model, ids = tiny("paper"), torch.zeros(1, 70, dtype=torch.int64)
    state = model(ids[:, :63]).state
    model(ids, mask=torch.arange(70)[None] >= 7)
    for call in (lambda: model(ids[:, :64]), lambda: model(ids[:, :1], state), lambda: model(ids, mask=ids == 0)):
        with pytest.raises(ModelError, match=r"T_MAX = 64.*at most 63"):
            call()


def test_a_saved_folder_loads_again_but_not_without_its_weights(model, tmp_path):
    model.save_pretrained(tmp_path)
    ids = torch.randint(264, (1, 9))
    assert torch.equal(load_model(tmp_path)(ids).logits, model(ids).logits)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="no weights"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"P": 0}, "P must"), ({"V": 256}, "pad_id"), ({"l_nheads": 99}, "l_nheads"), ({"T_MAX": None}, "T_MAX")],
)
def test_a_bad_config_is_named(overrides, message):
    with pytest.raises(ModelError, match=message):
        tiny("paper", **overrides)
