"""The flags that every training script takes."""

import copy
import math
from collections.abc import Mapping
from dataclasses import FrozenInstanceError, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch

from ...models.limits import MAX_BATCH, MAX_LENGTH, MAX_WIDTH
from ...utils.cli import Count, flag, require_between
from ...utils.data import DataSettings
from ...utils.errors import UserError
from ...utils.ranks import Ranks

_ADDED = (
    "config", "branch_from", "max_tokens", "optimizer", "decay_steps", "lora_rank", "lora_alpha", "lora_targets",
    "plot_format", "profile", "data_weights", "chat_template", "loss_masks", "context_parallel", "hsdp",
    "deterministic",
)  # fmt: skip


@dataclass(kw_only=True)
class TrainSettings(DataSettings):
    preset: Literal["demo", "paper"] = "demo"
    """A bundle of defaults that other flags override. If absent: paper when a flag names a model, else demo."""
    output_dir: Path | None = None
    """The run folder (default: runs/<script>-<preset>). The same command resumes the run in it."""
    config: Path | None = None
    """Settings from a YAML, TOML or JSON file, keyed by flag name, or from a run.json. Flags win."""
    branch_from: Path | None = None
    """Go on from this checkpoint of another run, with its weights, optimiser, data position, state and settings."""
    data_weights: tuple[float, ...] = ()
    """Each source's share of the tokens, one number for each word of --data. The loss is logged by source."""
    seed: int = 42
    """Decides the first weights, the data order and all noise."""
    seq_length: int = 256
    """Tokens per row."""
    max_steps: int | None = None
    """Optimiser updates; with None, as many as the data allows. May be raised when resuming."""
    max_tokens: Count | None = None
    """A budget in tokens instead, such as 2e9. It is rounded up to whole updates."""
    global_batch_size: int | None = None
    """Rows per update over all ranks. A resumed run keeps its own."""
    micro_batch_size: int | None = None
    """Rows per rank and forward pass."""
    accumulation_steps: int | None = None
    """Micro-batches per update."""

    optimizer: Literal["adamw", "muon", "adafactor", "sgd"] = "adamw"
    """muon takes the hidden matrices and leaves the rest to AdamW, at the same rate."""
    learning_rate: float = 1e-3
    """The peak rate."""
    lr_schedule: Literal["linear", "cosine", "constant", "wsd"] = "cosine"
    """What follows the linear warm-up. wsd holds the peak, then decays linearly."""
    warmup_steps: int = 0
    """Updates of warm-up."""
    decay_steps: int | None = None
    """The last updates, over which wsd decays (default: a fifth of all). 0 makes a trunk to branch from."""
    min_lr_ratio: float = 0.0
    """The final rate as a share of the peak."""
    beta1: float = 0.9
    """AdamW's first-moment decay."""
    beta2: float = 0.95
    """AdamW's second-moment decay."""
    adam_eps: float = 1e-8
    """AdamW's epsilon."""
    weight_decay: float = 0.0
    """Decoupled weight decay."""
    grad_clip: float = 1.0
    """Limit on the global gradient norm; 0 turns clipping off."""
    max_bad_steps: int = 5
    """Stop after this many non-finite steps in a row."""

    lora_rank: int | None = None
    """Freeze the model and train adapters of this rank. The run folder's model has them merged."""
    lora_alpha: float | None = None
    """An adapter's output is scaled by alpha / rank (default: the rank, for a scale of 1)."""
    lora_targets: tuple[str, ...] = ()
    """The linear layers to adapt, by the end of their names: in_proj dt_proj lm_head (default: all but the head)."""

    strategy: Literal["ddp", "fsdp", "deepspeed"] = "ddp"
    """How ranks share the work."""
    hsdp: bool = False
    """With fsdp, shard within each machine only, so that only gradients cross the network."""
    context_parallel: int = 1
    """This many ranks share each row, a segment each. Without a launcher they are started on this machine."""
    zero_stage: Literal[0, 1, 2, 3] = 2
    """The ZeRO stage of --strategy deepspeed."""
    precision: Literal["fp32", "bf16-mixed"] | None = None
    """Default: fp32 on a CPU, bf16-mixed on a GPU. Weights and optimiser state are float32 in both."""
    activation_checkpointing: bool = False
    """Recompute each block in backward instead of keeping its activations."""
    offload: bool = False
    """Keep optimiser state and sharded weights in host memory (fsdp, ZeRO 1 to 3)."""
    compile: bool = False
    """Run each block through torch.compile."""
    deterministic: bool = False
    """Use only those of torch's algorithms that repeat bit for bit. Attention on a GPU needs it to resume exactly."""
    device: Literal["cpu", "cuda"] | None = None
    """Default: cuda if there is a GPU."""
    threads: int | None = None
    """Threads per rank (default: the cores divided among the local ranks)."""
    local_rank: int = -1
    """Set by launchers that pass it as a flag."""

    save_every: int = 1000
    """Updates between checkpoints; 0 saves only at the end and on a signal."""
    keep_checkpoints: int = 2
    """Newest checkpoints to keep; 0 keeps all."""
    eval_every: int = 1000
    """Updates between validations; 0 validates only at the end."""
    eval_tokens: int | None = None
    """Validate on about this many tokens, spread over the held-out data (default: all)."""
    eval_batch_size: int | None = None
    """Rows per rank in validation (default: the micro-batch)."""
    wandb: str | None = None
    """Also send metrics to this Weights & Biases project."""
    run_name: str | None = None
    """The run's name there (default: the folder's)."""
    plot_format: Literal["png", "pdf", "svg"] = "png"
    """The kind of file that plots are saved as. Each has its numbers beside it, as CSV."""
    profile: bool = False
    """Profile a few updates: write a trace to the run folder and print the ops that took longest."""
    dry_run: bool = False
    """Print the settings, parameters, tokens, FLOPs and memory per rank, without allocating the model."""

    # Fields that may change when a run resumes. The data is compared by content instead of by these names.
    free: ClassVar[frozenset[str]] = frozenset(
        {*DataSettings.sections["Data"].split(), "output_dir", "max_steps", "micro_batch_size", "accumulation_steps"}
        | {"max_bad_steps", "strategy", "zero_stage", "activation_checkpointing", "offload", "compile", "device"}
        | {"threads", "local_rank", "save_every", "keep_checkpoints", "eval_every", "eval_tokens", "eval_batch_size"}
        | {"wandb", "run_name", "plot_format", "profile", "dry_run", "config", "max_tokens", "decay_steps"}
        | {"context_parallel", "hsdp", "deterministic"}
    )
    # Fields that belong to one run, and that a branch or a repeat does not take from it.
    own: ClassVar[frozenset[str]] = frozenset({"run_name"})
    # Fields that decide what the optimiser's state holds.
    picks_optimizer: ClassVar[tuple[str, ...]] = ("optimizer",)
    # The order of --help. A script's other flags follow the first section.
    sections: ClassVar[Mapping[str, str]] = {
        "Common": "model set data task output_dir config preset max_steps max_tokens seq_length global_batch_size "
        "learning_rate seed dry_run",
        "Starting point and fine-tuning": "from_scratch import branch_from lora_rank lora_alpha lora_targets",
        "Carried state": "initial_state bptt_windows reset_schedule reset_interval state_dropout noise_momentum",
        "Data": f"data_weights {DataSettings.sections['Data']}",
        "Optimiser": "optimizer lr_schedule warmup_steps decay_steps min_lr_ratio beta1 beta2 adam_eps weight_decay "
        "grad_clip max_bad_steps",
        "Machines and memory": "micro_batch_size accumulation_steps strategy hsdp context_parallel zero_stage "
        "precision activation_checkpointing offload compile deterministic device threads local_rank",
        "Checkpoints and reports": "save_every keep_checkpoints eval_every eval_tokens eval_batch_size plot_format "
        "profile wandb run_name",
    }

    def __setattr__(self, name: str, value: Any) -> None:
        """By hand, since a frozen dataclass could not have the plain subclasses that scripts write."""
        if "_frozen" in vars(self):
            raise FrozenInstanceError(f"cannot set {name}: a run's settings are frozen; derive it in Recipe.adjust")
        super().__setattr__(name, value)

    def freeze(self) -> None:
        self._frozen = True

    @classmethod
    def shadowed(cls) -> list[str]:
        """Fields that a released script may have declared for itself before the trainer had them. They stay its own."""
        theirs = [vars(base) for base in cls.__mro__ if not base.__module__.startswith("longzoo.")]
        declared = {name for base in theirs for name in base.get("__annotations__", ())}
        return [] if issubclass(cls, ModelSettings) else [name for name in _ADDED if name in declared]

    @property
    def standard(self) -> Self:
        """The settings as the trainer reads them, with its own defaults for those that are `shadowed`."""
        view = copy.copy(self)
        vars(view).update({name: getattr(TrainSettings, name) for name in self.shadowed()})
        return view

    def check(self) -> None:
        """Refuse values that make no sense. A subclass adds its own."""
        added = self.standard
        added.require_positive("max_tokens", "lora_alpha")
        added.require_between(1, MAX_WIDTH, "lora_rank")
        added.require_between(0, math.inf, "decay_steps")
        if (weights := added.data_weights) and not (min(weights) >= 0 and 0 < sum(weights) < math.inf):
            raise UserError(f"--data-weights must not be negative, nor all 0: {' '.join(map(str, weights))}")
        if added.optimizer in ("muon", "adafactor") and self.strategy == "deepspeed":
            raise UserError(
                f"--strategy deepspeed flattens the matrices that {added.optimizer.title()} works on; "
                "use --strategy fsdp or ddp, or --optimizer adamw"
            )
        added.require_between(1, MAX_BATCH, "context_parallel")
        if added.context_parallel > 1 and self.strategy == "deepspeed":
            raise UserError("--context-parallel does not work under --strategy deepspeed; use --strategy fsdp or ddp")
        if added.context_parallel > 1 and self.compile:
            raise UserError("--context-parallel does not work with --compile; leave one of the two out")
        self.require_positive("seq_length", "max_steps", "global_batch_size", "micro_batch_size", "accumulation_steps")
        self.require_positive("max_bad_steps", "threads", "eval_tokens", "eval_batch_size", "adam_eps")
        self.require_between(0, math.inf, "seed", "learning_rate", "warmup_steps", "weight_decay", "grad_clip")
        self.require_between(0, math.inf, "save_every", "keep_checkpoints", "eval_every")
        self.require_between(1, MAX_LENGTH, "seq_length")
        self.require_between(1, MAX_BATCH, "micro_batch_size", "accumulation_steps", "eval_batch_size", "threads")
        self.require_between(1, 16 * MAX_BATCH, "global_batch_size")
        self.require_between(0, 1, "min_lr_ratio")
        self.require_between(0, math.nextafter(1, 0), "beta1", "beta2")
        if self.offload and not self.shards_optimizer:
            raise UserError("--offload needs --strategy fsdp, or --strategy deepspeed with --zero-stage 1 to 3")

    def require_positive(self, *fields: str) -> None:
        for field in fields:
            if (value := getattr(self, field)) is not None and not 0 < value < math.inf:
                raise UserError(f"{flag(field)} must be above 0, not {value}")

    def require_between(self, low: float, high: float, *fields: str) -> None:
        require_between(self, low, high, *fields)

    @property
    def shards_optimizer(self) -> bool:
        return self.strategy == "fsdp" or (self.strategy == "deepspeed" and self.zero_stage > 0)

    def shards(self, ranks: Ranks) -> int:
        """The ranks among which an engine divides what it shards."""
        return ranks.local_size if self.hsdp and self.strategy == "fsdp" else ranks.world_size

    @property
    def device_kind(self) -> Literal["cpu", "cuda"]:
        return self.device or ("cuda" if torch.cuda.is_available() else "cpu")

    # These hold once `train` has resolved the settings.

    @property
    def folder(self) -> Path:
        assert self.output_dir is not None
        return self.output_dir

    @property
    def rows_per_step(self) -> int:
        assert self.global_batch_size is not None
        return self.global_batch_size

    @property
    def rows_per_pass(self) -> int:
        assert self.micro_batch_size is not None
        return self.micro_batch_size

    @property
    def segment_length(self) -> int:
        """The most tokens of a row that one rank holds in a pass."""
        return -(-self.seq_length // self.standard.context_parallel)

    @property
    def rows_per_eval(self) -> int:
        return self.eval_batch_size or self.rows_per_pass


@dataclass(kw_only=True)
class ModelSettings(TrainSettings):
    """With the flags that `starting_model.py` turns into a model."""

    model: str | None = None
    """A preset, a config.json, or a folder or hub id to go on training from."""
    from_scratch: bool = False
    """Take only the config and tokenizer of --model."""
    set: tuple[str, ...] = ()
    """Changes to the model's config: n_layer=6 layers=mamba2,window mixers.window.size=64."""

    free = TrainSettings.free | {"model", "set"}  # the model is compared by its config, so that its folder may move
