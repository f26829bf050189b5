"""The flags of train/ramba_passkey.py."""

import math
from dataclasses import dataclass
from typing import Literal

from ....utils.errors import UserError
from ...trainer import ModelSettings


@dataclass(kw_only=True)
class RambaSettings(ModelSettings):
    """Train RAMba, or one of its baselines, to recall a planted key. With no flags: a tiny byte-level model."""

    preset: Literal["demo", "robust", "paper"] = "demo"  # type: ignore[assignment]
    """A bundle of defaults that other flags override. robust is the demo made to recall at length with less luck.
    If absent: paper when a flag names a model, else demo."""
    model_type: str | None = None
    """ramba, mamba_nsa, mamba2, llama2-yarn or swa_hsa; or with LoRA, ramba_peft or mamba_peft. Default: what the
    config or checkpoint holds, else ramba."""
    config_path: str | None = None
    """The model's JSON, a folder that holds one, or a preset such as ramba-370m. Default: the checkpoint's."""
    checkpoint_path: str | None = None
    """A model folder with the starting weights. Default: random weights."""
    graft: str | None = None
    """A trained Mamba-2 to add retrieval layers to. Their sizes are those of --config-path, or of the preset."""
    trainable: Literal["all", "lora", "hsa"] | None = None
    """What learns: everything (the default), the retrieval layers with LoRA on the Mamba blocks, or those alone."""
    continue_training: bool = False
    """Insist on resuming: stop if --output-dir holds no checkpoint. A run resumes without this flag too."""

    task: Literal["passkey", "lm", "ruler"] = "passkey"
    """Passkey rows, plain language modelling, or RULER's tasks."""
    task_id: Literal[-1, 0, 1, 2, 3] = -1
    """RULER: single needle, multi-query, variable tracking, frequent words; -1 mixes them. Implies --task ruler."""
    key_length: int = 10
    """Tokens in a key."""
    segment_size: int = 2
    """The needle lies in the first 1/N of a training row. Unrelated to the config key of this name."""
    needle_margin: int = 128
    """The needle also ends at least this many tokens before the end of that part."""
    needle_piece: int | None = None
    """The needle crosses no multiple of this many tokens. Memory reset blurs a key that it cuts in two."""
    answer_jitter: int = 0
    """Rows end up to this many tokens early, so that the question falls anywhere in a chunk."""
    text_fraction: float = 1.0
    """The share of the other tokens that the loss covers. It always covers the answer, which so gains weight."""
    answer_weight: float = 1.0
    """In the loss, a token of the answer counts as this many others."""
    decoys: int = 0
    """Near misses in each training row of passkeys: other keys, after half of the announcement."""
    primer_steps: int = 0
    """The first updates of a longer passkey run use the shortest rows that work, with keys that grow from 2 tokens."""
    primer_jitter: int = 0
    """The primer's keys are longer by 0 to this many tokens in turn. On keys of one length, some seeds stall."""
    enabling_ibs: bool = False
    """Cut the update's B rows into B parts, and make row i from part i of each, so that other texts distract."""
    reorg_prob: float = 0.5
    """The share of updates that --enabling-ibs rearranges."""
    pass_init_state: bool = True
    """Under memory reset, each piece starts from the SSM state in which its slot ended the previous update."""
    reset_state_samples: int = 64
    """Updates between those that start from zero instead; -1 for never."""
    zero_first_piece: bool = False
    """A row's first piece always starts from zero, as a text does. The others keep their old states."""

    total_steps: int | None = None
    """Rows to train on, as in the original; --max-steps counts updates instead."""
    warmup_ratio: float | None = 0.02
    """The share of updates that warm up, unless --warmup-steps is given."""
    optim: Literal["adamw_torch", "adamw_torch_fused", "adamw_hf", "adafactor", "sgd"] = "adamw_torch"
    """The original's choice of optimiser. The first three leave it to --optimizer."""
    log_steps: int = 50
    """Updates between printed lines; 0 for none. metrics.jsonl has every update."""
    num_workers: int = 2
    """Threads that prepare the next updates' rows; 0 prepares each when it is needed."""

    free = ModelSettings.free | {"graft", "continue_training", "total_steps", "log_steps", "num_workers"}
    own = ModelSettings.own | {"continue_training"}
    picks_optimizer = ("optimizer", "optim")

    def check(self) -> None:
        super().check()
        if self.optimizer != "adamw" and not self.optim.startswith("adamw"):
            raise UserError(f"--optim {self.optim} and --optimizer {self.optimizer} disagree; give one of the two")
        self.require_positive("key_length", "needle_piece", "segment_size", "total_steps", "answer_weight")
        self.require_between(2, math.inf, "seq_length")
        self.require_between(0, math.inf, "needle_margin", "primer_steps", "primer_jitter", "log_steps")
        self.require_between(0, 64, "num_workers")
        self.require_between(0, self.seq_length, "decoys")
        if self.answer_weight != 1 and self.context_parallel > 1:
            raise UserError("--answer-weight does not work with --context-parallel; use --text-fraction")
        self.require_between(0, self.seq_length - 2, "answer_jitter")
        self.require_between(-1, math.inf, "reset_state_samples")
        self.require_between(0, 1, "text_fraction", "reorg_prob", "warmup_ratio")
