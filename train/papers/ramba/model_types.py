"""What the original's --model-type, --config-path and --checkpoint-path name, and --graft and --trainable."""

import dataclasses
from pathlib import Path

from ....models.errors import ModelError
from ....models.formats.folder import ModelFolder
from ....models.loading import Source, families, find_source
from ....models.lora import AdaptedPlan, Adapter, find_targets
from ....models.plan import ModelPlan
from ....models.ramba import MambaNSA, MambaNSAConfig, Ramba
from ....models.ramba.base import PiecewiseModel
from ....models.ramba.config import CommonConfig
from ....models.ramba.graft import GraftPlan, grafted_sizes, is_retrieval
from ....utils.errors import UserError
from ...trainer.starting_model import chosen_adapters, find_start, plan_start
from .settings import RambaSettings

ADAPTED = {"ramba2_peft": "mamba2", "mamba_peft": "mamba2", "ramba_peft": "ramba"}  # the first despite its name
FAMILIES = {name: name for name in ("ramba", "mamba_nsa", "mamba2", "swa_hsa")} | {"llama2-yarn": "llama", **ADAPTED}
RANKS = {"in_proj": 128, "out_proj": 96}


def plan_type(s: RambaSettings) -> ModelPlan:
    source = find_type(s)
    if s.graft is None:
        plan = plan_start(s, source)
    elif source.model_class is not Ramba:
        raise UserError(f"--graft makes a RAMba, so it does not go with a {source.model_class.family} config")
    else:
        trunk = find_start(dataclasses.replace(s, model=s.graft)).plan({})
        plan = GraftPlan(plan_start(s, source, **grafted_sizes(source.config, trunk)).model.config, trunk)
    trained = s.trainable or ("lora" if s.model_type in ADAPTED else "all")
    if trained == "all":
        return plan
    model, keeps_retrieval = plan.model, s.trainable is not None
    retrieval = {name for name, _ in model.named_parameters() if keeps_retrieval and is_retrieval(model, name)}
    if keeps_retrieval and not isinstance(model, PiecewiseModel):
        raise UserError(f"--trainable {trained} needs retrieval layers, which a {model.family} model lacks")
    if s.lora_rank is not None:
        adapters = chosen_adapters(model, s)
    else:
        ranks = {name: rank for end, rank in RANKS.items() if trained == "lora" for name in find_targets(model, [end])}
        adapters = {name: Adapter(rank, 16 / rank**0.5) for name, rank in ranks.items()}
    return AdaptedPlan(
        plan, {name: own for name, own in adapters.items() if f"{name}.weight" not in retrieval}, retrieval
    )


def find_type(s: RambaSettings) -> Source:
    kind, checkpoint = s.model_type, s.checkpoint_path
    if kind is not None and kind not in FAMILIES:
        reason = "the original never shipped it" if kind == "inf_attn" else "no such type is known"
        raise UserError(f"--model-type {kind} is not supported: {reason}. Choose from {', '.join(FAMILIES)}")
    family = FAMILIES[kind] if kind else None
    if s.config_path is not None:
        source = _from_config(s.config_path, family)
        if checkpoint is not None and not s.dry_run:  # which may plan a second stage before the first has run
            source = _with_weights(source, checkpoint)._replace(weights=not s.from_scratch)
    elif s.model or checkpoint:
        source = find_start(dataclasses.replace(s, model=s.model or checkpoint))
    else:
        return _default(family or "ramba", s)
    if family not in (None, source.model_class.family):
        raise UserError(f"{source.name} is a {source.model_class.family} model, but --model-type is {kind}")
    return source


def _from_config(name: str, family: str | None) -> Source:
    """The original's files all say mamba2, so --model-type decides what such a file means."""
    path = Path(name).expanduser()
    if not path.exists() and path.suffix.lower() == ".json":
        raise UserError(f"--config-path {name} does not exist")
    folder = ModelFolder(path) if path.exists() else None
    if family is None or folder is None or folder.family or not folder.config:
        return find_source(name, weights=False)
    model_class, raw = families()[family], folder.config
    if family == "mamba2":
        raw = {
            key: raw[key]
            for key in raw.keys() - (Ramba.all_keys - model_class.config_class.__dataclass_fields__.keys())
        }
    try:
        return Source(name, model_class, model_class.import_config(raw, {}), folder, weights=False)
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from error


def _with_weights(source: Source, checkpoint: str) -> Source:
    path = Path(checkpoint).expanduser()
    folder = ModelFolder(path) if path.exists() else None
    if folder is None or not folder.shapes:
        raise UserError(f"--checkpoint-path {checkpoint} holds no model.safetensors or pytorch_model.bin")
    folder.tokenizer_files = folder.tokenizer_files or (source.folder.tokenizer_files if source.folder else {})
    return source._replace(name=checkpoint, folder=folder)


def _default(family: str, s: RambaSettings) -> Source:
    """RAMba at the preset's size, or a baseline that matches it."""
    demo = s.preset != "paper"
    ramba = find_source("ramba-tiny" if demo else "ramba-370m")
    if family in ("llama", "swa_hsa") and not demo:
        raise UserError(f"the paper ships no config for {family.replace('llama', 'llama2-yarn')}; give --config-path")
    if family == "mamba2":  # in the demo, one more block stands in for the HSA layers
        blocks = ramba.config.mamba_blocks + demo
        return Source(family, families()[family], dataclasses.replace(ramba.config.mamba2, num_hidden_layers=blocks))
    if family == "mamba_nsa" and demo:
        shared = {name: getattr(ramba.config, name) for name in CommonConfig.__dataclass_fields__}
        return Source(family, MambaNSA, MambaNSAConfig(**shared, num_hidden_layers=2, nsa_layers=(2,)))
    presets = {"ramba": ramba.name, "llama": "llama-tiny", "mamba_nsa": "mamba-nsa-370m", "swa_hsa": "swa-hsa-tiny"}
    source = find_source(presets[family])
    # Stick-breaking weights give every later chunk its share first, which in a long text leaves the needle none.
    if s.softmax_retrieval and family in ("ramba", "swa_hsa"):
        return source._replace(config=dataclasses.replace(source.config, enable_softmax=True))
    return source
