import json
import math
import os
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from zoo import saved

from longzoo import load_model
from longzoo.models.errors import ModelError
from longzoo.models.mamba import Mamba, MambaConfig


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Mamba(MambaConfig(d_model=8, n_layer=2, vocab_size=20))


@pytest.fixture
def folder(model, tmp_path):
    model.tokenizer_files = {"tokenizer.json": b"{}"}
    model.save_pretrained(tmp_path / "a model")
    return tmp_path / "a model"


def assert_same(loaded, model):
    assert not loaded.training
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_folder_keeps_its_weights_and_tokenizer(model, folder):
    loaded = load_model(folder, delta_ratio=0.5)
    assert_same(loaded, model)
    assert loaded.config.delta_ratio == 0.5
    assert loaded.tokenizer_files == {"tokenizer.json": b"{}"}
    loaded.save_pretrained(folder)  # over the files that it came from
    assert_same(load_model(folder), model)


@pytest.mark.parametrize(("name", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_shards(model, folder, name, save):
    weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    homes = {key: f"{index % 2}-{name}" for index, key in enumerate(weights)}
    for shard in set(homes.values()):
        save({key: weights[key] for key in weights if homes[key] == shard}, folder / shard)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_same(load_model(folder), model)
    (folder / f"1-{name}").unlink()
    with pytest.raises(ModelError, match=f"1-{name} is missing"):
        load_model(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(model, folder, encoding):
    file = folder / "config.json"
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert_same(load_model(folder), model)


def test_a_config_whose_whole_numbers_have_a_point(model, folder):
    edit_config(folder, **json.loads((folder / "config.json").read_text(), parse_int=float))
    assert_same(load_model(folder), model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"delta_rato": 0.5}, "unknown config key 'delta_rato'; did you mean 'delta_ratio'"),
        ({"num_hidden_layers": "2"}, "must be int, not '2'"),
        ({"num_hidden_layers": 3}, r"missing backbone\.layers\.2"),
        ({"num_hidden_layers": 1}, r"unexpected backbone\.layers\.1"),
        ({"state_size": 4}, "but the config calls for"),
        ({"longzoo": {"format": 2}}, "from a newer longzoo"),
        ({"longzoo": "1"}, "'longzoo' key"),
        ({"longzoo": None, "model_type": "gpt2"}, "'gpt2' is not recognised"),
    ],
)
def test_loading_is_strict(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ModelError, match=message):
        load_model(folder)


def test_damaged_or_absent_files_are_named(folder):
    os.truncate(folder / "model.safetensors", 500)
    with pytest.raises(ModelError, match=r"model\.safetensors is missing, cut short or damaged"):
        load_model(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="holds no weights"):
        load_model(folder)
    (folder / "config.json").write_text('{\n"d_model": 8,\n}')
    with pytest.raises(ModelError, match=r"config\.json is not valid JSON.*line \d"):
        load_model(folder)
    with pytest.raises(ModelError, match=r"not a folder, a hub id .* mamba-130m"):
        load_model("mamba-131m")


def test_a_pickle_cannot_run_code(folder):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / "model.safetensors").unlink()
    torch.save({"weight": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="objects other than tensors"):
        load_model(folder)
    assert not (folder / "ran").exists()


def test_dtype_and_device(model, folder):
    assert_same(load_model(folder, torch.bfloat16, "cpu"), model.bfloat16())
    assert load_model(folder, device="meta").lm_head.weight.is_meta
    with pytest.raises(ModelError, match="floating-point"):
        load_model(folder, dtype="int16")
    with pytest.raises(ModelError, match="revision is for hub models"):
        load_model(folder, revision="main")


def test_a_run_without_a_model_opens_at_its_newest_checkpoint(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "formats/v1/runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for run in (tmp_path / "finished").iterdir():
        finished = load_model(run)
        for name in ("model.safetensors", "config.json"):
            (run / name).unlink()
        assert_same(load_model(run), finished)
        assert load_model(run).tokenizer_files == finished.tokenizer_files
    os.truncate(max(run.glob("checkpoints/step-*")) / "__0_0.distcp", 500)
    with pytest.raises(ModelError, match=r"__0_0\.distcp is missing, cut short or altered; name an earlier"):
        load_model(run)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(ModelError, match="no checkpoint yet"):
        load_model(run)


@pytest.mark.parametrize("rows", [None, 260, 300])
@pytest.mark.parametrize("kind", ["mamba", "mamba2", "llama"])
@torch.no_grad()
def test_a_model_that_transformers_resized_or_saved_again(tmp_path, kind, rows):
    from transformers import AutoModelForCausalLM

    theirs = AutoModelForCausalLM.from_pretrained(saved(kind, tmp_path / "ours"))
    theirs.resize_token_embeddings(rows, mean_resizing=False)
    theirs.save_pretrained(tmp_path / "theirs")
    ids = torch.tensor([[5, (rows or 257) - 1, 7]])
    torch.testing.assert_close(load_model(tmp_path / "theirs")(ids).logits, theirs(ids).logits, rtol=1e-4, atol=1e-4)


def test_transformers_configs_may_hold_harmless_keys(model, folder):
    edit_config(folder, transformers_version="4.40.0", id2label={"0": "x"}, _flash_attn_2_enabled=True, rotary_pct=1.0)
    with pytest.warns(UserWarning, match=r"ignored: \['_flash_attn_2_enabled', 'id2label', 'rotary_pct'\]"):
        assert_same(load_model(folder), model)
        with pytest.raises(ModelError, match="unknown config key 'id2label'"):
            load_model(folder, id2label={})
    edit_config(folder, quantization_config={"bits": 4})
    with pytest.raises(ModelError, match="'quantization_config' changes what the model computes"):
        load_model(folder)


@pytest.mark.parametrize("kind", ["mamba2", "ramba"])
def test_an_infinite_setting_is_saved_as_strict_json(tmp_path, kind):
    from transformers import AutoConfig

    saved(kind, tmp_path, time_step_limit=(0.01, math.inf))
    json.loads((tmp_path / "config.json").read_text(), parse_constant=pytest.fail)
    assert load_model(tmp_path).config.time_step_limit == (0.01, math.inf)
    if kind == "mamba2":
        assert list(AutoConfig.from_pretrained(tmp_path).time_step_limit) == [0.01, math.inf]
        json.dumps(load_model(tmp_path).to_state_spaces()[0], allow_nan=False)
