"""From --model-type, --config-path and --checkpoint-path to the model that training starts with."""

from pathlib import Path

from ...models.config import override_config
from ...models.errors import ModelError
from ...models.folder import ModelFolder
from ...models.loading import ModelPlan, families, plan_model
from ...models.ramba import MambaNSAConfig, RambaConfig
from ...models.ramba.config import HybridConfig
from ..errors import UserError
from .settings import RambaSettings

FAMILIES = {"ramba": "ramba", "mamba_nsa": "mamba_nsa", "mamba2": "mamba2", "llama2-yarn": "llama"}
LEFT_OUT = {
    **dict.fromkeys(("ramba2_peft", "ramba_peft", "mamba_peft"), "the original's LoRA types are not part of longzoo"),
    "swa_hsa": "the original's later sliding-window model is not part of longzoo",
    "inf_attn": "the original never shipped it",
}


def plan_starting_model(settings: RambaSettings) -> ModelPlan:
    kind, config_path, checkpoint = settings.model_type, settings.config_path, settings.checkpoint_path
    if kind is not None and kind not in FAMILIES:
        reason = LEFT_OUT.get(kind, "no such type is known")
        raise UserError(f"--model-type {kind} is not supported: {reason}. Choose from {', '.join(FAMILIES)}")
    family = FAMILIES[kind] if kind else None
    if config_path is not None:
        plan = _from_config(config_path, family)
        # A dry run may plan the second stage of a recipe before the first has made its weights.
        if checkpoint is not None and (not settings.dry_run or Path(checkpoint).expanduser().exists()):
            plan = _with_weights(plan, checkpoint)
    elif checkpoint is not None:
        plan = plan_model(checkpoint)
    else:
        return _default(family or "ramba", settings.preset)
    if plan.model.family != (family or plan.model.family) or plan.model.family not in FAMILIES.values():
        wanted = f"--model-type is {kind}" if kind else f"this script trains {', '.join(FAMILIES)}"
        raise UserError(f"{config_path or checkpoint} is a {plan.model.family} model, but {wanted}")
    return plan


def _from_config(source: str, family: str | None) -> ModelPlan:
    """The original's files all say mamba2, so --model-type decides what such a file means."""
    path = Path(source).expanduser()
    if not path.exists() and path.suffix.lower() == ".json":
        raise UserError(f"--config-path {source} does not exist")
    folder = ModelFolder(path) if path.exists() else None
    if family is None or folder is None or folder.family or not folder.config:
        return plan_model(source, weights=False)
    model_class, raw = families()[family], folder.config
    if family == "mamba2":
        hybrid = RambaConfig.__dataclass_fields__.keys() | MambaNSAConfig.__dataclass_fields__.keys()
        raw = {key: raw[key] for key in raw.keys() - (hybrid - model_class.config_class.__dataclass_fields__.keys())}
    try:
        plan = ModelPlan.fresh(model_class, model_class.import_config(raw, {}))
    except ModelError as error:
        raise ModelError(f"{source}: {error}") from error
    plan.model.tokenizer_files = folder.tokenizer_files
    return plan


def _with_weights(plan: ModelPlan, checkpoint: str) -> ModelPlan:
    path = Path(checkpoint).expanduser()
    folder = ModelFolder(path) if path.exists() else None
    if folder is None or not folder.shapes:
        raise UserError(f"--checkpoint-path {checkpoint} holds no model.safetensors or pytorch_model.bin")
    try:
        loaded = ModelPlan(type(plan.model), plan.model.config, folder)
    except ModelError as error:
        raise ModelError(f"{checkpoint}: {error}") from error
    loaded.model.tokenizer_files = folder.tokenizer_files or plan.model.tokenizer_files
    return loaded


def _default(family: str, preset: str) -> ModelPlan:
    """RAMba at the preset's size, or a baseline that matches it."""
    known, demo = families(), preset == "demo"
    ramba: RambaConfig = known["ramba"].presets["ramba-tiny" if demo else "ramba-370m"]
    if family == "ramba":
        return ModelPlan.fresh(known[family], ramba)
    if family == "llama":
        if not demo:
            raise UserError("the paper ships no config for llama2-yarn; give one with --config-path")
        return plan_model("llama-tiny")
    if family == "mamba2":  # in the demo, one more block stands in for the HSA layers
        return ModelPlan.fresh(known[family], override_config(ramba.mamba2, {"num_hidden_layers": 3} if demo else {}))
    if not demo:
        return plan_model("mamba-nsa-370m")
    shared = {name: getattr(ramba, name) for name in HybridConfig.__dataclass_fields__}
    return ModelPlan.fresh(known[family], MambaNSAConfig(**shared, num_hidden_layers=2, nsa_layers=(2,)))
