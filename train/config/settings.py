"""The flags that the training scripts share. utils/flags.py says what a declaration can hold."""

from dataclasses import FrozenInstanceError, dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from ...models.limits import MAX_BATCH, MAX_LENGTH, MAX_WIDTH
from ...utils.data.settings import DATA, DataSettings
from ...utils.errors import UserError
from ...utils.flags import COMMON, Count, Needs, check_limits, setting
from ...utils.ranks import Ranks

START = "Starting point and fine-tuning"
OPTIMISER = "Optimiser"
MACHINES = "Machines and memory"
REPORTS = "Checkpoints and reports"
STATE = "Carried state"

BUDGETS = ("max_steps", "max_tokens", "max_flops")  # the ways to give a run's length

_ADAM = Needs("optimizer", "adamw", "muon")


@dataclass(kw_only=True)
class TrainSettings(DataSettings):
    preset: Literal["demo", "paper"] = setting("demo", COMMON, compared=False)
    """A bundle of defaults that other flags override. If absent: paper when a flag names a model, else demo."""
    output_dir: Path | None = setting(None, COMMON, may_change=True, kept_by="none")
    """The run folder (default: runs/<script>-<preset>). The same command resumes the run in it."""
    config: Path | None = setting(None, COMMON, may_change=True, kept_by="none")
    """Settings from a YAML, TOML or JSON file, keyed by flag name, or from a run.json. Flags win."""
    max_steps: int | None = setting(None, COMMON, at_least=1, excludes=("max_tokens", "max_flops"), may_change=True)
    """Optimiser updates; with None, as many as the data allows. May be raised when resuming."""
    max_tokens: Count | None = setting(None, COMMON, at_least=1, excludes=("max_steps", "max_flops"), may_change=True)
    """A budget in tokens instead, such as 2e9. It is rounded up to whole updates."""
    max_flops: float | None = setting(
        None, COMMON, at_least=1, at_most=1e30, excludes=("max_steps", "max_tokens"), may_change=True
    )
    """A budget in training FLOPs instead, such as 1e18. It is rounded up to whole updates."""
    seq_length: int = setting(256, COMMON, at_least=1, at_most=MAX_LENGTH, on_branch="new rows")
    """Tokens per row."""
    global_batch_size: int | None = setting(None, COMMON, at_least=1, at_most=16 * MAX_BATCH, on_branch="new rows")
    """Rows per update over all ranks. A resumed run keeps its own."""
    learning_rate: float = setting(1e-3, COMMON, at_least=0)
    """The peak rate. A model that is already trained gets a lower default."""
    seed: int = setting(42, COMMON, at_least=0, compared=False)
    """Decides the first weights, the data order and all noise."""
    dry_run: bool = setting(False, COMMON, may_change=True, kept_by="none")
    """Print the settings, parameters, tokens, FLOPs and memory per rank, without allocating the model."""

    data_weights: tuple[float, ...] = setting((), DATA, at_least=0)
    """Each source's share of the tokens, one number for each word of --data. The loss is logged by source."""
    whole_epochs: bool = setting(True, hidden=True, may_change=True)
    """An epoch of a mixture lasts until every source is read whole. A stored run's may end a little earlier."""
    ignores_masks: bool = setting(False, hidden=True, kept_by="resume", may_change=True)
    """Lets a stored run go on although its rows do not honour its data's loss masks."""

    import_: tuple[Path, ...] = setting((), START, may_change=True, kept_by="none")
    """Python files to run first, such as one that registers a mixer. The run keeps a copy of each."""
    accept_edits: bool = setting(False, START, may_change=True, kept_by="none")
    """Resume although your script or imported files have changed, as after a new comment or a mended crash."""
    branch_from: Path | None = setting(None, START, compared=False)
    """Go on from this checkpoint of another run, with its weights, optimiser, data position, state and settings."""
    freeze: tuple[str, ...] = setting((), START, on_branch="refused")
    """Leave alone the parameters that have one of these as a part of their name: embeddings mlp layers.0."""
    lora_rank: int | None = setting(None, START, at_least=1, at_most=MAX_WIDTH, on_branch="refused")
    """Freeze the model and train adapters of this rank. The run folder's model has them merged."""
    lora_alpha: float | None = setting(None, START, above=0, needs=Needs("lora_rank"), on_branch="refused")
    """An adapter's output is scaled by alpha / rank (default: the rank, for a scale of 1)."""
    lora_targets: tuple[str, ...] = setting((), START, needs=Needs("lora_rank"), on_branch="refused")
    """The linear layers to adapt, by the end of their names: in_proj dt_proj lm_head (default: all but the head)."""
    random_start: bool = setting(False, hidden=True, may_change=True, kept_by="resume")
    """Set by `fit` if the weights that it saved for the run to start from have never been trained."""

    optimizer: Literal["adamw", "muon", "adafactor", "sgd"] = setting("adamw", OPTIMISER, on_branch="new optimizer")
    """muon takes the hidden matrices and leaves the rest to AdamW, at the same rate."""
    lr_schedule: Literal["linear", "cosine", "constant", "wsd"] = setting("cosine", OPTIMISER)
    """What follows the linear warm-up. wsd holds the peak, then decays linearly."""
    warmup_steps: int = setting(0, OPTIMISER, at_least=0)
    """Updates of warm-up. For a model that is already trained, the default is at most a tenth of the run."""
    decay_steps: int | None = setting(
        None, OPTIMISER, at_least=0, needs=Needs("lr_schedule", "wsd"), may_change=True, compared=True
    )
    """The last updates, over which wsd decays (default: a fifth of all). 0 makes a trunk to branch from."""
    min_lr_ratio: float = setting(0.0, OPTIMISER, at_least=0, at_most=1)
    """The final rate as a share of the peak."""
    beta1: float = setting(0.9, OPTIMISER, at_least=0, below=1, needs=_ADAM)
    """AdamW's first-moment decay."""
    beta2: float = setting(0.95, OPTIMISER, at_least=0, below=1, needs=_ADAM)
    """AdamW's second-moment decay."""
    adam_eps: float = setting(1e-8, OPTIMISER, above=0, needs=_ADAM)
    """AdamW's epsilon."""
    weight_decay: float = setting(0.0, OPTIMISER, at_least=0)
    """Decoupled weight decay."""
    weight_decay_rule: Literal["roles", "paper"] = setting("paper", OPTIMISER, needs=Needs("optimizer", "adamw"))
    """What AdamW decays: the matrices, embeddings and head of any model (roles), or what the model's paper does."""
    grad_clip: float = setting(1.0, OPTIMISER, at_least=0)
    """Limit on the global gradient norm; 0 turns clipping off."""
    max_bad_steps: int = setting(5, OPTIMISER, at_least=1, may_change=True)
    """Stop after this many non-finite steps in a row."""

    micro_batch_size: int | None = setting(None, MACHINES, at_least=1, at_most=MAX_BATCH, may_change=True)
    """Rows per rank and forward pass."""
    accumulation_steps: int | None = setting(None, MACHINES, at_least=1, at_most=MAX_BATCH, may_change=True)
    """Micro-batches per update."""
    strategy: Literal["ddp", "fsdp", "deepspeed"] = setting("ddp", MACHINES, may_change=True, compared=True)
    """How ranks share the work."""
    hsdp: bool = setting(False, MACHINES, needs=Needs("strategy", "fsdp"), may_change=True)
    """With fsdp, shard within each machine only, so that only gradients cross the network."""
    context_parallel: int = setting(1, MACHINES, at_least=1, at_most=MAX_BATCH, may_change=True)
    """This many ranks share each row, a segment each. Without a launcher they are started on this machine."""
    zero_stage: Literal[0, 1, 2, 3] = setting(2, MACHINES, needs=Needs("strategy", "deepspeed"), may_change=True)
    """The ZeRO stage of --strategy deepspeed."""
    precision: Literal["fp32", "bf16-mixed"] | None = setting(None, MACHINES)
    """Default: bf16-mixed on a GPU that has bfloat16, else fp32. Weights and optimiser state are float32 in both."""
    activation_checkpointing: bool = setting(False, MACHINES, may_change=True)
    """Recompute each block in backward instead of keeping its activations."""
    offload: bool = setting(False, MACHINES, may_change=True)
    """Keep optimiser state and sharded weights in host memory (fsdp, ZeRO 1 to 3)."""
    compile: bool = setting(False, MACHINES, may_change=True)
    """Run each block through torch.compile."""
    deterministic: bool = setting(False, MACHINES, may_change=True)
    """Use only those of torch's algorithms that repeat bit for bit. Attention on a GPU needs it to resume exactly."""
    device: Literal["cpu", "cuda"] | None = setting(None, MACHINES, may_change=True, kept_by="none")
    """Default: cuda if there is a GPU."""
    threads: int | None = setting(None, MACHINES, at_least=1, at_most=MAX_BATCH, may_change=True)
    """Threads per rank (default: the cores divided among the local ranks)."""
    local_rank: int = setting(-1, MACHINES, may_change=True, kept_by="none")
    """Set by launchers that pass it as a flag."""

    save_every: int = setting(1000, REPORTS, at_least=0, may_change=True)
    """Updates between checkpoints; 0 saves only at the end and on a signal."""
    keep_checkpoints: int = setting(2, REPORTS, at_least=0, may_change=True)
    """Newest checkpoints to keep; 0 keeps all."""
    eval_every: int = setting(1000, REPORTS, at_least=0, may_change=True)
    """Updates between validations; 0 validates only at the end."""
    eval_tokens: int | None = setting(None, REPORTS, at_least=1, may_change=True)
    """Validate on about this many tokens, spread over the held-out data (default: all)."""
    eval_batch_size: int | None = setting(None, REPORTS, at_least=1, at_most=MAX_BATCH, may_change=True)
    """Rows per rank in validation (default: the micro-batch)."""
    plot_format: Literal["png", "pdf", "svg"] = setting("png", REPORTS, may_change=True)
    """The kind of file that plots are saved as. Each has its numbers beside it, as CSV."""
    profile: bool = setting(False, REPORTS, may_change=True, kept_by="none")
    """Profile a few updates: write a trace to the run folder and print the ops that took longest."""
    tensorboard: bool = setting(False, REPORTS, may_change=True)
    """Also write the metrics to the run folder as TensorBoard's event files."""
    wandb: str | None = setting(None, REPORTS, may_change=True)
    """Also send metrics to this Weights & Biases project."""
    run_name: str | None = setting(None, REPORTS, may_change=True, kept_by="resume")
    """The run's name there (default: the folder's)."""

    def check(self) -> None:
        """Refuse values past their limits, and flags that do not go together. A subclass adds its own."""
        check_limits(self)
        if self.data_weights and not any(self.data_weights):
            raise UserError("--data-weights must not all be 0")
        if self.optimizer in ("muon", "adafactor") and self.strategy == "deepspeed":
            raise UserError(
                f"--strategy deepspeed flattens the matrices that {self.optimizer.title()} works on; "
                "use --strategy fsdp or ddp, or --optimizer adamw"
            )
        if self.context_parallel > 1 and self.strategy == "deepspeed":
            raise UserError("--context-parallel does not work under --strategy deepspeed; use --strategy fsdp or ddp")
        if self.context_parallel > 1 and self.compile:
            raise UserError("--context-parallel does not work with --compile; leave one of the two out")
        if self.offload and not self.shards_optimizer:
            raise UserError("--offload needs --strategy fsdp, or --strategy deepspeed with --zero-stage 1 to 3")

    def seal(self) -> None:
        """Refuse any later change, so that run.json says what the run really does."""
        self._sealed = True

    def __setattr__(self, name: str, value: Any) -> None:
        if "_sealed" in vars(self):
            raise FrozenInstanceError(f"cannot set {name}: a run's settings are frozen; derive it in Recipe.adjust")
        super().__setattr__(name, value)

    @property
    def shards_optimizer(self) -> bool:
        return self.strategy == "fsdp" or (self.strategy == "deepspeed" and self.zero_stage > 0)

    def shards(self, ranks: Ranks) -> int:
        """The ranks among which an engine divides what it shards."""
        return ranks.local_size if self.hsdp and self.strategy == "fsdp" else ranks.world_size

    @property
    def device_kind(self) -> Literal["cpu", "cuda"]:
        return self.device or ("cuda" if torch.cuda.is_available() else "cpu")

    @property
    def windows(self) -> int:
        """How many windows of `seq_length` tokens a row has. Each gets a backward pass of its own."""
        return 1

    @property
    def row_length(self) -> int:
        """The tokens that one row feeds the model in an update."""
        return self.seq_length * self.windows

    @property
    def segment_length(self) -> int:
        """The most tokens of a row that one rank holds in a pass."""
        return -(-self.seq_length // self.context_parallel)

    # The properties below hold once the settings are resolved.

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
    def rows_per_eval(self) -> int:
        return self.eval_batch_size or self.rows_per_pass


@dataclass(kw_only=True)
class ModelSettings(TrainSettings):
    """With the flags that name a model. A resume compares the model's config and weights, so its folder may move."""

    model: str | None = setting(None, COMMON, may_change=True)
    """A preset, a config.json, or a folder or hub id to go on training from."""
    set: tuple[str, ...] = setting((), COMMON, may_change=True)
    """Changes to the model's config: n_layer=6 layers=mamba2,window mixers.window.size=64."""
    from_scratch: bool = setting(False, START)
    """Take only the config and tokenizer of --model."""
    stored_config: dict[str, Any] | None = setting(None, hidden=True, may_change=True, kept_by="resume")
    """Values that a stored run's model had, where the same flags could now give others."""


@dataclass(kw_only=True)
class StateSettings(ModelSettings):
    """With the flags for a model whose state has a fixed size."""

    initial_state: Literal["zero", "carried", "passed", "noise"] = setting("zero", STATE)
    """What an update starts from: zero, the lane's own state, another lane's, or noise fitted to the final states."""
    bptt_windows: int = setting(1, STATE, at_least=1, on_branch="new rows")
    """Windows per update. The gradient is exact across them, in the memory of one."""
    reset_schedule: Literal["mixed", "doubling", "never", "interval", "every-window"] = setting(
        "mixed", STATE, needs=Needs("initial_state", "carried")
    )
    """When a carried state is zeroed. doubling does it before updates 0, 2, 4, 8, ... mixed also starts a quarter of
    the lanes from zero in every update, so that the model learns how a text begins."""
    reset_interval: int = setting(64, STATE, at_least=1, needs=Needs("reset_schedule", "interval"))
    """Updates between resets. Giving it selects --reset-schedule interval."""
    state_dropout: float = setting(0.1, STATE, at_least=0, at_most=1, needs=Needs("initial_state", "passed"))
    """The chance that a passed state is zeroed."""
    noise_momentum: float = setting(0.1, STATE, at_least=0, at_most=1, needs=Needs("initial_state", "noise"))
    """The weight of the past in the noise's running mean and variance."""

    @property
    def windows(self) -> int:
        return self.bptt_windows
