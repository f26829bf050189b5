"""The flags of train/ramba_passkey.py."""

import math
from dataclasses import dataclass
from typing import Literal

from ....utils.errors import UserError
from ....utils.flags import require_between, setting
from ...trainer import ModelSettings


@dataclass(kw_only=True)
class RambaSettings(ModelSettings):
    """Train RAMba, or one of its baselines, to recall a planted key. With no flags: a tiny byte-level model."""

    model_type: str | None = None
    """ramba, mamba_nsa, mamba2, llama2-yarn or swa_hsa; or with LoRA, ramba_peft or mamba_peft. Default: what the
    config or checkpoint holds, else ramba."""
    config_path: str | None = None
    """The model's JSON, a folder that holds one, or a preset such as ramba-370m. Default: the checkpoint's."""
    checkpoint_path: str | None = None
    """A model folder with the starting weights. Default: random weights."""
    graft: str | None = setting(None, may_change=True)
    """A trained Mamba-2 to add retrieval layers to. Their sizes are those of --config-path, or of the preset."""
    trainable: Literal["all", "lora", "hsa"] | None = setting(None, on_branch="refused")
    """What learns: everything (the default), the retrieval layers with LoRA on the Mamba blocks, or those alone."""
    softmax_retrieval: bool = setting(False, hidden=True)
    """Whether the preset's model weighs the chunks that it retrieves by softmax. --set enable_softmax changes that."""
    continue_training: bool = setting(False, may_change=True, kept_by="resume")
    """Insist on resuming: stop if --output-dir holds no checkpoint. A run resumes without this flag too."""

    task: Literal["passkey", "lm", "ruler"] = "passkey"
    """Passkey rows, plain language modelling, or RULER's tasks."""
    task_id: Literal[-1, 0, 1, 2, 3] = -1
    """RULER: single needle, multi-query, variable tracking, frequent words; -1 mixes them. Implies --task ruler."""
    key_length: int = setting(10, at_least=1)
    """Tokens in a key."""
    segment_size: int = setting(2, at_least=1)
    """The needle lies in the first 1/N of a training row. Unrelated to the config key of this name."""
    needle_margin: int = setting(128, at_least=0)
    """The needle also ends at least this many tokens before the end of that part."""
    needle_piece: int | None = setting(None, at_least=1)
    """The needle crosses no multiple of this many tokens. Memory reset blurs a key that it cuts in two."""
    answer_jitter: int = 0
    """Rows end up to this many tokens early, so that the question falls anywhere in a chunk."""
    text_fraction: float = setting(1.0, at_least=0, at_most=1)
    """The share of the other tokens that the loss covers. It always covers the answer, which so gains weight."""
    answer_weight: float = setting(1.0, above=0)
    """In the loss, a token of the answer counts as this many others."""
    decoys: int = 0
    """Near misses in each training row of passkeys: other keys, after half of the announcement."""
    primer_steps: int = setting(0, at_least=0)
    """The first updates of a longer passkey run use the shortest rows that work, with keys that grow from 2 tokens."""
    primer_jitter: int = setting(0, at_least=0)
    """The primer's keys are longer by 0 to this many tokens in turn. On keys of one length, some seeds stall."""
    enabling_ibs: bool = False
    """Cut the update's B rows into B parts, and make row i from part i of each, so that other texts distract."""
    reorg_prob: float = setting(0.5, at_least=0, at_most=1)
    """The share of updates that --enabling-ibs rearranges."""
    pass_init_state: bool = True
    """Under memory reset, each piece starts from the SSM state in which its slot ended the previous update."""
    reset_state_samples: int = setting(64, at_least=-1)
    """Updates between those that start from zero instead; -1 for never."""
    zero_first_piece: bool = False
    """A row's first piece always starts from zero, as a text does. The others keep their old states."""

    total_steps: int | None = setting(None, at_least=1, may_change=True)
    """Rows to train on, as in the original; --max-steps counts updates instead."""
    warmup_ratio: float | None = setting(0.02, at_least=0, at_most=1)
    """The share of updates that warm up, unless --warmup-steps is given."""
    optim: Literal["adamw_torch", "adamw_torch_fused", "adamw_hf", "adafactor", "sgd"] = setting(
        "adamw_torch", on_branch="new optimizer"
    )
    """The original's choice of optimiser. The first three leave it to --optimizer."""
    log_steps: int = setting(50, at_least=0, may_change=True)
    """Updates between printed lines; 0 for none. metrics.jsonl has every update."""
    num_workers: int = setting(2, at_least=0, at_most=64, may_change=True)
    """Threads that prepare the next updates' rows; 0 prepares each when it is needed."""

    def check(self) -> None:
        super().check()
        if self.optimizer != "adamw" and not self.optim.startswith("adamw"):
            raise UserError(f"--optim {self.optim} and --optimizer {self.optimizer} disagree; give one of the two")
        require_between(self, 2, math.inf, "seq_length")
        require_between(self, 0, self.seq_length, "decoys")
        require_between(self, 0, self.seq_length - 2, "answer_jitter")
